"""Softmax, in floats and in LiteRT's fixed point."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.types import code_range
from ulna.ops.reduction import checked_result, is_real, require_axes
from ulna.ops.rounding import fixed_point, high_product, rounding_shift
from ulna.records import Array

SUM_INTEGER_BITS = 12
"""The exponentials of a row are summed in Q12.19."""
_ONE = 2**31 - 1


@dataclass(frozen=True)
class _Exponential(Operator):
    """What Softmax and LogSoftmax share."""

    axis: int
    beta: float = 1.0
    result: Element | None = None
    """The output's type, if it is not the input's."""
    on_real_values: bool = False
    """Whether quantized codes are decoded and the result encoded, instead of LiteRT's integer arithmetic."""

    def infer(self, x: TensorType) -> TensorType:
        require_axes(x, [self.axis])
        require(math.isfinite(self.beta), "beta must be finite")
        require(is_real(x), f"{x} holds no real numbers")
        return checked_result(x, self.result).of_shape(x.shape)

    def logits(self, x: Element) -> Array:
        """In Q5.26, for an 8-bit element that is 0 to 255 steps below its row's largest; out of range if negligible."""
        multiplier, exponent = map(int, fixed_point(min(self.beta * x.scale * 2**26, _ONE) / 2))
        distances = np.arange(256) << (exponent + 1)
        return np.where(distances <= 31 << 26, high_product(-np.minimum(distances, _ONE), multiplier), -(2**31))

    def exponentials(self, x: Element) -> Array:
        """Of the `logits`, in Q0.31."""
        logits = self.logits(x)
        return np.where(logits > -(2**31), _exp_of_negative(logits), 0)

    def _takes_bytes(self, x: Element) -> bool:
        return x.dtype.itemsize == 1 and self.beta * x.scale * 2**26 > 1 and not self.on_real_values

    def _distances(self, x: Tensor) -> Array:
        codes = x.array.astype(np.int64)
        return np.asarray(codes.max(self.axis, keepdims=True) - codes)

    def _real_logits(self, x: Tensor) -> Array:
        logits = x.real() * np.float32(self.beta)
        return np.asarray(logits - logits.max(self.axis, keepdims=True, initial=-np.inf))


@dataclass(frozen=True)
class Softmax(_Exponential):
    """exp(beta * x), normalized along an axis.

    8-bit codes go through LiteRT's fixed-point routine, whose output spans [0, 1) with the whole range of
    its type. Where LiteRT's 32-bit sum would overflow, on rows of 4,096 or more, it is kept exact instead.
    """

    def is_fixed_point(self, x: Element) -> bool:
        """Whether the types are those of the 8-bit routine."""
        result = self.result or x
        if not (self._takes_bytes(x) and result.quantization and result.dtype.itemsize <= 2):
            return False
        steps, lowest = 256**result.dtype.itemsize, code_range(result.dtype)[0]
        return math.isclose(result.scale * steps, 1, rel_tol=1e-3) and result.zero_point == lowest

    def evaluate(self, x: Tensor) -> Array:
        result = self.result or x.element
        if not (x.array.size and self.is_fixed_point(x.element)):
            powers = np.exp(self._real_logits(x))
            return result.encode(powers / powers.sum(self.axis, keepdims=True))
        powers = self.exponentials(x.element)[self._distances(x)]
        sums = rounding_shift(powers, SUM_INTEGER_BITS).sum(self.axis, keepdims=True)
        reciprocal, places = fixed_point_reciprocal(sums, SUM_INTEGER_BITS)
        steps = rounding_shift(high_product(reciprocal, powers), places + 31 - 8 * result.dtype.itemsize)
        return result.saturate(steps + result.zero_point)


@dataclass(frozen=True)
class LogSoftmax(_Exponential):
    """The logarithm of `Softmax`."""

    def evaluate(self, x: Tensor) -> Array:
        logits = self._real_logits(x)
        return (self.result or x.element).encode(logits - np.log(np.exp(logits).sum(self.axis, keepdims=True)))


def _exp_of_negative(x: Array) -> Array:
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
    return np.where(x == 0, _ONE, power)


def fixed_point_reciprocal(x: Array, integer_bits: int) -> tuple[Array, Array]:
    """1 / x as a Q0.31 fraction and a right shift, by three Newton steps from the best linear guess."""
    length = np.frexp(x)[1].astype(np.int64)
    half = ((x << np.maximum(32 - length, 0)) >> np.maximum(length - 32, 0)) >> 1  # In [1/2, 1), Q0.31.
    guess = round(48 / 17 * 2**29) + high_product(half, round(-32 / 17 * 2**29))
    for _ in range(3):
        guess = guess + (high_product(guess, (1 << 29) - high_product(half, guess)) << 2)
    return np.minimum(guess << 1, _ONE), length + integer_bits - 32
