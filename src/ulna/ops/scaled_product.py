"""The product of two tensors and a number, with a choice of how it becomes an integer."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.dimensions import broadcast
from ulna.graph.types import is_float
from ulna.ops.elementwise import require_one_scale
from ulna.records import Array, Choice

_LARGEST_SCALE = float(np.finfo(np.float32).max)


class IntegerRounding(Choice):
    TO_ZERO = enum.auto()
    TO_NEAREST_UP = enum.auto()
    """floor(x + 1/2)."""
    TO_NEAREST_EVEN = enum.auto()


@dataclass(frozen=True)
class ScaledProduct(Operator):
    """left * right * scale in float64, with broadcasting. The three types are independent.

    A quantized input stands for its real values. An integer result, or a quantized one's steps from its zero point,
    is rounded and then wraps or saturates. NaN gives 0, and so does an infinity that wraps.

    Integers times a power of two are exact, even where their product has more bits than a float64.
    """

    result: Element
    scale: float = 1.0
    rounding: IntegerRounding = IntegerRounding.TO_ZERO
    saturates: bool = True

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        require(
            0 <= self.scale <= _LARGEST_SCALE, f"the scale must be a finite float32 of at least 0, not {self.scale}"
        )
        for element in (left.element, right.element, self.result):
            names = ("uint8", "int8", "int16", *(() if element.quantization else ("int32", "float16", "float32")))
            require(element.dtype.name in names, f"a scaled product is not defined for {element}")
        require_one_scale(left, right, self.result)
        require(self.saturates or not self.result.quantization, "a quantized result cannot wrap")
        return self.result.of_shape(broadcast(left.shape, right.shape))

    def ratio(self, left: Element, right: Element) -> float:
        """The factor from a product of stored values, less their zero points, to the result's steps."""
        return left.scale * right.scale * self.scale / self.result.scale

    def evaluate(self, left: Tensor, right: Tensor) -> Array:
        a, b = (x.array.astype(np.float64) if is_float(x.array.dtype) else x.centered() for x in (left, right))
        product, ratio = np.asarray(a * b), self.ratio(left.element, right.element)
        if is_float(self.result.dtype):
            return (product * ratio).astype(self.result.dtype)
        if product.dtype.kind == "i" and math.frexp(ratio)[0] == 0.5 and np.abs(product).max(initial=0) > 2**53:
            numerator, denominator = ratio.as_integer_ratio()
            steps = self._rounded(product.ravel().astype(object) * numerator, denominator)
        else:
            steps = self._rounded(np.clip(np.nan_to_num(product.ravel() * ratio), -(2.0**100), 2.0**100), 1)
        if self.saturates:
            return self.result.saturate(steps + self.result.zero_point).reshape(product.shape)
        return (steps % 2**32).astype(np.int64).astype(self.result.dtype).reshape(product.shape)

    def _rounded(self, numerators: Array, denominator: int) -> Array:
        """Of floats or of Python's integers. Only the magnitude of a float has an exact fractional part."""
        whole, twice_rest = abs(numerators) // denominator, abs(numerators) % denominator * 2
        if self.rounding is not IntegerRounding.TO_ZERO:
            tie_goes_out = numerators > 0 if self.rounding is IntegerRounding.TO_NEAREST_UP else whole % 2 == 1
            whole = whole + ((twice_rest > denominator) | ((twice_rest == denominator) & tie_goes_out))
        return np.where(numerators < 0, -whole, whole)
