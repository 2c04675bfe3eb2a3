"""Demands on data."""

from __future__ import annotations

from ulna.graph import Node
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import check
from ulna.lowering.views import View
from ulna.ops.checks import Checked


@lowers(Checked)
def lower_checked(context: Context, node: Node, operator: Checked) -> View:
    x, condition = node.operands
    return context.map(x.shape, check(context.stored(condition, x.shape), context.stored(x, x.shape), operator.problem))
