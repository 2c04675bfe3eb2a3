"""From a routine of steps to the program that runs it at any sizes.

A program has two parts. The first binds the inputs' extents, checks them, and works out all that follows from
them. It stops, so that the caller can make the outputs. The second runs the chains.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ulna.backends.cpu.arena import ArenaPlanner, Place
from ulna.backends.cpu.assembler import Assembler, Label, Number, Register, interval_of, least, most
from ulna.backends.cpu.calls import CallWriter
from ulna.backends.cpu.chains import Chain
from ulna.backends.cpu.kernels.kernel import Location
from ulna.backends.cpu.machine.encoding import SLACK_BYTES, Opcode
from ulna.backends.cpu.sizes import SizeRegisters
from ulna.errors import InputError
from ulna.graph import Source, Symbolic, TensorType
from ulna.graph.dimensions import LARGEST_SIZE, symbols_in
from ulna.lowering import safety
from ulna.lowering.routine import Assign, Branch, Check, Extend, Leave, Repeat, bodies
from ulna.lowering.views import Buffer, Role, View
from ulna.runtime.abi import LINE, MOST_THREADS, Job
from ulna.runtime.native import NativeProgram

Item: TypeAlias = Any
"""A statement of a routine in which chains have taken the place of steps."""
_TOO_MANY = f"a tensor would be too large: the most elements is {LARGEST_SIZE:,}"
_OUT_OF_RANGE = "it does not take inputs of these sizes"


@dataclass(frozen=True)
class Bounds:
    """What an export makes room for. It has no heap."""

    symbols: Mapping[str, int]
    """The most for each size of the inputs."""
    count: int | None
    """The most for any size that depends on data."""
    threads: int


@dataclass
class Problems:
    """What a program's statuses mean. They count from 1."""

    numbers: dict[tuple[str, bool], int] = field(default_factory=dict)

    def status(self, sources: Sequence[Source], message: str, *, of_sizes: bool = False) -> int:
        text = f"{', '.join(map(str, sources))}: {message}" if sources else message
        return self.numbers.setdefault((text, of_sizes), len(self.numbers) + 1)


@dataclass(frozen=True)
class Ends:
    """A routine's inputs and outputs, with the buffer of each that any step touches."""

    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    buffers: Mapping[tuple[Role, int], Buffer]
    unused: frozenset[int]
    """The inputs that nothing reads, whose axes may then disagree with others of the same name."""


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
        self._problems, self._bounds, self._ends = problems, bounds, ends
        self._assembler = assembler = Assembler()
        self._size = SizeRegisters(assembler)
        self._arena = ArenaPlanner(assembler, has_heap=not bounds)
        self._addresses: dict[Buffer, Number] = {}
        self._touched: dict[int, dict[Buffer, None]] = {}
        self._capacities: dict[Buffer, Register] = {}
        self._exits: list[Label] = []
        self._assigned: dict[str, float] = {}
        """The most that each symbol has been given."""
        self._first_assignments: dict[str, Assign] = {}
        self._varying = {
            current
            for loop in _nested(routine, Repeat)
            for current, following in loop.carried
            if not (isinstance(current.size, int) and isinstance(following.size, int))
        }
        threads = assembler.of_job(Job.THREADS, (1, bounds.threads if bounds else MOST_THREADS)) if is_shared else 1
        self._calls = CallWriter(assembler, self._size, self._arena, threads, cache_bytes, is_short, self._addresses)
        self.input_registers: list[int] = []
        """Each input's address. Its extents follow."""
        self.output_registers: list[list[int]] = []
        """Each output's address, and its extents."""
        self.reusing: set[int] = set()
        """The outputs that take over an input's memory."""
        self.output_extents: list[list[Number]] = []
        interface = self._assemble(routine, threads)

        planned = self._arena.finish()
        self.arena_bytes = (
            planned + self._arena.scratch_bytes * (bounds.threads if bounds and is_shared else 1) + SLACK_BYTES
        )
        """Of an export."""
        code, values = assembler.code(), assembler.values
        values[Job.INTERFACE], values[Job.BLOCKS] = interface.position, len(values)
        values[Job.CLAIMS] = -(-(len(values) + 2 * self._arena.heap_blocks) // LINE) * LINE
        self.program = NativeProgram(np.array(code, np.int32), np.array(values, np.int64), self._calls.is_shared)
        self.symbols = {name: assembler.number(value) for name, value in self._size.symbols.items()}

    @property
    def places(self) -> Iterable[Place]:
        return self._arena.places.values()

    @property
    def scratch_bytes(self) -> int:
        return self._arena.scratch_bytes

    def _assemble(self, routine: Sequence[Item], threads: Number) -> Label:
        assembler, ends = self._assembler, self._ends
        words = [len(ends.inputs), len(ends.outputs), *self._bind_inputs()]
        is_late = [not self._bounds and not symbols_in(t.shape) <= self._size.symbols.keys() for t in ends.outputs]
        addresses = [assembler.new() for _ in ends.outputs]
        buffers = [ends.buffers.get((Role.OUTPUT, position)) for position in range(len(ends.outputs))]
        self._addresses |= {b: a for b, a, late in zip(buffers, addresses, is_late, strict=True) if b and not late}
        total: Number = 0
        for type in (*ends.inputs, *(t for t in ends.outputs if symbols_in(t.shape) <= self._size.symbols.keys())):
            for extent in type.shape:
                self._check(self._size(extent), (), _OUT_OF_RANGE)
            self._check(LARGEST_SIZE - self._size.product(type.shape), (), _TOO_MANY)
            total += self._size.product(type.shape) * type.dtype.itemsize
        scratch = assembler.new()
        heap = self._arena.planned_bytes + scratch * threads

        with assembler.nested(is_certain=True):
            assembler.emit(Opcode.RESERVE, 0, heap, total)
            assembler.emit(Opcode.STOP)
            late = [buffer for buffer, late in zip(buffers, is_late, strict=True) if buffer and late]
            self._block(routine, set(self._addresses), kept=late)
            for type, buffer, address, late_one in zip(ends.outputs, buffers, addresses, is_late, strict=True):
                extents = list(map(self._size, type.shape))
                place = self._arena.places.get(buffer) if buffer and late_one else None
                registers = list(map(assembler.number, (place.offset if place else address, *extents)))
                reused = buffer.reuses.position if buffer and buffer.reuses and not late_one else -1
                words += [type.rank, late_one, reused, *registers]
                self.reusing |= {len(self.output_registers)} if reused >= 0 else set()
                self.output_registers.append(registers)
                self.output_extents.append(extents)
            for value in self._size.symbols.values():
                assembler.number(value)
            assembler.emit(Opcode.STOP)
        for buffer in late:
            self._arena.places[buffer].last = self._arena.time
        assembler.values[scratch.number] = self._arena.scratch_bytes
        return assembler.record(words)

    def _bind_inputs(self) -> Iterator[int]:
        """Gives the inputs' part of the interface. A symbol takes its value from the first axis that has it."""
        assembler, ends, axes = self._assembler, self._ends, []
        written = {buffer.reuses for buffer in ends.buffers.values()}
        for position, type in enumerate(ends.inputs):
            address, buffer = assembler.new(), ends.buffers.get((Role.INPUT, position))
            axes += [(position in ends.unused, extent, assembler.new((0, 2**62))) for extent in type.shape]
            self._addresses |= {buffer: address} if buffer else {}
            self.input_registers.append(address.number)
            yield from (type.rank, type.dtype.itemsize, buffer is not None and buffer in written, address.number)
        for _, extent, given in sorted(axes, key=lambda axis: axis[0]):
            if isinstance(extent, Symbolic) and extent.name and extent.name not in self._size.symbols:
                bound = self._bounds.symbols[extent.name] if self._bounds else LARGEST_SIZE
                self._check(bound - given, (), "an input is larger than the model takes")
                given.interval = 0, bound
                self._size.set(extent.name, given)
        for is_unused, extent, given in axes:
            if isinstance(extent, int) or not is_unused:
                for margin in (given - self._size(extent), self._size(extent) - given):
                    self._check(margin, (), "the inputs' shapes do not fit the model or each other")

    def _check(self, margin: Number, sources: Sequence[Source], problem: str) -> None:
        of_inputs = isinstance(margin, int) or margin.block is self._assembler.root
        self._assembler.check(margin, lambda: self._problems.status(sources, problem, of_sizes=of_inputs))

    def _block(
        self, items: Sequence[Item], outer: set[Buffer], awaited: Sequence[Buffer] = (), kept: Sequence[Buffer] = ()
    ) -> None:
        """`outer` buffers belong to enclosing blocks. Of those, the `awaited` are allocated here, since only a branch
        knows their sizes. The `kept` are allocated here too, and never released.
        """
        uses = [[b for b in self._buffers_of(item) if b not in outer or b in awaited] for item in items]
        counts, last = Counter(itertools.chain(*uses)), {b: n for n, used in enumerate(uses) for b in used}
        own: set[Buffer] = set()
        for position, (item, used) in enumerate(zip(items, uses, strict=True)):
            lasting = _lasting(item) if bodies(item) else None
            new = [
                buffer
                for buffer in used
                if buffer not in own
                and (lasting is None or counts[buffer] > 1 or buffer in lasting or buffer in awaited or buffer in kept)
            ]
            own.update(new)
            deferred = [buffer for buffer in new if not symbols_in((buffer.size,)) <= self._size.symbols.keys()]
            for buffer in sorted(
                new, key=lambda buffer: -interval_of(0 if buffer in deferred else self._bytes(buffer))[1]
            ):
                if buffer not in deferred:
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
        self._check(LARGEST_SIZE - self._size(buffer.size), sources, _TOO_MANY)
        on_heap = buffer in self._varying or not isinstance(buffer.size, int)
        place = self._arena.allocate(buffer, self._bytes(buffer), on_heap=on_heap)
        place.writer = place.writer or sources
        if buffer.role is Role.KEPT and place.fixed_bytes is None:
            self._capacities[buffer] = self._assembler.new()
            self._assembler.move(self._capacities[buffer], self._bytes(buffer))

    def _buffers_of(self, item: Item) -> dict[Buffer, None]:
        """Those of the arena that it or its bodies touch."""
        if id(item) not in self._touched:
            found: list[Buffer] = [b for body in bodies(item) for inner in body for b in self._buffers_of(inner)]
            if isinstance(item, Chain):
                in_bands = {step.reads.buffer for step in item.steps[1:] if step.reads}
                found = [a.buffer for step in item.steps for a in step.arguments if isinstance(a, Location)]
                found += [step.writes.buffer for step in item.steps if step.writes]
                found = [buffer for buffer in found if buffer not in in_bands]
            elif isinstance(item, Assign) and isinstance(item.value, View):
                found = [item.value.buffer]
            elif isinstance(item, Extend):
                found = [item.buffer]
            elif isinstance(item, Repeat):
                following = {following for _, following in item.carried}
                found = [b for b in found if b not in following] + [current for current, _ in item.carried]
            self._touched[id(item)] = dict.fromkeys(found)
        return self._touched[id(item)]

    def _item(self, item: Item, outer: set[Buffer], awaited: Sequence[Buffer]) -> None:
        match item:
            case Chain():
                for step in item.steps:
                    self._check_reach(step)
                self._calls.run(item)
            case Check():
                self._check(self._size(item.margin), item.sources, item.problem)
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

    def _check_reach(self, step: Any) -> None:
        """Before a kernel runs, all that it touches must lie inside its buffers, whatever the sizes are."""
        size = self._size
        for access in safety.accesses(step.primitive):
            view = access.view
            if all(
                isinstance(n, int)
                for n in (*view.shape, *view.strides, *access.extents, *access.steps, view.offset, view.buffer.size)
            ):
                continue
            for extent in view.shape:
                self._check(size(extent), step.sources, _OUT_OF_RANGE)
            if access.extents or not view.is_whole:
                margin = functools.reduce(
                    least, [size(n) - 1 for n in access.extents], safety.margin(access, size, least, most)
                )
                elements = least(size.product(view.shape), size.product(step.primitive.output.shape))
                self._check(most(margin, -1) * least(elements, 1), step.sources, _OUT_OF_RANGE)

    def _assign(self, item: Assign) -> None:
        assembler, variable = self._assembler, self._size.variables.get(item.symbol)
        if isinstance(item.value, View):
            value: Number = assembler.new()
            assert isinstance(value, Register)
            assembler.emit(Opcode.READ, value.number, self._arena.places[item.value.buffer].offset)
            self._limit(value, self._most(item), item)
            value.interval = 0, self._most(item)
        else:
            value = self._size(item.value)
        if variable:
            self._limit(value, variable.interval[1], item)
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

    def _limit(self, value: Number, bound: float, item: Assign) -> None:
        problem = f"a size that depends on data must be from 0 to {int(bound):,}"
        for margin in (value, int(bound) - value):
            self._assembler.check(margin, lambda: self._problems.status(item.sources, problem))

    def _branch(self, item: Branch, outer: set[Buffer], awaited: Sequence[Buffer]) -> None:
        assembler, size = self._assembler, self._size
        names = sorted(set.intersection(*({s.symbol for s in _nested(arm, Assign)} for arm in bodies(item))))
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
        names = sorted({s.symbol for s in _nested(item.body, Assign)} & size.symbols.keys() - size.variables.keys())
        for name in names:
            first = self._first_assignments[name]
            size.variables[name] = assembler.new((0, self._most(first)))
            self._limit(size.symbols[name], self._most(first), first)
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
            self._check(LARGEST_SIZE - self._size(buffer.size), (), _TOO_MANY)
            with assembler.when(needed - capacity):
                assembler.emit(Opcode.ALLOCATE, (larger := assembler.new()).number, needed * 2)
                assembler.emit(Opcode.COPY, larger.number, place.offset, capacity)
                assembler.emit(Opcode.FREE, 0, place.offset)
                assembler.move(place.offset, larger)
                assembler.move(self._capacities[buffer], needed * 2)


def _nested(items: Sequence[Item], kind: type) -> Iterator[Any]:
    for item in items:
        if isinstance(item, kind):
            yield item
        for body in bodies(item):
            yield from _nested(body, kind)


def _lasting(item: Item) -> set[Buffer]:
    """The buffers in which a loop's turn may leave something for a later one."""
    if not isinstance(item, Repeat):
        return set()
    views = (access.view for c in _nested(item.body, Chain) for s in c.steps for access in safety.accesses(s.primitive))
    return {view.buffer for view in views if item.index in symbols_in((view.offset,))} | {c for c, _ in item.carried}
