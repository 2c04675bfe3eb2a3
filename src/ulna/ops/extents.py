"""Sizes as data, and data as sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ulna.errors import InputError
from ulna.graph import Dimension, Element, Operator, Shape, Tensor, TensorType, require
from ulna.graph.dimensions import LARGEST_SIZE, assume_equal
from ulna.graph.types import DType
from ulna.records import Array


@dataclass(frozen=True)
class Extents(Operator):
    """A small tensor of whole numbers that are formulas in the model's sizes. It has no input."""

    entries: Shape
    """In row-major order."""
    shape: tuple[int, ...]
    dtype: DType

    def infer(self) -> TensorType:
        require(self.dtype.kind in "iuf", f"sizes cannot be {self.dtype}")
        require(len(self.entries) == math.prod(self.shape), f"{len(self.entries)} sizes do not fill {list(self.shape)}")
        return Element(self.dtype).of_shape(self.shape)

    def evaluate(self) -> Array:
        return np.array([int(entry) for entry in self.entries], np.int64).astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Measure(Operator):
    """Data as a size: the symbol `size` takes the value of one integer.

    The output is empty, and has the size as its first extent, which is how every size that depends on data is defined.
    """

    can_fold: ClassVar[bool] = False
    size: Dimension

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == np.int64 and x.size == 1, f"a size is one int64, not {x}")
        return x.with_shape((self.size, 0))

    def evaluate(self, x: Tensor) -> Array:
        if not 0 <= x.array.item() <= LARGEST_SIZE:
            raise InputError(f"a size must be from 0 to {LARGEST_SIZE:,}")
        return np.empty((x.array.item(), 0), np.int64)


@dataclass(frozen=True)
class Guess(Operator):
    """The input, which was translated on the guess that an extent has this value.

    For other sizes the model's file must be imported again, so a graph that holds a guess is not all of the model.
    """

    extent: Dimension
    value: int

    def infer(self, x: TensorType) -> TensorType:
        require(assume_equal(self.extent, self.value), f"it was translated for an extent of {self.value}")
        return x

    def evaluate(self, x: Tensor) -> Array:
        return x.array


@dataclass(frozen=True)
class After(Operator):
    """The first input. The others are not read, but must be computed, because they measure sizes that are in use."""

    can_fold: ClassVar[bool] = False

    def infer(self, x: TensorType, *measured: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Tensor, *measured: Tensor) -> Array:
        return x.array
