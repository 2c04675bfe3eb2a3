"""A table that modules fill as they are imported."""

from __future__ import annotations

from typing import TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")


class Registry(dict[Key, Entry]):
    """A key is taken once. Otherwise the order of imports would decide which entry counts."""

    def add(self, entry: Entry, *keys: Key) -> None:
        for key in keys:
            if key in self:
                raise ValueError(f"{key!r} is registered twice: for {self[key]!r} and for {entry!r}")
            self[key] = entry
