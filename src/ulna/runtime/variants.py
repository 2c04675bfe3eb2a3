"""The one way in which anything is compiled during a run: for the shapes at hand, once, with a warning."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from ulna.errors import logger
from ulna.records import Array

KEPT = 16
Variant = TypeVar("Variant")


class Variants(Generic[Variant]):
    """What was last compiled for some layers, or for a whole model."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Hashable, Mapping[int, bytes], Variant]] = deque(maxlen=KEPT)
        self._has_warned = False

    def get(
        self, key: Hashable, arrays: Sequence[Array], compile: Callable[[], tuple[Variant, Sequence[int]]], cause: str
    ) -> Variant:
        """`compile` gives a variant for the key, and the positions of those arrays whose values it depends on too."""
        for other_key, values, variant in self._recent.copy():
            if key == other_key and all(arrays[position].tobytes() == data for position, data in values.items()):
                return variant
        variant, consulted = compile()
        if not self._has_warned:
            self._has_warned = True
            logger().warning("compiling during a run, which is slow: %s", cause)
        self._recent.appendleft((key, {position: arrays[position].tobytes() for position in consulted}, variant))
        return variant
