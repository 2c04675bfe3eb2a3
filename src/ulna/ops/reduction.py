"""Operators that collapse axes."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.types import is_float
from ulna.ops.elementwise import require_one_scale
from ulna.ops.rounding import fixed_point, multiply_twice_rounded
from ulna.records import Array, Choice


class Reduction(Choice):
    MEAN = enum.auto()


def mean_fixed_point(ratio: float, count: int) -> tuple[int, int]:
    """`fixed_point(ratio / count)` with the precision that LiteRT's quantized mean gives it."""
    multiplier, exponent = map(int, fixed_point(ratio))
    places = min(max(count, 1).bit_length() - 1, 32, 31 + exponent)
    return (multiplier << places) // max(count, 1), exponent - places


@dataclass(frozen=True)
class Reduce(Operator):
    """Reduced axes stay, with an extent of 1."""

    kind: Reduction
    axes: tuple[int, ...]
    """In increasing order."""
    result: Element | None = None
    """The output's quantization, if it is not the input's."""

    def infer(self, x: TensorType) -> TensorType:
        result = self.result or x.element
        require(list(self.axes) == [a for a in range(x.rank) if a in self.axes], f"{x} has no axes {self.axes}")
        require(
            result.dtype == x.dtype and bool(result.quantization) == bool(x.quantization),
            f"cannot give {result}",
        )
        require(is_float(x.dtype) or x.quantization, f"cannot reduce {x}")
        require_one_scale(x, result)
        return result.of_shape(1 if axis in self.axes else extent for axis, extent in enumerate(x.shape))

    def evaluate(self, x: Tensor) -> Array:
        result, count = self.result or x.element, math.prod(x.shape[axis] for axis in self.axes)
        if not result.quantization:
            return result.encode(x.real().sum(self.axes, np.float64, keepdims=True) / count)
        sums = x.centered().sum(self.axes, keepdims=True)
        steps = multiply_twice_rounded(sums, *mean_fixed_point(x.element.scale / result.scale, count))
        return result.saturate(steps + result.zero_point)
