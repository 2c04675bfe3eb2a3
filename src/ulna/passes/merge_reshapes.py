"""Collapse a run of reshapes into one, or into none."""

from __future__ import annotations

from collections.abc import Mapping

from ulna.graph import Graph, Node, Value, attributed_to
from ulna.graph.rewrite import apply, rewrite
from ulna.ops.movement import Reshape


def merge_reshapes(graph: Graph) -> Graph:
    return rewrite(graph, _merge)


def _merge(node: Node, _: Mapping[Value, int]) -> Value | None:
    if not isinstance(node.operator, Reshape):
        return None
    (x,) = node.operands
    if x.shape == node.output.shape:
        return x
    if not (x.producer and isinstance(x.operator, Reshape)):
        return None
    (origin,) = x.producer.operands
    with attributed_to(*x.producer.sources, *node.sources):
        return origin if origin.shape == node.output.shape else apply(node.operator, origin)
