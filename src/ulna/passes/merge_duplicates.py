"""Compute once what several nodes compute from the same inputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ulna.graph import Graph, Node, Value
from ulna.graph.rewrite import rewrite
from ulna.passes.matching import Uses

_LARGEST_COMPARED = 256
"""In bytes. Exporters repeat small constants, whereas weights that are shared are stored once."""


def merge_duplicates(graph: Graph) -> Graph:
    firsts: dict[Hashable, Node] = {}

    def merge(node: Node, _: Uses) -> Sequence[Value] | None:
        if not node.operator.can_fold or node.subgraphs:
            return None
        first = firsts.setdefault((node.operator, *map(_identity, node.inputs)), node)
        if first is node:
            return None
        first.sources = tuple(dict.fromkeys((*first.sources, *node.sources)))  # It is in no graph yet.
        return first.outputs

    return rewrite(graph, merge)


def _identity(value: Value | None) -> Hashable:
    if value and value.data is not None and value.data.nbytes <= _LARGEST_COMPARED:
        return value.type, value.data.tobytes()
    return value
