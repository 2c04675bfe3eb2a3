"""What differs between instruction sets. Every kernel has one loop nest, which asks these for its steps."""

from __future__ import annotations

from ulna.backends.cpu.recipes.arm import ArmRecipes
from ulna.backends.cpu.recipes.arm32 import Arm32Recipes
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.backends.cpu.recipes.x86 import Avx2Recipes, Avx512Recipes, SseRecipes
from ulna.backends.cpu.targets import Target


def recipes_for(target: Target) -> Recipes:
    if target.architecture == "x86_64":
        if "avx512bw" in target.features:
            return Avx512Recipes(target)
        return Avx2Recipes(target) if "avx2" in target.features else SseRecipes(target)
    if target.architecture == "armv7":
        return Arm32Recipes(target)
    return ArmRecipes(target) if target.architecture == "aarch64" else Recipes(target)
