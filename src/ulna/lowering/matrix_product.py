"""The primitive for a product of two matrices that are both computed at run time."""

from __future__ import annotations

from dataclasses import dataclass

from ulna.lowering.expression import load
from ulna.lowering.primitives import Primitive, Reduce
from ulna.lowering.views import View

BLOCK_DEPTH = 2048
"""A deeper product is summed in blocks of this depth, since a long float32 sum loses its digits."""


@dataclass(frozen=True, eq=False)
class MatrixProduct(Primitive):
    """[*batch, rows, depth] by [*batch, depth, columns], in float32. The batch axes are the output's."""

    left: View
    right: View
    """It is contiguous along its rows, or else along the depth."""

    @property
    def is_transposed(self) -> bool:
        return self.right.strides[-1] not in (0, 1) and self.right.strides[-2] == 1

    def as_reduce(self) -> Reduce:
        """The same, for a backend that has no kernel for it. This form also takes any strides and any type."""
        *batch, rows, columns = self.output.shape
        rank = len(batch)
        left = self.left.expand(rank + 1, columns)
        right = self.right.transpose((*range(rank), rank + 1, rank)).expand(rank, rows)
        return Reduce(self.output, self.expression, load(left) * load(right), self.left.shape[-1:], "add")
