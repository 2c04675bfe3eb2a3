"""The primitives for a product with weights that are quantized in blocks, and the layout of those weights.

The layout is the same for every target, so a gather can read an embedding from the matrix that it is tied to.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ulna.graph import Shape
from ulna.lowering.expression import Expression, load
from ulna.lowering.primitives import Primitive
from ulna.lowering.views import View
from ulna.ops.blocks import Blocks
from ulna.records import Array

PANEL = 32
"""The rows of the matrix that lie side by side, so that each lane of a vector sums for an output of its own."""
USUAL_ZERO_POINT = 8
"""That of 4-bit codes, for which a rounded run has the correction ready."""


class Panels(NamedTuple):
    """A matrix in `Blocks`, as dense constants of [panels, ..., PANEL]. Zeros fill up the last panel."""

    blocks: Blocks
    words: View
    """uint32, each with as many consecutive codes of one row as it holds."""
    scales: View
    zero_points: View | None

    @classmethod
    def of(cls, blocks: Blocks, codes: Array, scales: Array, zero_points: Array | None) -> Panels:
        """Scales and zero points get the narrowest type that holds them exactly."""
        words = np.ascontiguousarray(codes).reshape(len(codes), -1).view(np.uint32)
        origins = None
        if zero_points is not None and (zero_points != blocks.middle).any():
            origins = _in_panels(_narrowest(zero_points, np.uint8, np.float16))
        return cls(blocks, _in_panels(words), _in_panels(_narrowest(scales, np.float16)), origins)

    def element(self, row: Expression, column: Expression, shape: Shape) -> Expression:
        """In float32, at int32 coordinates, for a primitive that iterates over the shape."""
        blocks, per_word = self.blocks, 32 // self.blocks.bits

        def entry(view: View, index: Expression) -> Expression:
            first = View(view.buffer, shape, (0,) * len(shape))
            return load(first, *zip((row / PANEL, index, row & PANEL - 1), view.shape, view.strides, strict=True))

        place = ((column & per_word - 1) * blocks.bits).cast(np.uint32)
        word = entry(self.words, column / per_word)
        code = (word >> place & (1 << blocks.bits) - 1).cast(np.int32)
        if blocks.bits == 32:
            number = word.bitcast(np.float32)
        elif blocks.levels:
            levels = View.of_array(np.array(blocks.levels, np.float32))
            number = load(levels.index(0, 0).broadcast(shape), (code, len(blocks.levels), 1))
        elif self.zero_points:
            number = code.cast(np.float32) - entry(self.zero_points, column / blocks.size).cast(np.float32)
        else:
            number = (code - blocks.middle).cast(np.float32)
        return number * entry(self.scales, column / blocks.size).cast(np.float32)


def _narrowest(numbers: Array, *dtypes: DTypeLike) -> Array:
    wide = numbers.astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        return next((narrow for narrow in map(wide.astype, dtypes) if (narrow == wide).all()), wide)


def _in_panels(matrix: Array) -> View:
    whole, rest = divmod(len(matrix), PANEL)
    panels = np.zeros((whole + bool(rest), matrix.shape[1], PANEL), matrix.dtype)
    panels[:whole] = matrix[: whole * PANEL].reshape(whole, PANEL, matrix.shape[1]).swapaxes(1, 2)
    panels[whole:, :, :rest] = matrix[whole * PANEL :].T
    return View.of_array(panels)


@dataclass(frozen=True, eq=False)
class RoundRuns(Primitive):
    """Rounds float32 rows to int8, a run at a time. The output is int32 words of [rows, runs, run / 4 + 2].

    A run's words are its codes, its float32 scale, and the float32 sum of its rounded values times
    -`USUAL_ZERO_POINT`. The expression is the bare result.
    """

    input: View
    """[rows, runs * run], with contiguous rows."""
    for_nibbles: bool
    """Whether each eight codes go in the order 0 2 4 6 1 3 5 7: that of a word's low nibbles, then its high ones."""


@dataclass(frozen=True, eq=False)
class BlockProduct(Primitive):
    """float32 [rows, depth] by the transpose of a matrix in `Panels`, whose members are the first four fields here."""

    blocks: Blocks
    words: View
    scales: View
    zero_points: View | None
    input: View
    """Its rows are contiguous, and padded with zeros to whole runs."""
    rounded: View | None
    """What `RoundRuns` has made of the input, if a kernel may multiply that in its place."""
