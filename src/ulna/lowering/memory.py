"""Placing buffers in one arena, so that those which are never alive together share memory."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from ulna.records import Array
from ulna.runtime.abi import ALIGNMENT, aligned

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    """A buffer of `size` bytes that is in use from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def aligned_bytes(size: int) -> Array:
    """Zeros that start on a cache line. Pages cost nothing until they are touched."""
    block = np.zeros(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def plan_memory(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the arena's size.

    Buffers take the lowest gap that fits, in order of birth. That keeps reusing the addresses that are
    already in cache, and takes time linear in the length of a chain.
    """
    offsets: dict[Key, int] = {}
    alive: list[tuple[int, int, int]] = []  # Start, end and last step, by address.
    total = 0
    for key, (size, first, last) in sorted(lifetimes.items(), key=lambda item: (item[1].first, -item[1].size)):
        alive = [block for block in alive if block[2] >= first]
        offset = 0
        for start, end, _ in alive:
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[key] = offset
        bisect.insort(alive, (offset, offset + aligned(size), last))
        total = max(total, offset + aligned(size))
    return offsets, total
