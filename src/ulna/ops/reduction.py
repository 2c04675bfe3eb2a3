"""Operators that collapse axes, or accumulate along one."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulna.errors import InputError
from ulna.graph import Dimension, Element, Operator, Tensor, TensorType, Value, require
from ulna.graph.dimensions import assume_at_least, assume_equal
from ulna.graph.rewrite import apply
from ulna.graph.types import DType, code_range, is_float
from ulna.ops.elementwise import is_real, require_one_scale
from ulna.ops.movement import Reshape
from ulna.ops.rounding import Rounding, fixed_point, multiply_twice_rounded, rescale
from ulna.records import Array, Choice


class Reduction(Choice):
    SUM = enum.auto()
    PRODUCT = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    MEAN = enum.auto()
    ANY = enum.auto()
    ALL = enum.auto()


_UFUNCS: dict[Reduction, np.ufunc] = {
    Reduction.SUM: np.add,
    Reduction.PRODUCT: np.multiply,
    Reduction.MAXIMUM: np.maximum,
    Reduction.MINIMUM: np.minimum,
    Reduction.MEAN: np.add,
    Reduction.ANY: np.logical_or,
    Reduction.ALL: np.logical_and,
}
EXTREMES = (Reduction.MAXIMUM, Reduction.MINIMUM)


def identity(kind: Reduction, dtype: DType) -> float:
    """The reduction of no elements; for a mean, their sum."""
    if kind not in EXTREMES:
        return int(kind in (Reduction.PRODUCT, Reduction.ALL))
    ends = (-math.inf, math.inf) if is_float(dtype) else (0, 1) if dtype.kind == "b" else code_range(dtype)
    return ends[kind is Reduction.MINIMUM]


def checked_result(x: TensorType, result: Element | None) -> Element:
    """The output's element. Only real numbers may change their representation."""
    result = result or x.element
    require(result == x.element or (is_real(x.element) and is_real(result)), f"cannot turn {x} into {result}")
    require_one_scale(x, result)
    return result


def require_axes(x: TensorType, axes: Sequence[int]) -> None:
    require(list(axes) == [axis for axis in range(x.rank) if axis in axes], f"{x} has no axes {list(axes)}")


def without_axes(reduced: Value, axes: Sequence[int]) -> Value:
    """Drop the axes that a reduction has left with an extent of 1."""
    return apply(Reshape(tuple(extent for axis, extent in enumerate(reduced.shape) if axis not in axes)), reduced)


def mean_fixed_point(ratio: float, count: int) -> tuple[int, int]:
    """`fixed_point(ratio / count)` with the precision that LiteRT's quantized mean gives it."""
    multiplier, exponent = map(int, fixed_point(ratio))
    places = min(max(count, 1).bit_length() - 1, 32, 31 + exponent)
    return (multiplier << places) // max(count, 1), exponent - places


@dataclass(frozen=True)
class Reduce(Operator):
    """Reduced axes stay, with an extent of 1.

    Integer sums and products wrap, and an integer mean truncates. A maximum or minimum is NaN if any
    element is. No elements give the `identity`, or for a mean of floats NaN.
    """

    kind: Reduction
    axes: tuple[int, ...]
    """In increasing order."""
    result: Element | None = None
    """The output's type, if it is not the input's."""
    on_real_values: bool = False
    """Whether quantized codes are decoded and the result encoded, instead of LiteRT's integer arithmetic."""

    def infer(self, x: TensorType) -> TensorType:
        require_axes(x, self.axes)
        kinds = "b" if self.kind in (Reduction.ANY, Reduction.ALL) else "biuf" if self.kind in EXTREMES else "iuf"
        require(("f" if is_float(x.dtype) else x.dtype.kind) in kinds, f"{x} has no {self.kind!r}")
        shape = (1 if axis in self.axes else extent for axis, extent in enumerate(x.shape))
        return checked_result(x, self.result).of_shape(shape)

    def is_on_codes(self, x: Element) -> bool:
        """Whether stored integers are combined without being decoded."""
        result = self.result or x
        if not is_real(x) or self.kind in EXTREMES:
            return result == x and not is_float(x.dtype)
        return bool(x.quantization and result.quantization) and x.dtype.itemsize <= 2 and not self.on_real_values

    def product_ratio(self, x: Element, count: int) -> float:
        """Each factor of a quantized product takes an equal share of the output's scale."""
        return float(x.scale / (self.result or x).scale ** (1 / count))

    def evaluate(self, x: Tensor) -> Array:
        result, count = self.result or x.element, math.prod(x.shape[axis] for axis in self.axes)
        if not self.is_on_codes(x.element):
            total = self._combine(x.real().astype(np.float64))
            return result.encode(total / count if self.kind is Reduction.MEAN else total)
        if x.element.quantization and self.kind not in EXTREMES:
            return result.saturate(self._steps(x, result, count) + result.zero_point)
        if self.kind is not Reduction.MEAN:
            return self._combine(x.array)
        total = self._combine(x.array.astype(np.uint64 if x.array.dtype.kind == "u" else np.int64))
        return ((total - np.fmod(total, max(count, 1))) // max(count, 1)).astype(result.dtype)

    def _combine(self, values: Array) -> Array:
        start = identity(self.kind, values.dtype)
        return np.asarray(_UFUNCS[self.kind].reduce(values, self.axes, values.dtype, keepdims=True, initial=start))

    def _steps(self, x: Tensor, result: Element, count: int) -> Array:
        if self.kind is not Reduction.PRODUCT:
            scaling = mean_fixed_point(x.element.scale / result.scale, count if self.kind is Reduction.MEAN else 1)
            return multiply_twice_rounded(self._combine(x.centered()), *scaling)
        if not count:
            return self._combine(x.centered()) * round(min(1 / result.scale, 2**40))
        shape = [1 if axis in self.axes else extent for axis, extent in enumerate(x.shape)]
        factors = np.moveaxis(x.centered(), self.axes, range(len(self.axes))).reshape(count, *shape)
        total, ratio = factors[0], self.product_ratio(x.element, count)
        for factor in (*factors[1:], 1):
            total = np.clip(rescale(total * factor, ratio, Rounding.SHORT), -(2**30), 2**30)
        return np.asarray(total)


@dataclass(frozen=True)
class CumulativeSum(Operator):
    """Running sums along an axis. Integers wrap."""

    axis: int
    exclusive: bool = False
    """Whether an element is left out of its own sum."""
    reverse: bool = False
    """Whether the sums run from the end."""

    def infer(self, x: TensorType) -> TensorType:
        require_axes(x, [self.axis])
        require(is_float(x.dtype) or x.dtype.kind in "iu", f"{x} has no sum")
        require_one_scale(x)
        return x

    def evaluate(self, x: Tensor) -> Array:
        order = slice(None, None, -1 if self.reverse else 1)
        values = np.moveaxis(x.real(), self.axis, 0)[order]
        sums = np.cumsum(values, 0, np.float64 if is_float(values.dtype) else values.dtype).astype(values.dtype)
        if self.exclusive:
            sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
        return x.element.encode(np.moveaxis(sums[order], 0, self.axis))


@dataclass(frozen=True)
class SegmentReduce(Operator):
    """Combines the slices of x that have the same id. The ids' shape is the start of that of x.

    A slice with a negative id is left out. An empty segment holds the `identity`, or the finite float nearest it.
    """

    kind: Reduction
    count: Dimension
    """Of segments."""

    def infer(self, x: TensorType, ids: TensorType) -> TensorType:
        require(self.kind in (Reduction.SUM, Reduction.PRODUCT, *EXTREMES), f"segments have no {self.kind!r}")
        require(is_float(x.dtype) or x.dtype.kind in "iu", f"{x} has no {self.kind!r}")
        require(ids.dtype.kind == "i", f"segment ids cannot be {ids.dtype}")
        require(assume_equal(x.shape[: ids.rank], ids.shape), f"the segment ids {ids} do not fit {x}")
        require(assume_at_least(self.count, 0), "the number of segments is negative")
        require_one_scale(x)
        return x.with_shape((self.count, *x.shape[ids.rank :]))

    def evaluate(self, x: Tensor, ids: Tensor) -> Array:
        if (ids.array >= int(self.count)).any():
            raise InputError(f"the segment id {ids.array.max()} is not below {self.count}")
        values, kept = x.real(), ids.array >= 0
        start: Any = np.nan_to_num(np.array(identity(self.kind, values.dtype), values.dtype))
        segments = np.full((int(self.count), *x.shape[ids.array.ndim :]), start)
        _UFUNCS[self.kind].at(segments, ids.array[kept], values[kept])
        return x.element.encode(segments)
