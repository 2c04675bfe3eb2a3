"""Ulna's own file: an archive whose document is a version and a graph, as imported and before any pass.

Every later Ulna must open it, so it holds only what has a lasting meaning. A `Deferred` node does not: its
bookmark is private to one version of an importer. A model that needs one is stored as its `Original` instead,
whose format is another project's promise, and is imported again each time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ulna import archive, formats
from ulna.errors import Error, ModelError, UnsupportedError
from ulna.formats import Shapes
from ulna.formats.external import ExternalFiles
from ulna.formats.ulna.schema import Original, restore
from ulna.graph import Graph, Node, Value
from ulna.ops.control import Deferred, Opaque
from ulna.records import Array, encode

VERSION = 1


def write(path: Path, graph: Graph, original: Original | None = None) -> None:
    """Save a graph. `original` is the file that it was imported from, if any."""
    untranslated = [(node, node.operator) for node in _nodes(graph) if isinstance(node.operator, Opaque)]
    refused = [(node, operator) for node, operator in untranslated if not (original and type(operator) is Deferred)]
    if refused:
        lines = "".join(f"\n  {node}: {operator.reason}" for node, operator in refused)
        raise UnsupportedError(f"these layers cannot be saved:{lines}")
    arrays: list[Array] = []
    document = {"version": VERSION, "model": encode(original if untranslated else graph, arrays)}
    try:
        _open(document, arrays, {})
    except Error as error:
        raise UnsupportedError(f"this model cannot be saved as one file that opens by itself: {error}") from error
    archive.write(path, document, arrays, durable=True)


def read(data: memoryview, *, shapes: Shapes, signature: str | None, external: ExternalFiles) -> Graph:
    if signature is not None:
        raise Error("a .ulna file has no signatures: choose one when you convert the model")
    return _open(*archive.read(data), shapes)


def original_in(data: memoryview) -> Original | None:
    """The file that a .ulna file wraps, if it wraps one."""
    model = _contents(*archive.read(data))
    return model if isinstance(model, Original) else None


def resume(deferred: Deferred, inputs: Sequence[Value]) -> list[Value]:
    raise AssertionError("a stored graph defers nothing")


def _open(document: Any, arrays: Sequence[Array], shapes: Shapes) -> Graph:
    model = _contents(document, arrays)
    if isinstance(model, Graph):
        return model
    data = memoryview(model.data)
    format = formats.identify(data)
    if format == "ulna":
        raise ModelError("the .ulna file is damaged: it holds another one")
    shapes = {**dict(model.shapes), **shapes}
    return formats.importer(format).read(data, shapes=shapes, signature=model.signature, external=ExternalFiles(None))


def _contents(document: Any, arrays: Sequence[Array]) -> Graph | Original:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ModelError("this archive is not a .ulna model: it has no version")
    if version > VERSION:
        raise UnsupportedError(f"this .ulna file is of version {version}, and this Ulna reads {VERSION}: upgrade Ulna")
    return restore(document.get("model"), arrays)


def _nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for subgraph in node.subgraphs:
            yield from _nodes(subgraph)
