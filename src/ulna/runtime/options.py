"""Checking the options of every way to load a model."""

from __future__ import annotations

from numbers import Integral

from ulna import system
from ulna.errors import Error


def thread_count(threads: int | None) -> int:
    if threads is None:
        return system.usable_cores()
    if not isinstance(threads, Integral) or threads < 1:
        raise Error(f"threads must be a positive integer, not {threads!r}")
    return int(threads)


def checked_seed(seed: int | None) -> int | None:
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise Error(f"seed must be an integer that is not negative, not {seed!r}")
    return seed
