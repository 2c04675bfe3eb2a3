"""Reading the bits of one type as another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.types import DType
from ulna.records import Array


@dataclass(frozen=True)
class BitCast(Operator):
    """The same bits as a type of the same width. As a bool, any byte but zero is true."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.itemsize == self.dtype.itemsize, f"{x.dtype} and {self.dtype} differ in width")
        return Element(self.dtype).of_shape(x.shape)

    def evaluate(self, x: Tensor) -> Array:
        return x.array.view(np.uint8) != 0 if self.dtype.kind == "b" else x.array.view(self.dtype)
