"""Sums of products: convolutions, the dense layer and the matrix product."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ulna.graph import Element, Operator, Shape, Tensor, TensorType, Value, require
from ulna.graph.dimensions import assume_at_least, assume_equal, broadcast, maximum
from ulna.graph.rewrite import apply
from ulna.graph.types import is_float
from ulna.ops.dynamic_range import DynamicRange
from ulna.ops.elementwise import UNBOUNDED, Bounds, clamp, is_real
from ulna.ops.movement import Reshape, Transpose
from ulna.ops.rounding import Rounding, rescale
from ulna.ops.windows import Window
from ulna.records import Array

LONGEST_FLOAT32_SUM = 2**15
"""More products than this, added one after another in float32, lose too many digits."""


@dataclass(frozen=True, kw_only=True)
class SumOfProducts(Operator):
    """Takes an input and weights; then, all optional, a bias, the input's zero point and the weights' zero point.

    The last axis of the output is its channel, and the bias has one element for each.

    Floats are summed in at least float32, and quantized weights stand for their real values. Integers are
    summed exactly, less their zero points, with a bias whose scale is taken to be input scale * weight scale.
    A quantized result is then rescaled by `rounding`, and a plain one wraps.

    A zero point is an input only for 8-bit codes that have no quantization in their type. It broadcasts to
    its operand, and is the same along the axes that are summed over or slid along.
    """

    result: Element | None = None
    """The output's type, if it is not the input's."""
    rounding: Rounding = Rounding.TWICE
    bounds: Bounds = UNBOUNDED
    """A `Clamp` of the output."""
    dynamic_range: DynamicRange | None = None
    """If set, the float input is quantized as the layer runs, so that it meets its 8-bit weights as integers."""

    def output_shape(self, x: TensorType, weights: TensorType) -> Shape:
        raise NotImplementedError

    def channel_axis(self, weights_rank: int) -> int:
        """The axis of the weights that becomes the output's channel."""
        raise NotImplementedError

    def summed_axes(self, x_rank: int, weights_rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """For the input and for the weights, the axes along which the quantization must not change."""
        raise NotImplementedError

    def sums(self, x: Array, weights: Array) -> Array:
        raise NotImplementedError

    def ratios(self, x: Element, weights: Element) -> Array:
        """For each output channel, or once for all, the float64 factor from sums to output steps."""
        scales = channel_scales(weights)
        if self.rounding is not Rounding.FLOAT32_EVEN:  # That rule rounds the ratio's own steps to float32 too.
            scales = scales.astype(np.float64)
        return (x.scale * scales / (self.result or x).scale).astype(np.float64)

    def infer(
        self,
        x: TensorType,
        weights: TensorType,
        bias: TensorType | None = None,
        x_zero_point: TensorType | None = None,
        weights_zero_point: TensorType | None = None,
    ) -> TensorType:
        shape, result = self.output_shape(x, weights), self.result or x.element
        self._check_types(x, weights, bias, result)
        require(not bias or assume_equal(bias.shape, shape[-1:]), f"a bias of {bias} does not fit {shape[-1]} channels")
        zero_points = (x_zero_point, weights_zero_point)
        for codes, zero_point, axes in zip(
            (x, weights), zero_points, self.summed_axes(x.rank, weights.rank), strict=True
        ):
            if zero_point:
                require(not is_float(x.dtype), "a float input takes no zero points")
                _check_zero_point(codes, zero_point, axes)
        return result.of_shape(shape)

    def _check_types(self, x: TensorType, weights: TensorType, bias: TensorType | None, result: Element) -> None:
        axes = [t.quantization.axis if t.quantization else None for t in (x, result, weights)]
        require(
            axes in ([None] * 3, [None, None, self.channel_axis(weights.rank)]),
            "only the weights may have several scales, one for each output channel",
        )
        require(
            not self.dynamic_range or (x.dtype == np.float32 and weights.quantization and weights.dtype.itemsize == 1),
            "dynamic-range quantization needs a float32 input and quantized 8-bit weights",
        )
        if is_float(x.dtype):
            require(is_real(weights.element), f"cannot multiply {x.dtype} by {weights.dtype}")
            require(
                all(is_float(t.dtype) for t in (result, bias or result)), "a float input needs float bias and output"
            )
        elif all(t.dtype.kind in "iu" and t.dtype.itemsize <= 2 for t in (x, weights)):
            require(not bias or bias.dtype in (np.int32, np.int64), "a quantized bias must be int32 or int64")
            require(result.quantization or result.dtype in (np.int32, np.int64), "the output has no quantization")
        else:
            require(
                x.dtype.kind in "iu"
                and {x.element, weights.element, (bias or x).element, result} == {Element(x.dtype)},
                f"cannot multiply {x.element} by {weights.element} into {result}",
            )

    def evaluate(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        x_zero_point: Tensor | None = None,
        weights_zero_point: Tensor | None = None,
    ) -> Array:
        result = self.result or x.element
        if is_float(result.dtype):
            sums = self._real_sums(x, weights)
            return clamp(result.encode(sums + bias.real() if bias else sums), result, self.bounds)
        sums = self.sums(_centered(x, x_zero_point), _centered(weights, weights_zero_point)).astype(np.int64)
        sums = sums + bias.array.astype(np.int64) if bias else sums
        if result.quantization:
            steps = rescale(sums, self.ratios(x.element, weights.element), self.rounding)
            return clamp(result.saturate(steps + result.zero_point), result, self.bounds)
        return clamp(sums.astype(result.dtype), result, self.bounds)

    def _real_sums(self, x: Tensor, weights: Tensor) -> Array:
        if not self.dynamic_range:
            summed = self.summed_axes(x.array.ndim, weights.array.ndim)[1]
            is_long = math.prod(weights.shape[axis] for axis in summed) > LONGEST_FLOAT32_SUM
            return self.sums(x.real().astype(np.float64) if is_long else x.real(), weights.real())
        steps, scales = self.dynamic_range.quantize(x.array, self.summed_axes(x.array.ndim, weights.array.ndim)[0])
        sums = self.sums(steps.astype(np.float64), _centered(weights, None))
        return sums.astype(np.float32) * (scales * channel_scales(weights.element))


def channel_scales(weights: Element) -> Array:
    """The float32 scale of each output channel, or one for all."""
    return np.array(weights.quantization.scales if weights.quantization else [1], np.float32)


def _check_zero_point(codes: TensorType, zero_point: TensorType, summed_axes: tuple[int, ...]) -> None:
    require(
        codes.dtype in (np.int8, np.uint8) and codes.element == zero_point.element == Element(codes.dtype),
        f"{codes.element} cannot take a zero point of {zero_point.element}",
    )
    varying = [(axis, n) for axis, n in enumerate(zero_point.shape, codes.rank - zero_point.rank) if n != 1]
    require(
        zero_point.rank <= codes.rank
        and all(axis not in summed_axes and assume_equal(n, codes.shape[axis]) for axis, n in varying),
        f"a zero point of {zero_point} does not fit {codes}",
    )


def _centered(codes: Tensor, zero_point: Tensor | None) -> Array:
    """Sums of 16-bit products stay far below 2**53, so BLAS computes them exactly in float64."""
    steps = codes.centered() - zero_point.array if zero_point else codes.centered()
    return steps.astype(np.float64) if codes.array.dtype.itemsize <= 2 else steps


@dataclass(frozen=True, kw_only=True)
class Linear(SumOfProducts):
    """A layer whose weights have the output channel as their first axis."""

    def channel_axis(self, weights_rank: int) -> int:
        return 0

    def summed_axes(self, x_rank: int, weights_rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(range(1, x_rank)), tuple(range(1, weights_rank))


@dataclass(frozen=True)
class Dense(Linear):
    """[..., depth] by weights [outputs, depth]."""

    def output_shape(self, x: TensorType, weights: TensorType) -> Shape:
        require(
            x.rank >= 1 and weights.rank == 2 and assume_equal(x.shape[-1], weights.shape[1]),
            f"the weights {weights} do not fit an input of {x}",
        )
        return (*x.shape[:-1], weights.shape[0])

    def summed_axes(self, x_rank: int, weights_rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (x_rank - 1,), (1,)

    def sums(self, x: Array, weights: Array) -> Array:
        return x @ weights.T


@dataclass(frozen=True)
class Convolution(Linear):
    """[batch, *space, channels] by weights [outputs, *window.size, channels / groups]. Padding is real zero.

    A depthwise convolution is one with as many groups as input channels.
    """

    window: Window
    groups: int = 1

    def output_shape(self, x: TensorType, weights: TensorType) -> Shape:
        _check_kernel(x, weights, self.window, self.groups)
        return (x.shape[0], *self.window.output_space(x.shape[1:-1]), weights.shape[0])

    def sums(self, x: Array, weights: Array) -> Array:
        space = map(int, self.window.output_space(x.shape[1:-1]))
        sums = np.zeros((len(x), *space, len(weights)), np.result_type(x, weights))
        for tap, patch in self.window.taps(x, 0):
            sums += _mix_channels(patch, np.moveaxis(weights, 0, -2)[tap], self.groups)
        return sums


@dataclass(frozen=True)
class TransposedConvolution(Linear):
    """Each pixel of [batch, *space, channels] adds to a window of the output.

    The weights are [outputs, *window.size, channels / groups]. Along each axis, input i and tap k meet at
    output i * stride + k * dilation - padding before: the window's padding is cut from the output.
    """

    window: Window
    groups: int = 1
    output_padding: Shape = ()
    """Elements added back at the end of each spatial axis. None by default."""

    def resized(self, space: Shape, output_space: Shape) -> TransposedConvolution:
        """With whatever it takes at the end of each axis to make `output_space` from an input of `space`."""
        require(
            len(output_space) == len(self.window.size), f"the output must have {len(self.window.size)} spatial axes"
        )
        befores = [before for before, _ in self.window.padding]
        ends = zip(self.window.covered_space(space), befores, output_space, strict=True)
        excess = [covered - before - wanted for covered, before, wanted in ends]
        afters = [maximum(n, 0) for n in excess]
        window = replace(self.window, padding=tuple(zip(befores, afters, strict=True)))
        return replace(self, window=window, output_padding=tuple(a - n for a, n in zip(afters, excess, strict=True)))

    def output_space(self, space: Shape) -> Shape:
        extra = self.output_padding or (0,) * len(space)
        require(
            len(extra) == len(space) and all(assume_at_least(n, 0) for n in extra),
            f"an output padding of {list(extra)} does not fit {len(space)} spatial axes",
        )
        axes = zip(self.window.covered_space(space), self.window.padding, extra, strict=True)
        return tuple(covered - before - after + n for covered, (before, after), n in axes)

    def output_shape(self, x: TensorType, weights: TensorType) -> Shape:
        _check_kernel(x, weights, self.window, self.groups)
        require(all(assume_at_least(n, 1) for n in x.shape[1:-1]), f"cannot spread the empty image {x}")
        return (x.shape[0], *self.output_space(x.shape[1:-1]), weights.shape[0])

    def sums(self, x: Array, weights: Array) -> Array:
        window, space = self.window, x.shape[1:-1]
        kept = [
            slice(int(before), int(before + n))
            for (before, _), n in zip(window.padding, self.output_space(space), strict=True)
        ]
        canvas = [max(int(n), part.stop) for n, part in zip(window.covered_space(space), kept, strict=True)]
        sums = np.zeros((len(x), *canvas, len(weights)), np.result_type(x, weights))
        for tap, positions in window.positions(space):
            sums[:, *positions] += _mix_channels(x, np.moveaxis(weights, 0, -2)[tap], self.groups)
        return sums[:, *kept]


def _check_kernel(x: TensorType, weights: TensorType, window: Window, groups: int) -> None:
    require(x.rank == weights.rank == len(window.size) + 2, f"cannot convolve {x} with {weights}")
    outputs, *size, depth = weights.static_shape
    require(tuple(size) == window.size, f"the weights {weights} are not of size {window.size}")
    require(
        min(groups, outputs, depth) > 0 and outputs % groups == 0 and assume_equal(x.shape[-1], depth * groups),
        f"the weights {weights} in {groups} group(s) do not fit an input of {x}",
    )


def _mix_channels(pixels: Array, weights: Array, groups: int) -> Array:
    """[..., channels] by one tap of a kernel, [outputs, channels / groups]."""
    (outputs, depth), leading = weights.shape, pixels.shape[:-1]
    grouped = weights.reshape(groups, -1, depth)
    if depth == 1:
        return (pixels[..., None] * grouped[..., 0]).reshape(*leading, outputs)
    rows = pixels.reshape(math.prod(leading), groups, depth).swapaxes(0, 1)
    return (rows @ grouped.swapaxes(1, 2)).swapaxes(0, 1).reshape(*leading, outputs)


@dataclass(frozen=True)
class MatMul(SumOfProducts):
    """[..., rows, depth] by [..., depth, columns]. The leading axes broadcast. See also `matmul`."""

    def output_shape(self, x: TensorType, weights: TensorType) -> Shape:
        require(
            min(x.rank, weights.rank) >= 2 and assume_equal(x.shape[-1], weights.shape[-2]),
            f"cannot multiply the matrices {x} and {weights}",
        )
        return (*broadcast(x.shape[:-2], weights.shape[:-2]), x.shape[-2], weights.shape[-1])

    def channel_axis(self, weights_rank: int) -> int:
        return weights_rank - 1

    def summed_axes(self, x_rank: int, weights_rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (x_rank - 1,), (weights_rank - 2,)

    def sums(self, x: Array, weights: Array) -> Array:
        return x @ weights


def transpose_matrices(x: Value) -> Value:
    """x with its last two axes exchanged."""
    require(x.rank >= 2, f"{x.type} is not a matrix")
    return apply(Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2)), x)


def matmul(
    left: Value,
    right: Value,
    operator: MatMul | None = None,
    left_zero_point: Value | None = None,
    right_zero_point: Value | None = None,
) -> Value:
    """NumPy's `matmul`, vectors included. A constant matrix on the right makes a `Dense`, into which passes fold."""
    operator = operator or MatMul()
    require(left.rank and right.rank, f"cannot multiply the matrices {left.type} and {right.type}")
    if right.rank == 1:
        product = matmul(left, apply(Reshape((*right.shape, 1)), right), operator, left_zero_point, right_zero_point)
        return apply(Reshape(product.shape[:-1]), product)
    if left.rank == 1:
        product = matmul(apply(Reshape((1, *left.shape)), left), right, operator, left_zero_point, right_zero_point)
        return apply(Reshape((*product.shape[:-2], product.shape[-1])), product)
    layer: SumOfProducts = operator
    if right.data is not None and right.rank == 2 and not right_zero_point:
        require(assume_equal(left.shape[-1], right.shape[0]), f"cannot multiply {left.type} by {right.type}")
        layer = Dense(
            result=operator.result,
            rounding=operator.rounding,
            bounds=operator.bounds,
            dynamic_range=operator.dynamic_range,
        )
        right = transpose_matrices(right)
    zero_points = (None, left_zero_point, right_zero_point) if left_zero_point or right_zero_point else ()
    return apply(layer, left, right, *zero_points)
