"""The tuner's findings, as a JSON file that holds a table for each device."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ulna import archive, cache
from ulna.backends import TUNING_LEVELS
from ulna.errors import Error
from ulna.records import Record

_FORMAT = "ulna opencl tuning 1"
_writing = threading.Lock()


@dataclass(frozen=True)
class TunedTiling(Record):
    """The best tiling of one kernel, and how hard the tuner looked for it."""

    lanes: int
    rows: int
    group: int
    level: str
    apart: bool = False
    """For a depthwise and a pointwise layer, whether they are faster as two kernels."""

    def is_from_at_least(self, level: str) -> bool:
        return TUNING_LEVELS.index(self.level) >= TUNING_LEVELS.index(level)


class TuningFile:
    def __init__(self, path: str | None, device_name: str) -> None:
        self.path = Path(path) if path else cache.folder() / "opencl-tuning.json"
        self._device_name = device_name
        self.entries = self._read().get(device_name, {})
        """By the kernel's description."""

    def add(self, entries: Mapping[str, TunedTiling]) -> None:
        """The file is read again first, to keep what other models have added meanwhile."""
        if not entries:
            return
        with _writing:
            tables = self._read()
            self.entries = tables[self._device_name] = {**tables.get(self._device_name, {}), **entries}
            text = json.dumps({"format": _FORMAT, "devices": tables}, default=asdict, indent=1, sort_keys=True)
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with archive.replacing(self.path) as file:
                    file.write(text.encode())
            except OSError as error:
                raise Error(f"cannot write the tuning file {self.path}: {error.strerror}") from error

    def _read(self) -> dict[str, dict[str, TunedTiling]]:
        try:
            document = json.loads(self.path.read_bytes())
            if document["format"] != _FORMAT:
                raise ValueError
            tables = document["devices"].items()
            return {name: {key: _entry(fields) for key, fields in table.items()} for name, table in tables}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise Error(f"cannot read the tuning file {self.path}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise Error(f"{self.path} is not a tuning file of this version of Ulna") from error


def _entry(fields: Any) -> TunedTiling:
    entry = TunedTiling(**fields)
    if entry.level not in TUNING_LEVELS or any(type(n) is not int for n in (entry.lanes, entry.rows, entry.group)):
        raise ValueError
    return entry
