"""Make a maximum or minimum with a number a clamp, and a clamp of a clamp one."""

from __future__ import annotations

import math

import numpy as np

from ulna.graph import Attribution, Graph, Node, Value
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Arithmetic, Binary, Bounds, Clamp
from ulna.passes.matching import Uses, either_way, is_private, scalar, simplify, sources_between


def merge_clamps(graph: Graph) -> Graph:
    return simplify(graph, _merge)


def _merge(node: Node, uses: Uses) -> Value | None:
    if not (found := _as_clamp(node)):
        return None
    x, (low, high) = found
    if x.producer and isinstance(inner := x.operator, Clamp) and is_private(x, uses):
        x, (low, high) = x.producer.operands[0], np.clip(inner.bounds, low, high).tolist()
    elif isinstance(node.operator, Clamp):
        return None
    return Attribution(*sources_between([x], node.output)).of(apply(Clamp((low, high)), x))


def _as_clamp(node: Node) -> tuple[Value, Bounds] | None:
    match node.operator:
        case Clamp(bounds=bounds):
            return node.operands[0], bounds
        case Binary(function=Arithmetic.MAXIMUM | Arithmetic.MINIMUM as function) if node.output.dtype == np.float32:
            for x, other in either_way(node.output, function):
                if (limit := scalar(other)) is not None and not math.isnan(limit) and x.shape == node.output.shape:
                    return x, (limit, math.inf) if function is Arithmetic.MAXIMUM else (-math.inf, limit)
    return None
