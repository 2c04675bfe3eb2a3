"""Normalizations: a reduction for each statistic, and one pass that applies them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulna.graph import Node, Value
from ulna.graph.dimensions import bounds, product
from ulna.graph.dimensions import minimum as smaller
from ulna.lowering import quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, literal, load, maximum, size
from ulna.lowering.functions import power
from ulna.lowering.integer_math import high_product, inverse_square_root
from ulna.lowering.rules.reduction import reduce_axes, spread
from ulna.lowering.views import View
from ulna.ops.normalization import L2Normalize, LocalResponseNormalize, Normalize


@lowers(Normalize)
def lower_normalize(context: Context, node: Node, operator: Normalize) -> View:
    """The variance is that of the centered values: a difference of two means would cancel."""
    x, (scale, bias, *_) = node.operands[0], (*node.inputs[1:], None, None)
    shape, values = x.shape, context.real(x, x.shape)
    count = size(product([shape[axis] for axis in operator.axes]), values.dtype)

    def inverse_deviation(squares: Expression) -> Expression:
        return 1 / call("square_root", squares / count + operator.epsilon)

    if operator.centers:
        values -= spread(reduce_axes(context, shape, operator.axes, values, "add", lambda total: total / count), shape)
    values *= spread(reduce_axes(context, shape, operator.axes, values * values, "add", inverse_deviation), shape)
    if scale:
        values *= context.real(scale, shape).cast(values.dtype)
    if bias:
        values += context.real(bias, shape).cast(values.dtype)
    return context.map(shape, quantized.encode(values, node.output.element, shape))


@lowers(L2Normalize)
def lower_l2_normalize(context: Context, node: Node, operator: L2Normalize) -> View:
    (x,), element = node.operands, node.output.element
    if operator.is_fixed_point(x.element):
        return context.map(x.shape, quantized.from_steps(_unit_steps(context, x, operator.axis), element))

    def inverse_length(squares: Expression) -> Expression:
        return 1 / call("square_root", maximum(operator.epsilon, squares))

    values = context.real(x, x.shape)
    factor = reduce_axes(context, x.shape, [operator.axis], values * values, "add", inverse_length)
    return context.map(x.shape, quantized.encode(values * spread(factor, x.shape), element, x.shape))


def _unit_steps(context: Context, x: Value, axis: int) -> Expression:
    codes = context.centered(x, x.shape)
    wide = np.int32 if bounds(x.shape[axis])[1] * 255**2 < 2**31 else np.int64
    squares = reduce_axes(context, x.shape, [axis], (codes * codes).cast(wide), "add")
    multiplier, exponent = (spread(context.map(squares.shape, e), x.shape) for e in inverse_square_root(load(squares)))
    left, right = (7, -exponent) if x.dtype.kind == "u" else (maximum(exponent + 7, 0), maximum(-7 - exponent, 0))
    return call("rounding_shift", high_product(codes << left, multiplier), right)


@lowers(LocalResponseNormalize)
def lower_local_response_normalize(context: Context, node: Node, operator: LocalResponseNormalize) -> View:
    (x,) = node.operands
    decline_unless(x.dtype != np.float64, "local response normalization has no float64 kernel")
    values = context.real(x, x.shape)
    reach = tuple((smaller(a, n), smaller(b, n)) for (a, b), n in zip(operator.reach, x.shape, strict=True))
    squares = context.pad(context.map(x.shape, values * values), reach, literal(0, np.float32))
    axes = [axis for axis, pair in enumerate(reach) if pair != (0, 0)]
    box = tuple(reach[axis][0] + 1 + reach[axis][1] for axis in axes)
    boxes = replace(squares, shape=x.shape + box, strides=squares.strides + tuple(squares.strides[a] for a in axes))

    def scaled(total: Expression) -> Expression:
        factor = power(total * operator.alpha + operator.bias, literal(-operator.beta, np.float32))
        return quantized.encode(values * factor, node.output.element, x.shape)

    return context.reduce(x.shape, box, load(boxes), "add", scaled)
