"""`ulna.export`: from a file, bytes or a graph to an object file and a C header."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ulna import archive, formats
from ulna.backends.cpu.export.files import compile_files
from ulna.backends.cpu.interface import Bounds
from ulna.compiler.carrying import with_carried
from ulna.compiler.obstacles import native_backend, wholly_native
from ulna.compiler.sources import fix_shapes, import_graph, read_source
from ulna.errors import Error, InputError
from ulna.formats.external import ExternalFiles
from ulna.graph import Graph, Symbolic
from ulna.graph.axis_names import default_of
from ulna.graph.dimensions import symbols_in
from ulna.graph.rewrite import specialize
from ulna.guard import guarded
from ulna.limits import MOST_ELEMENTS
from ulna.options import checked_carry, checked_options, checked_shapes
from ulna.runtime.abi import MOST_THREADS
from ulna.runtime.specs import describe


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
    max_shapes: Mapping[str, Sequence[int]] | None = None,
    max_count: int | None = None,
    carry: Mapping[str, str] | None = None,
) -> tuple[Path, Path]:
    """Compile a model for a C program that has no Python, and give the paths of `name`.o and `name`.h.

    `UnsupportedError` lists any layers in the way. A failure leaves earlier files as they were.

    Args:
        source: What `load` takes: a path, the bytes of a file, or a graph.
        folder: Where to write. It is made if need be.
        target: The processor, from `ulna targets`. It need not be this machine's.
        name: A C identifier, which starts every name in the header.
        threads: The most that may share a run. Each adds to the arena.
        shapes: Shapes for inputs, by name, to fix.
        signature: Which of the source's signatures to export.
        float16: As for `load`.
        max_shapes: The largest shape of each input whose axes are to stay open.
        max_count: The most for a size that depends on data and has no bound of its own, such as a loop's turns.
        carry: As for `load`. The carried tensors live in the arena, and start empty or as zeros.
    """
    if not isinstance(folder, str | os.PathLike):
        raise Error(f"a model is exported to a folder's path, not to {type(folder).__name__}")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise Error(f"the name must be a letter and then up to 99 letters, digits and underscores, not {name!r}")
    options = checked_options(threads, target, float16)
    if options.threads > MOST_THREADS:
        raise Error(f"at most {MOST_THREADS} threads can share a run, not {threads}")
    if max_count is not None and not (isinstance(max_count, int) and 0 <= max_count < MOST_ELEMENTS):
        raise Error(f"max_count must be a size, not {max_count!r}")
    backend, carry = native_backend(options), checked_carry(carry or {})

    shapes, max_shapes, source_path = checked_shapes(shapes or {}), checked_shapes(max_shapes or {}), None
    if isinstance(source, Graph):
        graph = fix_shapes(source, shapes)
    else:
        data, source_path = read_source(source)
        external = ExternalFiles(source_path, mapped=True)
        graph = import_graph(data, source_path, shapes, signature, (), external, keeps_open=bool(max_shapes))
    graph, most = _bounded(graph, max_shapes, carry)
    compiler = wholly_native(with_carried(graph, carry, most)[0], backend, "exported")
    assert compiler.routine is not None
    bounds = Bounds(most, max_count, options.threads)
    code, header = compile_files(compiler.graph, compiler.routine, backend.target, name, bounds, float16=float16)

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


def _bounded(
    graph: Graph, max_shapes: Mapping[str, Sequence[int]], carry: Mapping[str, str]
) -> tuple[Graph, dict[str, int]]:
    """The most for each size that stays open, and the graph with the others fixed.

    Those are the axes that have a default and no maximum, and the axes of a carried tensor that no run changes.
    """
    inputs = {value.name: value for value in graph.inputs}
    most: dict[str, int] = {}
    for name, shape in max_shapes.items():
        if name not in inputs:
            raise InputError(f"there is no input {name!r} to give a largest shape; the inputs are {list(inputs)}")
        own = inputs[name].shape
        if len(own) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(own, shape, strict=True)):
            raise InputError(f"the input {describe(name, inputs[name].type)} cannot take the shape {list(shape)}")
        most |= {
            str(a): min(b, most.get(str(a), b)) for a, b in zip(own, shape, strict=True) if isinstance(a, Symbolic)
        }
    extents = [extent for value in graph.inputs for extent in value.shape if isinstance(extent, Symbolic)]
    fixed = {str(n): default for n in extents if str(n) not in most and (default := default_of(n)) is not None}
    if unbounded := [x for x in graph.inputs if not symbols_in(x.shape) <= most.keys() | fixed.keys()]:
        raise InputError(
            "an export makes room for the largest inputs, so give a shape (--shape NAME=1,2,3) or a largest shape "
            f"(--max-shape NAME=1,2,3) for {' and '.join(str(describe(x.name, x.type)) for x in unbounded)}"
        )
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    for name, source in carry.items():
        pairs = (
            zip(inputs[name].shape, outputs[source].shape, strict=False) if name in inputs and source in outputs else ()
        )
        fixed |= {str(before): most[str(before)] for before, after in pairs if before == after and str(before) in most}
    return specialize(graph, fixed) if fixed else graph, most
