"""Ulna's own file: an archive whose document is a version and a graph, as imported and before any pass.

Every later Ulna must open it, so it holds only what has a lasting meaning. A `Deferred` node does not: its
bookmark is private to one version of an importer. A model that needs one is stored as its `Original` instead,
whose format is another project's promise, and is imported again each time. So is a TFLite model with open axes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ulna import archive, formats
from ulna.errors import Error, InternalError, ModelError, UnsupportedError
from ulna.formats import Shapes
from ulna.formats.external import ExternalFiles
from ulna.formats.listing import Listing
from ulna.formats.ulna.schema import Original, restore
from ulna.graph import Graph, Node, Shape, Value
from ulna.graph.metadata import Metadata
from ulna.graph.refusals import refusal
from ulna.ops.control import Deferred, Opaque
from ulna.ops.extents import Guess
from ulna.records import Array, encode

VERSION = 1


def write(path: Path, graph: Graph, original: Original | None = None, metadata: Metadata | None = None) -> None:
    """Save a graph. `original` is the file that it was imported from, if any, and `metadata` is that file's."""
    untranslated = [(node, node.operator) for node in _nodes(graph) if isinstance(node.operator, Opaque)]
    if refused := [(node, op.reason) for node, op in untranslated if not (original and type(op) is Deferred)]:
        raise refusal("cannot be saved", refused)
    guesses = any(isinstance(node.operator, Guess) for node in _nodes(graph))
    needs_original = untranslated or (original and (guesses or _open_shapes(original)))
    arrays: list[Array] = []
    document = {"version": VERSION, "model": encode(original if needs_original else graph, arrays)}
    if metadata and metadata != Metadata() and not needs_original:
        document["metadata"] = dataclasses.asdict(metadata)
    try:
        _open(document, arrays, {})
    except InternalError:
        raise
    except Error as error:
        raise UnsupportedError(f"this model cannot be saved as one file that opens by itself: {error}") from error
    archive.write(path, document, arrays, durable=True)


def read(
    data: memoryview, *, shapes: Shapes, signature: str | None, external: ExternalFiles, listing: Listing | None = None
) -> Graph:
    if signature is not None:
        raise Error("a .ulna file has no signatures: choose one when you convert the model")
    return _open(*archive.read(data), shapes, listing)


def original_in(data: memoryview) -> Original | None:
    """The file that a .ulna file wraps, if it wraps one."""
    return _original(*archive.read(data))


def open_shapes(data: memoryview, signature: str | None) -> dict[str, Shape]:
    original = original_in(data)
    return _open_shapes(original) if original else {}


def read_metadata(data: memoryview) -> Metadata:
    document, arrays = archive.read(data)
    if original := _original(document, arrays):
        return formats.read_metadata(_wrapped(original), original.signature)
    return Metadata.from_json(document["metadata"]) if "metadata" in document else Metadata()


def resume(deferred: Deferred, inputs: Sequence[Value]) -> list[Value]:
    raise AssertionError("a stored graph defers nothing")


def _open(document: Any, arrays: Sequence[Array], shapes: Shapes, listing: Listing | None = None) -> Graph:
    model = _contents(document, arrays)
    if isinstance(model, Graph):
        return model
    data, shapes = _wrapped(model), {**dict(model.shapes), **shapes}
    return formats.importer(formats.identify(data)).read(
        data, shapes=shapes, signature=model.signature, external=ExternalFiles(None), listing=listing
    )


def _original(document: Any, arrays: Sequence[Array]) -> Original | None:
    """This does not go to the trouble of restoring a graph."""
    match document:
        case {"model": {"@": "Graph"}}:
            return None
    model = _contents(document, arrays)
    return model if isinstance(model, Original) else None


def _wrapped(original: Original) -> memoryview:
    data = memoryview(original.data)
    if formats.identify(data) == "ulna":
        raise ModelError("the .ulna file is damaged: it holds another one")
    return data


def _open_shapes(original: Original) -> dict[str, Shape]:
    """Of the inputs that were given no shape when it was saved."""
    shapes = formats.open_shapes(_wrapped(original), original.signature)
    return {name: shapes[name] for name in shapes if name not in dict(original.shapes)}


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
