"""Functions that are written once as expressions, for every backend."""

from __future__ import annotations

import math

import numpy as np

from ulna.lowering.expression import Expression, Operand, call, literal, maximum, minimum, select

_LN2_HEAD = 355 / 512
"""ln(2) in few bits, so that its product with an exponent is exact."""
_INTEGER_SHIFT = 1.5 * 2**23
"""Adding this to a float32 rounds it to an integer, and leaves that in the low bits."""


def clamp(x: Expression, low: float, high: float) -> Expression:
    """NaN stays NaN."""
    x = x if low == -math.inf else maximum(low, x)
    return x if high == math.inf else minimum(high, x)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Expression:
    return call("multiply_add", a, b, c)


def polynomial(x: Expression, *coefficients: float) -> Expression:
    """By Horner's rule, from the highest power down."""
    total = multiply_add(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        total = multiply_add(total, x, coefficient)
    return total


def round_half_away(x: Expression) -> Expression:
    """The largest float below a half keeps values just under a tie from being rounded up by the addition."""
    almost_half = float(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)))
    return call("truncate", x + select(x < 0, literal(-almost_half, x.dtype), almost_half))


def exp(x: Expression) -> Expression:
    """In float32, within 2 units in the last place: 2**n * exp(r), with |r| <= ln(2) / 2."""
    x = clamp(x, -104.0, 89.0)
    n = call("round_even", x * (1 / math.log(2)))
    r = multiply_add(n, _LN2_HEAD - math.log(2), multiply_add(n, -_LN2_HEAD, x))
    series = polynomial(r, *(1 / math.factorial(power) for power in range(7, -1, -1)))
    # Two factors reach overflow and the subnormals, which one exponent field cannot.
    whole = n.cast(np.int32)
    half = whole >> 1
    return series * _power_of_two(half) * _power_of_two(whole - half)


def _power_of_two(exponent: Expression) -> Expression:
    return ((exponent + 127) << 23).bitcast(np.float32)


def copy_sign(magnitude: Expression, sign: Expression) -> Expression:
    """A float32 that is not negative, given the sign bit of another."""
    return (magnitude.bitcast(np.int32) | (sign.bitcast(np.int32) & -(2**31))).bitcast(np.float32)


def _exp_parts(x: Expression) -> tuple[Expression, Expression]:
    """2**n and exp(r) - 1, where x = n * ln(2) + r, for |x| <= 88. Below -87.6 the power is zero."""
    shifted = multiply_add(x, 1 / math.log(2), _INTEGER_SHIFT + 127)
    n = shifted - (_INTEGER_SHIFT + 127)
    r = multiply_add(n, _LN2_HEAD - math.log(2), multiply_add(n, -_LN2_HEAD, x))
    series = polynomial(r, *(1 / math.factorial(power) for power in range(7, 1, -1)))
    return (shifted.bitcast(np.int32) << 23).bitcast(np.float32), multiply_add(series, r * r, r)


def expm1(x: Expression) -> Expression:
    """exp(x) - 1 in float32, accurate near zero too, for x <= 88."""
    power, excess = _exp_parts(maximum(-88.0, x))
    return multiply_add(power, excess, power - 1.0)


def sigmoid(x: Expression) -> Expression:
    """In float32, with a small relative error down to the smallest normal numbers."""
    power, excess = _exp_parts(maximum(-88.0, -abs(x)))
    small = multiply_add(power, excess, power)
    return select(x < 0, small, 1.0) / (small + 1.0)


def tanh(x: Expression) -> Expression:
    """In float32."""
    excess = expm1(abs(x) * -2.0)
    return copy_sign(abs(excess) / (excess + 2.0), x)
