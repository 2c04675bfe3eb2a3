"""Reductions and running sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ulna.graph import Dimension, Element, Node, Shape
from ulna.graph.dimensions import product
from ulna.lowering import quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, literal, load, maximum, minimum, result, select, size
from ulna.lowering.primitives import Combiner, with_views
from ulna.lowering.procedures import Scan
from ulna.lowering.views import View
from ulna.ops.reduction import EXTREMES, CumulativeSum, Reduce, Reduction, mean_fixed_point
from ulna.ops.rounding import Rounding

_COMBINERS: dict[Reduction, Combiner] = {
    Reduction.SUM: "add",
    Reduction.PRODUCT: "multiply",
    Reduction.MAXIMUM: "maximum",
    Reduction.MINIMUM: "minimum",
    Reduction.MEAN: "add",
    Reduction.ANY: "maximum",
    Reduction.ALL: "minimum",
}


def reduce_axes(
    context: Context,
    shape: Shape,
    axes: Sequence[int],
    operand: Expression,
    combiner: Combiner,
    finish: Callable[[Expression], Expression] = lambda total: total,
) -> View:
    """Combine an operand of that shape along some axes, which stay with an extent of 1.

    Coordinates in the operand count the other axes first, and `finish` is iterated over those alone.
    """
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    operand = with_views(operand, lambda view: view.transpose([*kept, *axes]))
    totals = context.reduce(tuple(shape[a] for a in kept), tuple(shape[a] for a in axes), operand, combiner, finish)
    return View.dense(totals.buffer, [1 if axis in axes else extent for axis, extent in enumerate(shape)])


def spread(totals: View, shape: Shape) -> Expression:
    """What `reduce_axes` gave, at each position of the original shape."""
    return load(totals.broadcast(shape))


def around_axis(context: Context, view: View, axis: int) -> View:
    """As three axes: those before one, that one, and those after it."""
    return context.reshape(view, (product(view.shape[:axis]), view.shape[axis], product(view.shape[axis + 1 :])))


def encoded(context: Context, reals: View, element: Element) -> View:
    """Numbers as that element stores them, with no copy if they already are."""
    if Element(reals.dtype) == element:
        return reals
    return context.map(reals.shape, quantized.encode(load(reals), element, reals.shape))


def _scan(context: Context, first: Expression, terms: View, step: Callable[..., Expression]) -> View:
    """[1 + terms, ...]: first, and then step(the one before, term) for each index of the terms' first axis."""
    states = View.allocate(first.dtype, (terms.shape[0] + 1, *terms.shape[1:]))
    context.write(states.index(0, 0), first)
    with context.repeat(terms.shape[0]) as index:
        context.write(states.index(0, index + 1), step(load(states.index(0, index)), load(terms.index(0, index))))
    return states


@lowers(Reduce)
def lower_reduce(context: Context, node: Node, operator: Reduce) -> View:
    (x,), element, kind = node.operands, node.output.element, operator.kind
    kept = tuple(extent for axis, extent in enumerate(x.shape) if axis not in operator.axes)
    count, stored = product([x.shape[axis] for axis in operator.axes]), context.stored(x, x.shape)

    def reduced(operand: Expression, finish: Callable[[Expression], Expression]) -> View:
        return reduce_axes(context, x.shape, operator.axes, operand, _COMBINERS[kind], finish)

    def divided(total: Expression) -> Expression:
        return total / size(count, total.dtype) if kind is Reduction.MEAN else total

    if not operator.is_on_codes(x.element):
        return reduced(context.real(x, x.shape), lambda total: quantized.encode(divided(total), element, kept))
    if x.dtype.kind == "b":
        # Reducing no bytes gives 0 or 255, which are the right truths too.
        return reduced(stored.cast(np.uint8), lambda total: total.cast(x.dtype))
    if kind in EXTREMES or not element.quantization:
        if kind is Reduction.MEAN:
            stored = stored.cast(np.uint64 if x.dtype.kind == "u" else np.int64)
        return reduced(stored, lambda total: select(size(count) > 0, divided(total), total).cast(x.dtype))
    if kind is Reduction.PRODUCT:
        return context.reshape(_product(context, node, operator, kept, int(count)), node.output.shape)
    ratio, divisor = x.element.scale / element.scale, count if kind is Reduction.MEAN else 1

    def requantized(total: Expression) -> Expression:
        return quantized.from_steps(
            _mean_steps(total - size(count * x.element.zero_point), ratio, divisor, kept), element
        )

    return reduced(stored.cast(np.int32), requantized)


def _mean_steps(total: Expression, ratio: float, count: Dimension, shape: Shape) -> Expression:
    """total * ratio / count, by the factor of `mean_fixed_point`."""
    if isinstance(count, int):
        return quantized.multiply_twice_rounded(total, *mean_fixed_point(ratio, count), shape)
    (multiplier, exponent), divisor = mean_fixed_point(ratio, 1), maximum(size(count), 1)
    places = minimum(31 - call("leading_zeros", divisor), 31 + exponent)
    factor = ((literal(multiplier, np.int64) << places.cast(np.int64)) / divisor.cast(np.int64)).cast(np.int32)
    product = call("high_product", total << maximum(exponent - places, 0), factor)
    return call("rounding_shift", product, maximum(places - exponent, 0))


def _product(context: Context, node: Node, operator: Reduce, kept: Shape, count: int) -> View:
    """A quantized product rounds after every factor, so the order matters."""
    (x,) = node.operands
    decline_unless(count, "a quantized product of no elements has no kernel")
    order = [*operator.axes, *(axis for axis in range(x.rank) if axis not in operator.axes)]
    factors = context.reshape(context.view(x).transpose(order), (count, *kept))

    def centered(code: Expression) -> Expression:
        return quantized.centered(code, x.element, kept)

    def scaled(total: Expression) -> Expression:
        return quantized.rescale(total, operator.product_ratio(x.element, count), kept, Rounding.SHORT)

    def step(total: Expression, code: Expression) -> Expression:
        return scaled(total.cast(np.int64) * centered(code).cast(np.int64))

    totals = _scan(context, centered(load(factors.index(0, 0))), factors.slice(0, 1, count - 1), step)
    return context.map(kept, quantized.from_steps(scaled(load(totals.index(0, count - 1))), node.output.element))


@lowers(CumulativeSum)
def lower_cumulative_sum(context: Context, node: Node, operator: CumulativeSum) -> View:
    (x,) = node.operands
    terms = around_axis(context, context.view(x), operator.axis)
    length = terms.shape[1]

    def in_order(view: View) -> View:
        return view.slice(1, length - 1, length, -1) if operator.reverse else view

    operand = quantized.decode(load(in_order(terms)), x.element, terms.shape)
    sums = View.allocate(operand.dtype, terms.shape)
    context.emit(Scan(in_order(sums), result(sums.dtype), operand, operator.exclusive))
    return encoded(context, context.reshape(sums, x.shape), x.element)
