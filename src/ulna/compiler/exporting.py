"""`ulna.export`: from a file, bytes or a graph to an object file and a C header."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ulna import archive, formats
from ulna.compiler.sources import fix_shapes, import_graph, read_source
from ulna.errors import Error
from ulna.graph import Graph
from ulna.graph.footprint import check_limits
from ulna.guard import guarded
from ulna.options import checked_options, checked_shapes

MOST_THREADS = 256


@guarded("export")
def export(
    source: str | os.PathLike[str] | bytes | Graph,
    folder: str | os.PathLike[str],
    *,
    target: str = "native",
    name: str = "net",
    threads: int = 4,
    shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    float16: bool = False,
) -> tuple[Path, Path]:
    """Compile a model for a C program that has no Python, and give the paths of `name`.o and `name`.h.

    `UnsupportedError` lists any layers in the way. A failure leaves earlier files as they were.

    Args:
        source: What `load` takes: a path, the bytes of a file, or a graph.
        folder: Where to write. It is made if need be.
        target: The processor, from `ulna targets`. It need not be this machine's.
        name: A C identifier, which starts every name in the header.
        threads: The most that may share a run. Each adds to the arena.
        shapes: Shapes for inputs, by name. Every axis that varies needs a size.
        signature: Which of the source's signatures to export.
        float16: As for `load`.
    """
    from ulna.backends.cpu import selection, targets
    from ulna.backends.cpu.export import compile_files
    from ulna.compiler.obstacles import require_exportable
    from ulna.passes import optimize

    if not isinstance(folder, str | os.PathLike):
        raise Error(f"a model is exported to a folder's path, not to {type(folder).__name__}")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise Error(f"the name must be a letter and then up to 99 letters, digits and underscores, not {name!r}")
    options = checked_options(threads, target, float16)
    if options.threads > MOST_THREADS:
        raise Error(f"at most {MOST_THREADS} threads can share a run, not {threads}")
    processor = selection.runnable(target) if target == targets.NATIVE else targets.named(target)

    shapes, source_path = checked_shapes(shapes or {}), None
    if isinstance(source, Graph):
        graph = fix_shapes(source, shapes)
    else:
        data, source_path = read_source(source)
        graph = import_graph(data, source_path, shapes, signature)
    check_limits(graph)
    require_exportable(graph := optimize(graph))
    code, header = compile_files(graph, processor, name, options.threads, float16=float16)

    paths = Path(folder, f"{name}.o"), Path(folder, f"{name}.h")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        object_path, header_path = (archive.checked_destination(path, formats.files_of(source_path)) for path in paths)
        # Both are complete before either takes its place, since an object does not fit another's header.
        with archive.replacing(object_path) as object_file, archive.replacing(header_path) as header_file:
            for file, content in ((object_file, code), (header_file, header.encode())):
                file.write(content)
                file.flush()
    except FileExistsError as error:
        raise Error(f"cannot write to {os.fspath(folder)}: it is not a folder") from error
    except (OSError, ValueError) as error:
        raise Error(f"cannot write to {os.fspath(folder)}: {getattr(error, 'strerror', error)}") from error
    return paths
