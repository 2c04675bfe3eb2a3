"""The determinant."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.types import is_float
from ulna.records import Array


@dataclass(frozen=True)
class Determinant(Operator):
    """Of each square matrix in the last two axes."""

    def infer(self, x: TensorType) -> TensorType:
        require(is_float(x.dtype) and x.rank >= 2 and assume_equal(*x.shape[-2:]), f"{x} has no determinant")
        return x.with_shape(x.shape[:-2])

    def evaluate(self, x: Tensor) -> Array:
        return x.element.encode(np.linalg.det(x.real()))
