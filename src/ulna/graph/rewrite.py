"""Making graphs: applying operators, and copying a graph with changes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ulna.errors import ModelError
from ulna.graph.dimensions import Dimension, Symbolic, substitute
from ulna.graph.nodes import Attribution, Graph, Node, Value
from ulna.graph.operator import Operator
from ulna.records import transform

Rule: TypeAlias = Callable[[Node, Mapping[Value, int]], Value | Sequence[Value] | None]
"""Given a node and how often each value is read, returns values to stand for its outputs, or None."""

_FOLDING_ALLOWANCE = 1 << 20
"""Folding may grow a model by this many bytes a node, beyond the fourfold of widening its weights."""


def apply(operator: Operator, *inputs: Value | None) -> Value:
    """The one output of an operator on these inputs."""
    (output,) = apply_many(operator, *inputs)
    return output


def apply_many(operator: Operator, *inputs: Value | None) -> tuple[Value, ...]:
    """The outputs of an operator. Constants fold at once, so importers can read parameters through them."""
    node = Node(operator, inputs)
    return folded(node) or node.outputs


def folded(node: Node) -> tuple[Value, ...] | None:
    """The node's outputs as constants, if they can be computed now and are not much larger than its inputs."""
    if not node.operator.can_fold or any(value.data is None for value in node.operands):
        return None
    if not all(value.type.is_static for value in node.outputs) or node.subgraphs or node.symbols:
        return None
    limit = 4 * sum(value.type.static_bytes for value in node.operands) + _FOLDING_ALLOWANCE
    if sum(value.type.static_bytes for value in node.outputs) > limit:
        return None
    arrays = node.evaluate([value.data if value else None for value in node.inputs])
    return tuple(Value(value.type, data=array) for value, array in zip(node.outputs, arrays, strict=True))


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """A copy of graph in which rule has had its say on each node, in order.

    The rule sees a node whose inputs are already rewritten, so it matches patterns by looking back through
    `Value.producer`. A replacement must keep the types. It inherits the names of the values that it replaces,
    and its nodes come from the same layers of the user's model, unless the rule says otherwise.
    """
    copies: dict[Value | None, Value] = {}
    uses = Counter(graph.uses)
    for node in graph.nodes:
        inputs = map(copies.get, node.inputs, node.inputs)
        twin = Node(node.operator, inputs, [value.type for value in node.outputs], node.sources)
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            uses[new] = graph.uses[old]
        attribution = Attribution(*node.sources)
        replacement = attribution.of(found) if (found := rule(twin, uses)) else twin.outputs
        outputs = [replacement] if isinstance(replacement, Value) else replacement
        for old, new, twin_output in zip(node.outputs, outputs, twin.outputs, strict=True):
            assert new.type is old.type or new.type == old.type, (
                f"a rewrite of {node} turned {old.type!r} into {new.type!r}"
            )
            if new is not twin_output:
                uses[new] += graph.uses[old]
            if not new.name and (new.producer or new.data is not None):
                new.name, new.index = old.name, old.index
            copies[old] = new
    return _with_values(graph, copies)


def specialize(graph: Graph, sizes: Mapping[str, Dimension]) -> Graph:
    """A copy with the named symbols replaced, and every node checked again."""

    def resolved(item: Any) -> Any:
        item = transform(item, Graph, lambda subgraph: specialize(subgraph, sizes))
        return transform(item, Symbolic, lambda dimension: substitute(dimension, sizes))

    copies: dict[Value | None, Value] = {
        value: replace(value, type=resolved(value.type), producer=None) for value in graph.arguments
    }
    copy_nodes(graph.nodes, copies, resolved)
    return _with_values(graph, copies)


def inline(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of a stateless graph, computed from other values."""
    copies: dict[Value | None, Value] = dict(zip(graph.inputs, inputs, strict=True))
    copy_nodes(graph.nodes, copies)
    return [copies.get(value, value) for value in graph.outputs]


def copy_nodes(
    nodes: Iterable[Node],
    copies: dict[Value | None, Value],
    change: Callable[[Operator], Operator] = lambda operator: operator,
) -> None:
    """Repeat nodes on the values that `copies` maps their inputs to, and add their outputs to it."""
    for node in nodes:
        try:
            inputs = [copies.get(value, value) for value in node.inputs]
            twin = Node(change(node.operator), inputs, sources=node.sources)
        except ModelError as error:
            raise ModelError(f"{node}: {error}") from error
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            new.name, new.index = old.name, old.index
            copies[old] = new


def _with_values(graph: Graph, copies: Mapping[Value | None, Value]) -> Graph:
    def copy(value: Value) -> Value:
        return copies.get(value, value)

    states = [replace(state, before=copy(state.before), after=copy(state.after)) for state in graph.states]
    return Graph(list(map(copy, graph.inputs)), list(map(copy, graph.outputs)), graph.output_names, states)
