"""The kernel of `Depthwise`: a tile of neighbouring pixels by one vector of input channels.

Neighbours share input columns, so each is loaded once for the tile. Where the target multiplies several
at once, taps are grouped down a column, and then along a single row that is left over. A large window is a loop
over its rows. The image's size is an argument, and in an integer layer so is the number of channels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ulna.backends.cpu.ir import Index, Pointer, Value, Variable, smaller
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.output_stage import OutputStage
from ulna.backends.cpu.kernels.pixels import Grid
from ulna.backends.cpu.recipes.portable import Dot, pieces
from ulna.graph.dimensions import ceiling_divide
from ulna.lowering.primitives import Contraction
from ulna.records import Array

Tap = tuple[int, int]
UNROLLED_TAPS = 9
"""A window with more than this many has a loop."""
UNROLLED_PRODUCTS = 400
"""The most that a tile may have in its code, which makes the tiles of very wide windows narrow."""
WIDEST_TILE = 8
"""More pixels would save hardly any loads, and leave too few registers for the weights."""


def group_taps(size: tuple[int, ...], depth: int) -> list[tuple[Tap, ...]]:
    """The taps in groups of `depth`. Some stand twice, to fill a group."""
    height, width = size
    rows, slots = height - (height % depth == 1), range(depth)
    corners = [(y, x) for y in range(0, rows, depth) for x in range(width)]
    groups = [tuple((min(y + slot, rows - 1), x) for slot in slots) for y, x in corners]
    if rows < height:
        lefts = [max(min(x, width - depth), 0) for x in range(0, width, depth)]
        groups += [tuple((rows, min(x + slot, width - 1)) for slot in slots) for x in lefts]
    return groups


@dataclass(frozen=True)
class Band:
    """Rows of the window whose taps are written out, and the `count` - 1 equal stretches of rows below them."""

    top: int
    rows: int
    count: int
    groups: list[tuple[Tap, ...]]
    weights: Array
    """[channel, stretch, group, slot of the group]."""

    @classmethod
    def of(cls, weights: Array, top: int, rows: int, count: int, dot: Dot) -> Band:
        """Weights that the dot product cannot take are spread over several slots, in further groups if need be."""
        remaining = weights[:, top : top + rows * count].reshape(len(weights), count, rows, -1).copy()
        groups, shares = [], []
        pending = group_taps(remaining.shape[2:], dot.depth)
        while pending:
            for group in pending:
                shares.append(np.zeros((len(weights), count, dot.depth), dot.weight))
                for slot, (y, x) in enumerate(group):
                    shares[-1][..., slot] = share = dot.fitting(remaining[:, :, y, x])
                    if dot.depth > 1:  # Else no tap stands twice, and the weights may be floats.
                        remaining[:, :, y, x] -= share
            groups += pending
            left = np.count_nonzero(remaining, axis=(0, 1)) * (dot.depth > 1)
            pending = [group for group in pending if any(left[tap] for tap in group)]
        return cls(top, rows, count, groups, np.stack(shares, axis=2))


class DepthwiseKernel:
    """For a primitive that `staging` has prepared: one image, no padding, contiguous channels."""

    def __init__(self, kernel: Kernel, primitive: Contraction, dot: Dot) -> None:
        self.kernel, self.primitive, self.dot = kernel, primitive, dot
        self.stage = OutputStage(kernel, primitive, dot)
        # A tile of floats has so little arithmetic that computing its addresses would show. Its code is short, too.
        self.grid = Grid(kernel, passes_pixels=dot.sum.kind != "f")
        self.bands = list(self._bands())
        self.block = dot.block(kernel.recipes.vector_bytes)
        """The channels in a vector of inputs."""
        self.lanes = self.stage.lanes * dot.vectors_at_once
        self.parts = self.block // self.lanes
        """The passes over the window that those take, each with `lanes` sums for a pixel."""
        self.channels = len(primitive.weights)
        self.packing = self._pixels_per_vector()

    def _bands(self) -> Iterator[Band]:
        weights, depth = self.primitive.weights[..., 0], self.dot.depth
        height, width = self.primitive.window.size
        looped = height // depth if height * width > UNROLLED_TAPS and height >= 2 * depth else 0
        if looped:
            yield Band.of(weights, 0, depth, looped, self.dot)
        if rest := height - looped * depth:
            yield Band.of(weights, looped * depth, rest, 1, self.dot)

    def _pixels_per_vector(self) -> int:
        """With few channels, a vector can hold several pixels, if every view has them side by side."""
        primitive, count = self.primitive, self.block // self.channels
        if self.block % self.channels or primitive.window.strides[1] != 1 or primitive.output.shape[2] % count != 0:
            return 1
        return count if primitive.input.strides[2:] == (self.channels, 1) and self.stage.joins_pixels else 1

    def _widest_tile(self) -> int:
        registers, vectors = self.kernel.recipes.registers, self.block // self.stage.lanes
        written = sum(len(band.groups) for band in self.bands) * vectors
        limits = [WIDEST_TILE, UNROLLED_PRODUCTS // written, registers // 2 - vectors + 1]
        width = self.primitive.window.size[1]
        if self.dot.vectors_at_once > 1:  # Each pixel and each column's weights take two registers.
            limits.append(max((registers - 10) // 2 - width, 4))
        elif width > 7:  # As many weights as pixels are in use at once.
            limits.append((registers - 2) // 2)
        return max(min(limits), 1)

    def emit(self) -> Extent:
        kernel, (_, height, width, _) = self.kernel, self.primitive.output.shape
        width //= self.packing
        blocks, most = math.ceil(self.channels / self.block), self._widest_tile()
        self._pack(blocks)
        pixels = math.ceil(width / math.ceil(width / most)) if isinstance(width, int) else most
        last = kernel.passed(max(self.channels - self.block, 0))
        with kernel.loop(kernel.first_row, kernel.end_row) as row:
            for column, count in self._columns(kernel.passed(width), pixels, is_known=isinstance(width, int)):
                with kernel.loop(kernel.first_panel, kernel.end_panel) as block:
                    # The last block moves back.
                    self._tile(row, column * self.packing, count, block, smaller(block * self.block, last))
        groups = sum(band.count * len(band.groups) for band in self.bands)
        cycles = ceiling_divide(height * width * blocks * (self.block // self.stage.lanes) * (groups + 5), 2)
        return Extent(
            height,
            cycles,
            f"depthwise {pixels}x{self.block}",
            panels=blocks,
            weight_bytes=self.primitive.weights.nbytes,
        )

    def _columns(self, width: Value, pixels: int, *, is_known: bool) -> Iterator[tuple[Index, int]]:
        """Each tile's first column and its width. The last moves back, unless it is better to go on pixel by pixel."""
        kernel, tiled = self.kernel, width
        if not is_known and pixels > 1:
            rest = width - width // pixels * pixels
            tiled = ((width < pixels) | (rest * 2 < pixels)).select(width - rest, width)
            with kernel.loop(tiled, width, may_be_empty=True) as column:
                yield column, 1
        with kernel.loop(0, tiled, pixels, may_be_empty=tiled is not width) as column:
            yield smaller(column, width - pixels), pixels

    def _pack(self, blocks: int) -> None:
        """Weights as [block, part, group of taps, a vector's weights]."""
        self.orders = [self.dot.interleaved_channels(self.block, part) for part in range(self.parts)]
        starts = np.maximum(np.minimum(np.arange(blocks) * self.block, self.channels - self.block), 0)
        channels = (starts[:, None, None] + np.array(self.orders)) % self.channels
        self.stage.prepare(channels.reshape(-1, self.stage.lanes))
        grouped = np.concatenate([band.weights.reshape(self.channels, -1) for band in self.bands], axis=1)
        self.weights = self.kernel.table(self.dot.arrange(grouped[channels]))
        self.part_size = grouped.shape[1] * self.lanes
        bias = self.primitive.bias
        if self.primitive.zero_point:
            bias = bias - self.primitive.zero_point * grouped.sum(axis=1, dtype=np.int64)
        self.bias = self.kernel.table(bias[channels].astype(self.dot.sum))

    def _tile(self, row: Index, column: Index, pixels: int, block: Index, first: Index) -> None:
        stage, (down, across) = self.stage, self.primitive.window.strides
        channels = min(self.block, self.channels * self.packing)
        corner = self.grid.address(self.primitive.input, row * down, column * across) + first
        order = [channel for some in self.orders for channel in some]
        scaled: list[list[Value]] = [[] for _ in range(pixels)]
        results = {}
        for part in range(self.parts):
            number, at_once = block * self.parts + part, self.dot.vectors_at_once
            spare, steps = self.kernel.recipes.registers - pixels * (part + 1), None
            for pixel, sums in self._sums(corner, channels, pixels, part, number):
                steps = steps or [stage.scaling(number * at_once + at, spare) for at in range(at_once)]
                scaled[pixel] += [step(vector) for step, vector in zip(steps, pieces(sums, stage.lanes), strict=True)]
                if part == self.parts - 1:
                    results[pixel] = [stage.narrow(scaled[pixel], order)]
        neighbour = self.grid.around(row, column, stage.views)
        stage.store([results[n] for n in range(pixels)], lambda n: neighbour(0, n * self.packing), first, channels)

    def _sums(
        self, corner: Pointer, channels: int, pixels: int, part: int, number: Index
    ) -> Iterator[tuple[int, Value]]:
        """Those of one part, with their pixels, as they are completed."""
        kernel, lanes, packed = self.kernel, self.lanes, self.weights + number * self.part_size
        row_step = self.grid.stride(self.primitive.input, 1) * self.primitive.window.dilations[0]
        starts = self.dot.starting_sums(self.bias + number * lanes, lanes, pixels)

        def add(band: Band, stretch: Index, sums: Iterator[Value]) -> Iterator[tuple[int, Value]]:
            top = corner + (stretch * band.rows + band.top) * row_step
            rows = [top + y * row_step for y in range(band.rows)]
            weights = packed + stretch * (len(band.groups) * lanes * self.dot.depth)
            return self._add_band(band, rows, weights, sums, pixels, channels, self.orders[part])

        if len(self.bands) == self.bands[0].count == 1:
            yield from add(self.bands[0], 0, starts)
            return
        held = list(map(Variable, starts))
        for band in self.bands:
            with kernel.loop(0, band.count) as stretch:
                for pixel, sums in add(band, stretch, iter([total.value for total in held])):
                    held[pixel].value = sums
            packed += band.count * len(band.groups) * lanes * self.dot.depth
        yield from enumerate([total.value for total in held])

    def _add_band(
        self,
        band: Band,
        rows: Sequence[Pointer],
        packed: Pointer,
        starts: Iterator[Value],
        pixels: int,
        channels: int,
        order: list[int],
    ) -> Iterator[tuple[int, Value]]:
        """Takes each pixel's sums from `starts` when it first needs them, and gives them when it is done."""
        dot, lanes, width = self.dot, self.lanes, self.block
        if dot.depth == 1 and channels == self.block:  # Nothing is interleaved, so load only this part's channels.
            rows, order, channels, width = [row + order[0] for row in rows], self.orders[0], lanes, lanes
        products = self._products(band, pixels)
        places = list(dict.fromkeys(place for group, _, _ in products for place in group))
        column_stride = self.grid.stride(self.primitive.input, 2)
        offsets = {x: x * column_stride for x in sorted({x for _, x in places})}
        left, ordered = [len(band.groups)] * pixels, 0
        # LLVM may reorder the products of this many loads. Where a single group spans a short column, few sums are
        # live, so the next column can be loaded among them, and an in-order core need not wait for it.
        at_once = self.kernel.recipes.registers * 3 // 8 // dot.depth
        loads_ahead = self.primitive.window.size[0] < dot.depth == 4
        sums: dict[int, Value] = {}
        loaded: dict[Tap, Value] = {}
        inputs: dict[tuple[Tap, ...], Value] = {}
        weights: dict[int, Value] = {}
        done: list[tuple[int, Value]] = []
        for group, pixel, number in products:
            needed = max(map(places.index, group)) + 1
            if needed > ordered:
                self.kernel.keep_order()
                yield from done
                # Single taps go a whole row at a time if they can, which leaves each sum alone for longest.
                end = sum(y <= group[0][0] for y, _ in places) if dot.depth == 1 else len(places)
                done, ordered = [], max(needed, min(ordered + at_once, end))
            for y, x in places[len(loaded) : ordered + at_once if loads_ahead else needed]:
                loaded[y, x] = (rows[y] + offsets[x]).load(channels, once=True).resize(width)
            if group not in inputs:
                inputs[group] = dot.interleave([loaded[place] for place in group], order)
            if number not in weights:
                used = [bool(band.weights[:, :, number, slot].any()) for slot in range(dot.depth)]
                weights[number] = dot.tap_weights(packed + number * lanes * dot.depth, lanes, used)
            sums[pixel] = dot.accumulate(sums.get(pixel) or next(starts), inputs[group], weights[number])
            left[pixel] -= 1
            if not left[pixel]:
                done.append((pixel, sums.pop(pixel)))
        yield from done

    def _products(self, band: Band, pixels: int) -> list[tuple[tuple[Tap, ...], int, int]]:
        """The inputs, pixel and group of taps of each. They go row by row, so that few weights are live at once."""
        window = self.primitive.window
        step = window.strides[1] * self.packing
        return sorted(
            (tuple((y, x * window.dilations[1] + pixel * step) for y, x in group), pixel, number)
            for number, group in enumerate(band.groups)
            for pixel in range(pixels)
        )
