"""A program's inputs and outputs: their registers, the sizes that they bind, and their description in the code."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ulna.backends.cpu.arena import ArenaPlanner
from ulna.backends.cpu.assembler import Assembler, Label, Number
from ulna.backends.cpu.checks import Checks
from ulna.backends.cpu.sizes import SizeRegisters
from ulna.graph import Symbolic, TensorType
from ulna.graph.dimensions import LARGEST_SIZE, symbols_in
from ulna.lowering.views import Buffer, Role


@dataclass(frozen=True)
class Bounds:
    """What an export makes room for. It has no heap."""

    symbols: Mapping[str, int]
    """The most for each size of the inputs."""
    count: int | None
    """The most for any size that depends on data."""
    threads: int


@dataclass(frozen=True)
class Ends:
    """A routine's inputs and outputs, with the buffer of each that any step touches."""

    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    buffers: Mapping[tuple[Role, int], Buffer]
    unused: frozenset[int]
    """The inputs that nothing reads, whose axes may then disagree with others of the same name."""


class Interface:
    """Making it writes the instructions that bind and check the inputs' extents."""

    def __init__(
        self, ends: Ends, assembler: Assembler, size: SizeRegisters, checks: Checks, bounds: Bounds | None
    ) -> None:
        self._ends, self._assembler, self._size, self._checks = ends, assembler, size, checks
        self.addresses: dict[Buffer, Number] = {}
        """Of the buffers that are the caller's."""
        self.input_registers: list[int] = []
        """Each input's address. Its extents follow."""
        self.output_registers: list[list[int]] = []
        """Each output's address, and its extents."""
        self.output_extents: list[list[Number]] = []
        self.reusing: set[int] = set()
        """The outputs that take over an input's memory."""
        self._words = [len(ends.inputs), len(ends.outputs)]
        self._bind_inputs(bounds)

        is_known = [symbols_in(type.shape) <= size.symbols.keys() for type in ends.outputs]
        self._is_late = [not (known or bounds) for known in is_known]
        self._outputs = [(ends.buffers.get((Role.OUTPUT, n)), assembler.new()) for n in range(len(ends.outputs))]
        self.late = [buffer for (buffer, _), late in zip(self._outputs, self._is_late, strict=True) if buffer and late]
        """The outputs that are made in the arena, since the caller cannot know their sizes beforehand."""
        self.addresses |= {buffer: address for buffer, address in self._outputs if buffer and buffer not in self.late}
        self.known_bytes: Number = 0
        for type in (*ends.inputs, *itertools.compress(ends.outputs, is_known)):
            for extent in type.shape:
                checks.require(size(extent))
            checks.elements(size.product(type.shape))
            self.known_bytes += size.product(type.shape) * type.dtype.itemsize

    def _bind_inputs(self, bounds: Bounds | None) -> None:
        """A symbol takes its value from the first axis that has it."""
        assembler, ends, size, axes = self._assembler, self._ends, self._size, []
        written = {buffer.reuses for buffer in ends.buffers.values()}
        for position, type in enumerate(ends.inputs):
            address, buffer = assembler.new(), ends.buffers.get((Role.INPUT, position))
            axes += [(position in ends.unused, extent, assembler.new((0, 2**62))) for extent in type.shape]
            self.addresses |= {buffer: address} if buffer else {}
            self.input_registers.append(address.number)
            self._words += type.rank, type.dtype.itemsize, buffer is not None and buffer in written, address.number
        for _, extent, given in sorted(axes, key=lambda axis: axis[0]):
            if isinstance(extent, Symbolic) and extent.name and extent.name not in size.symbols:
                bound = bounds.symbols[extent.name] if bounds else LARGEST_SIZE
                self._checks.require(bound - given, (), f"an input is too large: an axis may have {bound:,} places")
                given.interval = 0, bound
                size.set(extent.name, given)
        for is_unused, extent, given in axes:
            if isinstance(extent, int) or not is_unused:
                for margin in (given - size(extent), size(extent) - given):
                    self._checks.require(margin, (), "the inputs' shapes do not fit the model or each other")

    def describe(self, arena: ArenaPlanner) -> Label:
        """At the program's end, when every size has a register."""
        outputs = zip(self._ends.outputs, self._outputs, self._is_late, strict=True)
        for position, (type, (buffer, address), is_late) in enumerate(outputs):
            extents, reused = list(map(self._size, type.shape)), -1
            if buffer and is_late:
                address, arena.places[buffer].last = arena.places[buffer].offset, arena.time
            elif buffer and buffer.reuses:
                reused = buffer.reuses.position
                self.reusing.add(position)
            self.output_extents.append(extents)
            self.output_registers.append(list(map(self._assembler.number, (address, *extents))))
            self._words += type.rank, is_late, reused, *self.output_registers[-1]
        return self._assembler.record(self._words)
