"""Recipes for 32-bit Arm with NEON, whose vectors treat subnormal floats as zero."""

from __future__ import annotations

from types import MappingProxyType

import numpy as np

from ulna.backends.cpu.ir import INT32
from ulna.backends.cpu.recipes.neon import LaneDot, NeonRecipes, WideningLaneDot
from ulna.backends.cpu.recipes.portable import Dot
from ulna.graph.types import DType


class ShortLaneDot(LaneDot):
    """A lane can be named only in a 64-bit register."""

    groups_per_load = 2
    settles_groups = True


class ShortWideningLaneDot(WideningLaneDot):
    groups_per_load = 4


class Arm32Recipes(NeonRecipes):
    index_type = INT32
    intrinsics = MappingProxyType(
        {
            "high_product": "llvm.arm.neon.vqrdmulh.v4i32",
            "rounding_shift": "llvm.arm.neon.vrshifts.v4i32",
            "narrow": "llvm.arm.neon.vqmovns.v4i16",
        }
    )

    def dot(self, input: DType, *, depthwise: bool = False) -> Dot:
        return ShortLaneDot() if input == np.float32 else ShortWideningLaneDot()
