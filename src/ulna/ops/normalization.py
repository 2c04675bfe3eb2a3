"""Operators that scale elements by statistics of their neighbours."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_equal
from ulna.ops.elementwise import is_real, require_one_scale
from ulna.ops.integer_math import inverse_square_root
from ulna.ops.reduction import checked_result, require_axes
from ulna.ops.rounding import multiply_twice_rounded
from ulna.records import Array


def _normalized_type(x: TensorType, result: Element | None, *settings: float) -> TensorType:
    require(is_real(x.element), f"cannot normalize {x}")
    require(all(map(math.isfinite, settings)), "the parameters of a normalization must be finite")
    return checked_result(x, result).of_shape(x.shape)


@dataclass(frozen=True)
class Normalize(Operator):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, with the statistics taken over some axes.

    This is layer and instance normalization, and after a reshape group normalization. The inputs `scale` and
    `bias` are optional, and broadcast to x.
    """

    axes: tuple[int, ...]
    """In increasing order."""
    epsilon: float = 1e-5
    centers: bool = True
    """If not, the mean is taken to be zero: RMS normalization."""
    result: Element | None = None
    """The output's type, if it is not the input's."""

    def infer(self, x: TensorType, scale: TensorType | None = None, bias: TensorType | None = None) -> TensorType:
        require_axes(x, self.axes)
        for term in filter(None, (scale, bias)):
            pairs = zip(reversed(term.shape), reversed(x.shape), strict=False)
            fits = term.rank <= x.rank and all(own == 1 or assume_equal(own, extent) for own, extent in pairs)
            require(fits and is_real(term.element), f"{term} cannot scale or shift {x}")
            require_one_scale(term)
        return _normalized_type(x, self.result, self.epsilon)

    def evaluate(self, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> Array:
        values, count = x.real().astype(np.float64), math.prod(x.shape[axis] for axis in self.axes)
        if self.centers:
            values = values - values.sum(self.axes, keepdims=True) / count
        values = values / np.sqrt(np.square(values).sum(self.axes, keepdims=True) / count + self.epsilon)
        return (self.result or x.element).encode(values * (scale.real() if scale else 1) + (bias.real() if bias else 0))


@dataclass(frozen=True)
class L2Normalize(Operator):
    """x / sqrt(max(sum of squares, epsilon)) along an axis.

    8-bit codes go through LiteRT's fixed-point routine if the output spans [-1, 1) with its whole range.
    """

    axis: int
    epsilon: float = 1e-12
    result: Element | None = None
    """The output's type, if it is not the input's."""
    on_real_values: bool = False
    """Whether quantized codes are decoded and the result encoded, instead of LiteRT's integer arithmetic."""

    def infer(self, x: TensorType) -> TensorType:
        require_axes(x, [self.axis])
        return _normalized_type(x, self.result, self.epsilon)

    def is_fixed_point(self, x: Element) -> bool:
        result = self.result or x
        spans_unit = (result.scale, result.zero_point) == (1 / 128, 128 * (x.dtype.kind == "u"))
        return x.dtype.itemsize == 1 and result.dtype == x.dtype and spans_unit and not self.on_real_values

    def evaluate(self, x: Tensor) -> Array:
        result = self.result or x.element
        if not self.is_fixed_point(x.element):
            values = x.real().astype(np.float64)
            squares = np.square(values).sum(self.axis, keepdims=True)
            return result.encode(values / np.sqrt(np.maximum(squares, self.epsilon)))
        codes = x.centered()
        multiplier, exponent = inverse_square_root(np.square(codes).sum(self.axis, keepdims=True))
        # The two types apply the output's factor of 128 on different sides of a rounding.
        codes, exponent = (codes << 7, exponent) if result.dtype.kind == "u" else (codes, exponent + 7)
        return result.saturate(multiply_twice_rounded(codes, multiplier, exponent) + result.zero_point)


@dataclass(frozen=True)
class LocalResponseNormalize(Operator):
    """x * (bias + alpha * the sum of squares in a box around x) ** -beta."""

    reach: tuple[tuple[int, int], ...]
    """How far the box extends before and after an element, for each axis."""
    bias: float
    alpha: float
    beta: float
    result: Element | None = None
    """The output's type, if it is not the input's."""

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.reach) == x.rank, f"a box of {len(self.reach)} axes does not fit {x}")
        require(all(n >= 0 for pair in self.reach for n in pair), "the radius must not be negative")
        return _normalized_type(x, self.result, self.bias, self.alpha, self.beta)

    def evaluate(self, x: Tensor) -> Array:
        values = x.real().astype(np.float64)
        squares = np.square(values)
        for axis, ((before, after), extent) in enumerate(zip(self.reach, x.shape, strict=True)):
            terms = np.moveaxis(squares, axis, 0)
            sums = terms.copy()
            for distance in range(1, min(before + 1, extent)):
                sums[distance:] += terms[:-distance]
            for distance in range(1, min(after + 1, extent)):
                sums[:-distance] += terms[distance:]
            squares = np.moveaxis(sums, 0, axis)
        return (self.result or x.element).encode(values * (self.bias + self.alpha * squares) ** -self.beta)
