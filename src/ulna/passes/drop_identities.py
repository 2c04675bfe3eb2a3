"""Remove operators that give their input back."""

from __future__ import annotations

from ulna.graph import Graph, Node, Value
from ulna.graph.rewrite import apply, rewrite
from ulna.graph.types import is_float
from ulna.ops.cast import Cast
from ulna.ops.elementwise import UNBOUNDED, Arithmetic, Binary, Clamp, Convert
from ulna.ops.movement import Broadcast, Concatenate, Pad, Reinterpret, Slice
from ulna.ops.reduction import Reduce
from ulna.passes.matching import Uses, scalar


def drop_identities(graph: Graph) -> Graph:
    return rewrite(graph, _drop)


def _drop(node: Node, _: Uses) -> Value | None:
    if not node.operands:
        return None
    x = node.operands[0]
    if isinstance(node.operator, Reinterpret) and x.producer and isinstance(x.operator, Reinterpret):
        (x,) = x.producer.operands
        return x if x.type == node.output.type else apply(node.operator, x)
    return x if _keeps_values(node, x) and x.type == node.output.type else None


def _keeps_values(node: Node, x: Value) -> bool:
    """Whether the output is the first operand, given that they have one type and shape."""
    match node.operator:
        case Reinterpret() | Broadcast() | Pad() | Cast() | Concatenate():
            return True
        case Convert() | Reduce():
            return is_float(x.dtype)
        case Slice(starts=starts, steps=steps):
            return set(starts) <= {0} and set(steps) <= {1}
        case Clamp(bounds=bounds):
            return bounds == UNBOUNDED
        case Binary(function=Arithmetic.MULTIPLY | Arithmetic.DIVIDE):
            return not x.element.quantization and scalar(node.operands[1]) == 1
    return False
