"""What a model was loaded from, and with which options. That is all that its pickle holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ulna.errors import ModelError
from ulna.graph import Graph


@dataclass(frozen=True)
class ModelFile:
    """A file as it was when it was loaded."""

    path: Path
    stamp: tuple[int, int] | None
    reads_others: bool
    """Whether it keeps data in files beside it."""

    @classmethod
    def of(cls, path: Path, reads_others: bool) -> ModelFile:
        return cls(path.absolute(), _stamp(path), reads_others)

    def unchanged_path(self) -> Path:
        if self.stamp is None or _stamp(self.path) != self.stamp:
            raise ModelError(f"{self.path} has changed or gone since the model was loaded from it")
        return self.path


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Origin:
    held: ModelFile | bytes | Graph
    options: Mapping[str, Any]
    """The keywords of `load`. A default stays one, so that each machine chooses its own threads and target."""

    @property
    def source(self) -> Path | bytes | Graph:
        return self.held.unchanged_path() if isinstance(self.held, ModelFile) else self.held

    def portable_source(self) -> Any:
        """A file travels as its content, since the receiver may be another machine. One of several cannot."""
        source = self.source
        if isinstance(source, Graph):  # Pickling its nodes would recurse as deep as the network is.
            from ulna.compiler.stages import Sealed

            return Sealed(source).stored_fields()
        if isinstance(self.held, ModelFile) and not self.held.reads_others:
            return self.held.path.read_bytes()
        return source


def unpickle(source: Any, options: Mapping[str, Any]) -> Any:
    from ulna.compiler.stages import Sealed
    from ulna.loading import load

    return load(Sealed.from_stored_fields(source).graph if isinstance(source, dict) else source, **options)
