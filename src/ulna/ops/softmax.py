"""Softmax, in floats and in LiteRT's fixed point."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.types import code_range
from ulna.ops.elementwise import is_real
from ulna.ops.integer_math import ONE, exp_of_negative, interpolate, logarithm, reciprocal, sampled
from ulna.ops.reduction import checked_result, require_axes
from ulna.ops.rounding import fixed_point, high_product, rescale, rounding_shift
from ulna.records import Array

SUM_INTEGER_BITS = 12
"""The exponentials of a row are summed in Q12.19."""
_LOGIT_STEP = 10 / 65535
"""The int16 table of exponentials covers [-10, 0]."""


@functools.cache
def int16_tables() -> tuple[Array, Array]:
    """exp(x) on [-10, 0] and 1 / x on [1, 2], both in Q0.15."""
    return sampled(np.exp, -10, 0), sampled(np.reciprocal, 1, 2)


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
        require(is_real(x.element), f"{x} holds no real numbers")
        return checked_result(x, self.result).of_shape(x.shape)

    def logits(self, x: Element) -> Array:
        """In Q5.26, for an 8-bit element that is 0 to 255 steps below its row's largest; out of range if negligible."""
        multiplier, exponent = map(int, fixed_point(min(self.beta * x.scale * 2**26, ONE) / 2))
        distances = np.arange(256) << (exponent + 1)
        return np.where(distances <= 31 << 26, high_product(-np.minimum(distances, ONE), multiplier), -(2**31))

    def exponentials(self, x: Element) -> Array:
        """Of the `logits`, in Q0.31."""
        logits = self.logits(x)
        return np.where(logits > -(2**31), exp_of_negative(logits), 0)

    def _takes_bytes(self, x: Element) -> bool:
        return x.dtype.itemsize == 1 and self.beta * x.scale * 2**26 > 1 and not self.on_real_values

    def _distances(self, x: Tensor) -> Array:
        codes = x.array.astype(np.int64)
        return np.asarray(codes.max(self.axis, keepdims=True) - codes)

    def _real_logits(self, x: Tensor) -> Array:
        logits = x.real() * np.float32(self.beta)
        return np.asarray(logits - logits.max(self.axis, keepdims=True, initial=-np.inf))


def _sums(powers: Array, axis: int) -> Array:
    """NumPy adds along an outer axis one term after another, which in float32 loses the digits of a long sum."""
    return np.asarray(powers.sum(axis, np.float64, keepdims=True), powers.dtype)


@dataclass(frozen=True)
class Softmax(_Exponential):
    """exp(beta * x), normalized along an axis.

    8-bit codes go through LiteRT's fixed-point routine, whose output spans [0, 1) with the whole range of
    its type. Where LiteRT's 32-bit sum would overflow, on rows of 4,096 or more, it is kept exact instead.
    int16 codes go through its interpolated tables, if the output is int16 in Q0.15.
    """

    def is_fixed_point(self, x: Element) -> bool:
        """Whether the types are those of the 8-bit routine."""
        result = self.result or x
        if not (self._takes_bytes(x) and result.quantization and result.dtype.itemsize <= 2):
            return False
        steps, lowest = 256**result.dtype.itemsize, code_range(result.dtype)[0]
        return math.isclose(result.scale * steps, 1, rel_tol=1e-3) and result.zero_point == lowest

    def is_interpolated(self, x: Element) -> bool:
        """Whether the types are those of the int16 routine, and its 32-bit products cannot overflow."""
        result = self.result or x
        spans_unit = math.isclose(result.scale * 2**15, 1, rel_tol=1e-3) and result.zero_point == 0
        fits = 0 < self.logit_ratio(x) < 2**15
        return x.dtype == result.dtype == np.int16 and spans_unit and fits and not self.on_real_values

    def logit_ratio(self, x: Element) -> float:
        """The steps of the int16 table's input in one step of x."""
        return x.scale * self.beta / _LOGIT_STEP

    def _interpolated(self, x: Tensor) -> Array:
        exponentials, reciprocals = int16_tables()
        logits = rescale(-self._distances(x), self.logit_ratio(x.element))
        powers = interpolate(exponentials, np.maximum(logits + (2**15 - 1), -(2**15)))
        sums = powers.sum(self.axis, keepdims=True)
        places = np.frexp(sums)[1].astype(np.int64) - 1
        mantissa = rounding_shift(sums << 16, places)  # From 1 to 2, with 16 fraction bits.
        inverse = interpolate(reciprocals, np.minimum(mantissa - 3 * 2**15, 2**15 - 1))
        return rounding_shift(powers * inverse, places)

    def evaluate(self, x: Tensor) -> Array:
        result = self.result or x.element
        if x.array.size and self.is_interpolated(x.element):
            return result.saturate(self._interpolated(x))
        if not (x.array.size and self.is_fixed_point(x.element)):
            powers = np.exp(self._real_logits(x))
            return result.encode(powers / _sums(powers, self.axis))
        powers = self.exponentials(x.element)[self._distances(x)]
        sums = rounding_shift(powers, SUM_INTEGER_BITS).sum(self.axis, keepdims=True)
        inverse, places = reciprocal(sums, SUM_INTEGER_BITS)
        steps = rounding_shift(high_product(inverse, powers), places + 31 - 8 * result.dtype.itemsize)
        return result.saturate(steps + result.zero_point)


@dataclass(frozen=True)
class LogSoftmax(_Exponential):
    """The logarithm of `Softmax`.

    8-bit codes go through LiteRT's fixed-point routine if the output spans (-16, 0] with its whole range.
    """

    def is_fixed_point(self, x: Element) -> bool:
        result = self.result or x
        if not (self._takes_bytes(x) and result.dtype == x.dtype):
            return False
        return (result.scale, result.zero_point) == (1 / 16, code_range(x.dtype)[1])

    def evaluate(self, x: Tensor) -> Array:
        result = self.result or x.element
        if not (x.array.size and self.is_fixed_point(x.element)):
            logits = self._real_logits(x)
            return result.encode(logits - np.log(_sums(np.exp(logits), self.axis)))
        distances = self._distances(x)
        sums = rounding_shift(self.exponentials(x.element)[distances], SUM_INTEGER_BITS).sum(self.axis, keepdims=True)
        logs = self.logits(x.element)[distances] - logarithm(sums, SUM_INTEGER_BITS)
        return result.saturate(rounding_shift(logs, 22) + result.zero_point)
