"""The approximations by which LiteRT's integer kernels compute real functions, in NumPy.

Qm.n is an int32 with m integer bits and n fraction bits. Arrays hold such numbers as int64.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ulna.graph.types import round_half_away
from ulna.ops.rounding import high_product, rounding_shift
from ulna.records import Array

ONE = 2**31 - 1
"""The nearest that Q0.31 comes to 1."""
ROOT_HALF = round(2**30.5)
LOG_CENTER = round(2**30.75)
"""2 ** -0.25, around which `logarithm` is expanded."""
LOG_COEFFICIENTS = tuple(round(factor * 2**31.25) for factor in (11 / 240, 1 / 20, math.sqrt(2) - 1, 1 / 4))


def exp_of_negative(x: Array) -> Array:
    """exp(x) in Q0.31 for x <= 0 in Q5.26: a series on the last quarter, and a factor for each higher bit."""
    quarter = 1 << 24
    fraction = (x & (quarter - 1)) - quarter
    t = (fraction << 5) + (1 << 28)  # The distance from -1/8, in Q0.31.
    square = high_product(t, t)
    cubic = rounding_shift(high_product(square, square), 2) + high_product(square, t)
    series = t + rounding_shift(high_product(cubic, round(2**31 / 3)) + square, 1)
    center = round(math.exp(-1 / 8) * 2**31)
    power = center + high_product(center, series)
    for bit in range(7):
        factor = round(math.exp(-(2.0 ** (bit - 2))) * 2**31)
        power = np.where((fraction - x) & (quarter << bit), high_product(power, factor), power)
    return np.where(x == 0, ONE, power)


def reciprocal(x: Array, integer_bits: int) -> tuple[Array, Array]:
    """1 / x as a Q0.31 fraction and a right shift, by three Newton steps from the best linear guess."""
    length = np.frexp(x)[1].astype(np.int64)
    half = ((x << np.maximum(32 - length, 0)) >> np.maximum(length - 32, 0)) >> 1  # In [1/2, 1), Q0.31.
    guess = round(48 / 17 * 2**29) + high_product(half, round(-32 / 17 * 2**29))
    for _ in range(3):
        guess = guess + (high_product(guess, (1 << 29) - high_product(half, guess)) << 2)
    return np.minimum(guess << 1, ONE), length + integer_bits - 32


def inverse_square_root(x: Array) -> tuple[Array, Array]:
    """1 / sqrt(x) as a Q31 multiplier and an exponent, by five Newton steps in Q3.28. Zero counts as one."""
    pairs = (29 - np.frexp(x)[1].astype(np.int64)) // 2  # Of bits, that bring x into [2**27, 2**29).
    half = rounding_shift(((x << np.maximum(2 * pairs, 0)) >> np.maximum(-2 * pairs, 0)) >> 1, 1)
    guess = np.full(np.shape(x), 1 << 28)
    for _ in range(5):
        cube = np.minimum(high_product(high_product(guess, guess), guess) << 6, ONE)
        guess = (high_product(guess, 3 << 27) - high_product(half, cube)) << 3
    multiplier, exponent = high_product(guess, ROOT_HALF), pairs - 11
    return np.where(x <= 1, ONE, multiplier << np.maximum(exponent, 0)), np.minimum(exponent, 0)


def logarithm(x: Array, integer_bits: int) -> Array:
    """ln(x) in Q5.26 for x >= 1: a rational function of a mantissa near `LOG_CENTER`, plus a multiple of ln(2)."""
    length = np.frexp(x)[1].astype(np.int64)
    x, used = x >> np.maximum(length - 31, 0), np.minimum(length, 31)
    mantissa, is_large = x << (31 - used), high_product(x, ROOT_HALF) >> (used - 1) > 0
    r = np.minimum(high_product(mantissa, ROOT_HALF) << 1, np.where(is_large, mantissa, ONE))
    quarters = 4 * (length + integer_bits - 32) + np.where(is_large, 3, 1)
    cubic, quadratic, constant, linear = LOG_COEFFICIENTS
    mean, q = (r + LOG_CENTER + 1) >> 1, (r - LOG_CENTER) * 2
    square = high_product(q, q)
    numerator = high_product(q, r) + high_product(high_product(q, square), cubic)
    excess = high_product(mean, constant + q + high_product(square, quadratic)) + high_product(q, linear)
    fraction = high_product(rounding_shift(numerator, 6), reciprocal(excess + 2**31, 0)[0])
    return np.asarray(high_product(quarters << 23, round(math.log(2) * 2**31)) + fraction) << 1


def sampled(function: Callable[[Array], Array], first: float, last: float) -> Array:
    """513 values of a function in Q0.15, evenly spaced from first to last, for `interpolate`.

    Each entry is moved by half of the error that interpolation would make midway to the next one.
    """
    values = function(np.linspace(first, last, 1025)) * 2**15
    entries, middles = round_half_away(values[::2]), round_half_away(values[1::2])
    entries[:-1] -= round_half_away((round_half_away((entries[:-1] + values[2::2]) / 2) - middles) / 2)
    return np.clip(entries, -(2**15), 2**15 - 1).astype(np.int64)


def interpolate(table: Array, codes: Array) -> Array:
    """Looks int16 codes up in a table from `sampled`."""
    index, offset = np.divmod(codes.astype(np.int64) + 2**15, 128)
    return np.asarray(table[index] + (((table[index + 1] - table[index]) * offset + 64) >> 7))
