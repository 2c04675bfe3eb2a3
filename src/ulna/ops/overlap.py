"""Putting windows back where they were cut from."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Operator, Shape, Tensor, TensorType, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.types import is_float
from ulna.ops.elementwise import require_one_scale
from ulna.ops.windows import Window
from ulna.records import Array


@dataclass(frozen=True)
class OverlapAdd(Operator):
    """From [planes, *window.size, *the window's places] to [planes, *space]: col2im.

    Each element is added where its tap lies at its place. What falls in the padding is dropped.
    """

    window: Window
    space: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(is_float(x.dtype) or x.dtype.kind in "iu", f"{x} has no sum")
        require_one_scale(x)
        places = self.window.output_space(self.space)
        require(
            self.space and assume_equal(x.shape[1:], (*self.window.size, *places)),
            f"{x} does not hold windows of {list(self.window.size)} at {list(places)} places",
        )
        return x.with_shape((x.shape[0], *self.space))

    @property
    def padded_space(self) -> Shape:
        return tuple(before + n + after for n, (before, after) in zip(self.space, self.window.padding, strict=True))

    def evaluate(self, x: Tensor) -> Array:
        values = x.real()
        sums = np.zeros((len(values), *map(int, self.padded_space)), values.dtype)
        for tap, positions in self.window.positions(values.shape[1 + len(self.space) :]):
            sums[:, *positions] += np.moveaxis(values, 0, len(tap))[tap]
        kept = (slice(before, before + n) for n, (before, _) in zip(self.space, self.window.padding, strict=True))
        return x.element.encode(sums[:, *kept])
