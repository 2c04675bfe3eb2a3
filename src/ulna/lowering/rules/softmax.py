"""Softmax: a maximum, the exponentials, their sum, and a scaling that is worked out once for each row."""

from __future__ import annotations

import numpy as np

from ulna.graph import Node, Value
from ulna.graph.dimensions import bounds
from ulna.lowering import quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, load, maximum, minimum
from ulna.lowering.functions import exp_of_negative, log
from ulna.lowering.integer_math import half_reciprocal, high_product, interpolate, logarithm, normalized, shift_ties_up
from ulna.lowering.rules.reduction import reduce_axes, spread
from ulna.lowering.views import View
from ulna.ops.softmax import SUM_INTEGER_BITS, LogSoftmax, Softmax, int16_tables


@lowers(Softmax)
def lower_softmax(context: Context, node: Node, operator: Softmax) -> View:
    (x,), element = node.operands, node.output.element
    if operator.is_fixed_point(x.element):
        steps = _in_fixed_point(context, x, operator, 8 * element.dtype.itemsize)
    elif operator.is_interpolated(x.element):
        steps = _interpolated(context, x, operator)
    else:
        powers = load(context.map(x.shape, exp_of_negative(_real_logits(context, x, operator))))
        inverse = reduce_axes(context, x.shape, [operator.axis], powers, "add", lambda total: 1 / total)
        return context.map(x.shape, quantized.encode(powers * spread(inverse, x.shape), element, x.shape))
    return context.map(x.shape, quantized.from_steps(steps, element))


@lowers(LogSoftmax)
def lower_log_softmax(context: Context, node: Node, operator: LogSoftmax) -> View:
    (x,), element = node.operands, node.output.element
    if not operator.is_fixed_point(x.element):
        logits = _real_logits(context, x, operator)
        log_sum = spread(reduce_axes(context, x.shape, [operator.axis], exp_of_negative(logits), "add", log), x.shape)
        return context.map(x.shape, quantized.encode(logits - log_sum, element, x.shape))
    distance = _distance(context, x, operator.axis)
    terms = quantized.look_up(operator.exponentials(x.element).astype(np.int32), distance, x.shape)
    sums = _sums(context, x, operator.axis, shift_ties_up(terms, SUM_INTEGER_BITS), 31 - SUM_INTEGER_BITS)
    log_sum = spread(context.map(sums.shape, logarithm(load(sums), SUM_INTEGER_BITS)), x.shape)
    logits = quantized.look_up(operator.logits(x.element).astype(np.int32), distance, x.shape)
    logs = maximum(logits, log_sum - 2**30) - log_sum  # The output ends at -16, and going lower could overflow.
    return context.map(x.shape, quantized.from_steps(call("rounding_shift", logs, 22), element))


def _real_logits(context: Context, x: Value, operator: Softmax | LogSoftmax) -> Expression:
    """Less the largest of their row."""
    decline_unless(x.dtype != np.float64, "softmax has no float64 kernel")
    logits = context.real(x, x.shape)
    logits = logits if operator.beta == 1 else logits * operator.beta
    return logits - spread(reduce_axes(context, x.shape, [operator.axis], logits, "maximum"), x.shape)


def _distance(context: Context, x: Value, axis: int) -> Expression:
    """The steps by which each code lies below the largest of its row."""
    codes = context.stored(x, x.shape)
    return spread(reduce_axes(context, x.shape, [axis], codes, "maximum"), x.shape).cast(np.int32) - codes.cast(
        np.int32
    )


def _sums(context: Context, x: Value, axis: int, terms: Expression, fraction_bits: int) -> View:
    """Of terms from 0 to 1, in a type that holds them."""
    wide = np.int32 if bounds(x.shape[axis])[1] < 2 ** (31 - fraction_bits) else np.int64
    return reduce_axes(context, x.shape, [axis], terms.cast(wide), "add")


def _in_fixed_point(context: Context, x: Value, operator: Softmax, output_bits: int) -> Expression:
    table = operator.exponentials(x.element).astype(np.int32)
    powers = load(context.map(x.shape, quantized.look_up(table, _distance(context, x, operator.axis), x.shape)))
    sums = _sums(context, x, operator.axis, shift_ties_up(powers, SUM_INTEGER_BITS), 31 - SUM_INTEGER_BITS)
    mantissa, length = normalized(load(sums))
    inverse = context.map(sums.shape, half_reciprocal(mantissa))
    places = context.map(sums.shape, minimum(length + (SUM_INTEGER_BITS - 1 - output_bits), 32))
    return shift_ties_up(high_product(spread(inverse, x.shape), powers), spread(places, x.shape))


def _interpolated(context: Context, x: Value, operator: Softmax) -> Expression:
    exponentials, reciprocals = int16_tables()
    logits = quantized.rescale(-_distance(context, x, operator.axis), operator.logit_ratio(x.element), x.shape)
    powers = load(context.map(x.shape, interpolate(exponentials, maximum(logits + 65535, 0), x.shape)))
    sums = _sums(context, x, operator.axis, powers, 15)
    mantissa, length = normalized(load(sums))
    position = minimum(shift_ties_up(mantissa, 14) - 2**16, 65535)
    inverse = context.map(sums.shape, interpolate(reciprocals, position, sums.shape))
    places = context.map(sums.shape, minimum(length - 1, 32))
    return shift_ties_up(powers * spread(inverse, x.shape), spread(places, x.shape))
