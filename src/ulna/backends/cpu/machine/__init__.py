"""The native code that every model shares, as IR: the interpreter of programs, and all that it calls."""

from __future__ import annotations

from ulna.backends.cpu.ir import Function
from ulna.backends.cpu.machine import bands, interpreter, sharing
from ulna.backends.cpu.recipes.portable import Recipes


def functions(recipes: Recipes) -> dict[str, Function]:
    """Those that a run needs, whether Python or a C program starts it."""
    return interpreter.functions(recipes) | sharing.functions(recipes) | bands.functions(recipes)
