"""Multiplying by lane, which 32-bit and 64-bit Arm share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ulna.backends.cpu.ir import Pointer, Value, Variable
from ulna.backends.cpu.recipes.portable import Dot, Weights, WideningDot

LANES = 4


class NeonDot(Dot):
    def starting_sums(self, bias: Pointer, lanes: int, count: int) -> Iterator[Value]:
        """Loaded for each pixel, since copying a register takes a turn in a pipe that could multiply."""
        return (bias.load(lanes, once=True) for _ in range(count))

    def load(self, inputs: Pointer, groups: int, slack: bool) -> Value:
        """At least that many. A power of two takes one instruction."""
        return inputs.to(self.word).load(1 << (groups - 1).bit_length() if slack else groups)


class LaneDot(NeonDot):
    """Each pixel's inputs are loaded a register at a time, and every multiplication names one lane of it.

    Inputs stay while weights pass by, so a tile needs one register for each pixel and two for all its weights.
    """

    groups_per_load = 4
    spare_registers = 2

    def most_pixels(self, registers: int, vectors: int) -> int:
        return (registers - self.spare_registers) // (vectors + 1)

    def multiply(
        self,
        sums: Sequence[Sequence[Variable]],
        inputs: Sequence[Pointer],
        groups: int,
        weights: Weights,
        *,
        slack: bool = False,
    ) -> None:
        steps = list(itertools.product(range(groups), range(len(sums[0]))))
        following = weights(0, 0)
        held = [self.load(pointer, groups, slack) for pointer in inputs]
        for (group, vector), ahead in zip(steps, [*steps[1:], None], strict=True):
            # Each load comes a step before its use, so that an in-order core has multiplications to hide it behind.
            factors, following = following, weights(*ahead) if ahead else following
            factors.function.keep_order()
            for row, words in zip(sums, held, strict=True):
                total = row[vector]
                total.value = self.accumulate(total.value, self.spread(words, group, total.lanes), factors)
            factors.function.keep_order()

    def spread(self, words: Value, group: int, lanes: int) -> Value:
        """One group of inputs in every lane, which LLVM folds into the multiplication."""
        return words.shuffle([group] * lanes).bitcast(self.input)


class WideningLaneDot(LaneDot, WideningDot):
    """`smlal`: one product of int16 in each lane."""

    groups_per_load = 8
