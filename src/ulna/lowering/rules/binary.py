"""Arithmetic on two tensors, of numbers or in fixed point."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ulna.graph import Element, Node, Shape
from ulna.graph.types import code_range
from ulna.lowering import functions, quantized, trigonometry
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, check, literal, maximum, minimum, select
from ulna.lowering.linear_sums import linear_sum
from ulna.lowering.rules.unary import tabulated
from ulna.lowering.views import View
from ulna.ops.elementwise import DIVISION_BY_ZERO, DIVISIONS, Arithmetic, Binary
from ulna.ops.integer_math import reciprocal
from ulna.ops.rounding import fixed_point

_SUMS = (Arithmetic.ADD, Arithmetic.SUBTRACT)
_EXTREMES = (Arithmetic.MINIMUM, Arithmetic.MAXIMUM)
_LARGEST_UNROLLED_POWER = 8


@lowers(Binary)
def lower_binary(context: Context, node: Node, operator: Binary) -> View:
    left, right = node.operands
    shape, element, function = node.output.shape, node.output.element, operator.function
    if element.quantization and function in _EXTREMES and left.element == right.element == element:
        return context.map(shape, _FORMULAS[function](context.stored(left, shape), context.stored(right, shape)))
    if element.quantization and all(value.dtype.itemsize == 1 for value in (left, right, node.output)):
        if function in _SUMS and (recipe := linear_sum(operator, left.element, right.element)):
            codes = recipe.codes(context.centered(left, shape), context.centered(right, shape))
            return context.map(shape, quantized.saturate(codes, element))
        for x, other in ((left, right), (right, left)):
            is_single = other.data is not None and other.data.size == 1 and x is not other
            # A table has no way to report a zero divisor.
            if is_single and (function is not Arithmetic.DIVIDE or (other is right and other.tensor.centered().all())):
                return tabulated(context, node, x)
    if operator.is_fixed_point(left.element, right.element):
        a, b = context.centered(left, shape), context.centered(right, shape)
        steps = _in_fixed_point(operator, a, b, left.element, right.element, shape)
        return context.map(shape, quantized.from_steps(steps, element))
    a, b = context.real(left, shape), context.real(right, shape)
    if function in DIVISIONS and b.dtype.kind != "f":
        b = _nonzero(b)
    value = _FORMULAS[function](a, b)
    return context.map(shape, quantized.encode(value, element, shape, ties_to_even=operator.method.ties_to_even))


def _nonzero(divisor: Expression) -> Expression:
    is_known = divisor.function == "literal" and divisor.detail
    return divisor if is_known else check(divisor.differs(0), divisor, DIVISION_BY_ZERO)


def _in_fixed_point(
    operator: Binary, a: Expression, b: Expression, left: Element, right: Element, shape: Shape
) -> Expression:
    """Steps from the output's zero point, given the inputs' steps from theirs."""
    if operator.function is Arithmetic.DIVIDE:
        return _quotient(a, _nonzero(b), operator.quotient_ratio(left, right), 256**right.dtype.itemsize, shape)
    if operator.function in (Arithmetic.MULTIPLY, Arithmetic.PRELU):
        product = quantized.rescale(a * b, operator.product_ratio(left, right), shape)
        if operator.function is Arithmetic.MULTIPLY:
            return product
        return select(a < 0, product, quantized.rescale(a, left.scale / (operator.result or left).scale, shape))
    headroom, left_ratio, right_ratio, sum_ratio = operator.sum_ratios(left, right)
    terms = _term(a, headroom, left_ratio, shape), _term(b, headroom, right_ratio, shape)
    return quantized.rescale(_FORMULAS[operator.function](*terms), sum_ratio, shape)


def _term(steps: Expression, headroom: int, ratio: float, shape: Shape) -> Expression:
    """An input on the common scale of a sum."""
    if ratio == 0.5:  # The input with the larger scale needs no rounding.
        return steps << (headroom - 1)
    if headroom != 20:
        return quantized.rescale(steps << headroom, ratio, shape)
    # Nine bits times either part of the multiplier fit 32 bits, which halves the work of a 64-bit product.
    multiplier, exponent = map(int, fixed_point(ratio))
    product = steps * (multiplier >> 11) + ((steps * (multiplier % 2**11) + 2**10) >> 11)
    return call("rounding_shift", product << max(exponent, 0), max(-exponent, 0))


def _quotient(a: Expression, b: Expression, ratio: float, reach: int, shape: Shape) -> Expression:
    """LiteRT's rule, for |b| < reach."""
    reciprocals, _ = reciprocal(np.maximum(np.arange(reach), 1), 31)
    a, (multiplier, exponent) = select(b < 0, -a, a), map(int, fixed_point(ratio))
    headroom = call("leading_zeros", select(a < 0, ~a, a)) - 1
    unscaled = call("high_product", a << headroom, quantized.look_up(reciprocals.astype(np.int32), abs(b), shape))
    scaled = call("high_product", unscaled, multiplier)
    places = headroom - call("leading_zeros", abs(b)) + (31 - exponent)
    halves = abs(scaled).cast(np.uint32) >> functions.clamp(places - 1, 0, 31).cast(np.uint32)
    # With no shift to make, the quotient is far beyond the output's range.
    magnitude = minimum((halves + 1) >> 1, 2**20).cast(np.int32)
    return select(scaled < 0, -magnitude, magnitude)


def _remainder(a: Expression, b: Expression) -> Expression:
    """For floats, long division in float64, whose quotient digits are short enough to multiply exactly."""
    if a.dtype.kind != "f":
        return call("remainder", a, b)
    decline_unless(a.dtype == np.float32, "a remainder has no float64 kernel")
    rest, divisor = abs(a).cast(np.float64), abs(b).cast(np.float64)
    for places in range(252, -1, -28):
        step = divisor * 2.0**places
        rest = rest - call("floor", rest / step) * step
    return select(abs(a) < abs(b), a, functions.copy_sign(rest.cast(np.float32), a))


def _crosses_zero(remainder: Expression, divisor: Expression) -> Expression:
    """Whether truncating and flooring give different quotients."""
    return remainder.differs(0) & ((remainder < 0) ^ (divisor < 0))


def _modulo(a: Expression, b: Expression) -> Expression:
    remainder = _remainder(a, b)
    return select(_crosses_zero(remainder, b), remainder + b, remainder)


def _floor_divide(a: Expression, b: Expression) -> Expression:
    if a.dtype.kind == "f":
        return call("floor", a.cast(np.float64) / b.cast(np.float64)).cast(a.dtype)
    quotient = a / b
    return quotient - _crosses_zero(a - quotient * b, b).cast(a.dtype)


def _power(base: Expression, exponent: Expression) -> Expression:
    if exponent.function == "literal" and exponent.detail in range(1, _LARGEST_UNROLLED_POWER + 1):
        return functions.whole_power(base, int(exponent.detail))
    if base.dtype.kind == "f":
        decline_unless(base.dtype == np.float32, "a power has no float64 kernel")
        if exponent.function == "literal" and exponent.detail == 0.5:
            return select(base.equals(-math.inf), math.inf, call("square_root", base))
        return functions.power(base, exponent)
    total, square = literal(1, base.dtype), base
    for bit in range(code_range(base.dtype)[1].bit_length()):
        total, square = select((exponent & (1 << bit)).differs(0), total * square, total), square * square
    return select((exponent < 0) & base.differs(1) & base.differs(-1), 0, total)


def _atan2(a: Expression, b: Expression) -> Expression:
    decline_unless(a.dtype == np.float32, "atan2 has no float64 kernel")
    return trigonometry.atan2(a, b)


def _extreme(pick: Callable[[Expression, Expression], Expression], a: Expression, b: Expression) -> Expression:
    """A NaN on either side is kept."""
    if a.dtype.kind != "f":
        return pick(a, b)
    if b.function == "literal" and not math.isnan(b.detail):
        return pick(b, a)
    return select(a.differs(a), a, pick(a, b))


def _shift(function: str, a: Expression, count: Expression) -> Expression:
    most = 8 * a.dtype.itemsize - 1
    shifted = call(function, a, functions.clamp(count, 0, most))
    return shifted if function == "shift_right" and a.dtype.kind == "i" else select(count > most, 0, shifted)


_FORMULAS: dict[Arithmetic, Callable[[Expression, Expression], Expression]] = {
    Arithmetic.ADD: partial(call, "add"),
    Arithmetic.SUBTRACT: partial(call, "subtract"),
    Arithmetic.MULTIPLY: partial(call, "multiply"),
    Arithmetic.DIVIDE: partial(call, "divide"),
    Arithmetic.FLOOR_DIVIDE: _floor_divide,
    Arithmetic.MODULO: _modulo,
    Arithmetic.REMAINDER: _remainder,
    Arithmetic.POWER: _power,
    Arithmetic.MINIMUM: partial(_extreme, minimum),
    Arithmetic.MAXIMUM: partial(_extreme, maximum),
    Arithmetic.SQUARED_DIFFERENCE: lambda a, b: functions.whole_power(a - b, 2),
    Arithmetic.ATAN2: _atan2,
    Arithmetic.PRELU: lambda a, b: select(a < 0, a * b, a),
    Arithmetic.AND: partial(call, "and"),
    Arithmetic.OR: partial(call, "or"),
    Arithmetic.XOR: partial(call, "xor"),
    Arithmetic.SHIFT_LEFT: partial(_shift, "shift_left"),
    Arithmetic.SHIFT_RIGHT: partial(_shift, "shift_right"),
}
