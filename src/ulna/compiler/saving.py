"""`ulna.save`: from a file, bytes or a graph to Ulna's own file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ulna import archive, formats
from ulna.compiler.sources import fix_shapes, import_graph, read_source
from ulna.errors import Error, ModelError
from ulna.graph import Graph
from ulna.guard import guarded
from ulna.options import checked_shapes


@guarded("save")
def save(
    source: str | os.PathLike[str] | bytes | Graph,
    path: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
) -> None:
    """Write a model as a .ulna file, which every later Ulna opens. A failure leaves what was at `path` as it was.

    Args:
        source: What `load` takes: a path, the bytes of a file, or a graph.
        path: Where to write.
        shapes: Shapes for inputs, by name, to fix in the file.
        signature: Which of the source's signatures to save.
    """
    from ulna.formats import ulna as own_format
    from ulna.formats.ulna.schema import Original

    if not isinstance(path, str | os.PathLike):
        raise Error(f"a model is saved to a path, not to {type(path).__name__}")
    shapes = checked_shapes(shapes or {})
    original = metadata = source_path = None
    if isinstance(source, Graph):
        graph, metadata = fix_shapes(source, shapes), source.metadata
    else:
        data, source_path = read_source(source)
        graph = import_graph(data, source_path, shapes, signature)
        if formats.identify(data) != "ulna":
            original = Original(bytes(data), tuple(shapes.items()), signature)
        elif inner := own_format.original_in(data):
            original = Original(inner.data, tuple((dict(inner.shapes) | shapes).items()), inner.signature)
        with contextlib.suppress(ModelError):  # Damaged metadata is of no use with the source either.
            metadata = formats.read_metadata(data, signature)
    try:
        # A .ulna file may be saved over itself, since the new one holds all of it.
        precious = formats.files_of(source_path) if source_path and formats.identify(data) != "ulna" else ()
        own_format.write(archive.checked_destination(Path(path), precious), graph, original, metadata)
    except (OSError, ValueError) as error:
        raise Error(f"cannot write {os.fspath(path)}: {getattr(error, 'strerror', error)}") from error
