"""`ulna.compile`: from a file, bytes or a graph to a file that a device runs with no compiler."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from ulna import archive, formats
from ulna.backends.cpu.export.processor import system_marks
from ulna.compiler.carrying import with_carried
from ulna.compiler.models import Network
from ulna.compiler.obstacles import native_backend, wholly_native
from ulna.compiler.sources import fix_shapes, full_metadata, read_source
from ulna.errors import Error
from ulna.formats.external import ExternalFiles
from ulna.graph import Graph
from ulna.guard import guarded
from ulna.options import checked_carry, checked_options, checked_shapes
from ulna.runtime.artifact import ConstantPool
from ulna.runtime.compiled import label


@guarded("compile")
def compile(
    source: str | os.PathLike[str] | bytes | Graph,
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    float16: bool = False,
    carry: Mapping[str, str] | None = None,
) -> Path:
    """Compile a model to a file for `load_compiled`, and give its path. Sizes may stay open.

    `UnsupportedError` lists any layers that have no native kernel. A failure leaves what was at `path` as it was.

    Args:
        source: What `load` takes: a path, the bytes of a file, or a graph.
        path: Where to write.
        target: The processor, from `ulna targets`. It need not be this machine's, which is the default.
        shapes: Shapes for inputs, by name, to fix.
        signature: Which of the source's signatures to compile.
        float16: As for `load`.
        carry: As for `load`.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a model is compiled to a path, not to {type(path).__name__}")
    backend = native_backend(checked_options(1, "native" if target is None else target, float16))
    shapes, source_path = checked_shapes(shapes or {}), None
    if isinstance(source, Graph):
        network = Network(fix_shapes(source, shapes))
        metadata = full_metadata(network.graph, source, signature)
    else:
        data, source_path = read_source(source)
        network = Network.read(data, source_path, shapes, signature, (), ExternalFiles(source_path, mapped=True))
        metadata = full_metadata(network.graph, data, signature)
    graph, carried = with_carried(network.graph, checked_carry(carry or {}))
    compiler, processor = wholly_native(graph, backend, "compiled"), backend.target
    try:
        with archive.replacing(archive.checked_destination(Path(path), formats.files_of(source_path))) as file:
            pool = ConstantPool(file)
            model = network.described(graph, carried, compiler.pipeline(pool), compiler.placement())
            needs = label(processor.name, processor.architecture, system_marks(processor))
            pool.finish(replace(model, optional_inputs=(), metadata=json.dumps(asdict(metadata))), needs)
    except OSError as error:
        raise Error(f"cannot write {os.fspath(path)}: {error.strerror}") from error
    return Path(path)
