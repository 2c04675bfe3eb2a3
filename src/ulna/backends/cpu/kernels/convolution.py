"""The kernel of `Convolution`: a register tile of pixels by a panel of output channels.

The image's size, the number of panels and the depth are arguments. Only what is left of the depth after the inner
loop's whole turns, and a last panel that is narrower, are written out in the code.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ulna.backends.cpu.ir import Index, Pointer, Value, Variable
from ulna.backends.cpu.kernels import dense
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.output_stage import OutputStage
from ulna.backends.cpu.kernels.panels import Panels, Sums, arranged, choose_tile
from ulna.backends.cpu.kernels.pixels import Grid, Pixel, RowWalk, Walk
from ulna.backends.cpu.recipes.portable import Dot, byte_excess
from ulna.backends.cpu.recipes.x86 import ChainedQuadDot
from ulna.graph.dimensions import ceiling_divide
from ulna.lowering.primitives import Contraction
from ulna.lowering.views import Role, View
from ulna.records import Array

PREFETCHED_DEPTH = 96
"""A layer with fewer weights for each channel has too few for waiting on them to matter."""
TURN_BYTES = 512
"""The most weights for one turn of the inner loop. Zen 5 streams a third slower for loads with a longer stride."""
LIGHT_PIXEL = 160
"""In steps on a vector. For a pixel of no more than this, keeping its addresses on the stack would show."""
UNROLLED_GROUPS = 7
"""A run of at most this many groups has no loop."""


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


class ConvolutionKernel:
    """For a primitive that `staging` has prepared: one image, no padding, contiguous channels."""

    def __init__(self, kernel: Kernel, primitive: Contraction, dot: Dot) -> None:
        self.kernel, self.primitive, self.dot = kernel, primitive, dot
        self.stage = OutputStage(kernel, primitive, dot)
        self.height, self.width = primitive.output.shape[1:3]
        self.pixels, vectors = choose_tile(kernel.recipes, dot, self.height * self.width, len(primitive.weights))
        self.panels = Panels(kernel, self.stage, primitive, dot, vectors)
        usual = min(4 if self.pixels * vectors <= 8 else 2, TURN_BYTES // (vectors * kernel.recipes.vector_bytes) or 1)
        self.turn = usual + -usual % dot.groups_per_load
        """The groups in one turn of the inner loop."""
        self._find_runs()
        view, window = primitive.input, primitive.window
        strides = [stride * step for stride, step in zip(view.strides[1:3], window.strides, strict=True)]
        self.corners = View(view.buffer, (1, self.height, self.width, 1), (0, *strides, 0), view.offset)
        """The start of each pixel's window."""

    def _find_runs(self) -> None:
        """Split a window's inputs into contiguous runs of `run` elements, which `outer` loops step through."""
        kernel, window, view = self.kernel, self.primitive.window, self.primitive.input
        self.run = self.primitive.weights.shape[-1]
        steps = [stride * gap for stride, gap in zip(view.strides[1:3], window.dilations, strict=True)]
        outer = [(count, step) for count, step in zip(window.size, steps, strict=True) if count > 1]
        while outer and outer[-1][1] == self.run:
            self.run *= outer.pop()[0]
        self.runs = math.prod(count for count, _ in outer)
        self.outer = [(kernel.passed(count), kernel.passed(step)) for count, step in outer]
        per_run = math.ceil(self.run / self.dot.depth)
        self.groups = per_run * self.runs
        self.rest = per_run if per_run <= UNROLLED_GROUPS else per_run % self.turn
        """The groups of a run that follow the inner loop."""
        self.looped = kernel.passed((per_run - self.rest) * self.dot.depth) if per_run > self.rest else 0
        """The elements of a run that it covers."""

    def emit(self) -> Extent:
        kernel, panels = self.kernel, self.panels
        weight_bytes = self._pack()
        walk = self._walk()
        self.panel_size = kernel.passed(self.groups * panels.vectors * panels.storage.size)
        self.prefetcher = None
        if self.looped and self.run * self.runs >= PREFETCHED_DEPTH and self.pixels > 3:
            following = self.weights + kernel.end_panel * self.panel_size
            tiles = (walk.count + (self.pixels - 1)) // self.pixels
            self.prefetcher = Prefetcher(following, self.turn * panels.vectors * panels.storage.size, tiles)
        for count, pixel in walk.tiles():
            totals = self._input_totals(count, pixel) if self.excess.any() else None
            for panel, channels in panels.loops():
                self._panel(count, pixel, panel, channels, totals)
        work = self.height * self.width * len(panels.channels) * (self.groups + 6)
        return Extent(
            self.height,
            ceiling_divide(work, 2 if self.pixels > 1 else 1),
            f"convolution {self.pixels}x{panels.width}",
            grain=self.pixels // math.gcd(self.pixels, self.width) if isinstance(self.width, int) else 1,
            panels=panels.count,
            weight_bytes=weight_bytes,
        )

    def _walk(self) -> Walk | RowWalk:
        """Also settles the tile's height."""
        views, sizes = [self.corners, *self.stage.views], [self.pixels]
        is_light = len(self.panels.channels) * (self.groups + 8) <= LIGHT_PIXEL
        if isinstance(self.width, int) and (is_light or self.kernel.recipes.prefers_rows):
            for count in range(self.pixels, 3, -self.dot.pixels):
                if self.width % count == 0:
                    self.pixels = count
                    return RowWalk(self.kernel, self.width, Grid(self.kernel, passes_pixels=not is_light), views, count)
        if self.width == 1 and not isinstance(self.height, int):  # A dense layer whose open rows may be very few.
            sizes += [size for size in (4, self.dot.pixels) if size < self.pixels]
        return Walk(self.kernel, self.width, views, sizes)

    def _pack(self) -> int:
        """Lay out the constants, and return the size of the weights."""
        kernel, primitive, dot, channels = self.kernel, self.primitive, self.dot, self.panels.channels
        weights, bias = primitive.weights, primitive.bias
        if primitive.zero_point:  # Sums wrap, so any order of terms gives the same 32 bits.
            bias = (bias - primitive.zero_point * weights.sum(axis=(1, 2, 3), dtype=np.int64)).astype(np.int32)
        self.bias = kernel.table(bias[channels].astype(dot.sum))
        self.outliers = None
        if isinstance(dot, ChainedQuadDot):
            self.outliers = dense.Outliers(kernel, weights[:, 0, 0], channels, self.panels.vectors)
            weights = self.outliers.rest[:, None, None]
        self.excess = byte_excess(weights) if dot.weight == np.int8 else np.zeros(len(weights), np.int16)
        if exceeds := self.excess.any():
            self.corrections = kernel.table(self.excess[channels].astype(np.int32))
            firsts = np.arange(0, len(weights), self.panels.width)
            self.needs_correction = kernel.table(np.logical_or.reduceat(self.excess != 0, firsts).astype(np.uint8))
            ones = np.ones((1, 1, self.panels.lanes, self.runs, self.run), dot.weight)
            self.ones = kernel.table(arranged(dot, ones).ravel())

        def weights_of(some: Array) -> Array:
            return weights[some] - self.excess[some, None, None, None] if exceeds else weights[some]

        packed = self.panels.pack(weights_of, self.runs, self.run)
        self.weights = kernel.table(packed)
        return packed.nbytes

    def _input_totals(self, count: int, pixel: Callable[[Index], Pixel]) -> Pointer:
        """A vector for each pixel, with the sum of its inputs in every lane. Times the excess, a channel lacks that."""
        kernel, lanes = self.kernel, self.panels.lanes
        sums = [[Variable(kernel.constant(0, np.int32, lanes))] for _ in range(count)]
        self._accumulate(sums, pixel, self.ones, None)
        totals = kernel.stack(np.int32, count * lanes)
        for number, total in enumerate(self.dot.rearrange([row[0].value for row in sums])):
            (totals + number * lanes).store(total)
        return totals

    def _panel(
        self, count: int, pixel: Callable[[Index], Pixel], panel: Index, channels: int, totals: Pointer | None
    ) -> None:
        lanes = self.panels.lanes
        firsts = [panel * self.panels.width + first for first in range(0, channels, lanes)]
        starts = [list(self.dot.starting_sums(self.bias + first, lanes, count)) for first in firsts]
        sums = [[Variable(start) for start in row] for row in zip(*starts, strict=True)]
        self._accumulate(sums, pixel, self.weights + panel * self.panel_size, self.prefetcher)
        if self.outliers:
            self.outliers.add(sums, [pixel(number).start(self.corners) for number in range(count)], panel)
        columns = [self.dot.rearrange([total.value for total in column]) for column in zip(*sums, strict=True)]
        if totals:
            columns = self._corrected(columns, totals, panel, firsts)
        self.panels.store(columns, pixel, panel, channels)

    def _corrected(
        self, columns: Sequence[Sequence[Value]], totals: Pointer, panel: Index, firsts: Sequence[Index]
    ) -> list[list[Value]]:
        """Few channels have an excess, so most panels skip this."""
        lanes, held = self.panels.lanes, [[Variable(total) for total in column] for column in columns]
        with self.kernel.when((self.needs_correction + panel).load().differs(0)):
            corrections = [(self.corrections + first).load(lanes) for first in firsts]
            for number, row in enumerate(zip(*held, strict=True)):
                inputs = (totals + number * lanes).load(lanes, once=True)
                for total, correction in zip(row, corrections, strict=True):
                    total.value += inputs * correction
        return [[total.value for total in column] for column in held]

    def _accumulate(
        self, sums: Sums, pixel: Callable[[Index], Pixel], weights: Pointer, prefetcher: Prefetcher | None
    ) -> None:
        """The loops over a window."""
        corners = [pixel(number).start(self.corners) for number in range(len(sums))]
        group_size, used = len(sums[0]) * self.panels.storage.size, Variable(self.kernel.index(0))
        slack = self.corners.buffer.role is Role.TEMPORARY
        for starts, groups in self._stretches(corners):
            if len(sums) == self.dot.pixels and dense.may_be_one_row(self.primitive):
                if self.dot.weight != np.float32:  # Floats run far enough ahead, and prefetching slows them.
                    dense.fetch_ahead(weights + used.value, groups * group_size)
            elif prefetcher:
                prefetcher.advance()
            self.panels.multiply(sums, starts, weights + used.value, groups, slack=slack)
            used.value += groups * group_size

    def _stretches(self, corners: Sequence[Pointer]) -> Iterator[tuple[list[Pointer], int]]:
        """Of the depth: where each pixel's inputs start, and how many groups they are."""
        kernel = self.kernel
        with contextlib.ExitStack() as loops:
            run = sum(loops.enter_context(kernel.loop(0, count)) * step for count, step in self.outer)
            starts = [corner + run for corner in corners]
            if self.looped:
                with kernel.loop(0, self.looped, self.turn * self.dot.depth) as offset:
                    yield [start + offset for start in starts], self.turn
            if self.rest:
                yield [start + self.looped for start in starts], self.rest
