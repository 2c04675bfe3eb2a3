"""What the two forms of the attention kernel share: their stack, the softmax's arithmetic, and storing a result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from ulna.backends.cpu.ir import Index, Pointer, Value
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.lowering.attention import LOWEST, Attend

FLOAT32 = np.dtype(np.float32)
LINE = 16
"""Floats in a cache line, and in the widest vector."""
_POWERS_OF_TWO = (0.00132647272, 0.00967151281, 0.0555073374, 0.240222421, 0.693146978, 1.0)
"""A minimax fit of 2**x on [-1/2, 1/2], from the highest power down, with a relative error of 1e-7."""
_EXPONENT_SHIFT = 1.5 * 2**23 + 127
"""Adding this to a float32 rounds it to an integer, and leaves that in the low bits as a biased exponent."""


class Workspace:
    def __init__(self, kernel: Kernel, primitive: Attend, queries: int, keys: int) -> None:
        """With room for a block of that many queries and keys. Each form has its own layout for it."""
        self.kernel, self.primitive = kernel, primitive
        self.depth, self.value_depth = int(primitive.query.shape[3]), int(primitive.value.shape[3])
        self.pitch = -(-max(self.depth, self.value_depth) // LINE) * LINE
        """Room for a head of queries or of values, in whole vectors."""
        self.queries, self.sums = (self.allocate(queries * self.pitch) for _ in range(2))
        self.scores = self.allocate(queries * (keys + LINE))
        self.key_stride, self.value_stride = (kernel.size(view.strides[2]) for view in (primitive.key, primitive.value))

    def allocate(self, count: int) -> Pointer:
        with self.kernel.at_entry():
            return self.kernel.pointer(f"alloca float, i32 {count}, align 64", FLOAT32)

    def caches(self, sequence: Index, head: Index) -> tuple[Pointer, Pointer]:
        """The first key and the first value that serve a head of queries."""
        position = Position(self.kernel, {0: sequence, 1: head // int(self.primitive.group)})
        return position.address(self.primitive.key), position.address(self.primitive.value)

    def tile_of_keys(self, keys: Pointer, values: Pointer, first: Index, height: int, count: Value) -> list[Pointer]:
        """Past the last of `count` keys, a tile repeats that one. This also starts to fetch the keys' values."""
        for row in range(height):
            prefetch(values + first * self.value_stride + row * self.value_stride, self.value_depth)
        start, spare = keys + first * self.key_stride, count - 1 - first
        return [start, *(start + spare.minimum(row) * self.key_stride for row in range(1, height))]

    def larger(self, left: Value, right: Value) -> Value:
        """Either may win if one is NaN. The weight of a score that is NaN is NaN all the same."""
        return self.kernel.recipes.bounded("maximum", left, right)

    def weight(self, distance: Value) -> Value:
        """exp of a score less the highest one: exactly one at zero, and exactly zero from -88 down."""
        number = functools.partial(self.kernel.constant, to=FLOAT32)
        distance = self.larger(number(-88), distance)
        shifted = distance.intrinsic("fmuladd", number(1 / math.log(2)), number(_EXPONENT_SHIFT))
        fraction = distance.intrinsic("fmuladd", number(1 / math.log(2)), _EXPONENT_SHIFT - shifted)
        series = number(_POWERS_OF_TWO[0])
        for coefficient in _POWERS_OF_TWO[1:]:
            series = series.intrinsic("fmuladd", fraction, number(coefficient))
        weight: Value = series * (shifted.bitcast(np.int32) << 23).bitcast(FLOAT32)
        return weight

    def start(self, position: Position) -> tuple[Value, Value]:
        """The highest score and the sum of the weights, before any key."""
        lowest = self.kernel.constant(LOWEST, FLOAT32, position.lanes)
        if self.primitive.sink.detail == -math.inf:
            return lowest, self.kernel.constant(0, FLOAT32, position.lanes)
        sink = Renderer(position)(self.primitive.sink)
        highest = self.larger(lowest, sink)
        return highest, self.weight(sink - highest)

    def visible_keys(self, position: Position) -> tuple[Value, Value]:
        render = Renderer(position)
        return render(self.primitive.first_key), render(self.primitive.end_key)

    def store(self, sequence: Index, head: Index, query: Index, sums: Pointer, total: Value) -> None:
        """One query's result, from its weighted values and the sum of its weights."""
        kernel, primitive, row = self.kernel, self.primitive, {0: sequence, 1: head, 2: query}
        fallback = Renderer(Position(kernel, row))(primitive.fallback)
        inverse = kernel.constant(1, FLOAT32) / total
        for stretch in kernel.sweep(self.value_depth, min(kernel.recipes.lanes, self.value_depth)):
            mean = total.equals(0).select(fallback, (sums + stretch.start).load(stretch.width) * inverse)
            position = Position(kernel, row | {3: stretch.start}, 3, stretch.width)
            position.store(primitive.output, Renderer(position, mean)(primitive.expression))


def prefetch(start: Pointer, count: int) -> None:
    for offset in range(0, count, LINE):
        (start + offset).prefetch()


def folded(value: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """The halves of a vector combined, until that many lanes are left."""
    while (half := value.lanes // 2) >= lanes:
        value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
    return value
