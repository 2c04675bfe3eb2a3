"""Functions that are written once as expressions, for every backend.

The transcendental ones are within a few units in the last place of float32, and treat infinities and NaN as C does.
"""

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
    shifted = multiply_add(x, 1 / math.log(2), _INTEGER_SHIFT)
    n = shifted - _INTEGER_SHIFT
    r = multiply_add(n, _LN2_HEAD - math.log(2), multiply_add(n, -_LN2_HEAD, x))
    series = polynomial(r, *(1 / math.factorial(k) for k in range(7, -1, -1)))
    # Two factors reach overflow and the subnormals, which one exponent field cannot.
    whole = shifted.bitcast(np.int32) - int(np.float32(_INTEGER_SHIFT).view(np.int32))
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
    series = polynomial(r, *(1 / math.factorial(k) for k in range(7, 1, -1)))
    return (shifted.bitcast(np.int32) << 23).bitcast(np.float32), multiply_add(series, r * r, r)


def exp_of_negative(x: Expression) -> Expression:
    """Cheaper than `exp`, as it cannot overflow and need not give subnormal numbers."""
    scale, excess = _exp_parts(maximum(-88.0, x))
    return multiply_add(scale, excess, scale)


def expm1(x: Expression) -> Expression:
    """exp(x) - 1 in float32, accurate near zero too, for x <= 88."""
    scale, excess = _exp_parts(maximum(-88.0, x))
    return multiply_add(scale, excess, scale - 1.0)


def sigmoid(x: Expression) -> Expression:
    """In float32, with a small relative error down to the smallest normal numbers."""
    small = exp_of_negative(-abs(x))
    return select(x < 0, small, 1.0) / (small + 1.0)


def tanh(x: Expression) -> Expression:
    """In float32."""
    excess = expm1(abs(x) * -2.0)
    return copy_sign(abs(excess) / (excess + 2.0), x)


def _log_parts(x: Expression) -> tuple[Expression, Expression]:
    """n and m, where a positive float32 is 2**n * m, and m is within a factor of sqrt(2) of one."""
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).bitcast(np.int32)
    n = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    return select(subnormal, n - 23, n), (bits - (n << 23)).bitcast(np.float32)


def _log_near_one(m: Expression, terms: int) -> Expression:
    """The series of 2 * atanh((m - 1) / (m + 1)), arranged as a small correction of m - 1, which is exact."""
    excess = m - 1.0
    s = excess / (m + 1.0)
    square = s * s
    series = polynomial(square, *(2 / (2 * k + 1) for k in range(terms, 0, -1)))
    return multiply_add(s, multiply_add(series, square, -excess), excess)


def _with_log_limits(x: Expression, ordinary: Expression) -> Expression:
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), ordinary, special.cast(ordinary.dtype))


def log(x: Expression) -> Expression:
    """In float32."""
    n, m = _log_parts(x)
    return _with_log_limits(x, multiply_add(n.cast(np.float32), math.log(2), _log_near_one(m, 4)))


def log1p(x: Expression) -> Expression:
    """log(1 + x) in float32, corrected by what the addition lost."""
    total = x + 1.0
    return log(total) + select((total > 0) & (total < math.inf), (x - (total - 1.0)) / total, 0.0)


def softplus(x: Expression) -> Expression:
    return maximum(0.0, x) + log1p(exp(-abs(x)))


def _log_erfc(magnitude: Expression) -> Expression:
    """A minimax fit for the error of erf on [0, 4], which keeps falling beyond."""
    high = (-4.07031858e-05, 3.80964974e-04, -1.25164281e-03, -2.05864487e-04)
    return magnitude * polynomial(magnitude, *high, 0.0193218253, -0.10281445, -0.636616491, -1.12837921)


def erf(x: Expression) -> Expression:
    """In float32."""
    return copy_sign(abs(expm1(_log_erfc(abs(x)))), x)


def gelu(x: Expression) -> Expression:
    """x times the normal distribution function, in float32."""
    half_erfc = exp_of_negative(_log_erfc(abs(x) * math.sqrt(0.5))) * 0.5
    return x * select(x < 0, half_erfc, 1.0 - half_erfc)


def power(base: Expression, exponent: Expression) -> Expression:
    """C's `powf`. The logarithm's error is multiplied by the exponent, so the work is done in float64."""
    magnitude = abs(base)
    n, m = _log_parts(magnitude)
    logarithm = multiply_add(_log_near_one(m.cast(np.float64), 7), 1 / math.log(2), n.cast(np.float64))
    product = clamp(_with_log_limits(magnitude, logarithm) * exponent.cast(np.float64), -200.0, 200.0)
    shifted = product + (1.5 * 2**52 + 1023)
    fraction = product - (shifted - (1.5 * 2**52 + 1023))
    series = polynomial(fraction, *(math.log(2) ** k / math.factorial(k) for k in range(10, -1, -1)))
    value = (series * (shifted.bitcast(np.int64) << 52).bitcast(np.float64)).cast(np.float32)

    whole, half = call("floor", exponent).equals(exponent), exponent * 0.5
    value = select(exponent.equals(0) | base.equals(1) | (magnitude.equals(1) & whole), 1.0, value)
    value = select(whole & call("floor", half).differs(half), copy_sign(value, base), value)
    return select((base < 0) & (base > -math.inf) & ~whole, math.nan, value)


def whole_power(base: Expression, exponent: int) -> Expression:
    """By repeated squaring, for an exponent of at least one."""
    if exponent == 1:
        return base
    even = whole_power(base * base, exponent // 2)
    return even * base if exponent % 2 else even
