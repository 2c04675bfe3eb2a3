"""Move a clamp into the convolution or dense layer before it, where it is part of saturating the output."""

from __future__ import annotations

from dataclasses import replace

from ulna.graph import Attribution, Graph, Node, Value
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import UNBOUNDED, Clamp
from ulna.ops.linear import Linear
from ulna.passes.matching import Uses, simplify


def fold_activations(graph: Graph) -> Graph:
    return simplify(graph, _fold)


def _fold(node: Node, uses: Uses) -> Value | None:
    if not isinstance(node.operator, Clamp):
        return None
    (x,) = node.operands
    if not (x.producer and isinstance(layer := x.operator, Linear) and layer.bounds == UNBOUNDED and uses[x] == 1):
        return None
    return Attribution(*x.producer.sources, *node.sources).of(
        apply(replace(layer, bounds=node.operator.bounds), *x.producer.inputs)
    )
