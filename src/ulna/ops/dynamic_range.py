"""Quantizing floats at run time, with a scale that is taken from their own range."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.types import round_half_away
from ulna.records import Array, Choice


class DynamicRange(Choice):
    """How a layer with 8-bit weights turns each row or image of its float input into int8."""

    SYMMETRIC = enum.auto()
    """The largest magnitude becomes 127."""
    ASYMMETRIC = enum.auto()
    """The range, widened to hold zero, is spread over all 256 codes."""

    def quantize(self, x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
        """Whole steps from the zero point, and a float32 scale for each slice along the axes. LiteRT's arithmetic."""
        low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
        if self is DynamicRange.SYMMETRIC:
            reach = np.where(low == high, np.float32(127), np.maximum(-low, high))
            return np.clip(round_half_away(x * (127 / reach)), -127, 127), reach / 127
        low, high = low.astype(np.float64), high.astype(np.float64)
        scale = np.where(low == high, 1, (high - low) / 255)
        below, above = -low / scale, high / scale
        zero_point = round_half_away(np.where(128 + below < 127 + above, below - 128, 127 - above))
        zero_point, scale = zero_point.astype(np.float32), scale.astype(np.float32)
        return np.clip(round_half_away(zero_point + x * (1 / scale)), -128, 127) - zero_point, scale


@dataclass(frozen=True)
class DynamicQuantize(Operator):
    """float32 as plain uint8 codes, then the scale and zero point that they stand under, both of rank 0.

    The whole tensor's range, widened to hold zero, is spread over the codes. Ties round to even.
    """

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        require(x.dtype == np.float32, f"cannot quantize {x} dynamically")
        code = Element(np.dtype(np.uint8))
        return code.of_shape(x.shape), x.with_shape(()), code.of_shape(())

    def evaluate(self, x: Tensor) -> tuple[Array, ...]:
        low, high = x.array.min(initial=0), x.array.max(initial=0)
        scale = np.asarray(1 if low == high else (high - low) / 255, np.float32)
        zero_point = np.clip(np.rint(-low / scale), 0, 255)
        codes = np.clip(np.rint(x.array / scale) + zero_point, 0, 255)
        return np.nan_to_num(codes).astype(np.uint8), scale, np.nan_to_num(zero_point).astype(np.uint8)
