"""Recipes for 32-bit Arm with NEON, whose vectors treat subnormal floats as zero."""

from __future__ import annotations

from ulna.backends.cpu.ir import INT32
from ulna.backends.cpu.recipes.portable import HardwareHalves


class Arm32Recipes(HardwareHalves):
    index_type = INT32
