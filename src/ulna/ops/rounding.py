"""The rules by which integer results move to another scale, in NumPy."""

from __future__ import annotations

import enum

import numpy as np
from numpy.typing import ArrayLike

from ulna.graph.types import DType, round_half_away
from ulna.records import Array, Choice


class Rounding(Choice):
    """How an integer accumulator is multiplied by a real ratio of scales."""

    TWICE = enum.auto()
    """LiteRT's usual rule: a Q31 product with ties up, then a right shift with ties away from zero."""
    FLOAT64 = enum.auto()
    """LiteRT's dense layers: a float64 product, ties away from zero."""
    SHORT = enum.auto()
    """LiteRT's 64-bit accumulators: the multiplier cut to 16 bits, then one shift with ties up."""
    FLOAT32_EVEN = enum.auto()
    """ONNX: a float32 product, ties to even."""


def product_rounding(dtype: DType) -> Rounding:
    """LiteRT's rule for convolutions and matrix products of such inputs: it sums 16-bit ones in 64 bits."""
    return Rounding.SHORT if dtype == np.int16 else Rounding.TWICE


def fixed_point(ratio: ArrayLike) -> tuple[Array, Array]:
    """A Q31 multiplier in [2**30, 2**31) and an exponent: ratio = multiplier * 2**(exponent - 31).

    A ratio below 2**-32 gives zero for both, and one of 2**30 or more saturates. Its sign goes to the multiplier.
    """
    fraction, exponent = np.frexp(np.clip(np.asarray(ratio, np.float64), 0.5 - 2.0**30, 2.0**30 - 0.5))
    multiplier = round_half_away(np.asarray(fraction * 2.0**31)).astype(np.int64)
    carry = np.maximum(multiplier >> 31, 0)
    multiplier, exponent = multiplier >> carry, exponent + carry
    return np.where(exponent < -31, 0, multiplier), np.where(exponent < -31, 0, exponent)


def high_product(left: ArrayLike, right: ArrayLike) -> Array:
    """The product of two Q31 numbers, ties up."""
    return np.minimum((np.asarray(left, np.int64) * np.asarray(right, np.int64) + 2**30) >> 31, 2**31 - 1)


def rounding_shift(values: ArrayLike, places: ArrayLike) -> Array:
    """values / 2**places, ties away from zero."""
    values, places = np.asarray(values, np.int64), np.asarray(places, np.int64)
    return np.sign(values) * ((np.abs(values) + ((1 << places) >> 1)) >> places)


def multiply_twice_rounded(values: ArrayLike, multiplier: ArrayLike, exponent: ArrayLike) -> Array:
    """`Rounding.TWICE` for a ratio already in fixed point. The left shift wraps in 32 bits, as LiteRT's does."""
    shifted = (np.asarray(values, np.int64) << np.maximum(exponent, 0)).astype(np.int32)
    return rounding_shift(high_product(shifted, multiplier), np.maximum(np.negative(exponent), 0))


def rescale(values: Array, ratio: ArrayLike, rounding: Rounding = Rounding.TWICE) -> Array:
    """values * ratio as int64. The ratio broadcasts, so each channel may have its own."""
    match rounding:
        case Rounding.TWICE:
            return multiply_twice_rounded(values, *fixed_point(ratio))
        case Rounding.SHORT:
            multiplier, exponent = fixed_point(ratio)
            short, places = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1), np.maximum(15 - exponent, 1)
            return (values.astype(np.int64) * short + (1 << (places - 1))) >> places
        case Rounding.FLOAT64:
            rounded = round_half_away(np.asarray(values * np.asarray(ratio, np.float64)))
        case Rounding.FLOAT32_EVEN:
            rounded = np.rint(values.astype(np.float32) * np.asarray(ratio, np.float32))
    return np.clip(rounded, -(2.0**62), 2.0**62).astype(np.int64)
