"""Move a reshape past a bias, scale or activation, which so comes next to the layer that can absorb it."""

from __future__ import annotations

from ulna.graph import Attribution, Graph, Node, Value
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Binary, Clamp
from ulna.ops.linear import Linear
from ulna.ops.movement import Reshape
from ulna.passes.matching import Uses, is_private, simplify


def sink_reshapes(graph: Graph) -> Graph:
    return simplify(graph, _sink)


def _sink(node: Node, uses: Uses) -> Value | None:
    computed = [value for value in node.operands if value.data is None]
    if not (isinstance(node.operator, Binary | Clamp) and len(computed) == 1):
        return None
    (x,) = computed
    if not (x.producer and isinstance(x.operator, Reshape) and is_private(x, uses) and x.shape == node.output.shape):
        return None
    (origin,) = x.producer.operands
    if not isinstance(origin.operator, Linear | Binary):
        return None
    inputs = [origin if value is x else _for_channels(value, x, origin) for value in node.operands]
    if not all(inputs):
        return None
    result = apply(node.operator, *inputs)
    return Attribution(*x.producer.sources).of(apply(x.operator, result))


def _for_channels(term: Value, reshaped: Value, origin: Value) -> Value | None:
    """A constant as it broadcasts to `origin`, if it is one number, or one for each of the channels of both."""
    if term.type.size == 1:
        return apply(Reshape(()), term)
    is_channels = (term.type.size,) == term.shape[-1:] == reshaped.shape[-1:] == origin.shape[-1:]
    return apply(Reshape(term.shape[-1:]), term) if is_channels else None
