"""Lowering a whole graph."""

from __future__ import annotations

from ulna.graph import Graph, Node
from ulna.graph.dimensions import symbols_in
from ulna.lowering import rules  # noqa: F401  Fills RULES.
from ulna.lowering.context import Context
from ulna.lowering.expression import load
from ulna.lowering.routine import Routine
from ulna.lowering.safety import require_safe
from ulna.lowering.views import Role, View


def lower(graph: Graph, *, checked: bool = True, in_place: bool = True) -> Routine:
    """Unfused primitives that read the graph's inputs and write its outputs, all of them dense.

    The inputs define the symbols of their shapes. Without `checked`, the caller answers for the sizes.
    Without `in_place`, no output reuses the memory of an input.
    """
    context = Context(
        symbols_in(*(value.shape for value in graph.inputs)), graph.outputs if in_place else (), checked=checked
    )
    for position, value in enumerate(graph.inputs):
        context.views[value] = View.allocate(value.dtype, value.shape, Role.INPUT, position)
    for node in graph.nodes:
        context.lower(node)
    for position, value in enumerate(graph.outputs):
        view = context.view(value)
        if view.buffer.role is Role.TEMPORARY and view.is_whole:
            view.buffer.role, view.buffer.position = Role.OUTPUT, position
        else:
            context.sources = value.producer.sources if value.producer else ()
            context.write(View.allocate(value.dtype, value.shape, Role.OUTPUT, position), load(view))
    return context.routine


def lower_alone(node: Node) -> Routine:
    """The primitives of one node, for a backend to decide whether it takes it. Raises `UnsupportedError`."""
    context = Context(symbols_in(*(value.shape for value in node.operands)), checked=False)
    context.views = {value: View.allocate(value.dtype, value.shape) for value in node.operands if value.data is None}
    context.lower(node)
    require_safe(context.routine)
    return context.routine
