"""Reading a flatbuffer with every offset checked. Arm NN publishes no Python accessors, and those would check none."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ulna.errors import ModelError
from ulna.records import Array

DAMAGED = "the .armnn file is damaged or cut short"


class Table:
    """Fields are asked for by slot, and scalars by their `struct` code. An absent vector is empty."""

    def __init__(self, data: memoryview, position: int) -> None:
        self._data, self._position = data, position
        self._slots = position - self._read("i", position)[0]
        (self._slots_size,) = self._read("H", self._slots)

    @classmethod
    def root(cls, data: memoryview) -> Table:
        return cls(data, int.from_bytes(data[:4], "little"))

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        return self._read(code, position)[0] if (position := self._field(slot)) else default

    def structure(self, slot: int, codes: str) -> tuple[Any, ...]:
        return self._read(codes, self._field(slot) or -1)

    def optional(self, slot: int) -> Table | None:
        return Table(self._data, self._follow(position)) if (position := self._field(slot)) else None

    def table(self, slot: int) -> Table:
        if table := self.optional(slot):
            return table
        raise ModelError(f"{DAMAGED}: a table is missing")

    def tables(self, slot: int) -> list[Table]:
        start, count = self._vector(slot, 4)
        return [Table(self._data, self._follow(position)) for position in range(start, start + 4 * count, 4)]

    def array(self, slot: int, code: str) -> Array:
        """It shares memory with the file."""
        dtype = np.dtype(f"<{code}")
        start, count = self._vector(slot, dtype.itemsize)
        return np.frombuffer(self._data, dtype, count, start)

    def text(self, slot: int) -> str:
        return self.array(slot, "B").tobytes().decode(errors="replace")

    def _field(self, slot: int) -> int | None:
        entry = 4 + 2 * slot
        offset = self._read("H", self._slots + entry)[0] if entry < self._slots_size else 0
        return self._position + offset if offset else None

    def _vector(self, slot: int, width: int) -> tuple[int, int]:
        if not (position := self._field(slot)):
            return 0, 0
        position = self._follow(position)
        (count,) = self._read("I", position)
        if position + 4 + count * width > len(self._data):
            raise ModelError(DAMAGED)
        return position + 4, count

    def _follow(self, position: int) -> int:
        return position + self._read("I", position)[0]

    def _read(self, codes: str, position: int) -> tuple[Any, ...]:
        if not 0 <= position <= len(self._data) - struct.calcsize(f"<{codes}"):
            raise ModelError(DAMAGED)
        return struct.unpack_from(f"<{codes}", self._data, position)
