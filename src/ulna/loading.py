"""`ulna.load`: from a file, bytes or a graph to a model, through the cache."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ulna import cache
from ulna import graph as graphs
from ulna.backends import Backend
from ulna.compiler.stages import StoredGraph
from ulna.entries import Entry
from ulna.errors import Error, InputError, ModelError, logger
from ulna.guard import guarded
from ulna.options import backends_for, checked_carry, checked_names, checked_shapes, checked_signature
from ulna.origin import ModelFile
from ulna.runtime import artifact
from ulna.runtime.artifact import ConstantPool
from ulna.runtime.model import CompiledModel, Model, provenance_of
from ulna.runtime.options import checked_seed
from ulna.runtime.pipeline import Host, Runner

if TYPE_CHECKING:
    from ulna.graph import Graph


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
    carry: Mapping[str, str] | None = None,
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
        carry: For some inputs by name, the output that feeds each on the next run. Those outputs are not returned.
    """
    options = {name: value for name, value in locals().items() if name != "source"}
    chosen, seed = backends_for(options), checked_seed(seed)
    options |= {
        "backends": [backend.name for backend in chosen],
        "shapes": checked_shapes(shapes or {}),
        "extra_outputs": checked_names(extra_outputs),
        "carry": checked_carry(carry or {}),
        "signature": checked_signature(signature),
        "tuning_file": chosen[0].options.tuning_file,
    }
    compiled, host, held = _compiled(source, options, chosen)
    for entry in compiled.placement:
        if entry.declined:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in entry.declined)
            logger().info("%s %r falls back to %s (%s)", entry.operator, entry.layer, entry.backend, reasons)
    return Model(compiled, host, Origin(held, options, chosen), seed)


class Origin(NamedTuple):
    """What a model was loaded from, and with which options. That is all that its pickle holds."""

    held: ModelFile | bytes | Graph
    options: Mapping[str, Any]
    """The keywords of `load`. A default stays one, so that each machine chooses its own threads and target."""
    backends: Sequence[Backend]

    @property
    def source(self) -> Path | bytes | Graph:
        return self.held.source() if isinstance(self.held, ModelFile) else self.held

    def reduce(self) -> tuple[Any, ...]:
        """A file travels as its content, since the receiver may be another machine. One of several cannot."""
        source: Any = self.source
        if _is_graph(source):  # Pickling its nodes would recurse as deep as the network is.
            source = StoredGraph(source).stored_fields()
        elif isinstance(source, Path) and isinstance(self.held, ModelFile) and not self.held.reads_others:
            source = source.read_bytes()
        return _unpickle, (source, self.options)

    @guarded("compile")
    def refit(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[CompiledModel, Runner] | None:
        source, options = self.source, {**self.options, "shapes": {**self.options["shapes"], **shapes}}
        try:
            compiled, host, _ = _compiled(source, options, self.backends)
        except ModelError as error:
            raise InputError(f"the model does not take inputs of these sizes: {error}") from error
        return compiled, compiled.pipeline.start(host)


def origin_of(model: Model) -> Origin:
    if not isinstance(origin := provenance_of(model), Origin):
        raise Error("a compiled file does not hold the model's graph: give the model that it was compiled from")
    return origin


def host_for(backends: Sequence[Backend], constants: Any) -> Host:
    return Host(constants, backends[0].options.threads, backends, _start_graph)


def load_graph(key: str, read: Callable[[], Graph], backends: Sequence[Backend]) -> Model:
    """A model of a graph that is cached under a key of the caller's."""

    def build() -> artifact.Artifact:
        from ulna.compiler.models import Network

        network = Network(read())
        return cache.build(key, lambda pool: network.compiled(backends, pool, {}))

    compiled, constants = cache.open_entry(key) or build()
    return Model(compiled, host_for(backends, constants))


def _compiled(
    source: Any, options: Mapping[str, Any], backends: Sequence[Backend]
) -> tuple[CompiledModel, Host, ModelFile | bytes | Graph]:
    if _is_graph(source):
        from ulna.compiler.intermediates import with_extra_outputs
        from ulna.compiler.models import Network
        from ulna.compiler.sources import fix_shapes

        graph = fix_shapes(with_extra_outputs(lambda _: source, options["extra_outputs"]), options["shapes"])
        compiled = Network(graph).compiled(backends, pool := ConstantPool(), options["carry"])
        return compiled, host_for(backends, pool.constants()), source
    entry = Entry(source, options, backends)
    (compiled, others), constants = entry.fetch() or entry.build()
    if entry.path is None:
        return compiled, host_for(backends, constants), entry.data
    may_refit = compiled.optional_inputs or any(
        spec.open_axes or str in map(type, spec.shape) for spec in compiled.inputs
    )
    file = ModelFile(entry.path, entry.stamp, reads_others=bool(others), keep_open=bool(may_refit))
    return compiled, host_for(backends, constants), file


def _is_graph(source: object) -> bool:
    """A load from the cache imports no more than it needs, and that leaves out the graph's classes."""
    return not isinstance(source, str | os.PathLike | bytes) and isinstance(source, graphs.Graph)


def _start_graph(graph: Graph, host: Host) -> Runner:
    from ulna.compiler.pipelines import start_graph

    return start_graph(graph, host)


def _unpickle(source: Any, options: Mapping[str, Any]) -> Model:
    return load(StoredGraph.from_stored_fields(source).graph if isinstance(source, dict) else source, **options)
