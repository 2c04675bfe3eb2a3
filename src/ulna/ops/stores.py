"""Tensors with room to grow, which is how a carried cache takes a token without being copied."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ulna.graph import Dimension, Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least, assume_equal
from ulna.records import Array


@dataclass(frozen=True)
class Append(Operator):
    """Takes a store, an empty tensor whose first extent says how much of the axis is filled, and what to add there.

    It gives the same two anew. The store then has `capacity` places, of which the spare ones hold anything. If it had
    as many before, and is a state, a backend may write into it.
    """

    can_fold: ClassVar[bool] = False
    axis: int
    capacity: Dimension

    def infer(self, store: TensorType, filled: TensorType, new: TensorType) -> tuple[TensorType, TensorType]:
        axis, problem = self.axis, f"cannot append {new} to {store}"
        require(
            store.element == new.element and 0 <= axis < store.rank == new.rank and filled.shape[1:] == (0,), problem
        )
        before, after, length = store.shape[:axis], store.shape[axis + 1 :], filled.shape[0] + new.shape[axis]
        require(assume_equal(before + after, new.shape[:axis] + new.shape[axis + 1 :]), problem)
        pairs = (store.shape[axis], filled.shape[0]), (self.capacity, store.shape[axis]), (self.capacity, length)
        require(all(assume_at_least(*pair) for pair in pairs), problem)
        return store.with_shape((*before, self.capacity, *after)), filled.with_shape((length, 0))

    def evaluate(self, store: Tensor, filled: Tensor, new: Tensor) -> tuple[Array, Array]:
        joined = np.concatenate([store.array.take(range(len(filled.array)), self.axis), new.array], self.axis)
        padding = [(0, (int(self.capacity) - n) * (axis == self.axis)) for axis, n in enumerate(joined.shape)]
        return np.pad(joined, padding), np.empty((joined.shape[self.axis], 0), filled.array.dtype)
