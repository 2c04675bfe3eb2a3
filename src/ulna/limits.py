"""How much a model may ask for. Each limit has an environment variable, which is read whenever it applies."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from ulna import system
from ulna.errors import Error, ModelError

MOST_ELEMENTS = 2**31 - 1
"""In one tensor. Kernels have 32-bit coordinates, so this alone cannot be raised."""

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
Part = TypeVar("Part", bound=Hashable)


class Limit(NamedTuple):
    variable: str
    default: int | Callable[[], int]

    @property
    def value(self) -> int:
        if not (text := os.environ.get(self.variable)):
            return self.default if isinstance(self.default, int) else self.default()
        if not (match := re.fullmatch(r"([0-9]{1,20})([KMG]?)", text.strip().upper())):
            raise Error(f"{self.variable} must be a whole number, which may end in K, M or G, not {text!r}")
        return int(match[1]) * _UNITS[match[2]]

    def check(self, amount: int, claim: str, error: type[Error] = ModelError) -> None:
        """`claim` says what is too large, with braces for the amount."""
        if amount > self.value:
            stated = claim.format(f"{amount:,}" if amount < 2**64 else "countless")
            raise error(f"{stated}, and the limit is {self.value:,}. If that is meant, raise {self.variable}")


NODES = Limit("ULNA_MAX_NODES", 250_000)
NESTING = Limit("ULNA_MAX_NESTING", 32)
RANK = Limit("ULNA_MAX_RANK", 16)
TENSOR_BYTES = Limit("ULNA_MAX_TENSOR_BYTES", functools.cache(lambda: min(8 << 30, system.memory_bytes())))


def in_force() -> list[int | None]:
    """Those that the user has set. A model that was cached under others has to pass them again."""
    return [limit.value if os.environ.get(limit.variable) else None for limit in (NODES, NESTING, RANK, TENSOR_BYTES)]


def check_tensor(shape: Sequence[object], element_bytes: int) -> None:
    """An extent that is zero or not known counts as one, since loops and temporaries still span the others."""
    RANK.check(len(shape), "a tensor has {} axes")
    elements = math.prod([extent for extent in shape if isinstance(extent, int) and extent])
    if elements > MOST_ELEMENTS:
        raise ModelError(f"a tensor of shape {list(shape)} is too large: the most elements is {MOST_ELEMENTS:,}")
    TENSOR_BYTES.check(elements * element_bytes, "a tensor takes {} bytes")


def check_calls(main: Part, contents: Callable[[Part], tuple[int, Iterable[Part]]]) -> None:
    """Count a file's layers as they will be once every call is written out, without writing any out.

    `contents` gives the number of layers in a subgraph or function, and the parts that those call.
    """
    measured: dict[Part, tuple[int, int]] = {}
    callers: set[Part] = set()

    def measure(part: Part) -> tuple[int, int]:
        """Its layers, and the levels of calls below it."""
        if part in callers:
            raise ModelError("its subgraphs or functions call themselves without end")
        if part not in measured:
            NESTING.check(len(callers), "the model nests subgraphs or functions at least {} deep")
            callers.add(part)
            count, callees = contents(part)
            inner = [measure(callee) for callee in callees]
            callers.remove(part)
            measured[part] = count + sum(n for n, _ in inner), max((levels + 1 for _, levels in inner), default=0)
        return measured[part]

    count, levels = measure(main)
    NESTING.check(levels, "the model nests subgraphs or functions {} deep")
    NODES.check(count, "the model has {} nodes")
