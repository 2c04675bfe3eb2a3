"""Attention for a block of queries, which lie along the lanes of a few vectors.

Both products then broadcast single numbers of the keys and values from where they lie, so only the block's queries
are packed, and the softmax never combines the lanes of a vector. On the stack, the queries are [depth, queries],
the scores [keys, queries], and the sums [value depth, queries].
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ulna.backends.cpu.ir import BOOL, INT32, Index, Pointer, Value, Variable, concatenate
from ulna.backends.cpu.kernels.attention.workspace import FLOAT32, Workspace, folded, prefetch
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.backends.cpu.kernels.strided import load_transposed
from ulna.backends.cpu.recipes.portable import Recipes, pieces
from ulna.lowering.expression import Expression, walk
from ulna.lowering.views import View

KEYS = 48
"""In a block: whole tiles on every target, and few enough that rows of a cache with wide strides stay in L1."""


def width(recipes: Recipes) -> int:
    """The queries in a block: two vectors, or four where vectors are short and registers are many."""
    return recipes.lanes * (4 if recipes.lanes == 4 and recipes.registers >= 32 else 2)


def _tile_height(recipes: Recipes) -> int:
    """As many rows of sums as the registers hold, while each row of keys can still have one for its address."""
    return min(8, recipes.dot(FLOAT32).most_pixels(recipes.registers, width(recipes) // recipes.lanes))


def emit(space: Workspace, sequence: Index, head: Index, first: Index, end: Index) -> None:
    """The queries from `first` to `end`. If they are fewer than a block, it takes in earlier ones and drops them."""
    kernel, primitive, lanes = space.kernel, space.primitive, width(space.kernel.recipes)
    block = _Block(space, sequence, head, end - lanes, lanes)
    query, stride = block.position().address(primitive.query), kernel.size(primitive.query.strides[2])
    _transpose(kernel, query, stride, (lanes, space.depth), space.queries, primitive.scale)
    with kernel.loop(0, space.pitch) as row:
        (space.sums + row * lanes).store(kernel.constant(0, FLOAT32, lanes))
    highest, total = map(Variable, space.start(block.position()))
    keys, values = space.caches(sequence, head)

    starts, ends = space.visible_keys(block.position())
    earliest, all_from, all_until, latest = (
        folded(bounds, combine).cast(kernel.index_type)
        for bounds in (starts, ends)
        for combine in (Value.minimum, Value.maximum)
    )
    with kernel.loop(earliest, latest, KEYS, may_be_empty=True) as key:
        count = (latest - key).minimum(KEYS)
        block_keys, block_values = keys + key * space.key_stride, values + key * space.value_stride
        block.score(block_keys, block_values, count)
        block.adjust(key, count)
        if starts.lanes > 1 or ends.lanes > 1:
            with kernel.when((all_from > key) | (all_until < count + key)):
                block.hide(key, count, starts, ends)
        shrinkage = block.weigh(count, highest, total, block_keys + KEYS * space.key_stride)
        block.accumulate(block_values, count, shrinkage)

    # The queries are done with, so their room takes the sums with one row for each query.
    _transpose(kernel, space.sums, lanes, (space.pitch, lanes), space.queries)
    space.scores.store(total.value)
    with kernel.loop(first, end) as row:
        lane = row - block.first
        space.store(sequence, head, row, space.queries + lane * space.pitch, (space.scores + lane).load())


@dataclass
class _Block:
    space: Workspace
    sequence: Index
    head: Index
    first: Index
    lanes: int

    def position(self, key: Index = 0) -> Position:
        coordinates = {0: self.sequence, 1: self.head, 2: self.first} | ({3: key} if key else {})
        return Position(self.space.kernel, coordinates, 2, self.lanes)

    def score(self, keys: Pointer, values: Pointer, count: Value) -> None:
        space, kernel = self.space, self.space.kernel
        height = _tile_height(kernel.recipes)
        with kernel.loop(0, count, height) as first:
            rows = space.tile_of_keys(keys, values, first, height, count)
            sums = [self._in_registers(kernel.constant(0, FLOAT32, self.lanes)) for _ in rows]
            for start, length in kernel.stretches(space.depth, 4):
                self._multiply_add(sums, [row + start for row in rows], space.queries + start * self.lanes, length)
            for row, vectors in enumerate(sums):
                (space.scores + (first + row) * self.lanes).store(concatenate([each.value for each in vectors]))

    def adjust(self, first: Index, count: Value) -> None:
        """Apply the primitive's expression for a score. A mask with a row for each query is transposed first."""
        score = self.space.primitive.score
        if score.function == "result":
            return
        masks = {node: self._transposed(node.detail.view, first, count) for node in walk(score) if _has_rows(node)}
        for key, slot in self._scores(count):
            loaded = {node: (mask + key * self.lanes).load(self.lanes).cast(node.dtype) for node, mask in masks.items()}
            slot.store(Renderer(self.position(first + key), slot.load(self.lanes), loaded)(score).splat(self.lanes))

    def _transposed(self, mask: View, first: Index, count: Value) -> Pointer:
        kernel, start = self.space.kernel, self.position(first).address(mask)
        target = self.space.allocate(KEYS * self.lanes)
        _transpose(kernel, start, kernel.size(mask.strides[2]), (self.lanes, count), target)
        return target

    def hide(self, first: Index, count: Value, starts: Value, ends: Value) -> None:
        """For a block of keys that not all of the queries see whole."""
        for key, slot in self._scores(count):
            number = self.space.kernel.index(first + key).cast(INT32)
            slot.store(((starts <= number) & (ends > number)).select(slot.load(self.lanes), -math.inf))

    def weigh(self, count: Value, highest: Variable, total: Variable, next_keys: Pointer) -> Value:
        """Turn the scores into weights. Returns the factor by which the earlier sums shrink.

        This step loads little, so it is the one that fetches the next block's keys.
        """
        space, kernel, before, lanes = self.space, self.space.kernel, highest.value, 2 * self.lanes
        # Two keys at a time, as one key's chain of operations is too long to keep the processor busy.
        (space.scores + count * self.lanes).store(kernel.constant(-math.inf, FLOAT32, self.lanes))
        found = Variable(concatenate([before, before]))
        for _, slot in self._scores(count, 2):
            found.value = space.larger(found.value, slot.load(lanes))
        highest.value = after = folded(found.value, space.larger, self.lanes)
        shrinkage, added = space.weight(before - after), Variable(kernel.constant(0, FLOAT32, self.lanes))
        for key, slot in self._scores(count, 2):
            for row in range(2):
                prefetch(next_keys + (key + row) * space.key_stride, space.depth)
            slot.store(weights := space.weight(slot.load(lanes) - concatenate([after, after])))
            added.value += folded(weights, operator.add, self.lanes)
        total.value = total.value.intrinsic("fmuladd", shrinkage, added.value)
        return shrinkage

    def accumulate(self, values: Pointer, count: Value, shrinkage: Value) -> None:
        space, kernel = self.space, self.space.kernel
        for first, height in kernel.stretches(space.value_depth, _tile_height(kernel.recipes)):
            slots = [space.sums + (first + row) * self.lanes for row in range(height)]
            sums = [self._in_registers(slot.load(self.lanes) * shrinkage) for slot in slots]
            for key in _in_pairs(kernel, count):
                value = values + first + key * space.value_stride
                self._multiply_add(sums, [value + row for row in range(height)], space.scores + key * self.lanes, 1)
            for slot, vectors in zip(slots, sums, strict=True):
                slot.store(concatenate([each.value for each in vectors]))

    def _in_registers(self, row: Value) -> list[Variable]:
        return list(map(Variable, pieces(row, self.space.kernel.recipes.lanes)))

    def _multiply_add(
        self, sums: Sequence[Sequence[Variable]], numbers: Sequence[Pointer], rows: Pointer, count: int
    ) -> None:
        """Each row of sums gains `count` of its own consecutive numbers, times as many consecutive `rows`."""
        recipes = self.space.kernel.recipes
        dot = recipes.dot(FLOAT32)

        def factors(first: int, row: int, vector: int) -> Value:
            return (rows + ((first + row) * self.lanes + vector * recipes.lanes)).load(recipes.lanes)

        for first in range(0, count, dot.groups_per_load):
            groups = min(dot.groups_per_load, count - first)
            dot.multiply(sums, [start + first for start in numbers], groups, functools.partial(factors, first))

    def _scores(self, count: Value, step: int = 1) -> Iterator[tuple[Index, Pointer]]:
        with self.space.kernel.loop(0, count, step) as key:
            yield key, self.space.scores + key * self.lanes


def _has_rows(node: Expression) -> bool:
    """Whether it loads from a mask that is contiguous along the keys, and differs between queries."""
    if node.function != "load" or node.dtype not in (FLOAT32, BOOL):
        return False
    return node.detail.view.strides[2] != 0 and node.detail.view.strides[3] == 1


def _in_pairs(kernel: Kernel, count: Value) -> Iterator[Index]:
    """A loop that is unrolled once."""
    with kernel.loop(0, count & -2, 2, may_be_empty=True) as first:
        yield from (first, first + 1)
    with kernel.when((count & 1).differs(0)):
        yield count - 1


def _transpose(
    kernel: Kernel, source: Pointer, stride: Index, shape: tuple[int, Index], target: Pointer, factor: float = 1
) -> None:
    """Copy a matrix whose rows are `stride` apart as floats of [columns, rows]. The rows must fill whole vectors."""
    (rows, columns), lanes = shape, kernel.recipes.lanes
    with kernel.loop(0, rows, lanes) as first:
        for stretch in kernel.sweep(columns, 1 if isinstance(columns, int) and columns < 4 else 4):
            turned = load_transposed(source + first * stride + stretch.start, stride, lanes, stretch.width)
            for column, vector in enumerate(turned):
                (target + ((stretch.start + column) * rows + first)).store(vector.cast(FLOAT32).splat(lanes) * factor)
