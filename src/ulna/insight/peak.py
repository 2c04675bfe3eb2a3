"""Measuring the most arithmetic that one core can do with the instructions that the cpu backend's kernels use."""

from __future__ import annotations

import ctypes
import functools
import time

import numpy as np

from ulna.backends.cpu import ir
from ulna.backends.cpu.objects import image_of
from ulna.backends.cpu.recipes import recipes_for
from ulna.backends.cpu.targets import Target
from ulna.lowering.memory import aligned_bytes
from ulna.runtime.image import Library

ROUNDS = 20_000
"""About 50 microseconds: short enough for some calls to go uninterrupted on a busy machine."""
SECONDS = 0.05


@functools.cache
def peak_gops(target: Target, dtype: str) -> float:
    """For layers whose input is "float32" or "int8". A multiply-add is two operations."""
    kernel, multiply_adds = _kernel(target, np.dtype(dtype))
    library = Library(image_of({"peak": kernel}, target))
    call = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(library.addresses[0])
    memory = aligned_bytes(4096)
    address, best, deadline = memory.ctypes.data, np.inf, time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < deadline or best == np.inf:
        call(address)
        best = min(best, time.perf_counter() - start)
    return 2 * multiply_adds / best / 1e9


def _kernel(target: Target, dtype: np.dtype[np.generic]) -> tuple[ir.Function, int]:
    """A tile of sums that fills the registers. Its operands are loaded each round, or LLVM would hoist products."""
    recipes, function = recipes_for(target), ir.Function(1)
    dot, lanes, (memory,) = recipes.dot(dtype), recipes.lanes, function.parameters
    width = min(lanes * dot.depth, recipes.vector_bytes // dot.input.itemsize)
    rows = (recipes.registers - dot.spare_registers) // 2 - 1
    results = memory.to(np.float32 if dtype.kind == "f" else np.int32)
    sums = [ir.Variable(results.load(lanes, once=True)) for _ in range(2 * rows)]
    with function.loop(0, ROUNDS):
        weights = [(memory.to(dot.weight) + column * width).load(width, once=True) for column in range(2)]
        for row in range(rows):
            inputs = (memory.to(dot.input) + (2 + row) * width).load(width, once=True)
            for total, column in zip(sums[2 * row :], weights, strict=False):
                total.value = dot.accumulate(total.value, inputs, column)
    for number, total in enumerate(sums):
        (results + number * lanes).store(total.value)
    function.finish()
    return function, ROUNDS * len(sums) * lanes * dot.depth
