"""The primitive that resamples rows of interleaved bytes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.lowering import quantized
from ulna.lowering.expression import Expression, load, rebuild
from ulna.lowering.primitives import Map, Primitive
from ulna.lowering.views import View
from ulna.ops.frames import FRACTION_BITS

SLACK = 8
"""Bytes after each row, of any content. A kernel reads two neighbouring pixels as one word."""


@dataclass(frozen=True, eq=False)
class BlendPixels(Primitive):
    """Over [1, height, width, channels]. The result is a uint8 between those of a pixel and of the next in its row.

    Rows and offsets are limited to the input, as a load's indices are.
    """

    input: View
    """uint8 of [rows, pixels * depth + `SLACK`], contiguous along a row."""
    rows: View
    """int32 of [height]: which of those to read."""
    offsets: View
    """int32 of [width]: where in it the first pixel starts."""
    weights: View
    """Dense uint16 of [width, `slots(depth)`]: the second pixel's share, repeated."""
    depth: int
    channels: tuple[int, ...]
    """Which of a pixel's bytes each channel of the output is."""

    def as_map(self) -> Map:
        """The same, for a backend that has no kernel for it."""
        shape, (count, length) = self.output.shape, self.input.shape
        row = load(self.rows.expand(1).expand(2).broadcast(shape)), count, self.input.strides[0]
        offset = load(self.offsets.expand(1).broadcast(shape)) + quantized.constant(self.channels, np.int32, shape)
        corner = self.input.index(0, 0).index(0, 0).broadcast(shape)
        near, far = (load(corner, row, (offset + step, length, 1)) for step in (0, self.depth))
        blended = blend(near, far, load(self.weights.slice(1, 0, 1).broadcast(shape)))
        return Map(self.output, rebuild(self.expression, lambda node: blended if node.function == "result" else node))


def slots(depth: int) -> int:
    """The lanes that a pixel takes in a vector."""
    return 1 << (depth - 1).bit_length()


def blend(near: Expression, far: Expression, weight: Expression) -> Expression:
    """Of two bytes. Their difference may wrap, but the whole fits 16 bits."""
    near, far = near.cast(np.uint16), far.cast(np.uint16)
    total = (near << FRACTION_BITS) + (far - near) * weight + (1 << (FRACTION_BITS - 1))
    return (total >> FRACTION_BITS).cast(np.uint8)
