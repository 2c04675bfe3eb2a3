"""What 32-bit and 64-bit Arm share, such as the instructions that LiteRT's rounding is modelled on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from ulna.backends.cpu.ir import Pointer, Value, concatenate
from ulna.backends.cpu.recipes.lane_dots import LANES
from ulna.backends.cpu.recipes.neon_bytes import DepthwisePairedByteDot, PairedByteDot
from ulna.backends.cpu.recipes.portable import Dot, HardwareHalves, Requantizer, pieces
from ulna.graph.types import DType
from ulna.lowering.primitives import Contraction
from ulna.lowering.quantized import Requantization
from ulna.ops.rounding import Rounding, fixed_point
from ulna.records import Array


class NeonRequantizer(Requantizer):
    """`sqrdmulh` is the first of `Rounding.TWICE`'s roundings, and `srshl` the second, except that its ties go up.

    Taking one from a negative number first sends them away from zero. Below a ReLU that makes no difference.
    Where all channels have the same shift, `sqrshrn` makes it and narrows too.
    """

    def __init__(self, recipes: NeonRecipes, requantization: Requantization, reach: Array) -> None:
        self.recipes, self.minds_sign = recipes, requantization.low < 0
        multiplier, exponent = fixed_point(requantization.ratios)
        self.common_shift = -int(exponent[0]) if not np.ptp(exponent) and -16 <= exponent[0] < 0 else 0
        self.tables = {"multiplier": multiplier}
        if not self.common_shift:
            self.tables["shift"] = np.minimum(exponent, 0)
        if (exponent > 0).any():
            self.tables["left_shift"] = np.maximum(exponent, 0)
        self.always_shifts = (exponent < 0).all()
        self.fits_int16 = (reach * np.abs(requantization.ratios) < 2**15 - 2).all()

    def constants(self, channels: Array) -> Array:
        vectors = [values[channels].astype(np.int32) for values in self.tables.values()]
        return np.ascontiguousarray(np.concatenate(vectors, axis=-1)).view(np.uint8)

    def scaling(self, constants: Pointer, spare_registers: int) -> Callable[[Value], Value]:
        held = {name: (constants.to(np.int32) + LANES * at).load(LANES) for at, name in enumerate(self.tables)}

        def scale(value: Value) -> Value:
            value = value << held["left_shift"] if "left_shift" in held else value
            value = self.recipes.high_product(value, held["multiplier"])
            if self.minds_sign:
                value += (value if self.always_shifts else value & held["shift"]) >> 31
            return value if self.common_shift else self.recipes.instruction("rounding_shift", value, held["shift"])

        return scale

    def narrow(self, scaled: Sequence[Value], channels: Sequence[int]) -> Value:
        if self.fits_int16 and not self.common_shift:  # One `uzp1`, in either pipe.
            steps = concatenate(scaled).cast(np.int16)
        else:
            steps = concatenate([self.recipes.narrowed(value, self.common_shift) for value in scaled])
        return steps.shuffle(np.argsort(channels).tolist())

    def best_order(self, vectors: int) -> list[int]:
        return list(range(vectors * LANES))


class NeonRecipes(HardwareHalves):
    intrinsics: ClassVar[Mapping[str, str]]
    """LLVM's names for the instructions, which differ between the two architectures."""

    def instruction(self, name: str, left: Value, right: Value) -> Value:
        return left.function.call(self.intrinsics[name], np.int32, LANES, left, right)

    def narrowed(self, value: Value, places: int = 0) -> Value:
        """Four int32 as saturated int16, after a right shift that rounds ties up."""
        if not places:
            return value.function.call(self.intrinsics["narrow"], np.int16, LANES, value)
        shift = self.shift_operand(value, places)
        return value.function.call(self.intrinsics["rounding_narrow"], np.int16, LANES, value, shift)

    def shift_operand(self, value: Value, places: int) -> Value:
        """As the intrinsics take a constant shift to the right."""
        return value.function.constant(places, np.int32)

    def add_pairs(self, sums: Value, products: Value) -> Value:
        """`sadalp`: each of four int32 gains two neighbouring int16."""
        return sums + sums.function.call(self.intrinsics["add_pairs"], np.int32, LANES, products)

    def paired_byte_dot(self, *, depthwise: bool) -> Dot:
        if depthwise:
            return DepthwisePairedByteDot(self.intrinsics["multiply_long"])
        return PairedByteDot(self.intrinsics["multiply_long"], self.add_pairs, overlaps=self.registers >= 32)

    def dot_for(self, primitive: Contraction, input: DType) -> Dot:
        dot = super().dot_for(primitive, input)
        may_overflow = isinstance(dot, PairedByteDot) and not dot.is_exact(primitive.weights)
        return self.dot(np.dtype(np.int16)) if may_overflow else dot

    def requantizer(self, requantization: Requantization, reach: Array) -> Requantizer | None:
        return NeonRequantizer(self, requantization, reach) if requantization.rounding is Rounding.TWICE else None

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
