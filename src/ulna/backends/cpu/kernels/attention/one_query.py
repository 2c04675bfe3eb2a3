"""Attention for one query in a few heads of a group, which share each load of a key or a value.

Vectors run along a head, and along the keys for the softmax. Every key and value is used only once for each head,
so memory sets the pace: the values of a block are fetched while its keys are scored, and the next keys while its
values are added. On the stack, the queries and the sums are [heads, depth], and the scores [heads, keys].
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from ulna.backends.cpu.ir import Index, Pointer, Value, Variable
from ulna.backends.cpu.kernels.attention.workspace import FLOAT32, LINE, Workspace, folded, prefetch
from ulna.backends.cpu.kernels.render import Position, Renderer

KEYS = 64
"""In a block."""
_SCORES_PITCH = KEYS + LINE
_TILE_KEYS = 4
"""Their sums fold into one vector of four."""


def emit(space: Workspace, sequence: Index, head: Index, heads: int, query: Index) -> None:
    kernel, lanes = space.kernel, space.kernel.recipes.lanes
    state = _Query(space, sequence, head, heads, query, *(space.allocate(heads * lanes) for _ in range(3)))
    state.begin()
    keys, values = space.caches(sequence, head)
    first, end = (bound.cast(kernel.index_type) for bound in space.visible_keys(state.position(0)))
    with kernel.loop(first, end, KEYS, may_be_empty=True) as key:
        count = (end - key).minimum(KEYS)
        block_keys, block_values = keys + key * space.key_stride, values + key * space.value_stride
        state.score(block_keys, block_values, count)
        with kernel.loop(0, heads) as member:
            state.adjust(member, key, count)
            state.weigh(member, count)
        state.accumulate(block_values, block_keys + KEYS * space.key_stride, count)
    with kernel.loop(0, heads) as member:
        total = folded((state.totals + member * lanes).load(lanes), operator.add)
        space.store(sequence, head + member, query, space.sums + member * space.pitch, total)


@dataclass
class _Query:
    space: Workspace
    sequence: Index
    head: Index
    heads: int
    query: Index
    highest: Pointer
    """For each head, a vector that repeats its highest score."""
    shrinkages: Pointer
    """Likewise the factor by which the last block made its earlier sums shrink."""
    totals: Pointer
    """For each head, a vector whose lanes add up to its weights."""

    def position(self, member: Index, key: Index = 0, count: int = 1) -> Position:
        coordinates = {0: self.sequence, 1: self.head + member, 2: self.query} | ({3: key} if key else {})
        return Position(self.space.kernel, coordinates, 3, count)

    def begin(self) -> None:
        space, kernel, lanes = self.space, self.space.kernel, self.space.kernel.recipes.lanes
        zeros = kernel.constant(0, FLOAT32, lanes)
        with kernel.loop(0, self.heads) as member:
            source, row = self.position(member).address(space.primitive.query), member * space.pitch
            for start, length in kernel.stretches(space.depth, lanes):
                (space.queries + row + start).store(self._load(source + start, length) * space.primitive.scale)
            with kernel.loop(0, space.pitch, lanes) as start:
                (space.sums + row + start).store(zeros)
            highest, total = space.start(self.position(member))
            (self.highest + member * lanes).store(highest.splat(lanes))
            (self.totals + member * lanes).store(zeros)
            (self.totals + member * lanes).store(total)

    def score(self, keys: Pointer, values: Pointer, count: Value) -> None:
        space, kernel, lanes = self.space, self.space.kernel, self.space.kernel.recipes.lanes
        with kernel.loop(0, count, _TILE_KEYS) as first:
            rows = space.tile_of_keys(keys, values, first, _TILE_KEYS, count)
            for members in self._tiles_of_heads():
                sums = [[Variable(kernel.constant(0, FLOAT32, lanes)) for _ in rows] for _ in members]
                for start, length in kernel.stretches(space.depth, lanes):
                    queries = [(space.queries + member * space.pitch + start).load(lanes) for member in members]
                    for column, row in enumerate(rows):
                        key = self._load(row + start, length)
                        for own, query in zip(sums, queries, strict=True):
                            own[column].value = key.intrinsic("fmuladd", query, own[column].value)
                for member, (a, b, c, d) in zip(members, sums, strict=True):
                    upper, lower = (operator.add(*_zipped(x.value, y.value, 1)) for x, y in ((a, b), (c, d)))
                    scores = folded(operator.add(*_zipped(upper, lower, 2)), operator.add, _TILE_KEYS)
                    (space.scores + member * _SCORES_PITCH + first).store(scores)

    def adjust(self, member: Index, first: Index, count: Value) -> None:
        """Apply the primitive's expression for a score, and fill up the last line with scores of no weight."""
        space, kernel, lanes = self.space, self.space.kernel, self.space.kernel.recipes.lanes
        scores, whole = space.scores + member * _SCORES_PITCH, count & -lanes
        if space.primitive.score.function != "result":
            for start, stop, step in ((0, whole, lanes), (whole, count, 1)):
                with kernel.loop(start, stop, step, may_be_empty=True) as key:
                    render = Renderer(self.position(member, first + key, step), (scores + key).load(step))
                    (scores + key).store(render(space.primitive.score).splat(step))
        (scores + count).store(kernel.constant(-math.inf, FLOAT32, LINE))

    def weigh(self, member: Index, count: Value) -> None:
        space, kernel, lanes = self.space, self.space.kernel, self.space.kernel.recipes.lanes
        scores, own = space.scores + member * _SCORES_PITCH, member * lanes
        found = Variable(before := (self.highest + own).load(lanes))
        with kernel.loop(0, count, lanes) as key:
            found.value = space.larger(found.value, (scores + key).load(lanes))
        (self.highest + own).store(highest := folded(found.value, space.larger).splat(lanes))
        (self.shrinkages + own).store(shrinkage := space.weight(before - highest))
        total = Variable((self.totals + own).load(lanes) * shrinkage)
        with kernel.loop(0, count, LINE) as key:
            (scores + key).store(weights := space.weight((scores + key).load(LINE) - highest.lane(0)))
            total.value += folded(weights, operator.add, lanes)
        (self.totals + own).store(total.value)

    def accumulate(self, values: Pointer, next_keys: Pointer, count: Value) -> None:
        space, kernel, lanes = self.space, self.space.kernel, self.space.kernel.recipes.lanes
        for members in self._tiles_of_heads():
            vectors = 8 if len(members) * 8 <= kernel.recipes.registers - 4 else 4
            for first, length in kernel.stretches(space.value_depth, vectors * lanes):
                starts = range(0, length, lanes)
                slots = [[space.sums + (member * space.pitch + at) + first for at in starts] for member in members]
                sums = [
                    [Variable(slot.load(lanes) * (self.shrinkages + member * lanes).load(lanes)) for slot in own]
                    for member, own in zip(members, slots, strict=True)
                ]
                with kernel.loop(0, count) as key:
                    if members.start == 0:
                        prefetch(next_keys + first + key * space.key_stride, length)
                    weights = [(space.scores + member * _SCORES_PITCH + key).load().splat(lanes) for member in members]
                    for column, at in enumerate(starts):
                        value = self._load(values + first + key * space.value_stride + at, min(lanes, length - at))
                        for own, weight in zip(sums, weights, strict=True):
                            own[column].value = value.intrinsic("fmuladd", weight, own[column].value)
                for own_slots, own in zip(slots, sums, strict=True):
                    for slot, total in zip(own_slots, own, strict=True):
                        slot.store(total.value)

    def _tiles_of_heads(self) -> Iterator[range]:
        """As few and as even as the registers allow, which hold four sums and one operand for each head."""
        tiles = -(-self.heads // ((self.space.kernel.recipes.registers - 1) // 5))
        return (range(tile * self.heads // tiles, (tile + 1) * self.heads // tiles) for tile in range(tiles))

    def _load(self, start: Pointer, count: int) -> Value:
        """A whole vector, with zeros after that many numbers."""
        kernel, lanes = self.space.kernel, self.space.kernel.recipes.lanes
        order = [min(lane, count) for lane in range(lanes)]
        return start.load(count).shuffle(order, kernel.constant(0, FLOAT32, count))


def _zipped(left: Value, right: Value, run: int) -> tuple[Value, Value]:
    """Within each four lanes, runs of one or two from each side in turn: of the low halves, and of the high halves.

    Each is one instruction on every target, which no shuffle that crosses 128 bits is.
    """
    other = left.lanes
    pattern = (0, other, 1, other + 1) if run == 1 else (0, 1, other, other + 1)
    low, high = ([four + half + lane for four in range(0, other, 4) for lane in pattern] for half in (0, 2))
    return left.shuffle(low, right), left.shuffle(high, right)
