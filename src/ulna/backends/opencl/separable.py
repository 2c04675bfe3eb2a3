"""A depthwise layer and the pointwise one that alone reads it, as one primitive."""

from __future__ import annotations

from dataclasses import dataclass

from ulna.lowering.primitives import Convolution, Depthwise, Primitive
from ulna.lowering.views import View


@dataclass(frozen=True, eq=False)
class Separable(Primitive):
    """The output and the expression are the pointwise layer's. The tensor between the two is never in the arena."""

    depthwise: Depthwise
    pointwise: Convolution

    def reads(self) -> list[View]:
        return [view for view in (*self.depthwise.reads(), *self.pointwise.reads()) if view != self.depthwise.output]

    def strips(self, lanes: int, rows: int, group: int, scratch_bytes: int) -> int:
        """How many strips of `rows` pixels a group takes: enough for all its members, if it has room for them."""
        middle = self.depthwise.output
        channels = int(middle.shape[3])
        spans = -(-min(channels, int(self.output.shape[3])) // lanes)
        strips = min(max(group // spans, 1), scratch_bytes // (rows * channels * middle.dtype.itemsize))
        return strips if 2 * strips * spans >= group else 0
