"""The kernel of `Convolution`: a register tile of pixels by output channels.

Weights are packed in panels of output channels, as [panel, groups of the depth, channels, group], so the
inner loop reads them in order. Each pixel of a tile has its own input pointer, which lets a tile run on into
the next row; a tile past the end repeats the last pixel, so there is no code for a remainder.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ulna.backends.cpu.ir import Index, Pointer, Value, Variable, smaller
from ulna.backends.cpu.kernels import dense
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.output_stage import OutputStage
from ulna.backends.cpu.kernels.render import Position
from ulna.backends.cpu.recipes.portable import Dot, Recipes
from ulna.backends.cpu.recipes.x86 import ChainedQuadDot
from ulna.graph import Dimension
from ulna.graph.dimensions import ceiling_divide
from ulna.lowering.primitives import Contraction
from ulna.lowering.views import View
from ulna.records import Array

PREFETCHED_BYTES = 64 << 10
TURN_BYTES = 512
"""The most weights for one turn of the inner loop. Zen 5 streams a third slower for loads with a longer stride."""
UNROLLED_GROUPS = 4
"""A depth of at most this many groups has no loop."""


@dataclass(frozen=True)
class PixelPosition(Position):
    """Axis 2 counts pixels through the whole image, so a dense view's address needs no division."""

    width: Dimension = 1
    starts: dict[View, Pointer] = field(default_factory=dict)
    """The pixel's first channel in each view that has been asked for."""

    def address(self, view: View) -> Pointer:
        if view not in self.starts:
            _, row_stride, pixel_stride, _ = view.strides
            pixel_stride = row_stride if self.width == 1 else pixel_stride
            strides = {1: row_stride - self.width * pixel_stride, 2: pixel_stride}
            offset = sum(self.coordinates[axis] * self.kernel.size(stride) for axis, stride in strides.items())
            self.starts[view] = self.kernel.start_of(view) + offset
        return self.starts[view] + self.coordinates.get(3, 0) * self.kernel.size(view.strides[3])

    def coordinate(self, axis: int) -> Index:
        at = super().coordinate(axis)
        return at - self.coordinates[1] * self.kernel.size(self.width) if axis == 2 else at

    def at_channels(self, first: Index, count: int) -> PixelPosition:
        return replace(self, coordinates={**self.coordinates, 3: first}, lane_axis=3, lanes=count)


class Prefetcher:
    """Fetches the weights of the next call, which follow this one's, evenly over the whole of this one.

    Otherwise a call's first tile waits for all of its weights to come from memory.
    """

    def __init__(self, following: Pointer, weights_per_turn: int, tiles: Index) -> None:
        self.start, self.offset = following.to(np.uint8), Variable(following.function.index(0))
        self.pace = (tiles + (weights_per_turn * following.dtype.itemsize - 1)) // tiles

    def advance(self) -> None:
        (self.start + self.offset.value).prefetch()
        self.offset.value += self.pace


def choose_tile(
    recipes: Recipes, dot: Dot, height: Dimension, width: Dimension, channels: int, extra: int
) -> tuple[int, int]:
    """Pixels, and vectors of channels. Each pixel also has `extra` vectors of sums that are not outputs."""
    pixels, needed = height * width, math.ceil(channels * dot.sum.itemsize / recipes.vector_bytes)
    if isinstance(pixels, int) and pixels <= 3:  # Too few to hide latency, so take more channels.
        pixels += -pixels % dot.pixels
        return pixels, min(needed, 8 // pixels // 2 * 2)
    vectors = min(needed, recipes.registers // 8)
    enough = max(8, recipes.registers // 2 // (vectors + extra))  # Eight sums barely hide a multiplier's latency.
    most = min(dot.most_pixels(recipes.registers, vectors + extra), enough) // dot.pixels * dot.pixels
    if isinstance(width, int):
        for count in range(most, min(most, 4) - 1, -dot.pixels):
            if width % count == 0:
                return count, vectors
    most = min(most, 6)  # Each pixel's pointer takes a general register.
    if isinstance(pixels, int):
        return min(range(most, min(most, 4) - 1, -dot.pixels), key=lambda count: -pixels % count), vectors
    return most, vectors


class ConvolutionKernel:
    """For a primitive that `staging` has prepared: one image, no padding, contiguous channels."""

    def __init__(self, kernel: Kernel, primitive: Contraction, dot: Dot) -> None:
        self.kernel, self.primitive, self.dot = kernel, primitive, dot
        self.stage = OutputStage(kernel, primitive, dot)
        self.lanes, vector_bytes = self.stage.lanes, kernel.recipes.vector_bytes
        self.height, self.width = primitive.output.shape[1:3]
        self.channels = len(primitive.weights)
        self._find_runs()
        self.excess = _excess(primitive.weights, dot)
        self.extra = int(self.excess.any())
        self.pixels, self.vectors = choose_tile(kernel.recipes, dot, self.height, self.width, self.channels, self.extra)
        self.within_row = isinstance(self.width, int) and self.width % self.pixels == 0
        self.full_panels, self.last_channels = divmod(self.channels, self.vectors * self.lanes)
        self.storage = dense.WeightStorage(primitive, dot, self.lanes)
        self.panel_size = self.groups * (self.vectors + self.extra) * self.storage.size
        usual = min(4 if self.pixels * self.vectors <= 8 else 2, max(TURN_BYTES // (self.vectors * vector_bytes), 1))
        self.unrolled = self.groups_per_run if self.groups_per_run < 8 else usual + -usual % dot.groups_per_load

    def _find_runs(self) -> None:
        """Split a window's inputs into contiguous runs of `run` elements, which `outer` loops step through."""
        window, view = self.primitive.window, self.primitive.input
        self.run = self.primitive.weights.shape[-1]
        steps = [stride * gap for stride, gap in zip(view.strides[1:3], window.dilations, strict=True)]
        self.outer = list(zip(window.size, steps, strict=True))
        while self.outer and (self.outer[-1][0] == 1 or self.outer[-1][1] == self.run):
            self.run *= self.outer.pop()[0]
        self.groups_per_run = math.ceil(self.run / self.dot.depth)
        self.groups = self.groups_per_run * math.prod(count for count, _ in self.outer)

    def emit(self) -> Extent:
        kernel = self.kernel
        weight_bytes = self._pack()
        width = kernel.size(self.width)
        end = kernel.end_row * width
        self.prefetcher = None
        if weight_bytes >= PREFETCHED_BYTES and self.groups > UNROLLED_GROUPS and self.pixels > 3:
            tiles = (end - kernel.first_row * width + (self.pixels - 1)) // self.pixels
            following = self.weights + kernel.end_panel * self.panel_size
            self.prefetcher = Prefetcher(following, self.panel_size // self.groups * self.unrolled, tiles)
        streams = dense.may_be_one_row(self.primitive)
        if streams:  # A row that would have a tile to itself gets a narrow one.
            is_alone = ((end - kernel.first_row) % self.pixels).equals(1)
            with kernel.when(is_alone):
                self._panels(list(self._tile(end - 1, end, self.dot.pixels)))
            end -= is_alone.cast(kernel.index_type)
        with kernel.loop(kernel.first_row * width, end, self.pixels, may_be_empty=streams) as first:
            self._panels(list(self._tile(first, end, self.pixels)))
        vectors = math.ceil(self.channels / self.lanes)
        return Extent(
            self.height,
            ceiling_divide(self.height * self.width * vectors * (self.groups + 6), 2 if self.pixels > 1 else 1),
            f"convolution {self.pixels}x{self.vectors * self.lanes}",
            grain=self.pixels // math.gcd(self.pixels, self.width) if isinstance(self.width, int) else 1,
            panels=math.ceil(vectors / self.vectors),
            weight_bytes=weight_bytes,
        )

    def _panels(self, tile: Sequence[tuple[PixelPosition, Pointer]]) -> None:
        kernel = self.kernel
        if self.full_panels:
            stop = smaller(kernel.end_panel, self.full_panels) if self.last_channels else kernel.end_panel
            alone = self.full_panels == 1 and not self.last_channels
            span = (0, 1) if alone else (kernel.first_panel, stop)
            with kernel.loop(*span, may_be_empty=bool(self.last_channels)) as panel:
                self._panel(tile, panel, self.vectors * self.lanes)
        if self.last_channels:
            with kernel.when(kernel.end_panel > self.full_panels):
                self._panel(tile, self.full_panels, self.last_channels)

    def _tile(self, first: Index, end: Index, pixels: int) -> Iterator[tuple[PixelPosition, Pointer]]:
        """The position of each pixel, and the start of its window."""
        kernel, view, window = self.kernel, self.primitive.input, self.primitive.window
        strides = [stride * step for stride, step in zip(view.strides[1:3], window.strides, strict=True)]
        corners = View(view.buffer, (1, self.height, self.width, 1), (0, *strides, 0), view.offset)
        width = kernel.size(self.width)
        row = first // width
        for number in range(pixels):
            pixel = first + number
            if number and not self.within_row:
                pixel = smaller(pixel, end - 1)
                row = pixel // width
            position = PixelPosition(kernel, {1: row, 2: pixel}, width=self.width)
            for other in self.stage.views:  # Once for the tile, and not again for each panel.
                position.address(other)
            yield position, position.address(corners)

    def _pairs(self, vectors: int) -> list[range]:
        return [range(first, min(first + 2, vectors)) for first in range(0, vectors, 2)]

    def _pack(self) -> int:
        """Lay out the constants, and return the size of the weights."""
        primitive, depth = self.primitive, self.dot.depth
        vectors = math.ceil(self.channels / self.lanes)
        panels = [range(first, min(first + self.vectors, vectors)) for first in range(0, vectors, self.vectors)]
        order = [
            (panel[0] + pair[0]) * self.lanes + lane
            for panel in panels
            for pair in self._pairs(len(panel))
            for lane in self.stage.best_order(len(pair))
        ]
        channels = np.minimum(order, self.channels - 1).reshape(vectors, self.lanes)
        self.stage.prepare(channels)

        weights = primitive.weights.reshape(self.channels, -1, self.run)
        bias = primitive.bias
        if primitive.zero_point:  # Sums wrap, so any order of terms gives the same 32 bits.
            bias = (bias - primitive.zero_point * weights.sum(axis=(1, 2), dtype=np.int64)).astype(np.int32)
        self.bias = self.kernel.table(bias[channels].astype(self.dot.sum))
        if self.extra:
            weights = np.concatenate([weights - self.excess[:, None, None], np.ones_like(weights[:1])])
            self.corrections = self.kernel.table(self.excess[channels].astype(np.int32))
        padded = np.zeros((*weights.shape[:2], self.groups_per_run * depth), self.storage.dtype)
        padded[..., : self.run] = weights
        self.outliers = None
        if isinstance(self.dot, ChainedQuadDot):
            self.outliers = dense.Outliers(self.kernel, padded[:, 0], channels, self.vectors)
        grouped = padded.reshape(len(padded), self.groups, depth)
        ones = [self.channels] * self.lanes * self.extra
        packed = [grouped[[*channels[list(panel)].ravel(), *ones]].swapaxes(0, 1).ravel() for panel in panels]
        stored = self.storage.packed(np.concatenate(packed))
        self.weights = self.kernel.table(stored)
        return stored.nbytes

    def _panel(self, tile: Sequence[tuple[PixelPosition, Pointer]], panel: Index, channels: int) -> None:
        kernel, lanes, vectors = self.kernel, self.lanes, math.ceil(channels / self.lanes)
        first_vector = panel * self.vectors
        biases = [(self.bias + (first_vector + vector) * lanes).load(lanes) for vector in range(vectors)]
        biases += [kernel.constant(0, np.int32, lanes)] * self.extra
        starts = [self.dot.rearrange([bias] * len(tile)) for bias in biases]
        sums = [[Variable(start) for start in row] for row in zip(*starts, strict=True)]
        group_size = self.storage.size
        weights = self.weights + panel * self.panel_size
        for offset, group, count in self._depth_loops():
            windows, packed = [start + offset for _, start in tile], weights + group * (len(biases) * group_size)
            if len(tile) < self.pixels:
                dense.fetch_ahead(packed, count * len(biases) * group_size)
            elif self.prefetcher:
                self.prefetcher.advance()
            for step in range(0, count, self.dot.groups_per_load):
                inputs = [start + step * self.dot.depth for start in windows]
                self._multiply(sums, inputs, packed + step * len(biases) * group_size, count - step)
        if self.outliers:
            self.outliers.add(sums, [start for _, start in tile], panel)

        spare = kernel.recipes.registers - len(tile) * vectors
        for pair in self._pairs(vectors):
            columns = []
            for vector in pair:
                column = self.dot.rearrange([row[vector].value for row in sums])
                if self.extra:
                    correction = (self.corrections + (first_vector + vector) * lanes).load(lanes)
                    inputs_sums = self.dot.rearrange([row[-1].value for row in sums])
                    column = [total + other * correction for total, other in zip(column, inputs_sums, strict=True)]
                columns.append(self.stage.scale(column, first_vector + vector, spare))
            first, count = (first_vector + pair[0]) * lanes, min(len(pair) * lanes, channels - pair[0] * lanes)
            order, positions = self.stage.best_order(len(pair)), [position for position, _ in tile]
            if self._pairs_pixels():
                columns, positions = [columns[0][::2], columns[0][1::2]], positions[::2]
                order, count = [*order, *(lanes + lane for lane in order)], 2 * lanes
            for position, scaled in zip(positions, zip(*columns, strict=True), strict=True):
                self.stage.store(scaled, order, position.at_channels(first, count))

    def _pairs_pixels(self) -> bool:
        """Narrowing takes two vectors at once, so where a pixel has only one it goes with its neighbour's."""
        even = self.pixels % 2 == 0 and self.within_row
        return self.channels == self.lanes and even and bool(self.stage.requantizer) and self.stage.joins_pixels

    def _depth_loops(self) -> Iterator[tuple[Index, Index, int]]:
        """Stretches of the depth: an offset in the window, the number of its first group, and how many it has."""
        kernel, per_run, unrolled = self.kernel, self.groups_per_run, self.unrolled
        if self.groups <= UNROLLED_GROUPS:
            for number, taps in enumerate(np.ndindex(*(count for count, _ in self.outer))):
                steps = (tap * kernel.size(step) for tap, (_, step) in zip(taps, self.outer, strict=True))
                yield sum(steps), number * per_run, per_run
            return
        with contextlib.ExitStack() as loops:
            offset: Index = 0
            run: Index = 0
            for count, step in self.outer:
                tap = loops.enter_context(kernel.loop(0, count))
                offset, run = offset + tap * kernel.size(step), run * count + tap
            for group, count in kernel.stretches(per_run, unrolled):
                yield offset + group * self.dot.depth, run * per_run + group, count

    def _multiply(
        self, sums: Sequence[Sequence[Variable]], inputs: Sequence[Pointer], packed: Pointer, left: int
    ) -> None:
        """As many of the groups that are left as the dot product takes at once, for the whole tile."""

        def weights(group: int, vector: int) -> Value:
            return self.storage.load(packed + (group * len(sums[0]) + vector) * self.storage.size)

        self.dot.multiply(sums, inputs, min(left, self.dot.groups_per_load), weights)


def _excess(weights: Array, dot: Dot) -> Array:
    """What must be taken from each channel's weights for them to fit the dot product's type.

    Only 8-bit dot products need any, for weights with a zero point. The kernel then also sums each pixel's
    inputs, by a column of ones, and adds that sum times the excess.
    """
    if dot.weight != np.int8:
        return np.zeros(len(weights), np.int16)
    return np.maximum(weights.max(axis=(1, 2, 3)) - 127, 0) + np.minimum(weights.min(axis=(1, 2, 3)) + 128, 0)
