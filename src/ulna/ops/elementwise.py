"""Operators that compute each output element from the input elements at its position."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.dimensions import broadcast
from ulna.graph.types import code_range, is_float
from ulna.ops.rounding import rescale
from ulna.records import Array, Choice

Bounds: TypeAlias = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)


def stored_bounds(element: Element, bounds: Bounds) -> tuple[float, float]:
    """Real bounds as the values that a tensor of this type would store for them."""
    if is_float(element.dtype) or element.quantization:
        low, high = element.encode(bounds).tolist()
        return low, high
    lowest, highest = code_range(element.dtype)
    low, high = (int(min(max(bound, lowest), highest)) for bound in bounds)
    return low, high


def clamp(stored: Array, element: Element, bounds: Bounds) -> Array:
    if bounds == UNBOUNDED:
        return stored
    low, high = np.array(stored_bounds(element, bounds), stored.dtype)
    return np.minimum(np.maximum(stored, low), high)


def require_one_scale(*types: TensorType | Element) -> None:
    per_axis = any(type.quantization and type.quantization.axis is not None for type in types)
    require(not per_axis, "one scale for the whole tensor is needed, not one for each channel")


@dataclass(frozen=True)
class Clamp(Operator):
    """Limits values to real bounds, within the same type: ReLU and its bounded forms. NaN stays NaN."""

    bounds: Bounds

    def infer(self, x: TensorType) -> TensorType:
        require(is_float(x.dtype) or x.dtype.kind in "iu", f"cannot clamp {x}")
        require(self.bounds[0] <= self.bounds[1], f"the bounds {self.bounds} are not in order")
        require_one_scale(x)
        return x

    def evaluate(self, x: Tensor) -> Array:
        return clamp(x.array, x.element, self.bounds)


class Arithmetic(Choice):
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()


_FUNCTIONS = {Arithmetic.ADD: np.add, Arithmetic.SUBTRACT: np.subtract, Arithmetic.MULTIPLY: np.multiply}


@dataclass(frozen=True)
class Binary(Operator):
    """Arithmetic with broadcasting. Plain integers wrap; quantized ones follow LiteRT's fixed-point rules."""

    function: Arithmetic
    result: Element | None = None
    """The output's quantization, if it is not the first input's."""

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        result = self.result or left.element
        require(
            left.dtype == right.dtype == result.dtype
            and bool(left.quantization) == bool(right.quantization) == bool(result.quantization),
            f"cannot combine {left.element} and {right.element} into {result}",
        )
        require(left.dtype != bool and (left.dtype.itemsize <= 2 or not left.quantization), f"cannot take {left}")
        require_one_scale(left, right, result)
        return result.of_shape(broadcast(left.shape, right.shape))

    def evaluate(self, left: Tensor, right: Tensor) -> Array:
        result, function = self.result or left.element, _FUNCTIONS[self.function]
        if not result.quantization:
            return result.encode(function(left.real(), right.real()))
        if self.function is Arithmetic.MULTIPLY:
            steps = rescale(left.centered() * right.centered(), self.product_ratio(left.element, right.element))
        else:
            headroom, left_ratio, right_ratio, sum_ratio = self.sum_ratios(left.element, right.element)
            terms = (
                rescale(left.centered() << headroom, left_ratio),
                rescale(right.centered() << headroom, right_ratio),
            )
            steps = rescale(function(*terms), sum_ratio)
        return result.saturate(steps + result.zero_point)

    def product_ratio(self, left: Element, right: Element) -> float:
        """The factor from a product of codes to output steps."""
        return left.scale * right.scale / (self.result or left).scale

    def sum_ratios(self, left: Element, right: Element) -> tuple[int, float, float, float]:
        """A left shift for both inputs, the factors that bring each to a common scale, and the one back."""
        headroom = 20 if left.dtype.itemsize == 1 else 15
        common = 2 * max(left.scale, right.scale)
        return (
            headroom,
            left.scale / common,
            right.scale / common,
            common / ((self.result or left).scale * 2**headroom),
        )


@dataclass(frozen=True)
class Convert(Operator):
    """The same real numbers in another type: quantize, dequantize, requantize, or change a float's width."""

    result: Element
    ties_to_even: bool = False
    """How quantizing a float rounds: ONNX to even, LiteRT and Arm NN away from zero."""

    def infer(self, x: TensorType) -> TensorType:
        require(
            all(is_float(element.dtype) or element.quantization for element in (x.element, self.result)),
            f"cannot convert {x.element} to {self.result}: an integer type has no quantization",
        )
        if x.quantization and self.result.quantization:
            require_one_scale(x, self.result)
        return self.result.of_shape(x.shape)

    def evaluate(self, x: Tensor) -> Array:
        if x.element.quantization and self.result.quantization:
            steps = rescale(x.centered(), x.element.scale / self.result.scale)
            return self.result.saturate(steps + self.result.zero_point)
        return self.result.encode(x.real(), ties_to_even=self.ties_to_even)
