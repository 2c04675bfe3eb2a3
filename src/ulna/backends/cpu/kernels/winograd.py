"""The kernel of a 3x3 `Convolution` by Winograd's F(2x2, 3x3): 16 products for what takes 36.

A patch of 4x4 inputs becomes 16 terms for each channel. Each term is a dense layer over the channels, with
weights transformed at load, and the 16 results combine into 2x2 outputs. A register tile spans several patches,
whose terms and results are on the stack.

In floats only halves and additions are involved, so the error is about twice that of the direct sum. For 8-bit
inputs that a target multiplies as int16, the halves are left out. Terms are then within 4 * 255 and weights within
9 * 255, and the outputs are exactly four times the direct sums.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ulna.backends.cpu.ir import Index, Pointer, Value, Variable, smaller
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.output_stage import OutputStage
from ulna.backends.cpu.kernels.panels import Panels, choose_tile
from ulna.backends.cpu.kernels.pixels import Grid, Pixel
from ulna.backends.cpu.recipes.portable import Dot
from ulna.graph.dimensions import ceiling_divide
from ulna.lowering.primitives import Contraction, Convolution
from ulna.records import Array

TERMS = 16
FEWEST_CHANNELS = 16
"""With fewer, of inputs or outputs, the transforms outweigh the saving."""
MOST_PIXEL_BYTES = 512
"""Of the input. A tile's terms then take 48 KB of stack, and four times an integer sum fits 31 bits."""
_DOUBLED = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.float64)
_WEIGHT_TRANSFORM = np.kron(_DOUBLED, _DOUBLED)
"""From nine taps to four times the weights of the terms."""


def suits(primitive: Contraction) -> bool:
    window, (_, height, width, _), dtype = primitive.window, primitive.output.shape, primitive.input.dtype
    depth = primitive.weights.shape[-1]
    return (
        isinstance(primitive, Convolution)
        and (dtype == np.float32 or (dtype == np.int16 and primitive.largest_input <= 255 and depth % 2 == 0))
        and (window.size, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
        and min(depth, len(primitive.weights)) >= FEWEST_CHANNELS
        and depth * dtype.itemsize <= MOST_PIXEL_BYTES
        and all(extent >= 7 for extent in (height, width) if isinstance(extent, int))
    )


def _inputs_to_terms(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a - c, b + c, c - b, b - d


def _results_to_outputs(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a + b + c, b - c - d


def _along_both_axes(transform: Callable[..., Sequence[Value]], square: Sequence[Sequence[Value]]) -> list[Value]:
    """Row by row."""
    columns = [transform(*column) for column in zip(*square, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


class WinogradKernel:
    """For a primitive that `staging` has prepared: one image, no padding, contiguous channels.

    A patch that hangs over the last row or column repeats it. Its first outputs do not depend on what is
    repeated, and are stored last, over the others.
    """

    def __init__(self, kernel: Kernel, primitive: Contraction, dot: Dot) -> None:
        self.kernel, self.primitive, self.dot = kernel, primitive, dot
        self.stage, self.grid = OutputStage(kernel, primitive, dot), Grid(kernel)
        channels, self.depth, self.lanes = len(primitive.weights), primitive.weights.shape[-1], self.stage.lanes
        self.height, width = primitive.output.shape[1:3]
        self.patch_count = ceiling_divide(self.height, 2) * ceiling_divide(width, 2)
        self.width, self.across = kernel.passed(width), kernel.passed(ceiling_divide(width, 2))
        # A band of rows has few patches, so they are counted as for two rows of them.
        in_band = max(2 * ceiling_divide(width, 2), 4) if isinstance(width, int) else self.patch_count
        patches, vectors = choose_tile(kernel.recipes, dot, in_band, channels)
        self.patches, self.panels = min(patches, 6), Panels(kernel, self.stage, primitive, dot, vectors)

    def emit(self) -> Extent:
        kernel, panels = self.kernel, self.panels
        weight_bytes = self._pack()
        self.terms = kernel.stack(self.dot.input, TERMS * self.patches * self.depth)
        self.results = kernel.stack(self.dot.sum, TERMS * self.patches * panels.width)
        end = (kernel.end_row - kernel.first_row + 1) // 2 * self.across
        with kernel.loop(0, end, self.patches) as first:
            count = smaller(end - first, self.patches)
            with kernel.loop(0, self.patches) as patch:
                self._transform(patch, smaller(first + patch, end - 1))
            for panel, channels in panels.loops():
                self._multiply(panel, math.ceil(channels / self.lanes))
                with kernel.loop(0, count) as patch:
                    self._finish(patch, first + patch, panel, channels)
        groups = self.depth // self.dot.depth
        return Extent(
            self.height,
            self.patch_count * TERMS * (len(panels.channels) * (groups + 6) // 2 + math.ceil(groups / self.lanes)),
            f"winograd {self.patches}x{panels.width}",
            grain=2,
            panels=panels.count,
            weight_bytes=weight_bytes,
        )

    def _pack(self) -> int:
        """Each term is a run of the weights. Returns their size."""
        transform = _WEIGHT_TRANSFORM / 4 if self.dot.sum.kind == "f" else _WEIGHT_TRANSFORM

        def weights_of(channels: Array) -> Array:
            return transform @ self.primitive.weights[channels].reshape(len(channels), 9, self.depth)

        packed = self.panels.pack(weights_of, TERMS, self.depth)
        self.weights = self.kernel.table(packed)
        self.bias = self.kernel.table(self.primitive.bias[self.panels.channels])
        return packed.nbytes

    def _corner(self, number: Index) -> tuple[Index, Index, Index, Index]:
        """A patch's first row and column, and for each of them 1 if the output has a further one, or else 0."""
        above = number // self.across
        row, column = self.kernel.first_row + above * 2, (number - above * self.across) * 2
        return row, column, smaller(self.kernel.end_row - 1 - row, 1), smaller(self.width - 1 - column, 1)

    def _transform(self, patch: Index, number: Index) -> None:
        """Terms as [term, patch, depth]."""
        kernel, grid, view = self.kernel, self.grid, self.primitive.input
        row, column, below, beside = self._corner(number)
        corner = grid.address(view, row, column)
        rows = [corner + down * grid.stride(view, 1) for down in (0, 1, 2, below + 2)]
        columns = [right * grid.stride(view, 2) for right in (0, 1, 2, beside + 2)]
        lanes = min(kernel.recipes.vector_bytes // view.dtype.itemsize, 1 << (self.depth.bit_length() - 1))
        for stretch in kernel.sweep(self.depth, lanes):
            starts = [start + stretch.start for start in rows]
            square = [[(start + offset).load(lanes) for offset in columns] for start in starts]
            destination = self.terms + (patch * self.depth + stretch.start)
            for term, value in enumerate(_along_both_axes(_inputs_to_terms, square)):
                (destination + term * self.patches * self.depth).store(value)

    def _multiply(self, panel: Index, vectors: int) -> None:
        """Results as [term, patch, channel]."""
        kernel, dot, lanes, width = self.kernel, self.dot, self.lanes, self.panels.width
        with kernel.loop(0, TERMS) as term:
            weights = self.weights + (panel * (TERMS * width) + term * (vectors * lanes)) * self.depth
            terms = self.terms + term * (self.patches * self.depth)
            zero = kernel.constant(0, dot.sum, lanes)
            sums = [[Variable(zero) for _ in range(vectors)] for _ in range(self.patches)]
            for group, count in kernel.stretches(self.depth // dot.depth, max(4, dot.groups_per_load)):
                start = terms + group * dot.depth
                inputs = [start + patch * self.depth for patch in range(self.patches)]
                self.panels.multiply(sums, inputs, weights + group * (dot.depth * vectors * lanes), count, slack=False)
            results = self.results + term * (self.patches * width)
            for patch, row in enumerate(sums):
                for vector, total in enumerate(row):
                    (results + (patch * width + vector * lanes)).store(total.value)

    def _finish(self, patch: Index, number: Index, panel: Index, channels: int) -> None:
        width, columns = self.panels.width, []
        for first in range(0, channels, self.lanes):
            start: Pointer = self.results + (patch * width + first)
            results = [(start + term * self.patches * width).load(self.lanes) for term in range(TERMS)]
            outputs = _along_both_axes(_results_to_outputs, [results[at : at + 4] for at in range(0, TERMS, 4)])
            bias = (self.bias + (panel * width + first)).load(self.lanes)
            columns.append([(total if total.dtype.kind == "f" else total >> 2) + bias for total in reversed(outputs)])
        row, column, below, beside = self._corner(number)
        neighbour = self.grid.around(row, column, self.stage.views)

        def pixel(at: Index) -> Pixel:
            return neighbour(((3 - at) >> 1) * below, ((3 - at) & 1) * beside)

        self.panels.store(columns, pixel, panel, channels)
