"""Sums of products with a bias: convolution and the dense layer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.types import is_float
from ulna.ops.elementwise import UNBOUNDED, Bounds, clamp
from ulna.ops.rounding import Rounding, rescale
from ulna.ops.windows import Window
from ulna.records import Array


@dataclass(frozen=True, kw_only=True)
class Linear(Operator):
    """Takes an input, weights whose first axis is the output channel, and optionally a bias for each channel.

    Floats are summed in at least float32. Integers are summed exactly, less their zero points, with a bias
    whose scale is taken to be input scale * weight scale; a quantized result is then rescaled by `rounding`.
    """

    result: Element | None = None
    """The output's type, if it is not the input's."""
    rounding: Rounding = Rounding.TWICE
    bounds: Bounds = UNBOUNDED
    """A `Clamp` of the output."""

    def ratios(self, x: Element, weights: Element) -> Array:
        """For each output channel, or once for all, the float64 factor from sums to output steps."""
        return x.scale * weights.scales(1).astype(np.float64) / (self.result or x).scale

    def result_element(self, x: TensorType, weights: TensorType, bias: TensorType | None) -> Element:
        result = self.result or x.element
        if is_float(x.dtype):
            operands = (weights, result, bias or result)
            require(all(is_float(t.dtype) for t in operands), "a float input needs float weights, bias and output")
        else:
            narrow = all(t.dtype.kind in "iu" and t.dtype.itemsize <= 2 for t in (x, weights))
            require(narrow, f"cannot multiply {x.dtype} by {weights.dtype} weights")
            require(not bias or bias.dtype in (np.int32, np.int64), "a quantized bias must be int32 or int64")
            require(result.quantization or result.dtype in (np.int32, np.int64), "the output has no quantization")
            axes = [t.quantization.axis if t.quantization else None for t in (x, result, weights)]
            require(axes in ([None] * 3, [None, None, 0]), "only weights may have a scale for each output channel")
        require(
            not bias or assume_equal(bias.shape, weights.shape[:1]),
            f"a bias of {bias} does not fit {weights.shape[0]} output channels",
        )
        return result

    def operands(self, x: Tensor, weights: Tensor) -> tuple[Array, Array]:
        """Floats for BLAS to sum. Integers stay far below 2**53, so float64 sums them exactly."""
        if is_float(x.array.dtype):
            return x.real(), weights.real()
        return x.centered().astype(np.float64), weights.centered().astype(np.float64)

    def finish(self, sums: Array, x: Tensor, weights: Tensor, bias: Tensor | None) -> Array:
        result = self.result or x.element
        if is_float(result.dtype):
            return clamp(result.encode(sums + bias.real() if bias else sums), result, self.bounds)
        sums = sums.astype(np.int64) + (bias.array if bias else 0)
        if result.quantization:
            steps = rescale(sums, self.ratios(x.element, weights.element), self.rounding)
            return clamp(result.saturate(steps + result.zero_point), result, self.bounds)
        return clamp(sums.astype(result.dtype), result, self.bounds)


@dataclass(frozen=True)
class Convolution(Linear):
    """[batch, *space, channels] by weights [outputs, *window.size, channels / groups]. Padding is real zero.

    A depthwise convolution is one with as many groups as input channels.
    """

    window: Window
    groups: int = 1

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType | None = None) -> TensorType:
        require(x.rank == weights.rank == len(self.window.size) + 2, f"cannot convolve {x} with {weights}")
        outputs, *size, depth = weights.static_shape
        require(tuple(size) == self.window.size, f"the weights {weights} are not of size {self.window.size}")
        require(
            min(self.groups, outputs, depth) > 0
            and outputs % self.groups == 0
            and assume_equal(x.shape[-1], depth * self.groups),
            f"the weights {weights} in {self.groups} group(s) do not fit an input of {x}",
        )
        space = self.window.output_space(x.shape[1:-1])
        return self.result_element(x, weights, bias).of_shape((x.shape[0], *space, outputs))

    def evaluate(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Array:
        image, kernel = self.operands(x, weights)
        outputs, depth = kernel.shape[0], kernel.shape[-1]
        shape = (len(image), *map(int, self.window.output_space(image.shape[1:-1])))
        sums = np.zeros((*shape, self.groups, outputs // self.groups), np.result_type(image, kernel))
        for tap, patch in self.window.taps(image, 0):
            grouped = np.moveaxis(kernel, 0, -2)[tap].reshape(self.groups, -1, depth)
            if depth == 1:
                sums += patch[..., None] * grouped[..., 0]
            else:
                rows = patch.reshape(-1, self.groups, depth).swapaxes(0, 1)
                sums += (rows @ grouped.swapaxes(1, 2)).swapaxes(0, 1).reshape(sums.shape)
        return self.finish(sums.reshape(*shape, outputs), x, weights, bias)


@dataclass(frozen=True)
class Dense(Linear):
    """[..., depth] by weights [outputs, depth]."""

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType | None = None) -> TensorType:
        require(
            x.rank >= 1 and weights.rank == 2 and assume_equal(x.shape[-1], weights.shape[1]),
            f"the weights {weights} do not fit an input of {x}",
        )
        return self.result_element(x, weights, bias).of_shape((*x.shape[:-1], weights.shape[0]))

    def evaluate(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Array:
        rows, matrix = self.operands(x, weights)
        return self.finish(rows @ matrix.T, x, weights, bias)
