"""Operators that rearrange values. Most are only another view."""

from __future__ import annotations

from ulna.graph import Node
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import literal
from ulna.lowering.views import View
from ulna.ops.movement import Pad, Reinterpret, Reshape, Transpose


@lowers(Reshape, Reinterpret)
def lower_reshape(context: Context, node: Node, operator: Reshape | Reinterpret) -> View:
    return context.reshape(context.view(node.operands[0]), node.output.shape)


@lowers(Transpose)
def lower_transpose(context: Context, node: Node, operator: Transpose) -> View:
    return context.view(node.operands[0]).transpose(operator.order)


@lowers(Pad)
def lower_pad(context: Context, node: Node, operator: Pad) -> View:
    (x,) = node.operands
    return context.pad(context.view(x), operator.padding, literal(x.element.encode(operator.value), x.dtype))
