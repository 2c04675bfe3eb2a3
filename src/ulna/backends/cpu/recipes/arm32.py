"""Recipes for 32-bit Arm with NEON, whose vectors treat subnormal floats as zero."""

from __future__ import annotations

from types import MappingProxyType

import numpy as np

from ulna.backends.cpu.ir import INT32, Value
from ulna.backends.cpu.recipes.lane_dots import LaneDot, WideningLaneDot
from ulna.backends.cpu.recipes.neon import NeonRecipes
from ulna.backends.cpu.recipes.portable import Dot
from ulna.graph.types import DType


class ShortLaneDot(LaneDot):
    """A lane can be named only in a 64-bit register."""

    groups_per_load = 2


class ShortWideningLaneDot(WideningLaneDot):
    groups_per_load = 4


class Arm32Recipes(NeonRecipes):
    index_type = INT32
    intrinsics = MappingProxyType(
        {
            "high_product": "llvm.arm.neon.vqrdmulh.v4i32",
            "rounding_shift": "llvm.arm.neon.vrshifts.v4i32",
            "narrow": "llvm.arm.neon.vqmovns.v4i16",
            "rounding_narrow": "llvm.arm.neon.vqrshiftns.v4i16",
            "multiply_long": "llvm.arm.neon.vmulls.v8i16",
            "add_pairs": "llvm.arm.neon.vpadals.v4i32.v8i16",
        }
    )

    def dot(self, input: DType, *, depthwise: bool = False) -> Dot:
        if input.itemsize == 1:
            return self.paired_byte_dot(depthwise=depthwise)
        return ShortLaneDot() if input == np.float32 else ShortWideningLaneDot()

    def add_pairs(self, sums: Value, products: Value) -> Value:
        return self.instruction("add_pairs", sums, products)

    def shift_operand(self, value: Value, places: int) -> Value:
        return value.function.constant(-places, np.int32, value.lanes)
