"""From a routine of steps to the program that runs it at any sizes.

A program has two parts. The first binds the inputs' extents, checks them, and works out all that follows from
them. It stops, so that the caller can make the outputs. The second runs the chains.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from ulna.backends.cpu.arena import ArenaPlanner, Place
from ulna.backends.cpu.assembler import Assembler, Label, Number, Register, interval_of
from ulna.backends.cpu.calls import CallWriter
from ulna.backends.cpu.chains import Chain
from ulna.backends.cpu.checks import Checks, Problems
from ulna.backends.cpu.interface import Bounds, Ends, Interface
from ulna.backends.cpu.machine.encoding import SLACK_BYTES, Opcode
from ulna.backends.cpu.sizes import SizeRegisters
from ulna.backends.cpu.uses import Item, Uses, lasting_buffers, nested
from ulna.errors import InputError
from ulna.graph.dimensions import LARGEST_SIZE, symbols_in
from ulna.lowering.routine import Assign, Branch, Check, Extend, Leave, Repeat, bodies
from ulna.lowering.views import Buffer, Role, View
from ulna.runtime.abi import LINE, MOST_THREADS, Job
from ulna.runtime.native import NativeProgram


class Schedule:
    def __init__(
        self,
        routine: Sequence[Item],
        ends: Ends,
        problems: Problems,
        *,
        is_shared: bool,
        is_short: bool,
        cache_bytes: int,
        bounds: Bounds | None,
    ) -> None:
        self._bounds, self._uses = bounds, Uses()
        self._assembler = assembler = Assembler()
        self._size = SizeRegisters(assembler)
        self._arena = ArenaPlanner(assembler, has_heap=not bounds)
        self._checks = Checks(assembler, self._size, problems)
        self._capacities: dict[Buffer, Register] = {}
        self._exits: list[Label] = []
        self._assigned: dict[str, float] = {}
        """The most that each symbol has been given."""
        self._first_assignments: dict[str, Assign] = {}
        self._varying = {
            current
            for loop in nested(routine, Repeat)
            for current, following in loop.carried
            if not (isinstance(current.size, int) and isinstance(following.size, int))
        }
        threads = assembler.of_job(Job.THREADS, (1, bounds.threads if bounds else MOST_THREADS)) if is_shared else 1
        self.interface = Interface(ends, assembler, self._size, self._checks, bounds)
        self._calls = CallWriter(
            assembler, self._size, self._arena, threads, cache_bytes, is_short, self.interface.addresses
        )

        scratch = assembler.new()  # A constant, which is known once all chains are written.
        with assembler.nested(is_certain=True):
            assembler.emit(Opcode.RESERVE, 0, self._arena.planned_bytes + scratch * threads, self.interface.known_bytes)
            assembler.emit(Opcode.STOP)
            self._block(routine, set(self.interface.addresses), kept=self.interface.late)
            description = self.interface.describe(self._arena)
            self.symbols = {name: assembler.number(value) for name, value in self._size.symbols.items()}
            """The register of each size that is known when a run ends."""
            assembler.emit(Opcode.STOP)
        assembler.values[scratch.number] = self._arena.scratch_bytes
        planned = self._arena.finish()
        self.arena_bytes = (
            planned + self._arena.scratch_bytes * (bounds.threads if bounds and is_shared else 1) + SLACK_BYTES
        )
        """Of an export."""
        code, values = assembler.code(), assembler.values
        values[Job.INTERFACE], values[Job.BLOCKS] = description.position, len(values)
        values[Job.CLAIMS] = -(-(len(values) + 2 * self._arena.heap_blocks) // LINE) * LINE
        self.program = NativeProgram(np.array(code, np.int32), np.array(values, np.int64), self._calls.is_shared)

    @property
    def places(self) -> Iterable[Place]:
        return self._arena.places.values()

    @property
    def scratch_bytes(self) -> int:
        return self._arena.scratch_bytes

    def _block(
        self, items: Sequence[Item], outer: set[Buffer], awaited: Sequence[Buffer] = (), kept: Sequence[Buffer] = ()
    ) -> None:
        """A buffer lives in the innermost block that holds all of its uses, from the first to the last.

        `outer` buffers belong to enclosing blocks. Of those, the `awaited` are allocated here, since only this block
        knows their sizes. The `kept` are allocated here too, and never released.
        """
        uses = [[b for b in self._uses.of(item) if b not in outer or b in awaited] for item in items]
        counts, last = Counter(itertools.chain(*uses)), {b: n for n, used in enumerate(uses) for b in used}
        own: set[Buffer] = set()
        for position, (item, used) in enumerate(zip(items, uses, strict=True)):
            lasting = lasting_buffers(item) if bodies(item) else None
            new = [
                buffer
                for buffer in used
                if buffer not in own
                and (lasting is None or counts[buffer] > 1 or buffer in lasting or buffer in awaited or buffer in kept)
            ]
            own.update(new)
            deferred = [buffer for buffer in new if not symbols_in((buffer.size,)) <= self._size.symbols.keys()]
            for buffer in sorted((b for b in new if b not in deferred), key=lambda b: -interval_of(self._bytes(b))[1]):
                self._allocate(buffer, item)
            self._item(item, outer | own if bodies(item) else outer, deferred)
            for buffer in used:
                if last[buffer] == position and buffer in own and buffer not in awaited and buffer not in kept:
                    self._arena.release(buffer)
            self._arena.time += isinstance(item, Chain)
        for buffer in (*awaited, *kept):
            if buffer not in own:  # Nothing writes it, since it is empty.
                self._allocate(buffer, None)

    def _bytes(self, buffer: Buffer) -> Number:
        return self._size(buffer.size) * buffer.dtype.itemsize

    def _allocate(self, buffer: Buffer, item: Item) -> None:
        sources = item.steps[-1].sources if isinstance(item, Chain) else ()
        self._checks.elements(self._size(buffer.size), sources)
        on_heap = buffer in self._varying or not isinstance(buffer.size, int)
        place = self._arena.allocate(buffer, self._bytes(buffer), on_heap=on_heap)
        place.writer = place.writer or sources
        if buffer.role is Role.KEPT and place.fixed_bytes is None:
            self._capacities[buffer] = self._assembler.new()
            self._assembler.move(self._capacities[buffer], self._bytes(buffer))

    def _item(self, item: Item, outer: set[Buffer], awaited: Sequence[Buffer]) -> None:
        match item:
            case Chain():
                for step in item.steps:
                    self._checks.reach(step)
                self._calls.run(item)
            case Check():
                self._checks.require(self._size(item.margin), item.sources, item.problem)
            case Assign():
                self._assign(item)
            case Branch():
                self._branch(item, outer, awaited)
            case Repeat():
                self._repeat(item, outer)
            case Leave():
                self._assembler.emit(Opcode.SKIP, self._exits[-1], self._size(item.unless))
            case Extend():
                self._extend(item.buffer)

    def _assign(self, item: Assign) -> None:
        assembler, variable = self._assembler, self._size.variables.get(item.symbol)
        if isinstance(item.value, View):
            value: Number = assembler.new()
            assert isinstance(value, Register)
            assembler.emit(Opcode.READ, value.number, self._arena.places[item.value.buffer].offset)
            self._checks.within(value, self._most(item), item.sources)
            value.interval = 0, self._most(item)
        else:
            value = self._size(item.value)
        if variable:
            self._checks.within(value, variable.interval[1], item.sources)
            assembler.move(variable, value)
        self._assigned[item.symbol] = max(self._assigned.get(item.symbol, 0), interval_of(value)[1])
        self._first_assignments.setdefault(item.symbol, item)
        self._size.set(item.symbol, value)

    def _most(self, item: Assign) -> int:
        """A bound for a size that depends on data."""
        own = LARGEST_SIZE if item.most is None else int(min(interval_of(self._size(item.most))[1], LARGEST_SIZE))
        if self._bounds and own >= LARGEST_SIZE and item.most != LARGEST_SIZE:
            if self._bounds.count is None:
                layers = ", ".join(map(str, item.sources)) or "a layer"
                raise InputError(
                    f"{layers} has a size that depends on data: state the most with max_count (--max-count)"
                )
            return self._bounds.count
        return own

    def _branch(self, item: Branch, outer: set[Buffer], awaited: Sequence[Buffer]) -> None:
        assembler, size = self._assembler, self._size
        names = sorted(set.intersection(*({s.symbol for s in nested(arm, Assign)} for arm in bodies(item))))
        new = {name: assembler.new((0, LARGEST_SIZE)) for name in names if name not in size.variables}
        size.variables |= new
        condition, otherwise, after = size(item.condition), Label(), Label()
        with assembler.nested():  # What the second arm moves out must not land between the two, where both skip it.
            with assembler.nested(), size.scope():
                assembler.emit(Opcode.SKIP, otherwise, condition)
                self._block(item.then, outer, awaited)
                assembler.emit(Opcode.SKIP, after, 0)
            with assembler.nested(), size.scope():
                assembler.mark(otherwise)
                self._block(item.otherwise, outer, awaited)
                assembler.mark(after)
        for name in names:
            value = assembler.copy(size.variables.pop(name) if name in new else size.variables[name])
            value.interval = 0, min(value.interval[1], self._assigned[name])
            size.set(name, value)

    def _repeat(self, item: Repeat, outer: set[Buffer]) -> None:
        assembler, size, arena = self._assembler, self._size, self._arena
        names = sorted({s.symbol for s in nested(item.body, Assign)} & size.symbols.keys() - size.variables.keys())
        for name in names:
            first = self._first_assignments[name]
            size.variables[name] = assembler.new((0, self._most(first)))
            self._checks.within(size.symbols[name], self._most(first), first.sources)
            assembler.move(size.variables[name], size.symbols[name])
        count, counter, top = size(item.count), assembler.new(), Label()
        counter.interval = 0, max(interval_of(count)[1] - 1, 0)
        assembler.move(counter, 0)
        on_heap = [following for current, following in item.carried if arena.places[current].fixed_bytes is None]
        for current, following in item.carried:
            if following not in on_heap:
                arena.pair(arena.places[current], following)
        self._exits.append(Label())
        with assembler.nested(), size.scope():
            assembler.mark(top)
            index = assembler.copy(counter)
            assembler.emit(Opcode.SUBTRACT, (remaining := assembler.new()).number, count, index)
            assembler.emit(Opcode.SKIP, self._exits[-1], remaining)
            size.set(item.index, index)
            for name in names:
                size.set(name, assembler.copy(size.variables[name]))
            if self._bounds:  # Now that the sizes may be any that a turn has, make room for them.
                for buffer in outer & arena.places.keys():
                    if symbols_in((buffer.size,)) & set(names):
                        arena.places[buffer].fixed_bytes = arena.fixed_size(self._bytes(buffer))
            self._varying.update(on_heap)
            self._block(item.body, outer | {following for _, following in item.carried}, on_heap)
            for current, following in item.carried:
                arena.hand_over(current, following)
            assembler.emit(Opcode.ADD, counter.number, index, 1)
            assembler.emit(Opcode.REPEAT, top)
            assembler.mark(self._exits.pop())
        for name in names:
            size.set(name, assembler.copy(size.variables.pop(name)))

    def _extend(self, buffer: Buffer) -> None:
        """Doubling keeps the copying linear in the final size."""
        assembler, place = self._assembler, self._arena.places[buffer]
        if place.fixed_bytes is None:
            needed, capacity = self._bytes(buffer), assembler.copy(self._capacities[buffer])
            self._checks.elements(self._size(buffer.size))
            with assembler.when(needed - capacity):
                assembler.emit(Opcode.ALLOCATE, (larger := assembler.new()).number, needed * 2)
                assembler.emit(Opcode.COPY, larger.number, place.offset, capacity)
                assembler.emit(Opcode.FREE, 0, place.offset)
                assembler.move(place.offset, larger)
                assembler.move(self._capacities[buffer], needed * 2)
