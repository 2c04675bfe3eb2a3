"""Sharing a model's kernels among the cores, for LLVM's part of a first load, which is most of it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping

from ulna import forking, system
from ulna.backends.cpu import ir, llvm
from ulna.backends.cpu.targets import Target

LEAST_INSTRUCTIONS = 3000
"""For each thread. LLVM takes about a tenth of a second over so many."""
MOST_THREADS = 8


def compile_kernels(kernels: Mapping[str, ir.Function], target: Target) -> tuple[bytes, ...]:
    """Object files that between them define the kernels, none of which may call another."""
    instructions = sum(kernel.length for kernel in kernels.values())
    count = min(system.usable_processors(), MOST_THREADS, len(kernels), instructions // LEAST_INSTRUCTIONS)
    if count < 2:
        return (llvm.compile_object(ir.module(kernels), *target.machine),)
    names = sorted(kernels, key=lambda name: kernels[name].length)
    first, *others = (ir.module({name: kernels[name] for name in names[share::count]}) for share in range(count))
    objects: dict[str, bytes] = {}

    def compile_share(text: str) -> bytes:
        return llvm.compile_object_unlocked(text, *target.machine)

    def assist(text: str) -> None:
        with contextlib.suppress(Exception):
            objects[text] = compile_share(text)

    # Not an executor, whose hook for forks would wait for ours, and which takes no work once the main thread ends.
    with forking.postponed(), contextlib.ExitStack() as helpers:
        for text in others:
            with contextlib.suppress(RuntimeError):
                (helper := threading.Thread(target=assist, args=(text,), name="ulna compiler")).start()
                helpers.callback(helper.join)
        own = compile_share(first)
        helpers.close()
        # A share whose thread was refused, or failed, is compiled here, where an error has a caller to go to.
        return own, *(objects.get(text) or compile_share(text) for text in others)
