"""Importers. Each ends its framework's quirks, and loads only when a file of its kind arrives."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, cast

from ulna.errors import ModelError
from ulna.graph import Graph, Value

if TYPE_CHECKING:
    from pathlib import Path

    from ulna.ops.control import Deferred

Shapes = Mapping[str, Sequence[int]]


class Importer(Protocol):
    """What the package of each format offers."""

    def read(self, data: memoryview, *, shapes: Shapes, signature: str | None, folder: Path | None) -> Graph:
        """The model in data. `shapes` overrides inputs' shapes; `folder` holds the file, if it is one."""

    def resume(self, deferred: Deferred, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of layers that this importer put off, now that their inputs are known."""


def identify(data: memoryview) -> str:
    """The name of the package that reads this content."""
    if bytes(data[4:8]) == b"TFL3":
        return "tflite"
    raise ModelError("this is not a model in a format that Ulna reads")


def importer(format: str) -> Importer:
    return cast(Importer, importlib.import_module(f"{__name__}.{format}"))
