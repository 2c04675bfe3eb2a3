"""The distinct slices of a tensor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Dimension, Element, Operator, Symbolic, Tensor, TensorType, require
from ulna.ops.elementwise import require_one_scale
from ulna.ops.movement import require_axis
from ulna.records import Array


@dataclass(frozen=True)
class Unique(Operator):
    """Gives the distinct slices along an axis, and in int64: where each first occurs, which of them each slice of
    the input is, and how often each occurs."""

    axis: int
    count: Dimension
    """A symbol of its own."""
    ascending: bool = False
    """Whether they are sorted, instead of in the order of their first occurrence."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        require_axis(x, self.axis)
        require_one_scale(x)
        require(isinstance(self.count, Symbolic) and self.count.name, "the number of distinct slices must be open")
        indices = (Element(np.dtype(np.int64)).of_shape([n]) for n in (self.count, x.shape[self.axis], self.count))
        return x.with_shape((*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :])), *indices

    def evaluate(self, x: Tensor) -> tuple[Array, ...]:
        _, firsts, inverse, counts = np.unique(x.real(), True, True, True, self.axis)
        order = np.arange(len(firsts)) if self.ascending else np.argsort(firsts)
        indices = firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
        return x.array.take(firsts[order], self.axis), *(array.astype(np.int64) for array in indices)
