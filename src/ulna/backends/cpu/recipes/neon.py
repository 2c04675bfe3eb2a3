"""What 32-bit and 64-bit Arm share: multiplying by lane, and the instructions that LiteRT's rounding is modelled on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from ulna.backends.cpu.ir import Pointer, Value, Variable, concatenate
from ulna.backends.cpu.recipes.portable import Dot, HardwareHalves, Requantizer, Weights, WideningDot, pieces
from ulna.lowering.quantized import Requantization
from ulna.ops.rounding import Rounding, fixed_point
from ulna.records import Array

LANES = 4


class LaneDot(Dot):
    """Each pixel's inputs are loaded a register at a time, and every multiplication names one lane of it.

    Inputs stay while weights pass by, so a tile needs one register for each pixel and two for all its weights.
    """

    groups_per_load = 4
    spare_registers = 2
    settles_groups: ClassVar[bool] = False
    """Whether it spills unless sums are settled for every group, and not only every load. That doubles LLVM's time."""

    def most_pixels(self, registers: int, vectors: int) -> int:
        return (registers - self.spare_registers) // (vectors + 1)

    def multiply(
        self, sums: Sequence[Sequence[Variable]], inputs: Sequence[Pointer], groups: int, weights: Weights
    ) -> None:
        held = [pointer.to(self.word).load(groups) for pointer in inputs]
        for group in range(groups):
            for vector, column in enumerate(zip(*sums, strict=True)):
                factors = weights(group, vector)
                # After the load, which can then overlap the group before.
                if not vector and (not group or self.settles_groups):
                    for total in itertools.chain(*sums):
                        total.value = self.settled(total.value)
                for total, words in zip(column, held, strict=True):
                    total.value = self.accumulate(total.value, self.spread(words, group, total.lanes), factors)

    def settled(self, sums: Value) -> Value:
        return sums.function.value(f'call {sums.type} asm sideeffect "", "=w,0"({sums})', sums.dtype, sums.lanes)

    def spread(self, words: Value, group: int, lanes: int) -> Value:
        """One group of inputs in every lane, which LLVM folds into the multiplication."""
        return words.shuffle([group] * lanes).bitcast(self.input)


class WideningLaneDot(LaneDot, WideningDot):
    """`smlal`: one product of int16 in each lane."""

    groups_per_load = 8


class NeonRequantizer(Requantizer):
    """`sqrdmulh` is the first of `Rounding.TWICE`'s roundings, and `srshl` the second, except that its ties go up.

    Taking one from a negative number first sends them away from zero. Below a ReLU that makes no difference.
    """

    def __init__(self, recipes: NeonRecipes, requantization: Requantization) -> None:
        self.recipes, self.low, self.high = recipes, requantization.low, requantization.high
        multiplier, exponent = fixed_point(requantization.ratios)
        self.tables = {"multiplier": multiplier, "shift": np.minimum(exponent, 0)}
        if (exponent > 0).any():
            self.tables["left_shift"] = np.maximum(exponent, 0)
        self.always_shifts = (exponent < 0).all()

    def constants(self, channels: Array) -> Array:
        vectors = [values[channels].astype(np.int32) for values in self.tables.values()]
        return np.ascontiguousarray(np.concatenate(vectors, axis=-1)).view(np.uint8)

    def scale(self, sums: Sequence[Value], constants: Pointer, spare_registers: int) -> list[Value]:
        held = {name: (constants.to(np.int32) + LANES * at).load(LANES) for at, name in enumerate(self.tables)}
        scaled = []
        for value in sums:
            value = value << held["left_shift"] if "left_shift" in held else value
            value = self.recipes.high_product(value, held["multiplier"])
            if self.low < 0:
                value += (value if self.always_shifts else value & held["shift"]) >> 31
            scaled.append(self.recipes.instruction("rounding_shift", value, held["shift"]))
        return scaled

    def narrow(self, scaled: Sequence[Value], channels: Sequence[int]) -> Value:
        name = self.recipes.intrinsics["narrow"]
        halves = [value.function.call(name, np.int16, LANES, value) for value in scaled]
        return concatenate(halves).shuffle(np.argsort(channels).tolist()).maximum(self.low).minimum(self.high)

    def best_order(self, vectors: int) -> list[int]:
        return list(range(vectors * LANES))


class NeonRecipes(HardwareHalves):
    intrinsics: ClassVar[Mapping[str, str]]
    """LLVM's names for the instructions on four int32, which differ between the two architectures."""

    def instruction(self, name: str, left: Value, right: Value) -> Value:
        return left.function.call(self.intrinsics[name], np.int32, LANES, left, right)

    def requantizer(self, requantization: Requantization, reach: Array) -> Requantizer | None:
        return NeonRequantizer(self, requantization) if requantization.rounding is Rounding.TWICE else None

    def high_product(self, left: Value, right: Value) -> Value:
        return _by_register(lambda *operands: self.instruction("high_product", *operands), left, right)

    def rounding_shift(self, value: Value, places: Value) -> Value:
        def shifted(value: Value, shift: Value) -> Value:
            negative = (value if places.name.isdigit() and int(places.name) else value & shift) >> 31
            return self.instruction("rounding_shift", value.intrinsic("sadd.sat", negative), shift)

        return _by_register(shifted, value, 0 - places)

    def bounded(self, function: str, bound: Value, value: Value) -> Value:
        """One instruction, where a comparison and a selection are two."""
        return value.intrinsic(function, bound)


def _by_register(step: Callable[[Value, Value], Value], left: Value, right: Value) -> Value:
    left, right = left.matched(right)
    return concatenate(list(map(step, pieces(left, LANES), pieces(right, LANES)))).resize(left.lanes)
