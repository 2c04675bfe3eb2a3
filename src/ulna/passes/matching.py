"""Looking back from a value at how it was computed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from ulna.graph import Graph, Node, Operator, Source, Value
from ulna.graph.rewrite import Rule, rewrite
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.movement import channel_axis
from ulna.ops.unary import Function, Unary

Uses: TypeAlias = Mapping[Value, int]
LARGEST_COPY = 1 << 20
"""In bytes. Larger weights stay views of the model's file, so that a load holds them once."""
_MOST_LAYERS_A_NODE = 200


def contains(graph: Graph, *kinds: type[Operator]) -> bool:
    """Lets a pass save the copy of a graph that it has nothing to do in."""
    return any(isinstance(node.operator, kinds) for node in graph.nodes)


def simplify(graph: Graph, rule: Rule) -> Graph:
    """`rewrite` for a rule that keeps no state. A graph in which it finds nothing is not copied."""
    return rewrite(graph, rule) if any(rule(node, graph.uses) for node in graph.nodes) else graph


def is_private(value: Value, uses: Uses) -> bool:
    """Whether a value's producer may merge into its reader: there is no second one.

    A value made inside a replacement is not counted at all.
    """
    return uses[value] <= 1 and can_merge_further(value)


def can_merge_further(value: Value) -> bool:
    """Each merge copies a node's list of layers, so a very long run is cut, which keeps its time linear."""
    return not value.producer or len(value.producer.sources) < _MOST_LAYERS_A_NODE


def has_one_scale(node: Node) -> bool:
    return all(channel_axis(value.type) is None for value in (*node.operands, *node.outputs))


def scalar(value: Value) -> float | None:
    """The real number that a constant of one element stands for."""
    return float(value.tensor.real().item()) if value.data is not None and value.data.size == 1 else None


def operands(value: Value, function: Arithmetic | Function) -> list[Value]:
    """What the function was applied to, if it made the value without a change of type. Otherwise nothing."""
    node = value.producer
    if not (node and isinstance(node.operator, Binary | Unary) and node.operator.function is function):
        return []
    return node.operands if all(operand.element == value.element for operand in node.operands) else []


def either_way(value: Value, function: Arithmetic) -> list[tuple[Value, Value]]:
    """The operands of a commutative function, in both orders."""
    pair = operands(value, function)
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []


def sources_between(starts: Iterable[Value], end: Value) -> list[Source]:
    """The layers that compute `end` from `starts`, which with constants must be all that it depends on."""
    seen, nodes, pending = set(starts), set(), [end]
    while pending:
        if (value := pending.pop()) not in seen and value.producer:
            seen.add(value)
            nodes.add(value.producer)
            pending += value.producer.operands
    return [source for node in sorted(nodes, key=lambda node: node.serial_number) for source in node.sources]
