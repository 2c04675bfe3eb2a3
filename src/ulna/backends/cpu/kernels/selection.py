"""The kernels of `Sort` and `Suppress`. Both skip most of a row a vector at a time, and keep the rest in a heap."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ulna.backends.cpu.formulas import applied
from ulna.backends.cpu.ir import BOOL, INT32, INT64, Index, Pointer, Value, Variable, smaller
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.procedures import each_row, marked
from ulna.backends.cpu.kernels.render import Position, Renderer, is_any
from ulna.graph.dimensions import product
from ulna.lowering import procedures
from ulna.lowering.expression import Expression
from ulna.lowering.procedures import Sort, Suppress
from ulna.lowering.views import View

HEAP_CYCLES = 80
"""For one entry to find its place."""


@dataclass(frozen=True)
class Heap:
    """A binary heap. No entry is `above` the one on top."""

    kernel: Kernel
    entries: Pointer
    above: Callable[[Value, Value], Value]

    def arrange(self, size: Value) -> None:
        """Make a heap of the first entries."""
        parents = size >> 1
        with self.kernel.loop(0, parents, may_be_empty=True) as done:
            at = parents - done - 1
            self.sink((self.entries + at).load(), size, at)

    def sink(self, entry: Value, size: Value, at: Index = 0) -> None:
        """Replace an entry, by default the top. Which child rises is arithmetic, since no branch could predict it."""
        entries, hole = self.entries, Variable(self.kernel.index(at))
        with self.kernel.forever() as leave:
            leave((left := hole.value * 2 + 1) >= size)
            sibling = (entries + smaller(left + 1, size - 1)).load()
            child = left + self.above(sibling, (entries + left).load()).cast(left.dtype)
            leave(self.above(rising := (entries + child).load(), entry) ^ 1)
            (entries + hole.value).store(rising)
            hole.value = child
        (entries + hole.value).store(entry)

    def shrink(self, size: Value) -> None:
        """Drop the top, which leaves `size` entries."""
        self.sink((self.entries + size).load(), size)


def emit_sort(kernel: Kernel, primitive: Sort) -> Extent:
    rows, count = primitive.output.shape[:-1], primitive.output.shape[-1]
    for row in each_row(kernel, rows):
        _Sorter(kernel, primitive, row).emit()
    return Extent(primitive.heap.shape[0], product(rows) * (primitive.length + 2 * HEAP_CYCLES * count), "sort")


class _Sorter:
    """Holds the best so far with the worst of them on top, which is all that a later key is compared with.

    An entry is a key with its index where the two fit in 64 bits, and else the index alone.
    """

    def __init__(self, kernel: Kernel, primitive: Sort, row: dict[int, Index]) -> None:
        self.kernel, self.primitive, self.row = kernel, primitive, row
        self.is_packed = primitive.keys.dtype == INT32
        self.heap = Heap(kernel, _own(kernel, primitive.heap), self._is_worse)

    def emit(self) -> None:
        kernel, heap, output = self.kernel, self.heap, self.primitive.output
        count, top = kernel.index(kernel.size(output.shape[-1])), heap.entries.load
        with kernel.loop(0, count) as at:
            (heap.entries + at).store(self._entry(kernel.index(at)))
        heap.arrange(count)
        for index in marked(
            kernel, output.shape[-1], self.primitive.length, lambda at, lanes: self._keys(at, lanes) > self._key(top())
        ):
            with kernel.when(self._is_worse(top(), entry := self._entry(index))):
                heap.sink(entry, count)
        with kernel.loop(0, count) as done:
            place = count - done - 1
            index = applied(procedures.index_of, top()) if self.is_packed else top().cast(INT32)
            Position(kernel, {**self.row, len(self.row): place}).store(output, index)
            heap.shrink(place)

    def _keys(self, first: Index, lanes: int = 1) -> Value:
        return _along(self.kernel, self.primitive.keys, self.row, first, lanes)

    def _entry(self, index: Value) -> Value:
        return applied(procedures.entry, self._keys(index), index) if self.is_packed else index.cast(INT64)

    def _key(self, entry: Value) -> Value:
        if self.is_packed:
            return applied(procedures.key_of, entry)
        return self._keys(entry.cast(self.kernel.index_type))

    def _is_worse(self, entry: Value, other: Value) -> Value:
        if self.is_packed:
            return entry < other
        key, other_key = self._key(entry), self._key(other)
        return (key < other_key) | (key.equals(other_key) & (entry > other))


def emit_suppress(kernel: Kernel, primitive: Suppress) -> Extent:
    rows = primitive.output.shape[:2]
    for row in each_row(kernel, rows):
        _Suppressor(kernel, primitive, row).emit()
    cycles = primitive.boxes.shape[1] + HEAP_CYCLES * primitive.limit + 1
    return Extent(primitive.queue.shape[0], product(rows) * cycles, "suppression")


class _Suppressor:
    """Boxes leave a queue in order of score, and only then meet those that are taken. Most never have to."""

    def __init__(self, kernel: Kernel, primitive: Suppress, row: dict[int, Index]) -> None:
        self.kernel, self.primitive, self.row = kernel, primitive, row
        self.queue = Heap(kernel, _own(kernel, primitive.queue), operator.gt)
        self.taken = [_own(kernel, primitive.taken.index(1, side)) for side in range(4)]
        self.waiting, self.count = Variable(kernel.index(0)), Variable(kernel.index(0))
        thresholds = primitive.overlap_threshold, primitive.score_threshold, primitive.decay
        self.most_overlap, self.least_score, self.decay = map(Renderer(Position(kernel, {})), thresholds)

    def emit(self) -> None:
        kernel, primitive, queue = self.kernel, self.primitive, self.queue
        output, limit = Position(kernel, self.row).address(primitive.output), kernel.size(primitive.limit)
        self._fill_queue()
        with kernel.forever() as leave:
            leave(self.waiting.value.equals(0) | (self.count.value >= limit))
            best = queue.entries.load()
            index, score = (applied(part, best) for part in (procedures.index_of, procedures.score_of))
            box = self._box(index.cast(kernel.index_type))
            stands = self._is_clear(box)
            waits = kernel.constant(False, BOOL)
            if primitive.is_soft:
                lowered = self._lowered(score, box, index)
                stands &= lowered > self.least_score
                with kernel.when(waits := stands & lowered.differs(score)):
                    queue.sink(applied(procedures.score_entry, lowered, index), self.waiting.value)
            with kernel.when(waits ^ 1):
                self.waiting.value -= 1
                queue.shrink(self.waiting.value)
                with kernel.when(stands):
                    # Repeating the box fills the rest of the last vector with one that changes nothing.
                    for line, side in zip(self.taken, box, strict=True):
                        (line + self.count.value).store(side.splat(kernel.recipes.lanes))
                    self.count.value += 1
                    (output + self.count.value).store(index)
                    (output + self.count.value + limit).store(score.bitcast(INT32))
        output.store(self.count.value.cast(INT32))

    def _fill_queue(self) -> None:
        kernel, primitive = self.kernel, self.primitive

        def scores(first: Index, lanes: int = 1) -> Value:
            return _along(kernel, primitive.scores, self.row, first, lanes)

        for index in marked(kernel, 0, primitive.boxes.shape[1], lambda *span: scores(*span) > self.least_score):
            entry = applied(procedures.score_entry, scores(index), index)
            (self.queue.entries + self.waiting.value).store(entry)
            self.waiting.value += 1
            if primitive.is_soft:
                (_own(kernel, primitive.met) + index).store(0)
        self.queue.arrange(self.waiting.value)

    def _box(self, index: Value) -> list[Value]:
        places = (Position(self.kernel, {0: self.row[0], 1: index, 2: corner}) for corner in range(4))
        corners = [place.address(self.primitive.boxes).load() for place in places]
        return [applied(lambda *given, n=n: procedures.sides(*given)[n], *corners) for n in range(4)]

    def _overlaps(self, box: Sequence[Value], first: Index, lanes: int) -> Value:
        others = ((line + first).load(lanes) for line in self.taken)
        return applied(procedures.intersection_over_union, *others, *box)

    def _is_clear(self, box: Sequence[Value]) -> Value:
        """Whether no taken box overlaps it too much."""
        kernel, lanes, first = self.kernel, self.kernel.recipes.lanes, Variable(self.kernel.index(0))
        spread = [side.splat(lanes) for side in box]
        with kernel.forever() as leave:
            leave(first.value >= self.count.value)
            leave(is_any(self._overlaps(spread, first.value, lanes) > self.most_overlap))
            first.value += lanes
        return first.value >= self.count.value

    def _lowered(self, score: Value, box: Sequence[Value], index: Value) -> Value:
        """The score after the boxes that have been taken since it was last at the head of the queue."""
        kernel, met, lowered = self.kernel, _own(self.kernel, self.primitive.met) + index, Variable(score)
        with kernel.loop(met.load().cast(kernel.index_type), self.count.value, may_be_empty=True) as other:
            lowered.value = applied(self.primitive.decayed, lowered.value, self._overlaps(box, other, 1), self.decay)
        met.store(self.count.value.cast(np.int32))
        return lowered.value


def _own(kernel: Kernel, memory: View) -> Pointer:
    """The working memory of the call's first part, which serves for all its others."""
    return Position(kernel, {0: kernel.first_row}).address(memory)


def _along(kernel: Kernel, expression: Expression, row: dict[int, Index], first: Index, lanes: int) -> Value:
    return Renderer(Position(kernel, {**row, len(row): first}, len(row), lanes))(expression)
