"""Circular and hyperbolic functions of float32 expressions, and their inverses."""

from __future__ import annotations

import math

import numpy as np

from ulna.lowering.expression import Expression, call, literal, maximum, minimum, select
from ulna.lowering.functions import copy_sign, exp, expm1, log, log1p, multiply_add, polynomial

_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107
"""2**196 / (2 * pi), which is enough bits to reduce the largest float32."""
_HUGE = 1e9
"""Beyond this, x * x + 1 is x * x."""


def _quadrant(x: Expression) -> tuple[Expression, Expression, Expression]:
    """The nearest count of quarter turns, in the low bits of an int32, and the sine and cosine of the rest.

    A float32 times 28 bits is exact in float64, so whole turns drop out of each piece without error.
    """
    wide, turns = x.cast(np.float64), literal(0, np.float64)
    for piece in range(7):
        product = wide * math.ldexp((_TURNS_PER_RADIAN >> 28 * piece) % 2**28, 28 * piece - 196)
        turns = turns + (product - call("round_even", product))
    shifted = multiply_add(turns, 4.0, 1.5 * 2**52)
    rest = (multiply_add(shifted - 1.5 * 2**52, -0.25, turns) * math.tau).cast(np.float32)
    square = rest * rest
    odd = polynomial(square, *((-1) ** k / math.factorial(2 * k + 1) for k in range(4, 0, -1)))
    cosine = polynomial(square, *((-1) ** k / math.factorial(2 * k) for k in range(5, -1, -1)))
    return shifted.bitcast(np.int64).cast(np.int32), multiply_add(odd * square, rest, rest), cosine


def _sine_in_quadrant(quadrant: Expression, sine: Expression, cosine: Expression) -> Expression:
    value = select((quadrant & 1).equals(0), sine, cosine)
    return select((quadrant & 2).equals(0), value, -value)


def sin(x: Expression) -> Expression:
    return _sine_in_quadrant(*_quadrant(x))


def cos(x: Expression) -> Expression:
    quadrant, sine, cosine = _quadrant(x)
    return _sine_in_quadrant(quadrant + 1, sine, cosine)


def tan(x: Expression) -> Expression:
    quadrant, sine, cosine = _quadrant(x)
    even = (quadrant & 1).equals(0)
    return select(even, sine, -cosine) / select(even, cosine, sine)


def atan2(y: Expression, x: Expression) -> Expression:
    """A minimax polynomial in the first octant, reflected into the others."""
    rise, run = abs(y), abs(x)
    diagonal = select(rise.equals(0), 0.0, literal(1, np.float32))  # Also for two zeros, or two infinities.
    slope = select(rise.equals(run), diagonal, minimum(rise, run) / maximum(run, rise))
    square = slope * slope
    high = (0.00292062337, -0.0163676733, 0.043211481, -0.0755218509)
    series = polynomial(square, *high, 0.106659924, -0.142110526, 0.199937725, -0.333331527)
    angle = multiply_add(series * square, slope, slope)
    angle = select(rise > run, math.pi / 2 - angle, angle)
    return copy_sign(select(x.bitcast(np.int32) < 0, math.pi - angle, angle), y)


def atan(x: Expression) -> Expression:
    return atan2(x, literal(1, np.float32))


def _other_leg(x: Expression) -> Expression:
    return call("square_root", (1.0 - x) * (x + 1.0))


def asin(x: Expression) -> Expression:
    return atan2(x, _other_leg(x))


def acos(x: Expression) -> Expression:
    return atan2(_other_leg(x), x)


def _half_exp(x: Expression) -> Expression:
    """exp(x) / 2, which is finite for longer than exp(x) is."""
    root = exp(x * 0.5)
    return root * 0.5 * root


def sinh(x: Expression) -> Expression:
    excess = expm1(minimum(20.0, abs(x)))
    return copy_sign(select(abs(x) > 20, _half_exp(abs(x)), (excess + excess / (excess + 1.0)) * 0.5), x)


def cosh(x: Expression) -> Expression:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def asinh(x: Expression) -> Expression:
    magnitude, square = abs(x), x * x
    moderate = log1p(magnitude + square / (call("square_root", square + 1.0) + 1.0))
    return copy_sign(select(magnitude > _HUGE, log(magnitude) + math.log(2), moderate), x)


def acosh(x: Expression) -> Expression:
    moderate = log1p(multiply_add(call("square_root", x - 1.0), call("square_root", x + 1.0), x - 1.0))
    return select(x > _HUGE, log(x) + math.log(2), moderate)


def atanh(x: Expression) -> Expression:
    magnitude = abs(x)
    return copy_sign(log1p(magnitude / (1.0 - magnitude) * 2.0) * 0.5, x)
