"""`ulna.inspect`: what a model is made of, and whether it will run."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ulna.backends import Backend
from ulna.compiler import partition
from ulna.compiler.pipelines import Compiler
from ulna.compiler.stages import Delegated, Hosted
from ulna.graph import Dimension, Graph, Node, Source, TensorType
from ulna.graph.footprint import check_limits
from ulna.guard import guarded
from ulna.insight.arenas import Arena
from ulna.insight.dot import draw
from ulna.insight.layers import Imported, all_nodes, label, multiply_adds
from ulna.ops.control import Deferred
from ulna.options import backends_for
from ulna.runtime.artifact import ConstantPool
from ulna.runtime.native import NativePlan
from ulna.runtime.pipeline import Pipeline
from ulna.runtime.specs import TensorSpec, describe

RUNS, REMOVED, LATE, UNSUPPORTED = "runs", "removed", "late", "unsupported"


@dataclass(frozen=True)
class LayerFacts:
    name: str
    operator: str
    index: int | None
    tensors: dict[str, str | None]
    """The type of each tensor that it writes, if that is known."""
    parameters: int
    multiply_adds: int | str
    """A formula if it depends on sizes that vary."""
    status: str
    """"runs"; "removed" if it leaves no work to do; "late" if it is compiled during a run; or "unsupported"."""
    backends: tuple[str, ...]
    """Where it runs."""
    declined: dict[str, str]
    """Each backend that would not take it, preferred or not, with its reason."""
    cause: str | None = None
    """Why it is late."""


@dataclass(frozen=True)
class Inspection:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    backends: tuple[str, ...]
    layers: tuple[LayerFacts, ...]
    parameters: int
    multiply_adds: int | str
    arena_bytes: int | None
    """The cpu backend's working memory for one run. None if the model cannot run or its sizes are not known."""
    _graph: Graph = field(repr=False)
    _compiler: Compiler = field(repr=False)

    @property
    def can_run(self) -> bool:
        return all(layer.status != UNSUPPORTED for layer in self.layers)

    @property
    def operators(self) -> dict[str, int]:
        """How many layers each has, the commonest first."""
        return dict(Counter(layer.operator for layer in self.layers).most_common())

    def dot(self, *, optimized: bool = False) -> str:
        """The graph for Graphviz: as imported, or after the passes and with each node's backend."""
        if not optimized:
            return draw(self._graph)
        return draw(self._compiler.graph, self._compiler.assignments)

    def as_dict(self) -> dict[str, Any]:
        totals = ("can_run", "backends", "operators", "parameters", "multiply_adds", "arena_bytes")
        return {
            "inputs": list(map(_spec_as_dict, self.inputs)),
            "outputs": list(map(_spec_as_dict, self.outputs)),
            **{name: getattr(self, name) for name in totals},
            "layers": list(map(asdict, self.layers)),
        }


@guarded("inspect")
def inspect(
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
) -> Inspection:
    """Describe a model, also one with layers that no backend takes. The arguments are those of `load`."""
    chosen = backends_for(locals())
    imported = Imported.of(source, shapes, signature)
    check_limits(graph := imported.graph)
    compiler = Compiler(graph, chosen)
    nodes = list(all_nodes(graph))
    arena_bytes = None
    if all(assignment.backend for assignment in compiler.assignments.values()):
        sizes = list(_arena_sizes(compiler.pipeline(ConstantPool()), chosen[0].options.threads))
        arena_bytes = None if None in sizes else sum(filter(None, sizes))
    return Inspection(
        tuple(describe(value.name, value.type) for value in graph.inputs),
        tuple(describe(name, value.type) for name, value in zip(graph.output_names, graph.outputs, strict=True)),
        tuple(backend.name for backend in chosen),
        tuple(_layers(imported, compiler)),
        _parameters(nodes),
        _count(sum(map(multiply_adds, nodes))),
        arena_bytes,
        graph,
        compiler,
    )


def _layers(imported: Imported, compiler: Compiler) -> Iterator[LayerFacts]:
    """Those of the main graph, then those of subgraphs."""
    before: dict[Source, list[Node]] = {source: [] for source in imported.listing.layers}
    after: dict[Source, list[Node]] = defaultdict(list)
    tensors: dict[Source, dict[str, str | None]] = defaultdict(dict)
    for node in all_nodes(imported.graph):
        for source in partition.sources(node):
            before.setdefault(source, [])
        if not isinstance(node.operator, Deferred):
            before[partition.sources(node)[0]].append(node)
    for node in compiler.assignments:
        for source in partition.sources(node):
            after[source].append(node)
    for name, tensor in imported.listing.tensors.items():
        type: TensorType | None = tensor.value.type if tensor.value else tensor.declared
        tensors[tensor.layer][name] = str(type) if type else None
    refusals = {node: _refusals(node, compiler.backends) for node in compiler.assignments}

    for source, nodes in before.items():
        assignments = [compiler.assignments[node] for node in after[source]]
        placed = [assignment.backend for assignment in assignments]
        late = next(filter(None, (assignment.late for assignment in assignments)), None)
        status = UNSUPPORTED if None in placed else LATE if late else RUNS if placed else REMOVED
        yield LayerFacts(
            label(source),
            source.operator,
            source.index,
            tensors[source],
            _parameters(nodes),
            _count(sum(map(multiply_adds, nodes))),
            status,
            tuple(dict.fromkeys(backend.name for backend in placed if backend and status == RUNS)),
            {name: reason for node in after[source] for name, reason in refusals[node].items()},
            late,
        )


def _refusals(node: Node, backends: Sequence[Backend]) -> dict[str, str]:
    if node.subgraphs:
        return {}
    return {name: reason for backend in backends for name, reason in partition.assign(node, [backend]).declined}


def _parameters(nodes: Sequence[Node]) -> int:
    constants = {value: value.data for node in nodes for value in node.operands}
    return sum(data.size for data in constants.values() if data is not None)


def _count(number: Dimension) -> int | str:
    return number if isinstance(number, int) else str(number)


def _arena_sizes(pipeline: Pipeline, threads: int) -> Iterator[int | None]:
    """Each program has an arena of its own."""
    for stage in pipeline.stages:
        match stage.work:
            case Hosted(pipelines=pipelines):
                for inner in pipelines:
                    yield from _arena_sizes(inner, threads)
            case NativePlan() as plan:
                arena = Arena.of(plan, {}, threads)
                yield arena.size + arena.scratch if arena else None
            case Delegated():
                pass
            case _:
                yield None


def _spec_as_dict(spec: TensorSpec) -> dict[str, Any]:
    quantization = spec.quantization and asdict(spec.quantization)
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape, "quantization": quantization}
