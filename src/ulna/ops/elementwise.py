"""Operators that compute each output element from the input elements at its position."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ulna.errors import InputError
from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.dimensions import broadcast
from ulna.graph.types import code_range, is_float
from ulna.ops.integer_math import reciprocal
from ulna.ops.rounding import fixed_point, high_product, rescale, rounding_shift
from ulna.records import Array, Choice

Bounds: TypeAlias = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)


class QuantizedMethod(Choice):
    """How an operator computes on quantized tensors."""

    FIXED_POINT = enum.auto()
    """LiteRT's reference kernel. Where it has none for the function and types, `REAL`."""
    REAL = enum.auto()
    """Dequantize, compute in float32, and quantize with ties away from zero, as Arm NN does."""
    REAL_EVEN = enum.auto()
    """The same with ties to even, as ONNX does."""

    @property
    def ties_to_even(self) -> bool:
        return self is QuantizedMethod.REAL_EVEN


def is_real(element: Element) -> bool:
    """Whether a type stands for real numbers: a float or a quantized integer."""
    return is_float(element.dtype) or bool(element.quantization)


def stored_bounds(element: Element, bounds: Bounds) -> tuple[float, float]:
    """Real bounds as the values that a tensor of this type would store for them."""
    if is_real(element):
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
    DIVIDE = enum.auto()
    """Integers truncate toward zero."""
    FLOOR_DIVIDE = enum.auto()
    MODULO = enum.auto()
    """With the sign of the divisor, as Python's `%`."""
    REMAINDER = enum.auto()
    """With the sign of the dividend, as C's `fmod`."""
    POWER = enum.auto()
    """An integer to a negative power truncates toward zero."""
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    SQUARED_DIFFERENCE = enum.auto()
    ATAN2 = enum.auto()
    PRELU = enum.auto()
    """The left input, times the right one where it is negative."""
    AND = enum.auto()
    """Bitwise on integers and logical on bool, as are `OR` and `XOR`."""
    OR = enum.auto()
    XOR = enum.auto()
    SHIFT_LEFT = enum.auto()
    """A negative count is none, and a count beyond the width shifts every bit out."""
    SHIFT_RIGHT = enum.auto()
    """Likewise. Signed types keep their sign."""


DIVISIONS = (Arithmetic.DIVIDE, Arithmetic.FLOOR_DIVIDE, Arithmetic.MODULO, Arithmetic.REMAINDER)
DIVISION_BY_ZERO = "an integer is divided by zero"
_BASIC = (Arithmetic.ADD, Arithmetic.SUBTRACT, Arithmetic.MULTIPLY, Arithmetic.DIVIDE)
_LOGICAL = (Arithmetic.AND, Arithmetic.OR, Arithmetic.XOR)
_SHIFTS = (Arithmetic.SHIFT_LEFT, Arithmetic.SHIFT_RIGHT)


def _divide(a: Array, b: Array) -> Array:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _floor_divide(a: Array, b: Array) -> Array:
    return np.floor(a.astype(np.float64) / b) if is_float(a.dtype) else a // b


def _power(base: Array, exponent: Array) -> Array:
    if is_float(base.dtype):
        return np.float_power(base, exponent)
    powers = base ** np.where(exponent < 0, exponent & 1, exponent)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, powers)


_FUNCTIONS: dict[Arithmetic, Callable[[Array, Array], Array]] = {
    Arithmetic.ADD: np.add,
    Arithmetic.SUBTRACT: np.subtract,
    Arithmetic.MULTIPLY: np.multiply,
    Arithmetic.DIVIDE: _divide,
    Arithmetic.FLOOR_DIVIDE: _floor_divide,
    Arithmetic.MODULO: np.mod,
    Arithmetic.REMAINDER: np.fmod,
    Arithmetic.POWER: _power,
    Arithmetic.MINIMUM: np.minimum,
    Arithmetic.MAXIMUM: np.maximum,
    Arithmetic.SQUARED_DIFFERENCE: lambda a, b: np.square(a - b),
    Arithmetic.ATAN2: np.arctan2,
    Arithmetic.PRELU: lambda a, b: np.where(a < 0, a * b, a),
    Arithmetic.AND: np.bitwise_and,
    Arithmetic.OR: np.bitwise_or,
    Arithmetic.XOR: np.bitwise_xor,
    Arithmetic.SHIFT_LEFT: lambda a, b: a << np.maximum(b, 0),
    Arithmetic.SHIFT_RIGHT: lambda a, b: a >> np.maximum(b, 0),
}


@dataclass(frozen=True)
class Binary(Operator):
    """Arithmetic with broadcasting. The inputs have one type, except that any quantized types may meet.

    Plain integers wrap. Dividing by zero is an `InputError` for them and in fixed point.
    """

    function: Arithmetic
    result: Element | None = None
    """The output's quantization, if it is not the first input's."""
    method: QuantizedMethod = QuantizedMethod.FIXED_POINT

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        result = self.result or left.element
        elements = (left.element, right.element, result)
        require(
            all(element.quantization for element in elements) or left.element == right.element == result,
            f"cannot combine {left.element} and {right.element} into {result}",
        )
        integers = left.dtype.kind in "iu" and not left.quantization
        if self.function in _LOGICAL + _SHIFTS:
            fits = integers or (left.dtype == bool and self.function in _LOGICAL)
        else:
            fits = is_real(left.element) or (integers and self.function is not Arithmetic.ATAN2)
        require(fits, f"{self.function!r} is not defined for {left.element}")
        require_one_scale(left, right, result)
        return result.of_shape(broadcast(left.shape, right.shape))

    def evaluate(self, left: Tensor, right: Tensor) -> Array:
        result = self.result or left.element
        if self.is_fixed_point(left.element, right.element):
            return result.saturate(self._steps(left, right) + result.zero_point)
        a, b = left.real(), right.real()
        if self.function in DIVISIONS and not is_real(result) and a.size and not b.all():
            raise InputError(DIVISION_BY_ZERO)
        return result.encode(_FUNCTIONS[self.function](a, b), ties_to_even=self.method.ties_to_even)

    def is_fixed_point(self, left: Element, right: Element) -> bool:
        """Whether a fixed-point rule is both asked for and defined. Otherwise real values are combined."""
        result = self.result or left
        if self.method is not QuantizedMethod.FIXED_POINT or not result.quantization:
            return False
        if left.dtype != result.dtype or left.dtype not in (np.int8, np.uint8, np.int16):
            return False
        if self.function is Arithmetic.PRELU:
            return right.dtype.itemsize == 1
        if self.function is Arithmetic.MULTIPLY and left.dtype == np.int16 and (left.zero_point or right.zero_point):
            return False  # The product would not fit 32 bits.
        if self.function is Arithmetic.SQUARED_DIFFERENCE:
            return left.dtype == right.dtype and left.dtype.itemsize == 1
        return left.dtype == right.dtype and self.function in _BASIC

    def _steps(self, left: Tensor, right: Tensor) -> Array:
        """The fixed-point result, less its zero point."""
        a, b = left.centered(), right.centered()
        match self.function:
            case Arithmetic.MULTIPLY:
                return rescale(a * b, self.product_ratio(left.element, right.element))
            case Arithmetic.DIVIDE:
                return _fixed_point_quotient(a, b, self.quotient_ratio(left.element, right.element))
            case Arithmetic.PRELU:
                kept = rescale(a, left.element.scale / (self.result or left.element).scale)
                return np.where(a < 0, rescale(a * b, self.product_ratio(left.element, right.element)), kept)
        headroom, left_ratio, right_ratio, sum_ratio = self.sum_ratios(left.element, right.element)
        terms = rescale(a << headroom, left_ratio), rescale(b << headroom, right_ratio)
        return rescale(_FUNCTIONS[self.function](*terms), sum_ratio)

    def product_ratio(self, left: Element, right: Element) -> float:
        """The factor from a product of codes to output steps."""
        return left.scale * right.scale / (self.result or left).scale

    def quotient_ratio(self, left: Element, right: Element) -> float:
        """The factor from a quotient of codes to output steps."""
        return left.scale / (right.scale * (self.result or left).scale)

    def sum_ratios(self, left: Element, right: Element) -> tuple[int, float, float, float]:
        """A left shift for both inputs, the factors that bring each to a common scale, and the one back."""
        squares = self.function is Arithmetic.SQUARED_DIFFERENCE
        headroom = 7 if squares else 20 if left.dtype.itemsize == 1 else 15
        common = 2 * max(left.scale, right.scale)
        step = (common / 2**headroom) ** (2 if squares else 1)
        return headroom, left.scale / common, right.scale / common, step / (self.result or left).scale


def _fixed_point_quotient(a: Array, b: Array, ratio: float) -> Array:
    """a / b * ratio, as a product of the reciprocal of b with a, shifted as far left as it can go.

    For quotients under half a step LiteRT shifts right by 32 or more, which C leaves undefined. Here they are zero.
    """
    if a.size and not b.all():
        raise InputError(DIVISION_BY_ZERO)
    a = a * np.sign(b)
    inverse, places = reciprocal(np.abs(b), 31)
    headroom = 31 - np.frexp(np.where(a < 0, ~a, a))[1]
    multiplier, exponent = fixed_point(ratio)
    scaled = high_product(high_product(a << headroom, inverse), multiplier)
    return rounding_shift(scaled, np.clip(places + headroom - exponent, 0, 62))


@dataclass(frozen=True)
class Convert(Operator):
    """The same real numbers in another type: quantize, dequantize, requantize, or change a float's width.

    Requantizing is LiteRT's fixed-point rule. To requantize real values, convert through float32.
    """

    result: Element
    ties_to_even: bool = False
    """How quantizing a float rounds: ONNX to even, LiteRT and Arm NN away from zero."""

    def infer(self, x: TensorType) -> TensorType:
        require(
            is_real(x.element) and is_real(self.result),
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
