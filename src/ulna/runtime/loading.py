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
from typing import Any

import numpy as np

from ulna import backends as backend_registry
from ulna import cache, formats, limits, system
from ulna.backends import TUNING_LEVELS, Backend, Options
from ulna.errors import Error, InputError, ModelError
from ulna.formats import Shapes
from ulna.formats.external import ExternalFiles
from ulna.graph import Graph, Symbolic
from ulna.graph.rewrite import specialize
from ulna.runtime import stages  # noqa: F401  The cache's entries hold its records.
from ulna.runtime.containment import working_to
from ulna.runtime.intermediates import with_extra_outputs
from ulna.runtime.model import CompiledModel, Model, describe
from ulna.runtime.origin import ModelFile, Origin

log = logging.getLogger("ulna")


@working_to("load")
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
    extra = _checked_names(extra_outputs)
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise Error(f"seed must be an integer that is not negative, not {seed!r}")
    options |= {"backends": [backend.name for backend in chosen], "shapes": shapes, "extra_outputs": extra}
    options["tuning_file"] = chosen[0].options.tuning_file
    if isinstance(source, Graph):
        compiled = compile_model(fix_shapes(with_extra_outputs(lambda: source, extra), shapes), chosen)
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


@working_to("load")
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
        compiled = compile_model(import_graph(data, path, shapes, signature, extra_outputs, external), backends)
        other_files = _digests(external, external.paths)
        compiled = replace(compiled, reads_other_files=bool(other_files))
        open_axes = {name: axes for name, axes in formats.open_axes(data, signature).items() if name not in shapes}
        if any(open_axes.values()):
            inputs = tuple(replace(spec, open_axes=open_axes.get(spec.name, ())) for spec in compiled.inputs)
            compiled = replace(compiled, inputs=inputs, original=np.array(data, np.uint8))
        if is_cached:
            cache.store(key, (compiled, other_files))
    return compiled


def _digests(external: ExternalFiles, locations: Iterable[str]) -> dict[str, str]:
    return {location: hashlib.sha256(external.read(location)).hexdigest() for location in locations}


def backends_for(keywords: Mapping[str, Any]) -> list[Backend]:
    """From those of `load`."""
    options = checked_options(keywords["threads"], keywords["target"], keywords["float16"])
    options = _with_device_options(options, keywords["device"], keywords["tuning"], keywords["tuning_file"])
    return create_backends(keywords["backends"], options)


def create_backends(names: Sequence[str], options: Options) -> list[Backend]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if not listed or not all(isinstance(name, str) for name in listed):
        raise Error(f'backends must be a list of names, such as ["cpu", "reference"], not {names!r}')
    return [backend_registry.create(name, options) for name in dict.fromkeys(listed)]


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


def import_graph(
    data: memoryview,
    path: Path | None,
    shapes: Shapes,
    signature: str | None,
    extra_outputs: Sequence[str] = (),
    external: ExternalFiles | None = None,
) -> Graph:
    read = functools.partial(read_graph, data, path, shapes, signature, external)
    return fix_shapes(with_extra_outputs(read, extra_outputs), shapes)


@working_to("read")
def read_graph(
    data: memoryview, path: Path | None, shapes: Shapes, signature: str | None, external: ExternalFiles | None = None
) -> Graph:
    """The graph as its importer leaves it. Pass `external` to learn which other files were read."""
    if not isinstance(signature, str | None):
        raise Error(f"signature must be a name, not {signature!r}")
    # The graph's constants share memory with what it was read from. A copy keeps them whole if the file
    # is overwritten while the model is in use, which cannot happen to one that nobody may write.
    if not isinstance(data.obj, bytes) and not (path and not path.stat().st_mode & 0o222):
        data = memoryview(bytes(data))
    importer = formats.importer(formats.identify(data))
    return importer.read(data, shapes=shapes, signature=signature, external=external or ExternalFiles(path))


@working_to("read")
def fix_shapes(graph: Graph, shapes: Shapes) -> Graph:
    """Give the symbols in the named inputs their values."""
    inputs = {value.name: value for value in graph.inputs}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(f"there is no input {name!r} to give a shape; the inputs are {list(inputs)}")
        own = inputs[name].shape
        fixed = [
            sizes.setdefault(str(extent), size) if isinstance(extent, Symbolic) else extent
            for extent, size in zip(own, shape, strict=False)
        ]
        if len(own) != len(shape) or fixed != list(shape):
            raise InputError(f"the input {name!r} of shape {list(own)} cannot take the shape {list(shape)}")
    return specialize(graph, sizes) if sizes else graph


def compile_model(graph: Graph, backends: Sequence[Backend]) -> CompiledModel:
    from ulna.runtime.compiling import compile_graph

    names = [value.name for value in graph.inputs]
    if len(set(names)) < len(names):
        raise ModelError(f"the model's inputs do not have distinct names: {names}")
    return CompiledModel(
        tuple(describe(value.name, value.type) for value in graph.inputs),
        tuple(describe(name, value.type) for name, value in zip(graph.output_names, graph.outputs, strict=True)),
        tuple(state.initial for state in graph.states),
        compile_graph(graph, backends),
        entropy=tuple(position for position, state in enumerate(graph.states) if state.is_entropy),
    )


def checked_options(threads: int | None, target: str, float16: bool) -> Options:
    if not isinstance(target, str):
        raise Error(f'target must be the name of a processor, such as "cortex-a76", not {target!r}')
    if not isinstance(float16, bool):
        raise Error(f"float16 must be True or False, not {float16!r}")
    return Options(_thread_count(threads), target, float16)


def _with_device_options(options: Options, device: Any, tuning: Any, tuning_file: Any) -> Options:
    if not isinstance(device, int | str | None) or isinstance(device, bool):
        raise Error(f"device must be a number from `ulna devices` or a part of a name, not {device!r}")
    if not isinstance(tuning, str) or tuning not in TUNING_LEVELS:
        raise Error(f"tuning must be one of {', '.join(TUNING_LEVELS)}, not {tuning!r}")
    if not isinstance(tuning_file, str | os.PathLike | None):
        raise Error(f"tuning_file must be a path, not {tuning_file!r}")
    path = None if tuning_file is None else os.path.abspath(tuning_file)
    return replace(options, device=device, tuning=tuning, tuning_file=path)


def _thread_count(threads: int | None) -> int:
    if threads is None:
        return system.usable_cores()
    if not isinstance(threads, Integral) or threads < 1:
        raise Error(f"threads must be a positive integer, not {threads!r}")
    return int(threads)


def _checked_names(names: Any) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (None,)
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"extra_outputs must be a list of tensors' names, not {names!r}")
    return tuple(map(str, listed))


def checked_shapes(shapes: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(shapes, Mapping) or not all(
        isinstance(shape, Iterable) and all(isinstance(size, Integral) and int(size) >= 0 for size in shape)
        for shape in shapes.values()
    ):
        raise InputError(f"shapes must map input names to lists of sizes, not {shapes!r}")
    return {name: tuple(map(int, shape)) for name, shape in shapes.items()}
