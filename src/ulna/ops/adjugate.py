"""The classical adjoint of a matrix."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.types import is_float
from ulna.records import Array


@dataclass(frozen=True)
class Adjugate(Operator):
    """The transposed matrix of cofactors, over the last two axes. A matrix that is not finite gives NaN."""

    def infer(self, x: TensorType) -> TensorType:
        require(is_float(x.dtype) and x.rank >= 2 and assume_equal(*x.shape[-2:]), f"{x} has no adjugate")
        return x

    def evaluate(self, x: Tensor) -> Array:
        # Unlike determinant * inverse, the singular values serve a matrix that has no inverse too.
        matrices = x.real().astype(np.float64)
        finite = np.isfinite(matrices).all((-2, -1), keepdims=True)
        left, values, right = np.linalg.svd(np.where(finite, matrices, 0))
        others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
        signed = others * np.linalg.det(left @ right)[..., None]
        return x.element.encode(np.where(finite, ((left * signed[..., None, :]) @ right).mT, np.nan))
