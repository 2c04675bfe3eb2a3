"""Operators that find elements by their order. NaN is more extreme than any number, in both directions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Dimension, Element, Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least
from ulna.graph.types import DType, is_float
from ulna.ops.elementwise import require_one_scale
from ulna.ops.reduction import require_axes
from ulna.records import Array

_INT32 = np.dtype(np.int32)


def _selection(x: TensorType, axis: int, count: Dimension, index_type: DType) -> TensorType:
    """The type of the indices of `count` elements along an axis."""
    require_axes(x, [axis])
    require(is_float(x.dtype) or x.dtype.kind in "biu", f"{x} has no order")
    require(index_type.kind == "i", f"indices cannot be {index_type}")
    require(assume_at_least(count, 0) and assume_at_least(x.shape[axis], count), f"cannot take {count} along {x}")
    require(assume_at_least(256**index_type.itemsize // 2, x.shape[axis]), f"{index_type} cannot index {x}")
    require_one_scale(x)
    return Element(index_type).of_shape((*x.shape[:axis], count, *x.shape[axis + 1 :]))


def _comparable(x: Tensor) -> Array:
    return x.real() if is_float(x.array.dtype) else x.array


@dataclass(frozen=True)
class ArgExtreme(Operator):
    """The index of the largest or the smallest element along an axis, which stays with an extent of 1."""

    axis: int
    largest: bool = True
    index_type: DType = _INT32
    last: bool = False
    """Whether the last of equal elements wins, instead of the first."""

    def infer(self, x: TensorType) -> TensorType:
        return _selection(x, self.axis, 1, self.index_type)

    def evaluate(self, x: Tensor) -> Array:
        values = np.flip(_comparable(x), self.axis) if self.last else _comparable(x)
        index = (np.argmax if self.largest else np.argmin)(values, self.axis, keepdims=True)
        return np.asarray(x.shape[self.axis] - 1 - index if self.last else index, self.index_type)


@dataclass(frozen=True)
class TopK(Operator):
    """The `count` largest or smallest elements along an axis, and their indices.

    The most extreme comes first, and equal ones keep their order.
    """

    axis: int
    count: Dimension
    largest: bool = True
    index_type: DType = _INT32

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        indices = _selection(x, self.axis, self.count, self.index_type)
        return x.with_shape(indices.shape), indices

    def evaluate(self, x: Tensor) -> tuple[Array, Array]:
        keys = _comparable(x)
        if self.largest:
            keys = -keys if is_float(keys.dtype) else ~keys
        indices = np.lexsort((keys, ~np.isnan(keys)), self.axis).take(np.arange(int(self.count)), self.axis)
        return np.take_along_axis(x.array, indices, self.axis), indices.astype(self.index_type)
