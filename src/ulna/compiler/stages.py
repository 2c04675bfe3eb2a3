"""The three kinds of work in a pipeline: a backend's program, control flow, and layers translated late."""

from __future__ import annotations

import functools
import importlib
import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from ulna import formats
from ulna.backends import Backend, Program
from ulna.errors import InputError, ModelError
from ulna.forking import cached_property
from ulna.graph import Graph, Node, Symbolic, Value
from ulna.graph.dimensions import Sizes, substitute
from ulna.graph.rewrite import specialize
from ulna.guard import guarded
from ulna.records import Array, Record, decode, encode
from ulna.runtime.pipeline import Pipeline, Runner

SPECIALIZATIONS_KEPT = 16


class Sealed(Record):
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


class Work(Record):
    owns_outputs: ClassVar[bool] = True
    """Whether the arrays that it returns are always new."""

    def start(self, backends: Sequence[Backend]) -> Runner:
        raise NotImplementedError


@dataclass(eq=False)
class Compiled(Work):
    """A partition on one backend."""

    backend: str
    saved: Record | None
    subgraph: Sealed | None
    """Kept if the program cannot be saved, or may have to be specialized."""
    symbols: tuple[str, ...]
    assumptions: tuple[Symbolic, ...] | None
    """The program serves the sizes that make all of these at least zero. None means that there is no program."""
    program: Program | None = field(default=None, repr=False)

    def stored_fields(self) -> dict[str, Any]:
        return super().stored_fields() | {"program": None}

    def start(self, backends: Sequence[Backend]) -> Runner:
        backend = next(backend for backend in backends if backend.name == self.backend)
        program, assumptions, subgraph = self.program, self.assumptions, self.subgraph
        if not program and assumptions is not None:
            assert self.saved or subgraph
            program = backend.restore(self.saved) if self.saved else backend.compile(subgraph.graph)  # type: ignore[union-attr]
        if program and not self.symbols:
            return program.run

        @functools.lru_cache(SPECIALIZATIONS_KEPT)
        def runner_for(known: tuple[tuple[str, int], ...]) -> Runner:
            sizes = dict(known)
            general = program and all(sizes.values())
            if program and general and all(substitute(margin, sizes) >= 0 for margin in assumptions or ()):
                return program.run
            assert subgraph
            try:
                with guarded("compile"):
                    from ulna.compiler.pipelines import compile_graph

                    # The backend may decline at these sizes what it took in general, which leaves it to the next.
                    remaining = backends[backends.index(backend) :]
                    return compile_graph(specialize(subgraph.graph, sizes), remaining).start(remaining)
            except ModelError as error:
                raise InputError(f"the model does not take inputs of these sizes: {error}") from error

        def run(inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
            known = tuple([(name, sizes[name]) for name in self.symbols])
            return runner_for(known)(inputs, dict(known))

        return run


@dataclass(frozen=True)
class Steered(Work):
    """A `ControlFlow` node, with a pipeline for each of its subgraphs."""

    owns_outputs: ClassVar[bool] = False
    node: Sealed
    pipelines: tuple[Pipeline, ...]

    def start(self, backends: Sequence[Backend]) -> Runner:
        (node,) = self.node.graph.nodes
        pairs = zip(node.subgraphs, self.pipelines, strict=True)
        runners = {subgraph: pipeline.start(backends) for subgraph, pipeline in pairs}
        steer = getattr(node.operator, "steer", lambda _, arrays: node.evaluate(arrays))

        def run(inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
            operands = _operands(self.node.graph, node, inputs)
            results = steer(lambda subgraph, arrays: runners[subgraph](arrays, sizes), operands)
            pairs = zip(results, node.outputs, strict=True)
            return [array if array.size else _empty(array, value, sizes) for array, value in pairs]

        return run


@dataclass(frozen=True)
class Resumed(Work):
    """A `Deferred` node. It is compiled for each set of shapes, and of the values that its importer reads."""

    node: Sealed

    def start(self, backends: Sequence[Backend]) -> Runner:
        recent: deque[tuple[list[tuple[int, ...]], dict[int, bytes], Runner]] = deque(maxlen=SPECIALIZATIONS_KEPT)

        def run(inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
            shapes = [array.shape for array in inputs]
            for other_shapes, values, runner in recent.copy():
                if shapes == other_shapes and all(inputs[i].tobytes() == data for i, data in values.items()):
                    return runner(inputs, {})
            with guarded("compile"):
                values, runner = self._compile(inputs, backends)
            recent.appendleft((shapes, values, runner))
            return runner(inputs, {})

        return run

    def _compile(self, inputs: Sequence[Array], backends: Sequence[Backend]) -> tuple[dict[int, bytes], Runner]:
        from ulna.compiler.pipelines import compile_graph
        from ulna.formats.translation import Probe

        graph = self.node.graph
        (node,) = graph.nodes
        probes = [
            Probe(value.element.of_shape(array.shape), value.name, value.index, array=np.array(array))
            for value, array in zip(graph.inputs, inputs, strict=True)
        ]
        standing_for: dict[Value, Value] = dict(zip(graph.inputs, probes, strict=True))
        deferred: Any = node.operator
        try:
            operands = [standing_for.get(value, value) for value in node.operands]
            outputs = dict(zip(node.outputs, formats.importer(deferred.format).resume(deferred, operands), strict=True))
            pipeline = compile_graph(Graph(probes, [outputs[value] for value in graph.outputs]), backends)
        except ModelError as error:
            raise InputError(f"the model does not take these inputs: {error}") from error
        consulted = {index: probe.array.tobytes() for index, probe in enumerate(probes) if probe.consulted}
        return consulted, pipeline.start(backends)


def _empty(array: Array, value: Value, sizes: Sizes) -> Array:
    """A loop that never ran has seen no array to take the extents of its empty results from."""
    extents = zip((substitute(extent, sizes) for extent in value.shape), array.shape, strict=True)
    return array.reshape([extent if isinstance(extent, int) else own for extent, own in extents])


def _operands(graph: Graph, node: Node, inputs: Sequence[Array]) -> list[Array]:
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    return [arrays[value] if value.data is None else value.data for value in node.operands]
