"""Byte products for Arm cores that have no `sdot`: `smull` and `smlal` make eight a cycle, where int16 makes four.

The sum of two such products is kept in 16 bits. It can overflow only where both weights are -128.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from ulna.backends.cpu.ir import Pointer, Value, Variable, concatenate
from ulna.backends.cpu.recipes.lane_dots import LANES, NeonDot
from ulna.backends.cpu.recipes.portable import Dot, Weights, byte_excess, pieces
from ulna.records import Array

_Step: TypeAlias = tuple[Sequence[Variable], Sequence[tuple[Sequence[Value], Sequence[Value]]]]
"""Some sums, and for each the two halves of its inputs and of its weights."""
_TURNS = (0, 1, 3, 2)
"""In each of a load's four steps, lane j meets the pair j ^ turn of either half. One `rev` makes each order."""


@dataclass(frozen=True)
class _BytePairs(NeonDot):
    input = weight = np.dtype(np.int8)
    sum: ClassVar = np.dtype(np.int32)

    multiply_long: str
    """LLVM's name of `smull`, which differs between the two architectures."""

    def _products(self, inputs: Value, weights: Value) -> Value:
        return inputs.function.call(self.multiply_long, np.int16, 2 * LANES, inputs, weights)


@dataclass(frozen=True)
class PairedByteDot(_BytePairs):
    """Each lane of int16 gains two products, and `sadalp` adds neighbouring lanes to a sum.

    No multiplication of bytes can name a lane. So where 16 inputs are left, they are loaded as they lie and turned
    past the sums, and the weights are packed to match. Any others are spread over a register, two at a time.
    """

    depth = 4
    groups_per_load = 4

    add_pairs: Callable[[Value, Value], Value]
    """`sadalp`, of sums and products."""
    overlaps: bool
    """Whether there are registers to begin a step before the last is added up, so that nothing waits for a result."""

    @staticmethod
    def is_exact(weights: Array) -> bool:
        """The two weights of a lane lie 8 or 2 apart."""
        rows = weights.reshape(len(weights), -1)
        lowest = rows == byte_excess(weights)[:, None] - 128
        return not any((lowest[:, gap:] & lowest[:, :-gap]).any() for gap in (2, 8))

    def most_pixels(self, registers: int, vectors: int) -> int:
        return (registers - registers // 4) // (vectors + 1) - (registers < 32)

    def arrange(self, weights: Array) -> Array:
        """A vector's weights are [half, lane, 2]."""
        pairs, groups = weights.view(np.int16), weights.shape[-1] // self.depth
        group, half, lane = np.ix_(range(groups), range(2), range(LANES))
        turned = group // 4 * 8 + half * LANES + (lane ^ np.array(_TURNS)[group % 4])
        taken = pairs[..., lane, np.where(group < groups - groups % 4, turned, 2 * group + half)]
        return np.ascontiguousarray(taken).reshape(*pairs.shape[:-2], groups, -1).view(np.int8)

    def multiply(
        self,
        sums: Sequence[Sequence[Variable]],
        inputs: Sequence[Pointer],
        groups: int,
        weights: Weights,
        *,
        slack: bool = False,
    ) -> None:
        held = [self.load(pointer, groups, slack).bitcast(np.int16) for pointer in inputs]
        is_whole = groups == len(_TURNS)
        steps = self._turned(sums, held, weights) if is_whole else self._spread(sums, held, weights, groups)
        function = held[0].function
        waiting: list[tuple[Variable, Value]] = []
        for totals, operands in steps:
            firsts = [self._products(x[0], w[0]) for x, w in operands]
            function.keep_order()
            self._widen(waiting)
            seconds = (self._products(x[1], w[1]) for x, w in operands)
            waiting = [(total, first + second) for total, first, second in zip(totals, firsts, seconds, strict=True)]
            if not self.overlaps:
                self._widen(waiting)
            function.keep_order()
        self._widen(waiting)

    def _widen(self, waiting: list[tuple[Variable, Value]]) -> None:
        while waiting:
            total, products = waiting.pop(0)
            total.value = self.add_pairs(total.value, products)

    def _turned(self, sums: Sequence[Sequence[Variable]], held: list[Value], weights: Weights) -> Iterator[_Step]:
        """A vector of all the pixels at a time. Its weights are loaded a step before."""
        steps = list(itertools.product(range(len(_TURNS)), range(len(sums[0]))))
        following = weights(0, 0)
        for (group, vector), ahead in zip(steps, [*steps[1:], None], strict=True):
            if group and not vector:
                order = [pair ^ _TURNS[group] ^ _TURNS[group - 1] for pair in range(2 * LANES)]
                held = [opaque(pairs.shuffle(order)) for pairs in held]
            factors, following = pieces(following, 8), weights(*ahead) if ahead else following
            yield [row[vector] for row in sums], [(pieces(pairs.bitcast(np.int8), 8), factors) for pairs in held]

    def _spread(
        self, sums: Sequence[Sequence[Variable]], held: list[Value], weights: Weights, groups: int
    ) -> Iterator[_Step]:
        """All the vectors of a pixel at a time."""
        for group in range(groups):
            factors = [pieces(weights(group, vector), 8) for vector in range(len(sums[0]))]
            for row, pairs in zip(sums, held, strict=True):
                spread = [pairs.shuffle([2 * group + half] * LANES).bitcast(np.int8) for half in range(2)]
                yield row, [(spread, halves) for halves in factors]


def opaque(value: Value) -> Value:
    """The same, but LLVM cannot make the next order from an earlier one, which would keep both in registers."""
    return value.function.value(f'call {value.type} asm "", "=w,0"({value})', value.dtype, value.lanes)


@dataclass(frozen=True)
class DepthwisePairedByteDot(_BytePairs):
    """Two taps of eight channels, added up in int16 and then widened by `saddw`."""

    depth = 2
    vectors_at_once = 2

    def fitting(self, weights: Array) -> Array:
        return np.clip(weights, -127, 127)

    def block(self, vector_bytes: int) -> int:
        return 2 * LANES

    def interleaved_channels(self, block: int, part: int) -> list[int]:
        return list(range(block))

    def arrange(self, weights: Array) -> Array:
        """A vector's weights are [tap, lane]."""
        return weights.swapaxes(-1, -2)

    def interleave(self, taps: Sequence[Value], channels: Sequence[int]) -> Value:
        return concatenate(taps[::-1])

    def tap_weights(self, packed: Pointer, lanes: int, used: Sequence[bool]) -> Value:
        """The second tap comes first, since it is the one that counts in a group that overlaps the last."""
        return concatenate([(packed + slot * lanes).load(lanes, once=True) for slot in (1, 0)[: 1 + used[0]]])

    def starting_sums(self, bias: Pointer, lanes: int, count: int) -> Iterator[Value]:
        """`saddw` need not write the register that it reads."""
        return Dot.starting_sums(self, bias, lanes, count)

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        first, *others = map(self._products, pieces(inputs, sums.lanes), pieces(weights, sums.lanes))
        return sums + sum(others, first).cast(np.int32)
