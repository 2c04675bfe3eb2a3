"""`ulna.load`: from a file, bytes or a graph to a model, through the cache."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path

import numpy as np

from ulna import cache, formats, limits
from ulna.backends import Backend
from ulna.compiler import stages  # noqa: F401  The cache's entries hold its records.
from ulna.compiler.intermediates import with_extra_outputs
from ulna.compiler.sources import fix_shapes, import_graph, read_source
from ulna.errors import Error
from ulna.formats import Shapes
from ulna.formats.external import ExternalFiles
from ulna.graph import Graph
from ulna.guard import guarded
from ulna.options import backends_for, checked_names, checked_shapes
from ulna.runtime.model import CompiledModel, Model
from ulna.runtime.origin import ModelFile, Origin


def compile_model(graph: Graph, backends: Sequence[Backend]) -> CompiledModel:
    from ulna.compiler import pipelines

    return pipelines.compile_model(graph, backends)


log = logging.getLogger("ulna")


@guarded("load")
def load(
    source: str | os.PathLike[str] | bytes | Graph,
    *,
    backends: Sequence[str] = ("cpu", "reference"),
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    target: str = "native",
    float16: bool = False,
    device: int | str | None = None,
    tuning: str = "off",
    tuning_file: str | os.PathLike[str] | None = None,
    extra_outputs: Sequence[str] = (),
    seed: int | None = None,
) -> Model:
    """Load a model and compile it. The format is found from the content.

    Args:
        source: A path, the bytes of a file, or a graph.
        backends: An order of preference. Each layer goes to the first backend that takes it; if none does,
            `UnsupportedError` lists every such layer. So `["cpu"]` means no fallback.
        threads: By default, as many as the cores that this process may use.
        shapes: Shapes for inputs, by name, where the model allows others than its own.
        signature: Which of the file's signatures to load.
        target: The processor to generate code for, from `ulna targets`. This machine must be able to run it.
        float16: Let float32 layers compute in float16 on cores that have such arithmetic, at a cost in accuracy.
        device: For `opencl`, a number from `ulna devices` or a part of a name there. By default the first GPU.
        tuning: For `opencl`, how long to time forms of each new kernel: "off", "rapid", "normal" or "exhaustive".
        tuning_file: Where the tuner's results are read and saved. By default in the cache's folder.
        extra_outputs: Names of tensors inside the model, to follow its own outputs.
        seed: Makes the model's random numbers repeat: the same runs after each load or `reset` give the same results.
    """
    options = {name: value for name, value in locals().items() if name != "source"}
    chosen = backends_for(options)
    shapes = checked_shapes(shapes or {})
    extra = checked_names(extra_outputs)
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise Error(f"seed must be an integer that is not negative, not {seed!r}")
    options |= {"backends": [backend.name for backend in chosen], "shapes": shapes, "extra_outputs": extra}
    options["tuning_file"] = chosen[0].options.tuning_file
    if isinstance(source, Graph):
        compiled = compile_model(fix_shapes(with_extra_outputs(lambda _: source, extra), shapes), chosen)
        origin = Origin(source, options)
    else:
        data, path = read_source(source)
        compiled = _compile_file(data, path, chosen, signature, extra, shapes)
        file = path and path.is_file() and ModelFile.of(path, compiled.reads_other_files)
        origin = Origin(file or bytes(data.obj), options)
    for entry in compiled.pipeline.placement:
        if entry.declined:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in entry.declined)
            log.info("%s %r falls back to %s (%s)", entry.operator, entry.layer, entry.backend, reasons)
    if compiled.original is None:
        return Model(compiled, chosen, origin=origin, seed=seed)
    resize = functools.partial(_compile_file, compiled.original.data, None, chosen, signature, extra)
    return Model(compiled, chosen, resize, origin, seed)


@guarded("load")
def _compile_file(
    data: memoryview,
    path: Path | None,
    backends: Sequence[Backend],
    signature: str | None,
    extra_outputs: Sequence[str],
    shapes: Shapes,
) -> CompiledModel:
    settings = [(backend.name, backend.options, backend.fingerprint()) for backend in backends]
    key = cache.key(data, repr((settings, shapes, signature, extra_outputs, limits.in_force())))
    is_cached = all(fingerprint is not None for _, _, fingerprint in settings)
    compiled, other_files = (is_cached and cache.fetch(key)) or (None, {})
    external = ExternalFiles(path, mapped=True)
    if not (compiled and _digests(external, other_files) == other_files):
        external = ExternalFiles(path)
        graph = import_graph(data, path, shapes, signature, extra_outputs, external, keeps_open=True)
        compiled = compile_model(graph, backends)
        other_files = _digests(external, external.paths)
        compiled = replace(compiled, reads_other_files=bool(other_files))
        open_axes = {name: axes for name, axes in formats.open_axes(data, signature).items() if name not in shapes}
        if any(open_axes.values()):
            inputs = tuple(replace(spec, open_axes=open_axes.get(spec.name, ())) for spec in compiled.inputs)
            is_pinned = all(value.type.is_static for value in graph.inputs)
            compiled = replace(compiled, inputs=inputs, original=np.array(data, np.uint8) if is_pinned else None)
        if is_cached:
            cache.store(key, (compiled, other_files))
    return compiled


def _digests(external: ExternalFiles, locations: Iterable[str]) -> dict[str, str]:
    return {location: hashlib.sha256(external.read(location)).hexdigest() for location in locations}
