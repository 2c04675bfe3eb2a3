"""Operators that rearrange stored values without changing them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Quantization, Shape, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least, assume_equal, product
from ulna.ops.elementwise import require_one_scale
from ulna.ops.windows import Padding
from ulna.records import Array


def with_channel_axis(element: Element, axis: int) -> Element:
    """The same per-axis quantization, on another axis."""
    assert element.quantization
    return Element(element.dtype, Quantization(element.quantization.scales, element.quantization.zero_points, axis))


def resolve_shape(shape: Shape, x: TensorType) -> Shape:
    """A target shape for x, with its one -1, if any, worked out."""
    if -1 not in shape:
        return shape
    known = product([extent for extent in shape if extent != -1])
    require(shape.count(-1) == 1 and known != 0, f"cannot reshape {x} to {list(shape)}")
    return tuple(x.size // known if extent == -1 else extent for extent in shape)


@dataclass(frozen=True)
class Reshape(Operator):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(assume_equal(product(self.shape), x.size), f"cannot reshape {x} to {list(self.shape)}")
        if not x.quantization or (axis := x.quantization.axis) is None:
            return x.with_shape(self.shape)
        tails = [(extent, product(self.shape[index + 1 :])) for index, extent in enumerate(self.shape)]
        tail = x.shape[axis], product(x.shape[axis + 1 :])
        require(tail in tails, "cannot reshape an axis that has a scale for each index")
        return with_channel_axis(x.element, tails.index(tail)).of_shape(self.shape)

    def evaluate(self, x: Tensor) -> Array:
        return x.array.reshape(tuple(map(int, self.shape)))


@dataclass(frozen=True)
class Transpose(Operator):
    """Output axis i is input axis `order[i]`."""

    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.order) == list(range(x.rank)), f"{list(self.order)} does not permute the axes of {x}")
        axis = x.quantization.axis if x.quantization else None
        element = x.element if axis is None else with_channel_axis(x.element, self.order.index(axis))
        return element.of_shape(x.shape[index] for index in self.order)

    def evaluate(self, x: Tensor) -> Array:
        return x.array.transpose(self.order)


@dataclass(frozen=True)
class Reinterpret(Operator):
    """The same stored values under another quantization, or none."""

    quantization: Quantization | None

    def infer(self, x: TensorType) -> TensorType:
        return Element(x.dtype, self.quantization).of_shape(x.shape)

    def evaluate(self, x: Tensor) -> Array:
        return x.array


@dataclass(frozen=True)
class Pad(Operator):
    padding: Padding
    value: float = 0
    """A real number, so that by default a quantized tensor is padded with its zero point."""

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.padding) == x.rank, f"{x} needs {x.rank} pairs of padding, not {len(self.padding)}")
        require(all(assume_at_least(n, 0) for pair in self.padding for n in pair), "padding must not be negative")
        require_one_scale(x)
        return x.with_shape(before + n + after for n, (before, after) in zip(x.shape, self.padding, strict=True))

    def evaluate(self, x: Tensor) -> Array:
        padded = np.full(self.infer(x.type).static_shape, x.element.encode(self.value))
        padded[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, self.padding, strict=True))] = x.array
        return padded
