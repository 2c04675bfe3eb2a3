"""The sigmoid and tanh of a fixed-point LSTM, for every int16 code.

LiteRT computes them in 16-bit arithmetic, several steps from the true functions, so only the same
arithmetic gives the same codes. Entry i of a table is for the code i - 32768, and is in Q0.15.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from ulna.ops.rounding import rounding_shift
from ulna.records import Array

ONE = 2**15 - 1
"""What stands for 1 in Q0.15."""


@functools.cache
def sigmoid_table() -> Array:
    """For codes in Q3.12."""
    positive = np.minimum(_twice_reciprocal(_exp_of_negative(3)) << 1, ONE)
    return _joined(ONE - positive, 2**14, positive)


@functools.cache
def tanh_table(integer_bits: int) -> Array:
    """For codes with that many bits before the point, from 0 to 6."""
    positive = np.clip((_twice_reciprocal(_exp_of_negative(integer_bits + 1)) - 2**13) << 2, -ONE - 1, ONE)
    return _joined(-positive, 0, positive)


def _joined(negative: Array, at_zero: int, positive: Array) -> Array:
    """Both halves are listed by magnitude, from 1 to 32768."""
    return np.concatenate([negative[::-1], [at_zero], positive[:-1]]).astype(np.int16)


def _product(left: Array | int, right: Array) -> Array:
    return np.right_shift(right * left + 2**14, 15)


def _exp_of_negative(integer_bits: int) -> Array:
    """exp(-magnitude) in Q0.15: a series on the last quarter, and a factor for each higher bit."""
    x = -np.arange(1, 2**15 + 1, dtype=np.int32)
    quarter = 1 << (13 - integer_bits)
    fraction = (x & (quarter - 1)) - quarter
    t = (fraction << integer_bits) + 2**12  # The distance from -1/8.
    square = _product(t, t)
    cubic = rounding_shift(_product(square, square), 2) + _product(square, t)
    series = t + rounding_shift(_product(round(2**15 / 3), cubic) + square, 1)
    center = round(math.exp(-1 / 8) * 2**15)
    power = np.minimum(center + _product(center, series), ONE)
    for bit in range(min(integer_bits + 2, 7)):
        factor = round(math.exp(-(2.0 ** (bit - 2))) * 2**15)
        power = np.where((fraction - x) & (quarter << bit), _product(factor, power), power)
    return np.where(x < -128 * quarter, 0, power)


def _twice_reciprocal(x: Array) -> Array:
    """2 / (1 + x) in Q2.13, by three Newton steps from the best linear guess."""
    half = (x + ONE + 1) >> 1
    guess = round(48 / 17 * 2**13) + _product(round(-32 / 17 * 2**13), half)
    for _ in range(3):
        guess = guess + (_product(guess, 2**13 - _product(half, guess)) << 2)
    return guess
