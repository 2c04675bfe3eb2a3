"""Functions of narrow integers, given by their value for every code."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.types import DType, code_range
from ulna.ops.elementwise import require_one_scale
from ulna.records import Array


def all_codes(dtype: DType) -> Array:
    """Every value of a narrow integer type, in the order of a table's entries."""
    low, high = code_range(dtype)
    return np.arange(low, high + 1).astype(dtype)


@dataclass(frozen=True)
class LookUp(Operator):
    """Replaces 8-bit codes with entries of the second input, which has one for each code from the lowest up."""

    def infer(self, x: TensorType, table: TensorType) -> TensorType:
        require(x.dtype in (np.int8, np.uint8), f"cannot look up {x}: only 8-bit codes have a table")
        require(assume_equal(table.shape, (256,)), f"a table has 256 entries, and cannot be {table}")
        require_one_scale(table)
        return table.with_shape(x.shape)

    def evaluate(self, x: Tensor, table: Tensor) -> Array:
        return table.array[x.array.astype(np.intp) - code_range(x.array.dtype)[0]]
