"""What keeps a graph from being one native program with fixed sizes, as an export must be."""

from __future__ import annotations

from collections.abc import Iterator

from ulna.compiler import partition
from ulna.errors import InputError, UnsupportedError
from ulna.graph import Graph, Node
from ulna.graph.dimensions import UndecidableError, collecting_assumptions
from ulna.graph.refusals import refusal
from ulna.lowering.lower import lower_alone
from ulna.ops.control import ControlFlow, Deferred, Opaque
from ulna.runtime.model import describe


def require_exportable(graph: Graph) -> None:
    """Raise one error that lists every input without a size, or else every layer in the way."""
    if varying := [describe(value.name, value.type) for value in graph.inputs if not value.type.is_static]:
        raise InputError(
            "an exported model has fixed sizes, so give a shape (--shape NAME=1,2,3) for "
            + " and ".join(map(str, varying))
        )
    if refused := list(_obstacles(graph)):
        raise refusal("cannot be exported", refused)


def _obstacles(graph: Graph) -> Iterator[tuple[Node, str]]:
    measured = partition.measured_symbols(graph, set())
    for node in graph.nodes:
        if reason := _reason(node) or (node in measured and "the size of its result depends on data"):
            yield node, reason
        for subgraph in node.subgraphs:
            yield from _obstacles(subgraph)


def _reason(node: Node) -> str | None:
    if isinstance(node.operator, Deferred):
        return f"it is translated at run time: {node.operator.reason}"
    if isinstance(node.operator, Opaque):
        return node.operator.reason
    try:
        with collecting_assumptions():
            lower_alone(node)
    except UndecidableError:
        return None  # The layer whose size depends on data is listed.
    except UnsupportedError as error:
        return "its branches or loops are steered from Python" if isinstance(node.operator, ControlFlow) else str(error)
    return None
