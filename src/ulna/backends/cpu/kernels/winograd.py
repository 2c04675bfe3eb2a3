"""The kernel of a float 3x3 `Convolution` by Winograd's F(2x2, 3x3): 16 products for what takes 36.

A patch of 4x4 inputs becomes 16 terms for each channel. Each term is a dense layer over the channels, with
weights transformed at load, and the 16 results combine into 2x2 outputs. A register tile spans several patches,
whose terms and results are on the stack. Only halves and additions are involved, so the error is about twice
that of the direct sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ulna.backends.cpu.ir import Index, Pointer, Value, Variable, smaller
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.backends.cpu.recipes.portable import Dot
from ulna.graph.dimensions import ceiling_divide
from ulna.lowering.primitives import Contraction, Convolution

TERMS = 16
DEPTHS = range(16, 129)
"""With fewer input channels the transforms outweigh the saving. With more, the terms take over 48 KB of stack."""
_WEIGHT_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])


def suits(primitive: Contraction) -> bool:
    window, (_, height, width, _) = primitive.window, primitive.output.shape
    return (
        isinstance(primitive, Convolution)
        and primitive.input.dtype == np.float32
        and (window.size, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
        and primitive.weights.shape[-1] in DEPTHS
        and len(primitive.weights) >= DEPTHS.start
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
        self.kernel, self.primitive, self.dot, self.lanes = kernel, primitive, dot, kernel.recipes.lanes
        self.channels, self.depth = len(primitive.weights), primitive.weights.shape[-1]
        self.height, self.width = primitive.output.shape[1:3]
        self.across = ceiling_divide(self.width, 2)
        vectors = min(math.ceil(self.channels / self.lanes), kernel.recipes.registers // 8)
        self.panel = vectors * self.lanes
        most, count = min(dot.most_pixels(kernel.recipes.registers, vectors), 6), self.across
        self.patches = next((n for n in range(most, 3, -1) if isinstance(count, int) and count % n == 0), most)

    def emit(self) -> Extent:
        kernel, (full_panels, last_channels) = self.kernel, divmod(self.channels, self.panel)
        weight_bytes = self._pack()
        with kernel.at_entry():
            self.terms, self.results = (
                kernel.pointer(f"alloca float, i32 {TERMS * self.patches * size}, align 64", self.dot.sum)
                for size in (self.depth, self.panel)
            )
        end = (kernel.end_row - kernel.first_row + 1) // 2 * kernel.size(self.across)
        with kernel.loop(0, end, self.patches) as first:
            with kernel.loop(0, self.patches) as patch:
                self._transform(patch, smaller(first + patch, end - 1))
            with kernel.loop(kernel.first_panel, smaller(kernel.end_panel, full_panels), may_be_empty=True) as panel:
                self._panel(first, end, panel, self.panel)
            if last_channels:
                with kernel.when(kernel.end_panel > full_panels):
                    self._panel(first, end, full_panels, last_channels)
        vectors = math.ceil(self.channels / self.lanes)
        cycles = TERMS * (vectors * (self.depth + 6) // 2 + math.ceil(self.depth / self.lanes))
        return Extent(
            self.height,
            ceiling_divide(self.height, 2) * self.across * cycles,
            f"winograd {self.patches}x{self.panel}",
            grain=2,
            panels=math.ceil(self.channels / self.panel),
            weight_bytes=weight_bytes,
        )

    def _pack(self) -> int:
        """Weights as [panel, term, depth, channel]. Returns their size."""
        weights = np.einsum("iy,oyxd,jx->ijdo", _WEIGHT_TRANSFORM, self.primitive.weights, _WEIGHT_TRANSFORM)
        weights = np.pad(weights.astype(np.float32), [(0, 0)] * 3 + [(0, -self.channels % self.lanes)])
        packed = np.concatenate(
            [weights[..., at : at + self.panel].ravel() for at in range(0, self.channels, self.panel)]
        )
        self.weights, self.bias = self.kernel.table(packed), self.kernel.table(self.primitive.bias)
        return packed.nbytes

    def _places(self, number: Index, count: int) -> tuple[list[Index], list[Index]]:
        """The rows and the columns of a patch's inputs (a count of 4) or outputs (2)."""
        kernel, across = self.kernel, self.kernel.size(self.across)
        row = number // across
        corners = kernel.first_row + row * 2, (number - row * across) * 2
        rows, columns = (
            [corner + step for step in range(count - 1)] + [smaller(corner + (count - 1), end + (count - 3))]
            for corner, end in zip(corners, (kernel.end_row, kernel.size(self.width)), strict=True)
        )
        return rows, columns

    def _transform(self, patch: Index, number: Index) -> None:
        """Terms as [term, patch, depth]."""
        kernel, (rows, columns) = self.kernel, self._places(number, 4)
        starts = [[Position(kernel, {1: y, 2: x}).address(self.primitive.input) for x in columns] for y in rows]
        for stretch in kernel.sweep(self.depth, self.lanes):
            square = [[(start + stretch.start).load(self.lanes) for start in row] for row in starts]
            destination = self.terms + (patch * self.depth + stretch.start)
            for term, value in enumerate(_along_both_axes(_inputs_to_terms, square)):
                (destination + term * self.patches * self.depth).store(value)

    def _panel(self, first: Index, end: Index, panel: Index, channels: int) -> None:
        kernel, vectors = self.kernel, math.ceil(channels / self.lanes)
        weights = self.weights + panel * (TERMS * self.depth * self.panel)
        with kernel.loop(0, TERMS) as term:
            self._multiply(term, weights + term * (self.depth * vectors * self.lanes), vectors)
        bias = (self.bias + panel * self.panel).load(channels)
        with kernel.loop(0, smaller(end - first, self.patches)) as patch:
            results = [
                (self.results + (patch + term * self.patches) * self.panel).load(channels) for term in range(TERMS)
            ]
            outputs = _along_both_axes(_results_to_outputs, [results[at : at + 4] for at in range(0, TERMS, 4)])
            rows, columns = self._places(first + patch, 2)
            for corner in reversed(range(4)):
                coordinates = {1: rows[corner // 2], 2: columns[corner % 2], 3: panel * self.panel}
                position = Position(kernel, coordinates, 3, channels)
                value = Renderer(position, outputs[corner] + bias)(self.primitive.expression)
                position.store(self.primitive.output, value)

    def _multiply(self, term: Index, weights: Pointer, vectors: int) -> None:
        """Results as [term, patch, channel]."""
        kernel, lanes, at_once = self.kernel, self.lanes, self.dot.groups_per_load
        sums = [[Variable(kernel.constant(0, np.float32, lanes)) for _ in range(vectors)] for _ in range(self.patches)]
        terms = self.terms + term * (self.patches * self.depth)
        for start, count in kernel.stretches(self.depth, 4):
            for step in range(0, count, at_once):
                inputs = [terms + start + (patch * self.depth + step) for patch in range(self.patches)]
                packed = weights + (start + step) * (vectors * lanes)

                def load(group: int, vector: int, packed: Pointer = packed) -> Value:
                    return (packed + (group * vectors + vector) * lanes).load(lanes)

                self.dot.multiply(sums, inputs, min(count - step, at_once), load)
        for patch, row in enumerate(sums):
            for vector, total in enumerate(row):
                (self.results + term * (self.patches * self.panel) + (patch * self.panel + vector * lanes)).store(
                    total.value
                )
