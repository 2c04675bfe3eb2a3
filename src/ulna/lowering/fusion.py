"""Folding each map into the primitive that made its input, so that the buffer between them disappears.

This one rule gives activations and residual additions as epilogues, chains of elementwise operators as one
loop, and producers that write straight into a concatenation, a padded buffer or the caller's array.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from ulna.graph.dimensions import product
from ulna.lowering.expression import Expression, rebuild, walk
from ulna.lowering.primitives import Contraction, Map, Primitive, with_views
from ulna.lowering.routine import Routine, Statement, Task, bodies, with_bodies
from ulna.lowering.views import Buffer, Role, View

LARGEST_EXPRESSION = 400
"""In nodes. A long chain of elementwise operators is cut here, which keeps its compile time linear."""


def fuse(routine: Routine, keeping_shape: Container[Buffer] = ()) -> Routine:
    """Whatever writes a buffer in `keeping_shape` goes on iterating over the shape that it has now."""
    return _Fuser(routine, keeping_shape).fused


@dataclass(eq=False)
class _Slot:
    """A task's place in the order. Fusing two tasks empties one of their slots."""

    task: Task | None
    block: int
    position: int


class _Fuser:
    def __init__(self, routine: Routine, keeping_shape: Container[Buffer]) -> None:
        self.keeping_shape = keeping_shape
        self.slots: dict[Task, _Slot] = {}
        self.writers: dict[Buffer, set[_Slot]] = defaultdict(set)
        self.readers: dict[Buffer, set[_Slot]] = defaultdict(set)
        self._place(routine)
        slots = list(self.slots.values())
        for slot in reversed(slots):  # Readers come later, so one sweep drops all that nothing needs.
            assert slot.task
            buffer = slot.task.primitive.output.buffer
            if buffer.role is Role.TEMPORARY and not self.readers[buffer]:
                self._put(slot, None)
        # Maps merge with each other first. A value that several of them read, as in x * sigmoid(x), then has
        # one reader, and can be fused in its turn.
        for kind in (Map, Primitive):
            for slot in slots:
                while self._absorb_a_producer(slot, kind):
                    pass
        self.fused = self._collect(routine)

    def _place(self, routine: Sequence[Statement], block: int = 0) -> None:
        for item in routine:
            if isinstance(item, Task):
                self.slots[item] = _Slot(None, block, len(self.slots))
                self._put(self.slots[item], item)
            for body in bodies(item):
                self._place(body, id(body))

    def _collect(self, routine: Sequence[Statement]) -> Routine:
        items = (self.slots[i].task if isinstance(i, Task) else with_bodies(i, self._collect) for i in routine)
        return [item for item in items if item and (not bodies(item) or any(bodies(item)))]

    def _put(self, slot: _Slot, task: Task | None) -> None:
        for held, change in ((slot.task, set.discard), (task, set.add)):
            if held:
                change(self.writers[held.primitive.output.buffer], slot)
                for view in held.primitive.reads():
                    change(self.readers[view.buffer], slot)
        slot.task = task

    def _absorb_a_producer(self, slot: _Slot, kind: type[Primitive]) -> bool:
        if not slot.task or not isinstance(consumer := slot.task.primitive, Map):
            return False
        buffers = dict.fromkeys(view.buffer for view in consumer.reads())
        sources = [
            source
            for buffer in buffers
            if buffer.role is Role.TEMPORARY and len(self.readers[buffer]) == len(self.writers[buffer]) == 1
            for source in self.writers[buffer]
            if source.block == slot.block and source.position < slot.position
        ]
        for source in sorted(sources, key=lambda source: -source.position):
            assert source.task
            producer = source.task.primitive
            if isinstance(producer, kind) and producer.takes_epilogue and self._can_move(producer, source, slot):
                fused = _fused(producer, consumer, may_reshape=consumer.output.buffer not in self.keeping_shape)
                if fused:
                    task = Task(fused, tuple(dict.fromkeys((*source.task.sources, *slot.task.sources))))
                    self._put(source, None)
                    self._put(slot, task)
                    return True
        return False

    def _can_move(self, producer: Primitive, source: _Slot, destination: _Slot) -> bool:
        """Whether the producer would read the same values at its consumer's place."""
        writers = (writer for view in producer.reads() for writer in self.writers[view.buffer])
        return not any(source.position < writer.position < destination.position for writer in writers)


def _fused(producer: Primitive, consumer: Map, *, may_reshape: bool = False) -> Primitive | None:
    """The producer with the consumer as its epilogue, if that reads each of its elements in place."""
    middle = producer.output
    loads = [node for node in walk(consumer.expression) if _loads_from(node, middle.buffer)]
    seen = loads[0].detail.view
    if (
        any(node.arguments or node.detail.view != seen for node in loads)
        or product(middle.shape) != middle.buffer.size
        or len(list(walk(producer.expression, consumer.expression))) > LARGEST_EXPRESSION
    ):
        return None
    if seen != middle:
        if isinstance(producer, Map) and (reshaped := _reshaped(producer, middle, seen)):
            return _fused(reshaped, consumer)
        aligned = _reshaped(consumer, seen, middle) if may_reshape else None
        return _fused(producer, aligned) if aligned else None
    if any((view.buffer, view.offset) == (consumer.output.buffer, consumer.output.offset) for view in producer.reads()):
        return None  # It would update a buffer in place, and positions may be computed twice.
    if isinstance(producer, Contraction) and consumer.output.strides[-1] not in (0, 1):
        return None

    def inlined(node: Expression) -> Expression:
        return producer.expression if _loads_from(node, middle.buffer) else node

    return replace(producer, output=consumer.output, expression=rebuild(consumer.expression, inlined))


def _loads_from(node: Expression, buffer: Buffer) -> bool:
    return node.function == "load" and node.detail.view.buffer is buffer


def _reshaped(primitive: Map, old: View, new: View) -> Map | None:
    """The same map, iterated so that its view `old` becomes `new`, if a reshape does that."""
    if product(old.shape) != product(new.shape) or old.reshape(new.shape) != new:
        return None
    if any(node.function == "coordinate" for node in walk(primitive.expression)):
        return None
    views = {view: view.reshape(new.shape) for view in (primitive.output, *primitive.reads())}
    reshaped = {view: other for view, other in views.items() if other}
    if len(reshaped) < len(views):
        return None
    return Map(reshaped[primitive.output], with_views(primitive.expression, reshaped.__getitem__))
