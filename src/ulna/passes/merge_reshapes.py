"""Collapse a run of reshapes into one, or into none. A transpose that moves only axes of extent 1 is a reshape."""

from __future__ import annotations

from ulna.graph import Attribution, Graph, Node, Value
from ulna.graph.rewrite import apply
from ulna.ops.movement import Reshape, Transpose
from ulna.passes.matching import Uses, can_merge_further, has_one_scale, simplify


def merge_reshapes(graph: Graph) -> Graph:
    return simplify(graph, _merge)


def _merge(node: Node, _: Uses) -> Value | None:
    if not _is_reshape(node):
        return None
    (x,), shape, sources = node.operands, node.output.shape, node.sources
    if x.shape != shape and x.producer and isinstance(x.operator, Reshape) and can_merge_further(x):
        sources, x = (*x.producer.sources, *sources), x.producer.operands[0]
    elif x.shape != shape and isinstance(node.operator, Reshape):
        return None
    return Attribution(*sources).of(x if x.shape == shape else apply(Reshape(shape), x))


def _is_reshape(node: Node) -> bool:
    if isinstance(node.operator, Transpose) and has_one_scale(node):
        moved = [axis for axis in node.operator.order if node.operands[0].shape[axis] != 1]
        return moved == sorted(moved)
    return isinstance(node.operator, Reshape)
