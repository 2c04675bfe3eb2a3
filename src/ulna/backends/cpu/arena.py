"""Giving a program's buffers their places in the arena.

The arena holds the buffers of known size, at offsets that are planned here; then each thread's scratch memory; then
a heap, from which the program takes the buffers whose sizes are values. Both follow one rule: the lowest gap that fits.
"""

from __future__ import annotations

from dataclasses import dataclass

from ulna.backends.cpu.assembler import Assembler, Number, Register, interval_of
from ulna.backends.cpu.machine.encoding import Opcode
from ulna.graph import Dimension, Source
from ulna.lowering.memory import Lifetime, plan_memory
from ulna.lowering.views import Buffer
from ulna.runtime.abi import aligned


@dataclass(eq=False)
class Place:
    """A buffer, from the chain that first uses it to the one that last does."""

    buffer: Buffer
    offset: Register
    first: int
    last: int = 0
    fixed_bytes: int | None = None
    """None on the heap."""
    planned: Register | None = None
    """The constant that gets the planned offset. Only a carried buffer's own offset is another register."""
    twin: Place | None = None
    """For a carried buffer of known size, the one that it swaps with. They share one place of twice the size."""
    writer: tuple[Source, ...] = ()

    @property
    def size(self) -> Dimension:
        return self.buffer.size * self.buffer.dtype.itemsize


class ArenaPlanner:
    def __init__(self, assembler: Assembler, *, has_heap: bool) -> None:
        """Without a heap, each buffer gets room for the most that its size can be."""
        self._assembler, self._has_heap = assembler, has_heap
        self.places: dict[Buffer, Place] = {}
        self.time = 0
        self.heap_blocks = 1
        """A bound on how many there are at once. One is for a chain's bands."""
        self.scratch_bytes = 0
        self.planned_bytes = assembler.new()
        """A constant, which `finish` sets. The scratch memory starts there."""

    def fixed_size(self, size: Number) -> int | None:
        return size if isinstance(size, int) else None if self._has_heap else max(int(interval_of(size)[1]), 0)

    def allocate(self, buffer: Buffer, size: Number, *, on_heap: bool = False) -> Place:
        """It may be allocated again, in the other arm of a branch."""
        if buffer not in self.places:
            self.places[buffer] = Place(buffer, self._assembler.new(), self.time)
        place = self.places[buffer]
        fixed = None if on_heap and self._has_heap else self.fixed_size(size)
        if fixed is None:
            self._assembler.emit(Opcode.ALLOCATE, place.offset.number, size)
            self.heap_blocks += 2  # It may be extended.
        else:
            place.fixed_bytes, place.planned = max(fixed, place.fixed_bytes or 0), place.offset
        return place

    def release(self, buffer: Buffer) -> None:
        place = self.places[buffer]
        place.last = self.time
        if place.fixed_bytes is None:
            self._assembler.emit(Opcode.FREE, 0, place.offset)

    def pair(self, current: Place, following: Buffer) -> None:
        """Before a loop: make both offsets of a carried buffer of known size variables, which the turns swap."""
        assembler = self._assembler
        current.offset = assembler.copy(current.offset)
        second = assembler.new()
        current.twin = Place(following, assembler.copy(second), self.time, fixed_bytes=0, planned=second)
        self.places[following] = current.twin

    def hand_over(self, current: Buffer, following: Buffer) -> None:
        """At the end of a turn."""
        assembler, old, new = self._assembler, self.places[current], self.places[following]
        spare = assembler.copy(old.offset)
        assembler.move(old.offset, new.offset)
        if old.twin:
            assembler.move(new.offset, spare)
        else:
            assembler.emit(Opcode.FREE, 0, spare)

    def finish(self) -> int:
        """Set the planned offsets, and give the bytes that they span."""
        values, twins = self._assembler.values, {place.twin for place in self.places.values()}
        planned = [place for place in self.places.values() if place.planned and place not in twins]
        sizes = {place: aligned(place.fixed_bytes or 0) for place in planned}
        lifetimes = {p: Lifetime(sizes[p] * (2 if p.twin else 1), p.first, p.last) for p in planned}
        offsets, total = plan_memory(lifetimes)
        for place, offset in offsets.items():
            for part, start in ((place, offset), (place.twin, offset + sizes[place])):
                if part and part.planned:
                    values[part.planned.number] = start
        values[self.planned_bytes.number] = total
        return total
