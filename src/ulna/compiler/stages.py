"""The stages that are not native code: another backend's program, control flow around such, and late layers."""

from __future__ import annotations

import importlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from ulna.backends import Program
from ulna.errors import InputError, ModelError
from ulna.forking import cached_property
from ulna.graph.dimensions import Sizes, substitute
from ulna.guard import guarded
from ulna.records import Array, Record, decode, encode
from ulna.runtime.pipeline import Host, Pipeline, Runner, Work
from ulna.runtime.variants import Variants

if TYPE_CHECKING:
    from ulna.graph import Graph, Node, Value


class StoredGraph(Record):
    """A graph that is decoded only if it is needed, since that imports every operator."""

    def __init__(self, graph: Graph | None, text: str = "", arrays: Sequence[Array] = ()) -> None:
        self._graph, self._text, self._arrays = graph, text, arrays

    @cached_property
    def graph(self) -> Graph:
        importlib.import_module("ulna.ops")
        return self._graph or decode(json.loads(self._text), self._arrays)

    def stored_fields(self) -> dict[str, Any]:
        arrays: list[Array] = []
        return {"text": json.dumps(encode(self.graph, arrays)), "arrays": arrays}

    @classmethod
    def from_stored_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(None, **fields)


@dataclass(eq=False, repr=False)
class Delegated(Work):
    """A partition on a backend other than `cpu`."""

    backend: str
    saved: Record | None
    subgraph: StoredGraph | None
    """Stored only if the program cannot be."""
    symbols: tuple[str, ...]
    program: Program | None = None

    def stored_fields(self) -> dict[str, Any]:
        return super().stored_fields() | {"program": None, "subgraph": None if self.saved else self.subgraph}

    def start(self, host: Host) -> Runner:
        backend = next(backend for backend in host.backends if backend.name == self.backend)
        if self.program or self.saved:
            program = self.program or backend.restore(self.saved)
        else:
            assert self.subgraph
            program = backend.compile(self.subgraph.graph)
        return lambda inputs, sizes: program.run(inputs, {name: sizes[name] for name in self.symbols})


@dataclass(eq=False, repr=False)
class Hosted(Work):
    """A branch or loop that cannot be native, since some layers inside it are not. Each subgraph has a pipeline."""

    owns_outputs: ClassVar[bool] = False
    node: StoredGraph
    pipelines: tuple[Pipeline, ...]

    def start(self, host: Host) -> Runner:
        (node,) = self.node.graph.nodes
        pairs = zip(node.subgraphs, self.pipelines, strict=True)
        runners = {subgraph: pipeline.start(host) for subgraph, pipeline in pairs}
        direct = getattr(node.operator, "direct", lambda _, arrays: node.evaluate(arrays))

        def run(inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
            operands = _operands(self.node.graph, node, inputs)
            results = direct(lambda subgraph, arrays: runners[subgraph](arrays, sizes), operands)
            pairs = zip(results, node.outputs, strict=True)
            return [array if array.size else _empty(array, value, sizes) for array, value in pairs]

        return run


@dataclass(eq=False, repr=False)
class Late(Work):
    """Layers that compile only for known sizes, or that their importer put off until it could see their inputs."""

    subgraph: StoredGraph
    backend: str
    symbols: tuple[str, ...]
    cause: str

    def start(self, host: Host) -> Runner:
        variants: Variants[Runner] = Variants()

        def run(inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
            known = {name: sizes[name] for name in self.symbols}
            key = *(array.shape for array in inputs), *known.values()
            return variants.get(key, inputs, lambda: self._compile(inputs, known, host), self.cause)(inputs, {})

        return run

    @guarded("compile")
    def _compile(self, inputs: Sequence[Array], sizes: Sizes, host: Host) -> tuple[Runner, Sequence[int]]:
        from ulna.graph.rewrite import specialize
        from ulna.ops.control import Deferred

        assert host.compile
        graph = self.subgraph.graph
        try:
            if isinstance(graph.nodes[0].operator, Deferred):
                graph, consulted = _translated(graph, inputs)
                return host.compile(graph, host), consulted
            # The backend may decline at these sizes what it took in general, which leaves it to the next.
            names = [backend.name for backend in host.backends]
            return host.compile(
                specialize(graph, sizes), host._replace(backends=host.backends[names.index(self.backend) :])
            ), ()
        except ModelError as error:
            raise InputError(f"the model does not take these inputs: {error}") from error


def _translated(graph: Graph, inputs: Sequence[Array]) -> tuple[Graph, list[int]]:
    """What a `Deferred` node stands for, and the inputs whose values its importer looked at."""
    from ulna import formats
    from ulna.formats.translation import Probe
    from ulna.graph import Graph

    (node,) = graph.nodes
    probes = [
        Probe(value.element.of_shape(array.shape), value.name, value.index, array=np.array(array))
        for value, array in zip(graph.inputs, inputs, strict=True)
    ]
    standing_for: dict[Value, Value] = dict(zip(graph.inputs, probes, strict=True))
    deferred: Any = node.operator
    operands = [standing_for.get(value, value) for value in node.operands]
    outputs = dict(zip(node.outputs, formats.importer(deferred.format).resume(deferred, operands), strict=True))
    translated = Graph(probes, [outputs[value] for value in graph.outputs])
    return translated, [position for position, probe in enumerate(probes) if probe.consulted]


def _empty(array: Array, value: Value, sizes: Sizes) -> Array:
    """A loop that never ran has seen no array to take the extents of its empty results from."""
    extents = zip((substitute(extent, sizes) for extent in value.shape), array.shape, strict=True)
    return array.reshape([extent if isinstance(extent, int) else own for extent, own in extents])


def _operands(graph: Graph, node: Node, inputs: Sequence[Array]) -> list[Array]:
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    return [arrays[value] if value.data is None else value.data for value in node.operands]
