"""Bounds, changes of type, comparisons and choices: one expression each."""

from __future__ import annotations

import numpy as np

from ulna.graph import Element, Node, Shape
from ulna.graph.types import code_range, is_float
from ulna.lowering import quantized
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, maximum, select
from ulna.lowering.functions import clamp, round_half_away
from ulna.lowering.views import View
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Bounds, Clamp, Convert, stored_bounds
from ulna.ops.logic import COMPARISON_HEADROOM, Compare, Relation, Select

_RELATIONS = {
    Relation.EQUAL: Expression.equals,
    Relation.NOT_EQUAL: Expression.differs,
    Relation.LESS: Expression.__lt__,
    Relation.LESS_EQUAL: Expression.__le__,
    Relation.GREATER: Expression.__gt__,
    Relation.GREATER_EQUAL: Expression.__ge__,
}


def clamped(stored: Expression, element: Element, bounds: Bounds, shape: Shape) -> Expression:
    values = quantized.decode(stored, element, shape) if is_float(element.dtype) else stored
    return clamp(values, *stored_bounds(element, bounds)).cast(element.dtype)


@lowers(Clamp)
def lower_clamp(context: Context, node: Node, operator: Clamp) -> View:
    (x,) = node.operands
    return context.map(x.shape, clamped(context.stored(x, x.shape), x.element, operator.bounds, x.shape))


@lowers(Convert)
def lower_convert(context: Context, node: Node, operator: Convert) -> View:
    (x,) = node.operands
    shape, element = x.shape, operator.result
    if not (x.element.quantization and element.quantization):
        real = context.real(x, shape)
        return context.map(shape, quantized.encode(real, element, shape, ties_to_even=operator.ties_to_even))
    steps, ratio = context.centered(x, shape), x.element.scale / element.scale
    return context.map(
        shape, quantized.from_steps(steps if ratio == 1 else quantized.rescale(steps, ratio, shape), element)
    )


@lowers(Cast)
def lower_cast(context: Context, node: Node, operator: Cast) -> View:
    (x,), dtype = node.operands, operator.result.dtype
    if x.dtype == dtype:
        return context.view(x)
    value = quantized.decode(context.stored(x, x.shape), Element(x.dtype), x.shape)
    if dtype.kind in "iu" and is_float(x.dtype):
        low, high = code_range(dtype)
        value = round_half_away(value) if operator.rounds else value
        inside = value < float(high)
        value = select(inside, select(inside, maximum(float(low), value), 0).cast(dtype), high)
    elif dtype.kind in "iu" and x.dtype.kind in "iu" and operator.saturates:
        value = quantized.saturate(value, operator.result)
    elif is_float(dtype) and dtype.itemsize == 2 and not is_float(x.dtype):
        value = value.cast(np.float32)
    return context.map(x.shape, value.cast(dtype))


@lowers(Compare)
def lower_compare(context: Context, node: Node, operator: Compare) -> View:
    (left, right), shape = node.operands, node.output.shape
    if operator.is_fixed_point(left.element, right.element):
        a, b = (
            quantized.rescale(context.centered(x, shape) << COMPARISON_HEADROOM, x.element.scale, shape)
            for x in node.operands
        )
    else:
        a, b = (
            context.real(x, shape).cast(np.uint8) if x.dtype == bool else context.real(x, shape) for x in node.operands
        )
    return context.map(shape, _RELATIONS[operator.relation](a, b))


@lowers(Select)
def lower_select(context: Context, node: Node, _: Select) -> View:
    shape = node.output.shape
    return context.map(shape, select(*(context.stored(value, shape) for value in node.operands)))
