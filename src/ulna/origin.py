"""The file that a model was loaded from, as it was then."""

from __future__ import annotations

import os
import weakref
from pathlib import Path

from ulna import system
from ulna.errors import ModelError


class ModelFile:
    def __init__(self, path: Path, stamp: system.Stamp, *, reads_others: bool, keep_open: bool) -> None:
        """`reads_others` says that it keeps data in files beside it. If it is kept open, it outlasts its name."""
        self.path, self._stamp, self.reads_others = path.absolute(), stamp, reads_others
        self._descriptor = os.open(path, os.O_RDONLY) if keep_open else None
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)

    def source(self) -> Path | bytes:
        if self._is_unchanged(self.path):
            return self.path
        if self._descriptor is not None and not self.reads_others and self._is_unchanged(self._descriptor):
            return Path(f"/proc/self/fd/{self._descriptor}").read_bytes()
        raise ModelError(f"{self.path} has changed or gone since the model was loaded from it")

    def _is_unchanged(self, file: Path | int) -> bool:
        try:
            stamp = system.file_stamp(file)
        except OSError:
            return False
        return (stamp.size, stamp.modified) == (self._stamp.size, self._stamp.modified)
