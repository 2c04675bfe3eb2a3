"""The functions of `ops.integer_math` as expressions."""

from __future__ import annotations

import math

import numpy as np

from ulna.graph import Shape
from ulna.lowering import quantized
from ulna.lowering.expression import Expression, Operand, call, literal, maximum, minimum, select
from ulna.ops.integer_math import LOG_CENTER, LOG_COEFFICIENTS, ONE, ROOT_HALF
from ulna.records import Array


def high_product(left: Operand, right: Operand) -> Expression:
    return call("high_product", left, right)


def shift_ties_up(x: Expression, places: Expression | int) -> Expression:
    """x / 2**places, for at least one place. Unlike adding a half first, this cannot overflow."""
    return ((x >> (places - 1)) + 1) >> 1


def normalized(x: Expression) -> tuple[Expression, Expression]:
    """A positive integer as a Q0.31 mantissa in [1/2, 1), and its length in bits."""
    zeros, width = call("leading_zeros", x), 8 * x.dtype.itemsize
    return ((x << (zeros - 1)) >> (width - 32)).cast(np.int32), width - zeros.cast(np.int32)


def half_reciprocal(mantissa: Expression) -> Expression:
    """1 / (2 * mantissa), both in Q0.31."""
    guess = high_product(mantissa, round(-32 / 17 * 2**29)) + round(48 / 17 * 2**29)
    for _ in range(3):
        guess = guess + (high_product(guess, 2**29 - high_product(mantissa, guess)) << 2)
    return _saturating_shift(guess, 1)


def inverse_square_root(x: Expression) -> tuple[Expression, Expression]:
    """A Q31 multiplier and an exponent of at most zero, both int32."""
    mantissa, length = normalized(maximum(x, 1))
    pairs = (29 - length) >> 1
    half = shift_ties_up(mantissa >> (32 - length - pairs * 2), 1)
    guess = literal(1 << 28, np.int32)
    for _ in range(5):
        cube = _saturating_shift(high_product(high_product(guess, guess), guess), 6)
        guess = (high_product(guess, 3 << 27) - high_product(half, cube)) << 3
    multiplier = high_product(guess, ROOT_HALF) << maximum(pairs - 11, 0)
    return select(length <= 1, ONE, multiplier), minimum(pairs - 11, 0)


def logarithm(x: Expression, integer_bits: int) -> Expression:
    """In Q5.26, for x >= 1."""
    mantissa, length = normalized(x)
    used = minimum(length, 31)
    is_large = high_product(mantissa >> (31 - used), ROOT_HALF) >> (used - 1) > 0
    r = minimum(_saturating_shift(high_product(mantissa, ROOT_HALF), 1), select(is_large, mantissa, ONE))
    quarters = (length + (integer_bits - 32)) * 4 + is_large.cast(np.int32) * 2 + 1
    cubic, quadratic, constant, linear = LOG_COEFFICIENTS
    offset = r - LOG_CENTER
    mean, q = shift_ties_up(offset, 1) + LOG_CENTER, offset * 2
    square = high_product(q, q)
    numerator = high_product(q, r) + high_product(high_product(q, square), cubic)
    excess = high_product(mean, q + high_product(square, quadratic) + constant) + high_product(q, linear)
    fraction = high_product(call("rounding_shift", numerator, 6), half_reciprocal((excess >> 1) + 2**30))
    return (high_product(quarters << 23, round(math.log(2) * 2**31)) + fraction) << 1


def interpolate(table: Array, position: Expression, shape: Shape) -> Expression:
    """At an int32 position from 0 to 65535, which is an int16 code plus 32768."""
    entries, slopes = (table[:-1].astype(np.int32), np.diff(table).astype(np.int32))
    entry, slope = (quantized.look_up(column, position >> 7, shape) for column in (entries, slopes))
    return entry + ((slope * (position & 127) + 64) >> 7)


def _saturating_shift(x: Expression, places: int) -> Expression:
    return select(x >= 1 << (31 - places), ONE, x << places)
