"""Moving between stored values, real numbers and other scales, as expressions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna.graph import Element, Shape
from ulna.graph.types import code_range, is_float
from ulna.lowering.expression import Expression, call, literal, load, result, select
from ulna.lowering.functions import clamp, round_half_away
from ulna.lowering.views import View
from ulna.ops.rounding import Rounding, fixed_point
from ulna.records import Array


def constant(values: ArrayLike, dtype: DTypeLike, shape: Shape) -> Expression:
    """Numbers that broadcast against the iteration's shape; a literal if they are all the same."""
    array = np.asarray(values).astype(dtype)
    if array.size and (array == array.flat[0]).all():
        return literal(array.flat[0], dtype)
    return load(View.of_array(array).broadcast(shape))


def look_up(table: Array, index: Expression, shape: Shape) -> Expression:
    """table[index], for a one-dimensional table."""
    return load(View.of_array(table).index(0, 0).broadcast(shape), (index, len(table), 1))


def centered(stored: Expression, element: Element, shape: Shape) -> Expression:
    """Codes less their zero point, as int32."""
    return stored.cast(np.int32) + constant(-element.zero_points(len(shape)), np.int32, shape)


def decode(stored: Expression, element: Element, shape: Shape) -> Expression:
    """The numbers that stored values stand for. Quantized and 16-bit float types give float32."""
    if element.quantization:
        scales = constant(element.scales(len(shape)), np.float32, shape)
        return centered(stored, element, shape).cast(np.float32) * scales
    return stored.cast(np.float32) if is_float(element.dtype) and element.dtype.itemsize == 2 else stored


def encode(real: Expression, element: Element, shape: Shape, *, ties_to_even: bool = False) -> Expression:
    """Store numbers. Quantizing divides in float32, rounds and saturates; NaN becomes the zero point."""
    if not element.quantization:
        return real.cast(element.dtype)
    steps, scales = real.cast(np.float32), element.scales(len(shape))
    steps = steps if (scales == 1).all() else steps / constant(scales, np.float32, shape)
    wide, reach = (np.int32, 2.0**30) if element.dtype.itemsize <= 2 else (np.int64, 2.0**62)
    steps = clamp(select(steps.equals(steps), steps, 0), -reach, reach)
    rounded = call("round_even", steps) if ties_to_even else round_half_away(steps)
    return saturate(rounded.cast(wide) + constant(element.zero_points(len(shape)), wide, shape), element)


def saturate(codes: Expression, element: Element) -> Expression:
    (low, high), (own_low, own_high) = code_range(element.dtype), code_range(codes.dtype)
    return clamp(codes, max(low, own_low), min(high, own_high)).cast(element.dtype)


def from_steps(steps: Expression, element: Element) -> Expression:
    """The codes that lie a number of steps from the zero point, saturated."""
    low, high = (code - element.zero_point for code in code_range(element.dtype))
    steps = steps if element.dtype.itemsize <= 2 else steps.cast(np.int64)
    return (clamp(steps, low, high) + element.zero_point).cast(element.dtype)


def multiply_twice_rounded(x: Expression, multiplier: ArrayLike, exponent: ArrayLike, shape: Shape) -> Expression:
    """`Rounding.TWICE` of int32 for a ratio already in fixed point."""
    left, right = (constant(np.maximum(places, 0), np.int32, shape) for places in (exponent, np.negative(exponent)))
    return call("rounding_shift", call("high_product", x << left, constant(multiplier, np.int32, shape)), right)


def rescale(x: Expression, ratio: ArrayLike, shape: Shape, rounding: Rounding = Rounding.TWICE) -> Expression:
    """x * ratio as int32, for int32 or int64 x. The ratio broadcasts against the iteration's shape."""
    match rounding:
        case Rounding.TWICE:
            return multiply_twice_rounded(x.cast(np.int32), *fixed_point(ratio), shape)
        case Rounding.SHORT:
            multiplier, exponent = fixed_point(ratio)
            places = np.maximum(15 - exponent, 1)
            short = constant(np.minimum((multiplier + 2**15) >> 16, 2**15 - 1), np.int64, shape)
            product = x.cast(np.int64) * short + constant(1 << (places - 1), np.int64, shape)
            return clamp(product >> constant(places, np.int64, shape), -(2**30), 2**30).cast(np.int32)
        case Rounding.FLOAT64:
            return Expression("round_product", np.dtype(np.int32), (x, constant(ratio, np.float64, shape)))
        case Rounding.FLOAT32_EVEN:
            product = x.cast(np.float32) * constant(ratio, np.float32, shape)
            return call("round_even", clamp(product, -(2.0**30), 2.0**30)).cast(np.int32)


@dataclass(frozen=True, eq=False)
class Requantization:
    """The step from a contraction's int32 sums to 8-bit output steps, which a backend may have a recipe for."""

    ratios: Array
    """float64, one for each output channel."""
    rounding: Rounding
    low: int
    high: int
    """The bounds, in steps from the zero point."""

    @property
    def result(self) -> Expression:
        """What the epilogue starts from: int16 steps from the zero point."""
        return result(np.int16, (self.low, self.high))

    def expression(self, sums: Expression, shape: Shape) -> Expression:
        """Its meaning, for a backend without a recipe. The channels are the last axis of shape."""
        return clamp(rescale(sums, self.ratios, shape, self.rounding), self.low, self.high).cast(np.int16)
