"""Changing the type of stored values, and taking complex ones apart."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.types import DType, code_range, is_float, round_half_away
from ulna.records import Array, Choice


def saturated(values: Array, dtype: DType) -> Array:
    """The integers of a type that are nearest to the values, once truncated. NaN becomes the largest."""
    low, high = code_range(dtype)
    if values.dtype.kind in "iu":
        own_low, own_high = code_range(values.dtype)
        return np.clip(values, max(low, own_low), min(high, own_high)).astype(dtype)
    values = values.astype(np.float64)
    inside = np.where(values < high, np.maximum(values, low), 0).astype(dtype)
    return np.where(values < high, inside, dtype.type(high))


@dataclass(frozen=True)
class Cast(Operator):
    """Converts stored values, whatever scale and zero point either side has. See `Convert` for real numbers.

    Anything but zero is true. On the way to an integer type a float truncates and saturates, NaN becomes
    the largest value, and another integer wraps.
    """

    result: Element
    rounds: bool = False
    """Whether a float goes to the nearest integer, ties away from zero, as Arm NN's do to a quantized type."""
    saturates: bool = False
    """Whether an integer beyond the result's range becomes its limit too, as in Arm NN."""

    def infer(self, x: TensorType) -> TensorType:
        require(
            all(is_float(dtype) or dtype.kind in "iubc" for dtype in (x.dtype, self.result.dtype)),
            f"cannot cast {x.dtype} to {self.result.dtype}",
        )
        return self.result.of_shape(x.shape)

    def evaluate(self, x: Tensor) -> Array:
        values, dtype = Element(x.array.dtype).decode(x.array), self.result.dtype
        if values.dtype.kind == "c" and dtype.kind not in "cb":
            values = values.real
        if dtype.kind in "iu" and is_float(values.dtype):
            values = saturated(round_half_away(values) if self.rounds else values, dtype)
        elif dtype.kind in "iu" and values.dtype.kind in "iu" and self.saturates:
            values = saturated(values, dtype)
        return values.astype(dtype)


class Component(Choice):
    REAL = enum.auto()
    IMAGINARY = enum.auto()
    MAGNITUDE = enum.auto()


@dataclass(frozen=True)
class ComplexPart(Operator):
    """One real number for each complex one."""

    component: Component

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind == "c", f"{x} is not complex")
        return Element(np.finfo(x.dtype).dtype).of_shape(x.shape)

    def evaluate(self, x: Tensor) -> Array:
        if self.component is Component.MAGNITUDE:
            return np.abs(x.array)
        return x.array.real if self.component is Component.REAL else x.array.imag
