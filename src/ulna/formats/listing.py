"""A file's layers with the tensors that they write, as its importer meets them.

The graph alone cannot tell: importers cancel transposes, merge quantization into layers and put layers off
until run time, so many of a file's tensors are values that nothing in the graph reads.
"""

from __future__ import annotations

from collections.abc import Container, Hashable
from dataclasses import dataclass, field

from ulna.graph import Graph, Source, TensorType, Value


@dataclass(eq=False)
class NamedTensor:
    name: str
    """The file's, with a number added if that is empty or taken."""
    layer: Source
    key: Hashable = None
    """What the file refers to it by."""
    declared: TensorType | None = None
    value: Value | None = None
    """None if its layer is put off until run time, unless it was asked for."""


@dataclass
class Listing:
    """Of the main graph, in the order of running."""

    wanted: Container[str] = ()
    """Tensors that must have a value even if their layers are put off."""
    layers: list[Source] = field(default_factory=list)
    tensors: dict[str, NamedTensor] = field(default_factory=dict)

    def add(self, name: str, layer: Source, key: Hashable = None, declared: TensorType | None = None) -> NamedTensor:
        while not name or name in self.tensors:
            name = f"{name or 'tensor'}_{key if isinstance(key, int) else layer.index}"
        self.tensors[name] = NamedTensor(name, layer, key, declared)
        return self.tensors[name]

    def read_off(self, graph: Graph) -> None:
        """For a graph that comes from no importer. An output goes by the name that the model gives it."""
        outputs = dict(zip(graph.outputs, graph.output_names, strict=True))
        layers: list[Source] = []
        for node in graph.nodes:
            layers += node.sources or [Source(node.outputs[0].name, node.operator.name)]
            for value in node.outputs:
                if name := outputs.get(value) or value.name:
                    self.add(name, layers[-1]).value = value
        self.layers = list(dict.fromkeys(layers))
