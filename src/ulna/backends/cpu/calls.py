"""Describing a chain to the interpreter: how threads divide it, its bands, and each kernel's arguments.

The choices were made for the usual sizes. What depends on the real ones is arithmetic on registers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ulna.backends.cpu import chains
from ulna.backends.cpu.arena import ArenaPlanner
from ulna.backends.cpu.assembler import Assembler, Number, at_least, ceiling, choose, least, most
from ulna.backends.cpu.chains import Chain
from ulna.backends.cpu.kernels.kernel import Location
from ulna.backends.cpu.machine.encoding import READ_BAND, SLACK_BYTES, WRITTEN_BAND, Axis, Opcode
from ulna.backends.cpu.sizes import SizeRegisters
from ulna.backends.cpu.steps import IMAGE, Constant, Feed, Step
from ulna.graph import Dimension
from ulna.graph.dimensions import substitute
from ulna.lowering.views import Buffer
from ulna.runtime.abi import ALIGNMENT, MOST_TASKS_PER_THREAD, Job

FEW_ROWS = 4
"""Grains for each thread. With fewer, threads do better to divide the output channels."""


@dataclass
class CallWriter:
    assembler: Assembler
    size: SizeRegisters
    arena: ArenaPlanner
    threads: Number
    cache_bytes: int
    is_short: bool
    """Whether the whole run is too short to share, at the usual sizes."""
    addresses: Mapping[Buffer, Number]
    """Of the buffers that are not in the arena."""
    is_shared: bool = False
    """Whether any chain so far may have several tasks."""

    def run(self, chain: Chain) -> None:
        assembler, last = self.assembler, chain.steps[-1]
        feeds = [step.reads for step in chain.steps[1:] if step.reads]
        band = self._band(feeds, last)
        *starts, scratch_bytes = self._band_starts(chain, band)
        scratch, fixed = self.arena.planned_bytes, self.arena.fixed_size(scratch_bytes)
        if fixed is None:
            scratch = assembler.new()
            assembler.emit(Opcode.ALLOCATE, scratch.number, scratch_bytes * self.threads)
        else:
            self.arena.scratch_bytes = max(self.arena.scratch_bytes, fixed)
        tasks, *division = self._division(chain)
        self.is_shared |= tasks != 1
        fields = (tasks, *division, self.size(last.images), band, last.extent.grain, scratch, scratch_bytes)
        words = [len(chain.steps), *map(assembler.number, fields), *[0] * len(chain.steps)]
        for position, step in enumerate(chain.steps):
            words[1 + len(fields) + position] = len(words)
            bands = {step.reads.buffer: READ_BAND} if position and step.reads else {}
            if position < len(starts) and step.writes:
                bands[step.writes.buffer] = WRITTEN_BAND
            words += self._link(step, bands, starts[position] if position < len(starts) else None)
        assembler.emit(Opcode.RUN, assembler.record(words))
        if fixed is None:
            assembler.emit(Opcode.FREE, 0, scratch)

    def _division(self, chain: Chain) -> tuple[Number, Number, Number]:
        """The number of tasks, the axis that they divide, and the grain in which they do."""
        size, threads, last = self.size, self.threads, chain.steps[-1]
        images, rows, panels = size(last.images), size(last.extent.rows), last.extent.panels
        is_known = isinstance(images, int) and isinstance(last.extent.cycles, int) and isinstance(rows, int)
        if threads == 1 or (is_known and (chain.axis is None or self.is_short)):
            return 1, Axis.ROWS, 1
        row_grain = choose(at_least(rows, 16 * last.extent.grain), last.extent.grain, 1)
        axis: Number = Axis.ROWS if chain.axis is None else chain.axis
        rounds: Number = chain.rounds
        if not is_known:
            cycles = images * sum(size(step.extent.cycles) for step in chain.steps)
            worthwhile = chains.PHASE_CYCLES * (chains.PHASES_TO_START if self.is_short else 2)
            rounds = least(most(cycles // (threads * chains.TASK_CYCLES), 1), MOST_TASKS_PER_THREAD)
            rounds *= at_least(cycles, worthwhile)
            axis = self._axis(chain, images, rows)
        by_images, by_panels = 1 - at_least(axis, Axis.ROWS), at_least(axis, Axis.PANELS)
        grain = choose(by_images + by_panels, 1, row_grain)
        parts = choose(by_images, images, choose(by_panels, panels, ceiling(rows, row_grain)))
        return most(least(parts, threads * rounds * least(threads - 1, 1)), 1), axis, grain

    def _axis(self, chain: Chain, images: Number, rows: Number) -> Number:
        """For sizes that vary. One row of a dense layer has only its channels to divide, and many have better."""
        extent = chain.steps[-1].extent
        grains = ceiling(rows, extent.grain)
        axis: Number = Axis.ROWS
        if isinstance(rows, int) and isinstance(extent.cycles, int) and chain.axis is Axis.PANELS:
            axis = Axis.PANELS
        elif len(chain.steps) == 1 and extent.panels > 1:
            is_few = (1 - at_least(grains, self.threads * FEW_ROWS)) * at_least(extent.panels, grains)
            axis = choose(is_few, Axis.PANELS, Axis.ROWS)
        return choose(at_least(images, least(self.threads * 2, most(grains, extent.panels) + 1)), Axis.IMAGES, axis)

    def _band(self, feeds: Sequence[Feed], last: Step) -> Number:
        rows = most(self.size(last.extent.rows), 1)
        if not feeds:
            return rows

        def value(dimension: Dimension) -> Number:
            """With no heap, the scratch memory is sized for the widest rows, so bands are as tall as those allow."""
            return self.arena.fixed_size(self.size(dimension)) or self.size(dimension)

        first, further = chains.band_bytes(feeds, value)
        return least(most((int(chains.BAND_SHARE * self.cache_bytes) - first) // most(further, 1) + 1, 1), rows)

    def _band_starts(self, chain: Chain, band: Number) -> list[Number]:
        """Where each step's band lies in a thread's scratch memory, and then the end of the last."""
        size, last = self.size, chain.steps[-1]
        rows = least(ceiling(band, last.extent.grain) * last.extent.grain, size(last.extent.rows))
        lengths: list[Number] = []
        for producer in reversed(chain.steps[:-1]):
            feed = producer.writes
            assert feed
            needed = most(rows - 1, 0) * feed.stride + feed.span
            lengths.insert(0, ceiling(most(needed * size(feed.pitch), 0), ALIGNMENT) * ALIGNMENT + SLACK_BYTES)
            rows = least(needed, size(producer.extent.rows))
        starts: list[Number] = [0]
        for length in lengths:
            starts.append(starts[-1] + length)
        return starts

    def _link(self, step: Step, bands: Mapping[Buffer, int], start: Number | None) -> list[int]:
        size, extent, feed = self.size, step.extent, step.writes
        # Each tile of pixels reads all of a call's weights, so those must fit the cache.
        at_once = extent.panels * self.cache_bytes // 4 // extent.weight_bytes if extent.weight_bytes else extent.panels
        streamed = (extent.streamed_rows + 1 - size(extent.rows)) * extent.panels if extent.streamed_rows else 0
        panels = most(streamed, max(at_once, 1))
        fields = [size.product(step.primitive.output.shape), size(extent.rows), extent.panels, panels]
        if feed:
            geometry = feed.pitch, feed.top, feed.bottom, feed.left, feed.width, feed.fill, feed.stride, feed.span
            fields += [self.arena.places[feed.buffer].offset if start is None else start, *map(size, geometry)]
        else:
            fields += [0] * 9
        operands = [word for argument in step.arguments for word in self._operand(step, argument, bands)]
        return [
            step.kernel,
            step.number,
            len(step.arguments),
            bool(feed),
            *map(self.assembler.number, fields),
            *operands,
        ]

    def _operand(
        self, step: Step, argument: Location | Constant | Dimension, bands: Mapping[Buffer, int]
    ) -> tuple[int, ...]:
        number, base, start, scale = self.assembler.number, Job.ZERO, Job.ZERO, 1
        if isinstance(argument, Constant):
            base, argument = Job.CONSTANTS, argument.offset
        elif isinstance(argument, Location):
            buffer, scale, argument = argument.buffer, argument.buffer.dtype.itemsize, argument.offset
            if buffer in bands:
                base = bands[buffer]
            elif buffer in self.addresses:
                base = number(self.addresses[buffer])
            else:
                base, start = Job.ARENA, number(self.arena.places[buffer].offset)
        each: Dimension = 0
        if not isinstance(argument, int) and IMAGE in argument.symbols:
            first = substitute(argument, {IMAGE: 0})
            argument, each = first, substitute(argument, {IMAGE: 1}) - first
        return base, start, number(self.size(argument) * scale), number(self.size(each) * scale)
