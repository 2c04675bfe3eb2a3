"""Lowering a whole graph."""

from __future__ import annotations

from ulna.graph import Graph, Node
from ulna.lowering import rules  # noqa: F401  Fills RULES.
from ulna.lowering.context import RULES, Context, decline_unless
from ulna.lowering.expression import load
from ulna.lowering.primitives import Routine
from ulna.lowering.safety import require_safe
from ulna.lowering.views import Role, View


def lower(graph: Graph) -> Routine:
    """Unfused primitives that read the graph's inputs and write its outputs, all of them dense."""
    context = Context()
    for position, value in enumerate(graph.inputs):
        context.views[value] = View.allocate(value.dtype, value.shape, Role.INPUT, position)
    for node in graph.nodes:
        _lower_node(context, node)
    for position, value in enumerate(graph.outputs):
        context.sources = value.producer.sources if value.producer else ()
        context.write(View.allocate(value.dtype, value.shape, Role.OUTPUT, position), load(context.view(value)))
    return context.routine


def lower_alone(node: Node) -> Routine:
    """The primitives of one node, for a backend to decide whether it takes it. Raises `UnsupportedError`."""
    context = Context()
    context.views = {value: View.allocate(value.dtype, value.shape) for value in node.operands if value.data is None}
    _lower_node(context, node)
    require_safe(context.routine)
    return context.routine


def _lower_node(context: Context, node: Node) -> None:
    decline_unless(type(node.operator) in RULES, f"there is no kernel for {node.operator.name}")
    decline_unless(all(v.dtype.kind != "c" for v in (*node.operands, *node.outputs)), "there are no complex kernels")
    context.sources = node.sources
    views = RULES[type(node.operator)](context, node, node.operator)
    for value, view in zip(node.outputs, [views] if isinstance(views, View) else views, strict=True):
        assert (view.dtype, view.shape) == (value.dtype, value.shape), f"{node.operator} lowered to {view}"
        context.views[value] = view
