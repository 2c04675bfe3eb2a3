"""Fourier transforms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.types import is_float
from ulna.records import Array


@dataclass(frozen=True)
class RealFourierTransform(Operator):
    """The complex64 spectrum over the last axes, which are first cropped or padded with zeros to `lengths`.

    The last axis keeps only its frequencies that are not negative.
    """

    lengths: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(is_float(x.dtype), f"cannot transform {x}")
        require(0 < len(self.lengths) <= x.rank, f"cannot transform {len(self.lengths)} axes of {x}")
        require(min(self.lengths) > 0, "the lengths of a transform must be positive")
        *others, last = self.lengths
        return Element(np.dtype(np.complex64)).of_shape((*x.shape[: -len(self.lengths)], *others, last // 2 + 1))

    def evaluate(self, x: Tensor) -> Array:
        axes = range(-len(self.lengths), 0)
        return np.fft.rfftn(x.real().astype(np.float64), self.lengths, axes).astype(np.complex64)
