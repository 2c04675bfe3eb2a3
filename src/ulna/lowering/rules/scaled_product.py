"""A product times a float64 scale, rounded exactly as in float64, in integers alone.

Most scales act as some fraction does, which takes one multiplication and one division by a constant, in the
narrowest lanes that hold the numerator. For the rest, the float64 multiplication is done by hand.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from ulna.graph import Node, Shape, Value
from ulna.graph.types import code_range, is_float
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, literal, minimum, select
from ulna.lowering.functions import clamp
from ulna.lowering.views import View
from ulna.ops.scaled_product import IntegerRounding, ScaledProduct

_LARGEST_TRIED = 2**16
"""Up to this many products, a fraction is tried on all of them."""


@lowers(ScaledProduct)
def lower_scaled_product(context: Context, node: Node, operator: ScaledProduct) -> View:
    left, right = node.operands
    shape, ratio = node.output.shape, operator.ratio(left.element, right.element)
    if is_float(operator.result.dtype):
        a, b = (context.real(value, shape).cast(np.float32) for value in (left, right))
        return context.map(shape, _float_product(a, b, operator.scale).cast(operator.result.dtype))
    if is_float(left.dtype) or is_float(right.dtype):
        (a, a_exponent), (b, b_exponent) = (_split(context, value, shape) for value in (left, right))
        return context.map(shape, _times_float64(operator, a * b, a_exponent + b_exponent, ratio))

    products = [a * b for a in _steps_range(left) for b in _steps_range(right)]
    reach = max(map(abs, products))
    dtype = _narrowest(reach, signed=min(products) < 0)
    a, b = (context.stored(value, shape).cast(dtype) for value in (left, right))
    product = (a + -left.element.zero_point) * (b + -right.element.zero_point)
    if not operator.saturates and ratio > 1 and math.frexp(ratio)[0] == 0.5:  # Exact, however large the product.
        return context.map(shape, (product.cast(np.uint32) * (int(ratio) % 2**32)).cast(operator.result.dtype))
    if (fraction := _equivalent_fraction(ratio, reach)) is not None:
        return context.map(shape, _times_fraction(operator, product, reach, fraction))
    return context.map(shape, _times_float64(operator, product.cast(np.int64), literal(0, np.int64), ratio))


def _float_product(a: Expression, b: Expression, scale: float) -> Expression:
    """The scale goes first to the factor that it cannot push out of range unless the result is out of range too."""
    if scale == 1:
        return a * b
    decline_unless(scale == 0 or scale >= np.finfo(np.float32).tiny, "the scale is too small for float32")
    a_first = abs(a) > abs(b) if scale < 1 else abs(a) < abs(b)
    return select(a_first, a, b) * scale * select(a_first, b, a)


def _steps_range(value: Value) -> list[int]:
    return [code - value.element.zero_point for code in code_range(value.dtype)]


def _narrowest(largest: int, *, signed: bool = False) -> type[np.integer]:
    choices = (np.int16, np.int32, np.int64) if signed else (np.uint16, np.uint32, np.uint64)
    return next(dtype for dtype in choices if largest <= np.iinfo(dtype).max)


def _equivalent_fraction(ratio: float, reach: int) -> Fraction | None:
    """One whose exact products with all integers up to `reach` round as the ratio's do, by every rule."""
    exact = Fraction(ratio)
    if exact.denominator > 2**62 or reach * exact >= 2**63:
        return None
    if reach * exact.numerator <= 2**53 or exact.numerator.bit_count() == 1:
        return exact
    # Such a small error rounds away wherever the product is whole or a half, and crosses neither elsewhere.
    simple = exact.limit_denominator(2**16)
    if abs(exact - simple) <= simple / 2**54 and reach * simple.numerator <= 2**50:
        return simple
    if reach <= _LARGEST_TRIED:
        mantissa, exponent = math.frexp(ratio)
        short, doubled = math.ldexp(round(mantissa * 2**32), exponent - 32), 2.0 * np.arange(reach + 1)
        if all(np.array_equal(whole(doubled * short), whole(doubled * ratio)) for whole in (np.floor, np.ceil)):
            return Fraction(short)
    return None


def _times_fraction(operator: ScaledProduct, product: Expression, reach: int, fraction: Fraction) -> Expression:
    numerator, denominator = fraction.as_integer_ratio()
    dtype = _narrowest(max(reach, reach * numerator + denominator))
    negative = product < 0 if product.dtype.kind == "i" else None
    magnitude = (product if negative is None else abs(product)).cast(dtype)
    places = denominator.bit_length() - 1
    quotient = _rounded_quotient(
        magnitude if numerator == 1 else magnitude * numerator,
        literal(denominator, dtype),
        (lambda x: x >> places) if denominator == 1 << places else (lambda x: x / denominator),
        negative,
        operator.rounding,
    )
    return _stored(operator, quotient, negative, math.ceil(reach * fraction))


def _rounded_quotient(
    magnitude: Expression,
    divisor: Expression,
    divided: Callable[[Expression], Expression],
    negative: Expression | None,
    rounding: IntegerRounding,
) -> Expression:
    """The magnitude of a rounded quotient. `divided` truncates; a divisor that is no literal is even."""
    if rounding is IntegerRounding.TO_ZERO:
        return divided(magnitude)
    is_known = divisor.function == "literal"
    half = literal(divisor.detail // 2, divisor.dtype) if is_known else divisor >> 1
    if is_known and divisor.detail % 2:  # There are no ties.
        return divided(magnitude + half)
    if rounding is IntegerRounding.TO_NEAREST_EVEN:
        return divided(magnitude + (divided(magnitude) & 1) + (half - 1))
    return divided(magnitude + (half if negative is None else half - negative.cast(half.dtype)))


def _stored(operator: ScaledProduct, magnitude: Expression, negative: Expression | None, largest: int) -> Expression:
    """The result, given its steps from the zero point as a sign and an unsigned magnitude of at most `largest`."""
    result = operator.result
    if not operator.saturates:
        low_bits = magnitude.cast(f"uint{8 * result.dtype.itemsize}")
        return (low_bits if negative is None else select(negative, 0 - low_bits, low_bits)).cast(result.dtype)
    low, high = (code - result.zero_point for code in code_range(result.dtype))
    limit = high if negative is None else max(high, -low)
    magnitude = minimum(magnitude, limit) if largest > limit else magnitude
    if negative is None:
        return magnitude.cast(result.dtype) + result.zero_point
    steps = magnitude.cast(_narrowest(limit, signed=True))
    return (clamp(select(negative, -steps, steps), low, high) + result.zero_point).cast(result.dtype)


def _split(context: Context, value: Value, shape: Shape) -> tuple[Expression, Expression]:
    """Two int64 for which the value's steps are mantissa * 2**exponent. NaN is 0, and infinity beyond any range."""
    if not is_float(value.dtype):
        return context.centered(value, shape).cast(np.int64), literal(0, np.int64)
    bits = context.real(value, shape).bitcast(np.int32)
    field, fraction = (bits >> 23) & 0xFF, bits & 0x7FFFFF
    mantissa = select((bits & 0x7FFFFFFF) > 0x7F800000, 0, select(field.equals(0), fraction << 1, fraction | 1 << 23))
    exponent = select(field.equals(0xFF), 2**12, field - 150)
    return select(bits < 0, -mantissa, mantissa).cast(np.int64), exponent.cast(np.int64)


def _shifted_right(
    magnitude: Expression,
    places: Expression,
    rounding: IntegerRounding = IntegerRounding.TO_NEAREST_EVEN,
    negative: Expression | None = None,
) -> Expression:
    """Of uint64, by at least one place."""
    return _rounded_quotient(magnitude, literal(1, np.uint64) << places, lambda x: x >> places, negative, rounding)


def _times_float64(operator: ScaledProduct, product: Expression, exponent: Expression, ratio: float) -> Expression:
    """For steps of float64(product * 2**exponent) * ratio, where the product is within 2**62."""
    negative, magnitude = product < 0, abs(product).cast(np.uint64)
    headroom = call("leading_zeros", magnitude | 1) - 1
    mantissa = _shifted_right(magnitude << headroom, literal(10, np.uint64))
    ratio_fraction, ratio_exponent = math.frexp(ratio)

    # The mantissas have 53 bits each. Of their product, keep the top 61 or 62, and whether any other is set.
    ratio_high, ratio_low = divmod(int(ratio_fraction * 2**53), 2**26)
    high, low = mantissa >> 26, mantissa & 2**26 - 1
    bottom = low * ratio_low
    middle = high * ratio_low + low * ratio_high + (bottom >> 26)
    inexact = ((middle & 2**18 - 1) | (bottom & 2**26 - 1)).differs(0)
    top = ((high * ratio_high << 8) + (middle >> 18)) | inexact.cast(np.uint64)
    excess = (top >> 61) + 8
    rounded = _shifted_right(top, excess)
    exponent = exponent + excess.cast(np.int64) - headroom.cast(np.int64) + (10 + 44 + ratio_exponent - 53)

    # With an exponent of 0 or more, the steps are whole and saturate; from 32 on, none of their low bits is set.
    whole = rounded if operator.saturates else rounded << clamp(exponent, 0, 32).cast(np.uint64)
    fractional = _shifted_right(rounded, clamp(-exponent, 1, 62).cast(np.uint64), operator.rounding, negative)
    return _stored(operator, select(exponent < 0, fractional, whole), negative, 2**53)
