"""What differs between instruction sets. Every kernel has one loop nest, which asks these for its steps."""

from __future__ import annotations

from ulna.backends.cpu.recipes.arm import ArmRecipes
from ulna.backends.cpu.recipes.arm32 import Arm32Recipes
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.backends.cpu.recipes.x86 import X86Recipes
from ulna.backends.cpu.targets import Target


def recipes_for(target: Target) -> Recipes:
    if target.architecture == "x86_64" and {"avx2", "f16c"} <= target.features:
        return X86Recipes(target)
    if target.architecture == "armv7":
        return Arm32Recipes(target)
    return ArmRecipes(target) if target.architecture == "aarch64" else Recipes(target)
