"""Functions that are written once as expressions, for every backend."""

from __future__ import annotations

import math

import numpy as np

from ulna.lowering.expression import Expression, Operand, call, literal, maximum, minimum, select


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
    ln2_head = 355 / 512  # Few bits, so that its product with n is exact.
    r = multiply_add(n, ln2_head - math.log(2), multiply_add(n, -ln2_head, x))
    series = polynomial(r, *(1 / math.factorial(power) for power in range(7, -1, -1)))
    # Two factors reach overflow and the subnormals, which one exponent field cannot.
    whole = n.cast(np.int32)
    half = whole >> 1
    return series * _power_of_two(half) * _power_of_two(whole - half)


def _power_of_two(exponent: Expression) -> Expression:
    return ((exponent + 127) << 23).bitcast(np.float32)
