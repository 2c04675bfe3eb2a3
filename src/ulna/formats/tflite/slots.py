"""Reading a flatbuffer table's fields by their numbers, where the `tflite` package has no accessor for them."""

from __future__ import annotations

from typing import Any

from flatbuffers.number_types import VOffsetTFlags
from flatbuffers.table import Table


def number(table: Table, slot: int, flags: Any) -> int:
    """`flags` is its type, from `flatbuffers.number_types`. The default is zero."""
    return table.GetSlot(4 + 2 * slot, 0, flags)


def numbers(table: Table, slot: int, flags: Any) -> tuple[Any, ...]:
    offset = _offset(table, slot)
    return tuple(table.GetVectorAsNumpy(flags, offset).tolist()) if offset else ()


def text(table: Table, slot: int) -> str:
    offset = _offset(table, slot)
    return table.String(table.Pos + offset).decode(errors="replace") if offset else ""


def child(table: Table, slot: int) -> Table | None:
    offset = _offset(table, slot)
    return Table(table.Bytes, table.Indirect(table.Pos + offset)) if offset else None


def children(table: Table, slot: int) -> list[Table]:
    if not (offset := _offset(table, slot)):
        return []
    start = table.Vector(offset)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(table.VectorLen(offset))]


def first_present(table: Table, start: int) -> int | None:
    """The first field from `start` on that the table holds."""
    size = table.Get(
        VOffsetTFlags, table.Pos - int.from_bytes(table.Bytes[table.Pos : table.Pos + 4], "little", signed=True)
    )
    return next((slot for slot in range(start, size // 2 - 2) if _offset(table, slot)), None)


def _offset(table: Table, slot: int) -> int:
    return table.Offset(4 + 2 * slot)
