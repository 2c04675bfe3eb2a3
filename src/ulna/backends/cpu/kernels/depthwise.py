"""The kernel of `Depthwise`: a tile of neighbouring pixels by one vector of input channels.

Neighbours share input columns, so each is loaded once for the tile. Where the target multiplies several
at once, taps are grouped down a column, and then along a single row that is left over.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulna.backends.cpu.ir import Index, Pointer, Value
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.output_stage import OutputStage
from ulna.backends.cpu.kernels.render import Position
from ulna.backends.cpu.recipes.portable import Dot
from ulna.graph.dimensions import ceiling_divide
from ulna.lowering.primitives import Contraction

Tap = tuple[int, int]
UNROLLED_PRODUCTS = 400
"""The most that a tile may have, which makes tiles of large windows narrow."""
LOADS_AHEAD = 6
"""How many loads a scheduler may put before the products that use them."""
WIDEST_TILE = 8
"""More pixels would save hardly any loads, and leave too few registers for the weights."""


def group_taps(size: tuple[int, ...], depth: int) -> list[tuple[Tap, ...]]:
    """The taps in groups of `depth`. A tap that stands twice has its weight only the first time."""
    height, width = size
    rows, slots = height - (height % depth == 1), range(depth)
    corners = [(y, x) for y in range(0, rows, depth) for x in range(width)]
    groups = [tuple((min(y + slot, rows - 1), x) for slot in slots) for y, x in corners]
    if rows < height:
        lefts = [max(min(x, width - depth), 0) for x in range(0, width, depth)]
        groups += [tuple((rows, min(x + slot, width - 1)) for slot in slots) for x in lefts]
    return groups


class DepthwiseKernel:
    """For a primitive that `staging` has prepared: one image, no padding, contiguous channels."""

    def __init__(self, kernel: Kernel, primitive: Contraction, dot: Dot) -> None:
        self.kernel, self.primitive, self.dot = kernel, primitive, dot
        self.stage = OutputStage(kernel, primitive, dot)
        self.taps = group_taps(primitive.window.size, dot.depth)
        self.block = dot.block(kernel.recipes.vector_bytes)
        """The channels in a vector of inputs."""
        self.parts = self.block // self.stage.lanes
        """The vectors of sums that those fill."""
        self.channels = len(primitive.weights)
        self.packing = self._pixels_per_vector()

    def _pixels_per_vector(self) -> int:
        """With few channels, a vector can hold several pixels, if every view has them side by side."""
        primitive, count = self.primitive, self.block // self.channels
        if self.block % self.channels or primitive.window.strides[1] != 1 or primitive.output.shape[2] % count != 0:
            return 1
        return count if primitive.input.strides[2:] == (self.channels, 1) and self.stage.joins_pixels else 1

    def emit(self) -> Extent:
        kernel, (_, height, width, _) = self.kernel, self.primitive.output.shape
        width //= self.packing
        lanes = min(self.block, self.channels * self.packing)
        blocks = math.ceil(self.channels / self.block)
        self._pack(blocks)
        most = max(
            min(
                kernel.recipes.registers // 2 - self.parts + 1,
                UNROLLED_PRODUCTS // (len(self.taps) * self.parts),
                WIDEST_TILE,
            ),
            1,
        )
        pixels = math.ceil(width / math.ceil(width / most)) if isinstance(width, int) else min(most, 4)
        with kernel.loop(kernel.first_row, kernel.end_row) as row:
            for stretch in kernel.sweep(kernel.size(width), pixels):
                with kernel.loop(*((kernel.first_panel, kernel.end_panel) if blocks > 1 else (0, 1))) as block:
                    first = block * self.block
                    if blocks > 1 and self.channels % self.block:  # The last block moves back.
                        first = kernel.index(first).minimum(self.channels - self.block)
                    column = stretch.start * self.packing
                    self._tile(Position(kernel, {1: row, 2: column, 3: first}, 3, lanes), stretch.width, block)
        cycles = ceiling_divide(height * width * blocks * self.parts * (len(self.taps) + 5), 2)
        return Extent(
            height,
            cycles,
            f"depthwise {pixels}x{self.block}",
            panels=blocks,
            weight_bytes=self.primitive.weights.nbytes,
        )

    def _pack(self, blocks: int) -> None:
        """Weights as [block, part, group of taps, lane, tap]."""
        self.orders = [self.dot.interleaved_channels(self.block, part) for part in range(self.parts)]
        starts = np.maximum(np.minimum(np.arange(blocks) * self.block, self.channels - self.block), 0)
        channels = (starts[:, None, None] + np.array(self.orders)) % self.channels
        self.stage.prepare(channels.reshape(-1, channels.shape[-1]))
        remaining = self.primitive.weights[..., 0].copy()
        grouped = np.zeros((self.channels, len(self.taps), self.dot.depth), self.dot.weight)
        for number, group in enumerate(self.taps):
            for slot, (y, x) in enumerate(group):
                grouped[:, number, slot], remaining[:, y, x] = remaining[:, y, x], 0
        self.weights = self.kernel.table(grouped[channels].swapaxes(2, 3))
        bias = self.primitive.bias
        if self.primitive.zero_point:
            bias = bias - self.primitive.zero_point * grouped.sum(axis=(1, 2), dtype=np.int64)
        self.bias = self.kernel.table(bias[channels].astype(self.dot.sum))

    def _tile(self, position: Position, pixels: int, block: Index) -> None:
        kernel, view, window = self.kernel, self.primitive.input, self.primitive.window
        corner = dict(position.coordinates)
        corner[1], corner[2] = corner[1] * window.strides[0], corner[2] * window.strides[1]
        start = Position(kernel, corner).address(view)
        rows = [start + kernel.size(view.strides[1] * window.dilations[0] * y) for y in range(window.size[0])]
        parts = []
        for part in range(self.parts):
            sums = self._sums(rows, position.lanes, pixels, part, block * self.parts + part)
            parts.append(
                self.stage.scale(sums, block * self.parts + part, kernel.recipes.registers - pixels * (part + 1))
            )
        order = [channel for channels in self.orders for channel in channels]
        for pixel, scaled in enumerate(zip(*parts, strict=True)):
            coordinates = {**position.coordinates, 2: position.coordinates[2] + pixel * self.packing}
            self.stage.store(scaled, order, Position(kernel, coordinates, 3, position.lanes))

    def _sums(self, rows: Sequence[Pointer], channels: int, pixels: int, part: int, vector: Index) -> list[Value]:
        """One vector of sums for each pixel. Rows go one after another, so that few weights are live at once."""
        kernel, dot, window, lanes = self.kernel, self.dot, self.primitive.window, self.stage.lanes
        column_stride = kernel.size(self.primitive.input.strides[2])
        sums = [(self.bias + vector * lanes).load(lanes)] * pixels
        packed, size = self.weights + vector * (len(self.taps) * lanes * dot.depth), lanes * dot.depth
        products = sorted(
            (
                tuple((y, x * window.dilations[1] + pixel * window.strides[1] * self.packing) for y, x in group),
                pixel,
                number,
            )
            for number, group in enumerate(self.taps)
            for pixel in range(pixels)
        )
        order, width = self.orders[part], self.block
        if dot.depth == 1 and channels == self.block:  # Nothing is interleaved, so load only this part's channels.
            rows, order, channels, width = [row + order[0] for row in rows], self.orders[0], lanes, lanes
        loaded: dict[Tap, Value] = {}
        inputs: dict[tuple[Tap, ...], Value] = {}
        weights: dict[int, Value] = {}
        for places, pixel, number in products:
            for y, x in places:
                if (y, x) not in loaded:
                    loaded[y, x] = (rows[y] + x * column_stride).load(channels, once=True).resize(width)
                    if len(loaded) % LOADS_AHEAD == 0:
                        sums = list(map(dot.settled, sums))
            if places not in inputs:
                inputs[places] = dot.interleave([loaded[place] for place in places], order)
            if number not in weights:
                weights[number] = (packed + number * size).load(size, once=True)
            sums[pixel] = dot.accumulate(sums[pixel], inputs[places], weights[number])
        return list(map(dot.settled, sums))
