"""The kernels of `BlockProduct` and `RoundRuns`.

One row is bound by memory: its weights are streamed, and unpacked in registers. Many rows are bound by arithmetic:
a chunk of a panel is unpacked once, onto the stack, and every tile of rows reads it from the level 1 cache.
If the number of rows is open, the kernel has both forms.
"""

from __future__ import annotations

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from ulna.backends.cpu.ir import INT32, Index, Pointer, Value, Variable, smaller
from ulna.backends.cpu.kernels.dense import LINE_BYTES, PREFETCH_BYTES, fetch_ahead
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.backends.cpu.recipes.blocks import look_up_level, run_dot
from ulna.backends.cpu.recipes.portable import Weights
from ulna.graph.dimensions import ceiling_divide
from ulna.graph.types import DType
from ulna.lowering.block_product import PANEL, USUAL_ZERO_POINT, BlockProduct, RoundRuns
from ulna.lowering.views import View
from ulna.ops.blocks import LEAST_REACH

BAND_ROWS = 96
"""How many rows meet a chunk once it is unpacked. A multiple of every tile's height."""
CHUNK_BYTES = 18 << 10
"""The most unpacked weights. A tile's inputs and totals need the rest of the level 1 cache."""
STREAMED_ROWS = 2
"""At most this many rows are taken one at a time, from the packed weights."""
PREFETCH_ROWS = 24
"""The next chunk has been fetched by the time that this many rows have met the present one."""
MEMORY_BYTES_PER_CYCLE = 6
_ROUNDER = 1.5 * 2**23
"""Adding this leaves the nearest whole number in a float32's low bits."""


def emit_round_runs(kernel: Kernel, primitive: RoundRuns) -> Extent:
    rows, runs, words = primitive.output.shape
    run = 4 * (int(words) - 2)
    order = np.arange(run).reshape(-1, 4, 2).swapaxes(1, 2).ravel() if primitive.for_nibbles else range(run)
    with kernel.loop(kernel.first_row, kernel.end_row) as row, kernel.loop(0, kernel.size(runs)) as number:
        values = Position(kernel, {0: row, 1: number * run}).address(primitive.input).load(run)
        # Magnitudes are in the order of their bits, with NaN last, so a NaN reaches the scale.
        largest = kernel.call(f"llvm.vector.reduce.smax.v{run}i32", INT32, 1, values.bitcast(INT32) & 0x7FFFFFFF)
        reach = largest.maximum(int(np.float32(LEAST_REACH).view(np.int32))).bitcast(np.float32)
        shifted = values * (kernel.constant(127, np.float32) / reach) + _ROUNDER
        codes = shifted.bitcast(INT32) - int(np.float32(_ROUNDER).view(np.int32))
        total = kernel.call(f"llvm.vector.reduce.add.v{run}i32", INT32, 1, codes)
        scale, record = reach / 127.0, Position(kernel, {0: row, 1: number}).address(primitive.output)
        record.store(codes.cast(np.int8).shuffle(list(order)))
        (record + run // 4).store(scale)
        (record + (run // 4 + 1)).store((total * -USUAL_ZERO_POINT).cast(np.float32) * scale)
    return Extent(rows, rows * runs * 24, "round to int8")


def emit_block_product(kernel: Kernel, primitive: BlockProduct) -> Extent:
    if primitive.rounded:
        return _RoundedProduct(kernel, primitive, primitive.rounded).emit()
    with kernel.recipes.flushing_subnormals(kernel):
        return _FloatProduct(kernel, primitive).emit()


class _Product(ABC):
    """The loop nest. The depth is counted in runs, each of which lies within one block."""

    def __init__(
        self, kernel: Kernel, primitive: BlockProduct, inputs: View, unpacked: DType, tile: tuple[int, int]
    ) -> None:
        self.kernel, self.primitive, self.inputs, self.blocks = kernel, primitive, inputs, primitive.blocks
        self.lanes, (self.height, self.vectors) = kernel.recipes.lanes, tile
        self.run = self.blocks.run if self.blocks.bits < 32 else 8  # Keeps the prefetches of a run few.
        self.words_per_run = self.run * self.blocks.bits // 32
        self.runs = math.ceil(self.blocks.depth / self.run)
        chunks = math.ceil(self.runs * self.run * PANEL * unpacked.itemsize / CHUNK_BYTES)
        self.chunk = math.ceil(self.runs / chunks)
        self.unpacked = kernel.stack(unpacked, self.chunk * self.run * PANEL)
        """[parts of the panel, depth of the chunk, ...], so that a tile reads its part in order."""
        self.totals = kernel.stack(np.float32, BAND_ROWS * PANEL)
        self.ahead = Variable(kernel.index(0))
        """How many bytes of the codes after the chunk have been fetched."""

    @abstractmethod
    def stream(self, panel: Index, number: Index, inputs: Pointer, totals: Pointer) -> None:
        """Add one run's products to the totals of one row."""

    @abstractmethod
    def unpack(self, panel: Index, number: Index, first: Index, unpacked: Pointer) -> None:
        """Store one run of the weights of a tile's outputs, which start at `first` in the panel."""

    @abstractmethod
    def multiply(
        self, panel: Index, chunk: tuple[Index, Index], first: Index, inputs: Sequence[Pointer], totals: Pointer
    ) -> None:
        """Add a chunk's products to the totals of a tile."""

    @property
    @abstractmethod
    def products_per_cycle(self) -> int: ...

    def emit(self) -> Extent:
        kernel, primitive, (rows, outputs) = self.kernel, self.primitive, self.primitive.output.shape
        if not isinstance(rows, int):
            with kernel.when(kernel.index(kernel.size(rows)) <= STREAMED_ROWS):
                self._stream_all()
            with kernel.when(kernel.index(kernel.size(rows)) > STREAMED_ROWS):
                self._tile_all()
        elif rows <= STREAMED_ROWS:
            self._stream_all()
        else:
            self._tile_all()
        views = filter(None, (primitive.words, primitive.scales, primitive.zero_points))
        weight_bytes = sum(int(view.buffer.size) * view.dtype.itemsize for view in views)
        arithmetic = ceiling_divide(rows * outputs * self.blocks.depth, self.products_per_cycle)
        return Extent(
            rows,
            arithmetic + weight_bytes // MEMORY_BYTES_PER_CYCLE,
            f"{self.blocks.bits}-bit product {self.height}x{self.vectors * self.lanes}",
            grain=self.height,
            panels=int(primitive.words.shape[0]),
            weight_bytes=weight_bytes,
            streamed_rows=STREAMED_ROWS,
        )

    def _stream_all(self) -> None:
        """The panels form stretches, which are read side by side: a core gets up to half as much again from memory so.

        Codes that need unpacking keep the core from running far ahead, so those are also prefetched.
        """
        kernel, first_panel, end_panel = self.kernel, self.kernel.first_panel, self.kernel.end_panel
        is_packed = self.blocks.bits < 32
        streams = 2 if is_packed else 4
        stretch = (end_panel - first_panel + (streams - 1)) // streams

        @contextlib.contextmanager
        def abreast(leader: Index) -> Iterator[tuple[Index, Index, Pointer]]:
            with (
                kernel.loop(0, streams) as stream,
                kernel.when((panel := stretch * stream + leader) < end_panel),
                kernel.loop(kernel.first_row, kernel.end_row) as row,
            ):
                yield panel, row, self.totals + (row * streams + stream) * PANEL

        with kernel.loop(first_panel, first_panel + stretch) as leader:
            with abreast(leader) as (_, _, totals):
                totals.store(kernel.constant(0, np.float32, PANEL))
            with kernel.loop(0, self.runs) as number, abreast(leader) as (panel, row, totals):
                if is_packed:
                    self._fetch_ahead(panel, number)
                self.stream(panel, number, self._row(row), totals)
            with abreast(leader) as (panel, row, totals):
                self._finish(row, panel, totals)

    def _tile_all(self) -> None:
        kernel = self.kernel
        with (
            kernel.loop(kernel.first_row, kernel.end_row, BAND_ROWS) as band,
            kernel.loop(kernel.first_panel, kernel.end_panel) as panel,
            kernel.loop(0, self.runs, self.chunk) as start,
        ):
            self._band(band, kernel.end_row.minimum(band + BAND_ROWS), panel, start)

    def _band(self, band: Index, end: Value, panel: Index, start: Index) -> None:
        """One chunk of one panel, for a band of rows."""
        kernel, width = self.kernel, self.vectors * self.lanes
        chunk = start, smaller(start + self.chunk, self.runs)
        self.ahead.value = kernel.index(0)
        with kernel.loop(*chunk) as number:
            self._fetch_parameters(panel, number, self.chunk)
            with kernel.loop(0, PANEL, width) as first:
                self.unpack(panel, number, first, self.unpacked_at(first, number - start))
        with kernel.loop(band, end, self.height) as top:
            bottom, totals = end.minimum(top + self.height), self.totals + (top - band) * PANEL
            with kernel.when(kernel.index(start).equals(0)), kernel.loop(0, self.height * PANEL, PANEL) as at:
                (totals + at).store(kernel.constant(0, np.float32, PANEL))
            # A tile past the end repeats the last row.
            inputs = [self._row(smaller(top + row, end - 1)) for row in range(self.height)]
            with kernel.loop(0, PANEL, width) as first:
                self.multiply(panel, chunk, first, inputs, totals + first)
            with kernel.when(kernel.index(chunk[1]).equals(self.runs)), kernel.loop(top, bottom) as row:
                self._finish(row, panel, totals + (row - top) * PANEL)

    def _row(self, row: Index) -> Pointer:
        return Position(self.kernel, {0: row}).address(self.inputs)

    def _finish(self, row: Index, panel: Index, totals: Pointer) -> None:
        kernel, output = self.kernel, self.primitive.output
        whole, rest = divmod(int(output.shape[1]), PANEL)
        for count, applies in ((whole and PANEL, kernel.index(panel) < whole), (rest, kernel.index(panel) >= whole)):
            with kernel.when(applies) if whole and rest else contextlib.nullcontext():
                for first, lanes in kernel.stretches(count, min(2 * self.lanes, 16)):
                    position = Position(kernel, {0: row, 1: panel * PANEL + first}, 1, lanes)
                    position.store(output, Renderer(position, (totals + first).load(lanes))(self.primitive.expression))

    def unpacked_at(self, first: Index, number: Index) -> Pointer:
        """Of a run of the chunk, for the tile whose outputs start at `first`."""
        return self.unpacked + first * (self.chunk * self.run) + number * (self.run * self.vectors * self.lanes)

    def words(self, panel: Index, number: Index) -> Pointer:
        return Position(self.kernel, {0: panel, 1: number * self.words_per_run}).address(self.primitive.words)

    def parameters(self, view: View, panel: Index, number: Index) -> Pointer:
        """The scales or the zero points of a run."""
        return Position(self.kernel, {0: panel, 1: number // (self.blocks.size // self.run)}).address(view)

    def floats(self, parameters: Pointer) -> Value:
        stored = parameters.load(self.lanes)
        return self.kernel.recipes.widen_half(stored) if stored.dtype == np.float16 else stored.cast(np.float32)

    def _fetch_ahead(self, panel: Index, number: Index) -> None:
        words, run_bytes = self.words(panel, number).to(np.uint8), 4 * self.words_per_run * PANEL
        fetch_ahead(words, run_bytes)
        self._fetch_parameters(panel, number, PREFETCH_BYTES // run_bytes + 2)

    def _fetch_parameters(self, panel: Index, number: Index, blocks_ahead: int) -> None:
        for view in filter(None, (self.primitive.scales, self.primitive.zero_points)):
            for line in range(0, PANEL, LINE_BYTES // view.dtype.itemsize):
                (self.parameters(view, panel, number) + (blocks_ahead * PANEL + line)).prefetch()

    def fetch_next_chunk(self, following: Pointer) -> None:
        """For each run of a tile: a little of the codes, or else unpacking would wait for all of them."""
        visits = PREFETCH_ROWS // self.height * PANEL // (self.vectors * self.lanes)
        pace = math.ceil(4 * self.words_per_run * PANEL / visits)
        for line in range(0, pace, LINE_BYTES):
            (following.to(np.uint8) + self.ahead.value + line).prefetch()
        self.ahead.value += pace


class _RoundedProduct(_Product):
    """Byte products give a run's sums, which one multiplication by each scale adds to float totals.

    The codes keep their zero point. The correction for it comes with the inputs, and for the usual one it is
    the addend of a multiplication that is needed anyway.
    """

    def __init__(self, kernel: Kernel, primitive: BlockProduct, rounded: View) -> None:
        self.dot = run_dot(kernel.recipes, primitive.blocks.bits)
        super().__init__(kernel, primitive, rounded, np.dtype(np.int8), self.dot.tile)
        self.groups = self.run // 4
        self.removed = 128 if self.blocks.bits == 8 and self.dot.centers_bytes else 0
        """From every code, as it is unpacked."""

    @property
    def products_per_cycle(self) -> int:
        return 6 * self.lanes

    def _packed(self, words: Pointer) -> Weights:
        """Unpacks vectors of a run's codes."""

        @functools.cache
        def packed(word: int, vector: int) -> Value:
            return (words + (word * PANEL + vector * self.lanes)).load(self.lanes, once=True).bitcast(np.uint8)

        def codes(group: int, vector: int) -> Value:
            if self.blocks.bits == 8:
                return (packed(group, vector) ^ self.removed).cast(np.int8)
            both = packed(group // 2, vector)
            return (both >> 4 if group % 2 else both & 15).cast(np.int8)

        return codes

    def stream(self, panel: Index, number: Index, inputs: Pointer, totals: Pointer) -> None:
        vectors = min(self.dot.streamed_vectors, PANEL // self.lanes)
        record = inputs + number * (self.groups + 2)
        for first in range(0, PANEL, vectors * self.lanes):
            codes = self._packed(self.words(panel, number) + first)
            self._add(
                self.dot.sums([record], self.groups, vectors, codes), [record], panel, number, first, totals + first
            )

    def _unpacked_vector(self, unpacked: Pointer, group: int, vector: int) -> Pointer:
        return unpacked + (group * self.vectors + vector) * 4 * self.lanes

    def unpack(self, panel: Index, number: Index, first: Index, unpacked: Pointer) -> None:
        packed = self._packed(self.words(panel, number) + first)
        for group in range(0, self.groups, 2):
            for vector in range(self.vectors):
                pair = self.dot.arranged(packed(group, vector), packed(group + 1, vector))
                for side, codes in enumerate(pair):
                    self._unpacked_vector(unpacked, group + side, vector).store(codes)

    def multiply(
        self, panel: Index, chunk: tuple[Index, Index], first: Index, inputs: Sequence[Pointer], totals: Pointer
    ) -> None:
        following = self.words(panel, chunk[1])
        with self.kernel.loop(*chunk) as number:
            self.fetch_next_chunk(following)
            records = [row + number * (self.groups + 2) for row in inputs]
            unpacked = self.unpacked_at(first, number - chunk[0])

            def codes(group: int, vector: int) -> Value:
                return self._unpacked_vector(unpacked, group, vector).load(4 * self.lanes, once=True)

            self._add(self.dot.sums(records, self.groups, self.vectors, codes), records, panel, number, first, totals)

    def _add(
        self,
        sums: Sequence[Sequence[Value]],
        records: Sequence[Pointer],
        panel: Index,
        number: Index,
        first: Index,
        totals: Pointer,
    ) -> None:
        primitive, starts = self.primitive, range(0, len(sums[0]) * self.lanes, self.lanes)
        scales = [self.floats(self.parameters(primitive.scales, panel, number) + first + at) for at in starts]
        shares: Sequence[Value | float] = [(self.blocks.middle - self.removed) / USUAL_ZERO_POINT] * len(starts)
        if primitive.zero_points:
            zero_points = self.parameters(primitive.zero_points, panel, number) + first
            shares = [(self.floats(zero_points + at) - float(self.removed)) * (1 / USUAL_ZERO_POINT) for at in starts]
        for row, record in enumerate(records):
            step, correction = ((record.to(np.float32) + (self.groups + word)).load() for word in range(2))
            for at, whole, scale, share in zip(starts, sums[row], scales, shares, strict=True):
                real, total = whole.cast(np.float32), totals + (row * PANEL + at)
                if share == 0:
                    real *= step
                else:
                    real = real.intrinsic("fmuladd", step, correction if share == 1 else correction * share)
                total.store(real.intrinsic("fmuladd", scale, total.load(self.lanes)))


class _FloatProduct(_Product):
    """The weights become float32."""

    def __init__(self, kernel: Kernel, primitive: BlockProduct) -> None:
        recipes = kernel.recipes
        self.dot = recipes.dot(np.dtype(np.float32))
        vectors = min(recipes.registers // 8, PANEL // recipes.lanes)
        height = 6 if self.dot.most_pixels(recipes.registers, vectors) >= 6 else 4
        super().__init__(kernel, primitive, primitive.input, np.dtype(np.float32), (height, vectors))
        self.per_word = 32 // self.blocks.bits

    @property
    def products_per_cycle(self) -> int:
        return 2 * self.lanes

    def _numbers(self, panel: Index, number: Index, word: Index, first: Index) -> Iterator[Value]:
        """For each code of a word, a vector of the weights before they are scaled."""
        kernel, bits, zero_points = self.kernel, self.blocks.bits, self.primitive.zero_points
        words = (self.words(panel, number) + word * PANEL + first).load(self.lanes)
        places = range(0, 32, bits)
        if bits == 32:
            return iter([words.bitcast(np.float32)])
        if not zero_points and not self.blocks.levels:  # With its top bit flipped, a code is a signed number.
            signed = (words ^ sum(self.blocks.middle << place for place in places)).cast(INT32)
            return ((signed << 32 - bits - place >> 32 - bits).cast(np.float32) for place in places)
        codes = ((words >> place & (1 << bits) - 1).cast(INT32) for place in places)
        if zero_points:
            origins = self.floats(self.parameters(zero_points, panel, number) + first)
            return (code.cast(np.float32) - origins for code in codes)
        return (look_up_level(kernel.recipes, self._levels, code) for code in codes)

    @functools.cached_property
    def _levels(self) -> Pointer:
        return self.kernel.table(np.array(self.blocks.levels, np.float32))

    def stream(self, panel: Index, number: Index, inputs: Pointer, totals: Pointer) -> None:
        kernel, starts = self.kernel, range(0, min(4 * self.lanes, PANEL), self.lanes)
        with kernel.loop(0, PANEL, starts.stop) as first:
            sums = [Variable(kernel.constant(0, np.float32, self.lanes)) for _ in starts]
            with kernel.loop(0, self.words_per_run) as word:
                factors = inputs + number * self.run + word * self.per_word
                columns = [self._numbers(panel, number, word, first + at) for at in starts]
                for place, weights in enumerate(zip(*columns, strict=True)):
                    factor = (factors + place).load()
                    for total, weight in zip(sums, weights, strict=True):
                        total.value = weight.intrinsic("fmuladd", factor, total.value)
            for at, total in zip(starts, sums, strict=True):
                scale = self.floats(self.parameters(self.primitive.scales, panel, number) + first + at)
                stored = totals + first + at
                stored.store(total.value.intrinsic("fmuladd", scale, stored.load(self.lanes)))

    def unpack(self, panel: Index, number: Index, first: Index, unpacked: Pointer) -> None:
        kernel, width = self.kernel, self.vectors * self.lanes
        with kernel.loop(0, width, self.lanes) as at:
            scale = self.floats(self.parameters(self.primitive.scales, panel, number) + first + at)
            with kernel.loop(0, self.words_per_run) as word:
                for place, weights in enumerate(self._numbers(panel, number, word, first + at)):
                    (unpacked + at + word * (self.per_word * width) + place * width).store(weights * scale)

    def multiply(
        self, panel: Index, chunk: tuple[Index, Index], first: Index, inputs: Sequence[Pointer], totals: Pointer
    ) -> None:
        kernel, width, following = self.kernel, self.vectors * self.lanes, self.words(panel, chunk[1])
        places = [[totals + (row * PANEL + at) for at in range(0, width, self.lanes)] for row in range(self.height)]
        sums = [[Variable(place.load(self.lanes)) for place in row] for row in places]
        with kernel.loop(*chunk) as number:
            self.fetch_next_chunk(following)
            unpacked = self.unpacked_at(first, number - chunk[0])
            with kernel.loop(0, self.run, 4) as start:
                for step in range(0, 4, self.dot.groups_per_load):
                    weights = functools.partial(self._weights, unpacked + start * width + step * width)
                    along = number * self.run + start
                    self.dot.multiply(sums, [row + along + step for row in inputs], self.dot.groups_per_load, weights)
        for row, own in zip(places, sums, strict=True):
            for place, total in zip(row, own, strict=True):
                place.store(total.value)

    def _weights(self, unpacked: Pointer, group: int, vector: int) -> Value:
        return (unpacked + (group * self.vectors + vector) * self.lanes).load(self.lanes)
