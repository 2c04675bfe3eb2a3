"""From what a user gives as a model to its graph."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ulna import formats, system
from ulna.compiler.intermediates import with_extra_outputs
from ulna.errors import Error, InputError, ModelError
from ulna.formats import Shapes
from ulna.formats.external import ExternalFiles
from ulna.formats.listing import Listing
from ulna.graph import Dimension, Graph, Symbolic
from ulna.graph.axis_names import hint
from ulna.graph.metadata import Metadata, PostProcess
from ulna.graph.rewrite import specialize
from ulna.guard import guarded
from ulna.options import checked_signature


def read_source(source: Any) -> tuple[memoryview, Path | None]:
    """A model's bytes, and its path if it is a file."""
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(bytes(source)), None
    if not isinstance(source, str | os.PathLike):
        raise Error(f"a model is loaded from a path, bytes or a Graph, not from {type(source).__name__}")
    try:
        return system.map_file(source), Path(source)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {os.fspath(source)}: {getattr(error, 'strerror', error)}") from error


def described_graph(source: Any, shapes: Shapes, signature: str | None) -> Graph:
    """The graph of any source, with its metadata."""
    if isinstance(source, Graph):
        graph = fix_shapes(source, shapes)
    else:
        source, path = read_source(source)
        graph = import_graph(source, path, shapes, signature)
    return replace(graph, metadata=full_metadata(graph, source, signature))


def full_metadata(graph: Graph, source: Graph | memoryview, signature: str | None) -> Metadata:
    """What the graph's source states, and what only its layers show."""
    metadata = Metadata()
    with contextlib.suppress(ModelError):  # Damaged metadata is of no use with the source either.
        metadata = source.metadata if isinstance(source, Graph) else formats.read_metadata(source, signature)
    return replace(metadata, post_process=_post_process(graph))


def _post_process(graph: Graph) -> PostProcess | None:
    from ulna.ops.detection import DetectionPostProcess
    from ulna.ops.elementwise import Convert
    from ulna.ops.movement import Reshape

    positions = {value: position for position, value in enumerate(graph.outputs)}
    for position, value in enumerate(graph.outputs):  # A converter may have changed their type or shape.
        while value.producer and isinstance(value.operator, Convert | Reshape):
            value = value.producer.operands[0]
            positions.setdefault(value, position)
    for node in graph.nodes:
        if isinstance(node.operator, DetectionPostProcess) and all(value in positions for value in node.outputs[:3]):
            boxes, classes, scores = (positions[value] for value in node.outputs[:3])
            return PostProcess(boxes, classes, scores, positions.get(node.outputs[3]), node.operator.class_count)
    return None


def import_graph(
    data: memoryview,
    path: Path | None,
    shapes: Shapes,
    signature: str | None,
    extra_outputs: Sequence[str] = (),
    external: ExternalFiles | None = None,
    *,
    keeps_open: bool = False,
) -> Graph:
    """With `keeps_open`, the axes that have a default extent become symbols, if the model allows that."""
    asked = {**formats.open_shapes(data, signature), **shapes} if keeps_open else shapes
    read = functools.partial(read_graph, data, path, asked, signature, external)
    return fix_shapes(with_extra_outputs(read, extra_outputs), shapes)


@guarded("read")
def read_graph(
    data: memoryview,
    path: Path | None,
    shapes: Shapes,
    signature: str | None,
    external: ExternalFiles | None = None,
    listing: Listing | None = None,
) -> Graph:
    """The graph as its importer leaves it. Pass `external` to learn which other files were read."""
    checked_signature(signature)
    # The graph's constants share memory with what it was read from. A copy keeps them whole if the file
    # is overwritten while the model is in use, which cannot happen to one that nobody may write.
    is_borrowed = external and external.mapped
    if not (isinstance(data.obj, bytes) or is_borrowed or (path and not path.stat().st_mode & 0o222)):
        data = memoryview(bytes(data))
    importer = formats.importer(formats.identify(data))
    return importer.read(
        data, shapes=shapes, signature=signature, external=external or ExternalFiles(path), listing=listing
    )


@guarded("read")
def fix_shapes(graph: Graph, shapes: Shapes) -> Graph:
    """Give the symbols in the named inputs their values."""
    inputs = {value.name: value for value in graph.inputs}
    sizes: dict[str, Dimension] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(f"there is no input {name!r} to give a shape; the inputs are {list(inputs)}")
        own, before = inputs[name].shape, dict(sizes)
        fixed = [
            sizes.setdefault(str(extent), size) if isinstance(extent, Symbolic) else extent
            for extent, size in zip(own, shape, strict=False)
        ]
        if len(own) != len(shape) or fixed != list(shape):
            bound = ", ".join(f"{hint(name)} = {size}" for name, size in before.items() if name in map(str, own))
            problem = f"the input {name!r} of shape {list(own)} cannot take the shape {list(shape)}"
            raise InputError(f"{problem}, where {bound}" if bound else problem)
    return specialize(graph, sizes) if sizes else graph
