"""A graph with the binding ids of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ulna.compat.pyarmnn.tensors import TensorInfo
from ulna.errors import UnsupportedError
from ulna.graph import Graph, Value


class Binding(NamedTuple):
    id: int
    name: str
    """As the graph has it."""
    info: TensorInfo


@dataclass
class BoundModel:
    graph: Graph
    inputs: list[Binding]
    outputs: list[Binding]
    file: bytes | Path | None = None
    """What the graph was read from, with `shapes`. Loading that goes through the cache."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    keeps_state: bool = False

    @classmethod
    def of(
        cls,
        graph: Graph,
        input_ids: Sequence[int],
        output_ids: Sequence[int],
        declared: Sequence[Any] = (),
        **rest: Any,
    ) -> BoundModel:
        """`declared` has the outputs' shapes as the file gives them, for those that are not known before a run."""
        inputs = [_binding(id, value.name, value) for id, value in zip(input_ids, graph.inputs, strict=True)]
        ends = zip(output_ids, graph.output_names, graph.outputs, declared or [None] * len(output_ids), strict=True)
        return cls(graph, inputs, [_binding(*end) for end in ends], **rest)


def _binding(id: int, name: str, value: Value, declared: Sequence[int | None] | None = None) -> Binding:
    shape: Any = value.shape if value.type.is_static else declared
    if shape is None or None in shape:
        raise UnsupportedError(f"PyArmNN needs fixed shapes, but {name!r} is {value.type}: use ulna.load")
    return Binding(id, name, TensorInfo.of(value.element, shape))
