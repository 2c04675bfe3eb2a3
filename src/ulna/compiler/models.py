"""From a model's graph to all that the runtime needs of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ulna import formats
from ulna.backends import Backend
from ulna.compiler.carrying import with_carried
from ulna.compiler.pipelines import compile_graph
from ulna.compiler.sources import import_graph
from ulna.errors import ModelError
from ulna.formats import Shapes
from ulna.formats.external import ExternalFiles
from ulna.graph import Graph
from ulna.runtime.artifact import ConstantPool
from ulna.runtime.model import CompiledModel
from ulna.runtime.pipeline import Pipeline, Placement
from ulna.runtime.specs import TensorSpec, describe
from ulna.runtime.state import Carried, StateLayout


@dataclass(frozen=True)
class Network:
    """A graph, with what its file says of its inputs besides."""

    graph: Graph
    open_axes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    optional_inputs: tuple[str, ...] = ()

    @classmethod
    def read(
        cls,
        data: memoryview,
        path: Path | None,
        shapes: Shapes,
        signature: str | None,
        extra_outputs: Sequence[str],
        external: ExternalFiles,
    ) -> Network:
        graph = import_graph(data, path, shapes, signature, extra_outputs, external, keeps_open=True)
        open_axes = {name: axes for name, axes in formats.open_axes(data, signature).items() if name not in shapes}
        return cls(graph, open_axes, tuple(name for name in formats.optional_inputs(data) if name not in shapes))

    def compiled(self, backends: Sequence[Backend], pool: ConstantPool, carry: Mapping[str, str]) -> CompiledModel:
        graph, carried = with_carried(self.graph, carry)
        return self.described(graph, carried, *compile_graph(graph, backends, pool))

    def described(
        self, graph: Graph, carried: tuple[Carried, ...], pipeline: Pipeline, placement: Sequence[Placement]
    ) -> CompiledModel:
        """`graph` is its own, with the carried inputs as state."""
        names = [value.name for value in self.graph.inputs]
        if len(set(names)) < len(names):
            raise ModelError(f"the model's inputs do not have distinct names: {names}")
        entropy = tuple(position for position, state in enumerate(graph.states) if state.is_entropy)
        carried = tuple(replace(entry, spec=self._opened(entry.spec)) for entry in carried)
        return CompiledModel(
            tuple(self._opened(describe(value.name, value.type)) for value in self.graph.inputs),
            tuple(describe(name, value.type) for name, value in zip(graph.output_names, graph.outputs, strict=True)),
            StateLayout(tuple(state.initial for state in graph.states), entropy, carried),
            pipeline,
            tuple(placement),
            self.optional_inputs,
        )

    def _opened(self, spec: TensorSpec) -> TensorSpec:
        return replace(spec, open_axes=self.open_axes.get(spec.name, ()))
