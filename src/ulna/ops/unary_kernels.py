"""What LiteRT's reference kernels make of quantized codes, for the functions of `Unary`. Each returns codes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ulna.graph import Element, Tensor
from ulna.graph.types import code_range, round_half_away
from ulna.ops.integer_math import inverse_square_root
from ulna.ops.rounding import fixed_point, multiply_twice_rounded, rescale, rounding_shift
from ulna.records import Array

_INTERVALS = 512
"""A 16-bit table interpolates over this many."""
_SIGMOID_KNOTS_PER_UNIT = 24


def two_slopes(x: Tensor, result: Element, slope: float) -> Array:
    """x above zero, and slope * x below."""
    steps = x.centered()
    below, above = (rescale(steps, x.element.scale * factor / result.scale) for factor in (slope, 1))
    return result.saturate(np.where(steps < 0, below, above) + result.zero_point)


def magnitude(x: Tensor, result: Element) -> Array:
    return result.saturate(rescale(np.abs(x.centered()), x.element.scale / result.scale) + result.zero_point)


def square_root(x: Tensor, result: Element) -> Array:
    """Truncates. A negative number gives zero."""
    return result.saturate(np.trunc(np.sqrt(np.maximum(x.real(), 0)) / np.float32(result.scale)) + result.zero_point)


def reciprocal_square_root(x: Tensor, result: Element) -> Array:
    """Of 8-bit codes. Zero and below give the largest code."""
    steps = x.centered()
    multiplier, exponent = inverse_square_root(np.maximum(steps, 1))
    root = multiply_twice_rounded(1, multiplier, exponent + 20)
    multiplier, exponent = fixed_point(1 / np.float64(np.sqrt(np.float32(x.element.scale)) * np.float32(result.scale)))
    codes = multiply_twice_rounded(root, multiplier, exponent - 20) + result.zero_point
    return result.saturate(np.where(steps > 0, codes, code_range(result.dtype)[1]))


def hard_swish(x: Tensor, result: Element) -> Array | None:
    """Of 8-bit codes, in 16-bit fixed point. There is no such kernel for an output 128 times finer than the input."""

    def short_multiplier(scale: float) -> tuple[int, int]:
        multiplier, exponent = fixed_point(np.float32(x.element.scale / 128) / np.float32(scale))
        return min((int(multiplier) + 2**15) >> 16, 2**15 - 1), int(exponent)

    def shifted_left(values: Array, places: int) -> Array:
        return np.clip(values << places, -(2**15), 2**15 - 1)

    fine = x.centered() << 7
    multiplier, exponent = short_multiplier(3 / 2**15)
    ramp = (shifted_left(fine, max(exponent - 1, 0)) * multiplier + 2**14) >> 15
    ramp = shifted_left(ramp, 1) if exponent > 0 else rounding_shift(ramp, -exponent)  # x / 3, within [-1, 1].
    multiplier, exponent = short_multiplier(result.scale)
    if exponent > 0:
        return None
    product = ((ramp + 2**15) >> 1) * ((fine * multiplier + 2**14) >> 15)
    return result.saturate(rounding_shift(np.sign(product) * (np.abs(product) >> 15), -exponent) + result.zero_point)


def single_precision_sigmoid(real: Array) -> Array:
    return 1 / (1 + np.exp(-real.astype(np.float64)).astype(np.float32))


def tabulated(x: Tensor, result: Element, function: Callable[[Array], Array]) -> Array:
    """A float32 function, sampled at every 8-bit code, or interpolated between every 128th 16-bit code."""
    if x.array.dtype.itemsize == 1:
        steps = round_half_away(np.nan_to_num(function(x.real()) * (1 / np.float32(result.scale))))
        return result.saturate(steps + result.zero_point)
    knots, codes = _knots(x.element, result, function), x.array.astype(np.int32)
    interval = (codes >> 7) + _INTERVALS // 2
    slopes = np.diff(knots).astype(np.int32)  # A slope beyond 16 bits wraps, in LiteRT too.
    return (knots[interval] + ((slopes[interval] * (codes & 127) + 64) >> 7)).astype(np.int16)


def _knots(x: Element, result: Element, function: Callable[[Array], Array]) -> Array:
    """Each is moved by half of the error that interpolation would make in the middle of the next interval."""
    limits = np.array(code_range(x.dtype), np.float32)
    (low, high), (output_low, output_high) = limits * np.float32(x.scale), limits * np.float32(result.scale)
    width, inverse_scale = (high - low) / _INTERVALS, 2**16 / (output_high - output_low)
    starts = low + np.arange(_INTERVALS + 1, dtype=np.float32) * width
    exact, middles = function(starts) * inverse_scale, function(starts[:-1] + width / 2) * inverse_scale
    samples = round_half_away(exact[:-1])
    errors = round_half_away((exact[1:] + samples) / 2) - round_half_away(middles)
    last = round_half_away(function(np.array([high])) * inverse_scale)
    return result.saturate(np.append(samples - np.nan_to_num(round_half_away(errors / 2)), last))


def int16_sigmoid(x: Tensor, *, as_tanh: bool) -> Array:
    """In Q0.15, by interpolating a table of the positive half. tanh(x) is 2 * sigmoid(2 * x) - 1."""
    # The position is in 512ths of the table's intervals for the sigmoid, and so in 256ths for tanh.
    scale, places = x.element.scale * 512 * _SIGMOID_KNOTS_PER_UNIT, 0
    nearest_power = round(exponent := math.log2(x.element.scale))
    if abs(exponent - nearest_power) < 1e-3 and nearest_power in ((-12, -11) if as_tanh else (-12,)):
        scale = 3 << (nearest_power + 12)
    else:
        while scale <= 32767 / 2 and places <= 30:
            scale, places = scale * 2, places + 1
    position = (x.centered() * int(min(scale, 2**31)) + ((1 << places) >> 1)) >> places

    bits = 8 if as_tanh else 9
    knots, (interval, fraction) = _sigmoid_knots(), np.divmod(np.abs(position), 1 << bits)
    inside = np.minimum(interval, 254)
    value = (knots[inside] << bits) + fraction * np.diff(knots)[inside]
    value = np.where(interval == inside, value, 0xFFFF << 8 if as_tanh else 0x7FFF << 10)
    value = np.where(position < 0, (2**16 << bits) - value - 1, value)
    return ((value - 2**23 + 2**7) >> 8 if as_tanh else (value + 2**9) >> 10).astype(np.int16)


def _sigmoid_knots() -> Array:
    """256 values in Q0.16, each raised by half of the sag of the next interval's chord."""
    start, middle, end = (2**16 / (1 + np.exp(-(np.arange(255) + t) / _SIGMOID_KNOTS_PER_UNIT)) for t in (0, 0.5, 1))
    return np.append(np.rint(start + (middle - (start + end) / 2) / 2), 0xFFFF).astype(np.int64)
