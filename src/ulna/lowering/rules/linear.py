"""Convolutions, dense layers and matrix products.

Constant weights go to the `Convolution` and `Depthwise` primitives. The usual layers end there; the others
leave raw sums, which a map finishes. What those primitives cannot take is a `MatrixProduct` or a `Reduce`.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from ulna.graph import Element, Node, Value
from ulna.graph.dimensions import bounds, product
from ulna.graph.types import DType, code_range, is_float
from ulna.lowering import primitives, quantized
from ulna.lowering.context import Context, lowers
from ulna.lowering.convolving import Filter, is_mostly_padding, merges_phases, tap_by_tap, transposed_at_once
from ulna.lowering.expression import Expression, literal, load, result
from ulna.lowering.matrix_product import MatrixProduct
from ulna.lowering.quantized import Requantization
from ulna.lowering.rules.dynamic_range import Quantized, quantize_slices
from ulna.lowering.rules.elementwise import clamped
from ulna.lowering.sliding import Slide, leaves_gaps, slides, split_axis
from ulna.lowering.views import View
from ulna.ops.elementwise import stored_bounds
from ulna.ops.linear import (
    LONGEST_FLOAT32_SUM,
    Convolution,
    Dense,
    MatMul,
    SumOfProducts,
    TransposedConvolution,
    channel_scales,
)
from ulna.records import Array

_FLOAT32, _INT32, _INT64 = map(np.dtype, (np.float32, np.int32, np.int64))
_MOST_PIECES = 64
_MOST_ROWS_TRANSPOSED = 12


@lowers(Convolution, TransposedConvolution, Dense, MatMul)
def lower_sum_of_products(context: Context, node: Node, operator: SumOfProducts) -> View:
    x, weights, bias, x_zero_point, weights_zero_point = (*node.inputs, None, None, None)[:5]
    assert x and weights
    codes = Quantized(context.view(x), None, context.view(x_zero_point) if x_zero_point else None)
    if operator.dynamic_range:
        kept = x.rank - len(operator.summed_axes(x.rank, weights.rank)[0])
        codes = quantize_slices(context, codes.codes, kept, operator.dynamic_range)
    layer = _Layer(context, operator, x, codes, weights, weights_zero_point, bias, node.output)
    if (kernel := layer.constant_kernel()) is None or not (pieces := layer.safe_pieces(kernel)):
        return layer.finish(layer.general_sums())
    if len(pieces) == 1 and layer.is_usual:
        return layer.contract_and_finish(kernel)
    return layer.finish(layer.contracted_sums(kernel, pieces))


@dataclass(frozen=True)
class _Layer:
    context: Context
    operator: SumOfProducts
    x: Value
    input: Quantized
    """What meets the weights: x itself, or its codes in a dynamic-range layer."""
    weights: Value
    weights_zero_point: Value | None
    bias: Value | None
    output: Value

    @property
    def window_rank(self) -> int:
        return len(self.operator.window.size) if isinstance(self.operator, Convolution | TransposedConvolution) else 0

    @property
    def groups(self) -> int:
        return self.operator.groups if isinstance(self.operator, Convolution | TransposedConvolution) else 1

    @property
    def sums_floats(self) -> bool:
        return is_float(self.input.codes.dtype)

    @property
    def float_type(self) -> DType:
        return np.dtype(np.float64) if np.float64 in (self.x.dtype, self.weights.dtype) else _FLOAT32

    @property
    def is_usual(self) -> bool:
        """Whether a contraction's own bias and requantization make the output."""
        if is_mostly_padding(self.operator, self.x.shape, self.output.shape):
            return False
        if leaves_gaps(self.operator) or (self.bias and (self.bias.data is None or self.bias.dtype.itemsize > 4)):
            return False
        eight_bits = self.x.dtype.itemsize == self.output.dtype.itemsize == 1
        return self.sums_floats or (eight_bits and not self.input.zero_point)

    @property
    def input_reach(self) -> int:
        """The most steps between an input code and its zero point."""
        return _reach(self.input.codes.dtype, None if self.input.zero_point else self.x.element.zero_points(8))

    @property
    def largest_sum(self) -> float:
        """A bound on the magnitude of integer sums that the types and shapes alone give."""
        axes = self.operator.summed_axes(self.x.rank, self.weights.rank)[1]
        terms = bounds(product([self.weights.shape[axis] for axis in axes]))[1]
        zero_points = None if self.weights_zero_point else self.weights.element.zero_points(8)
        return terms * self.input_reach * _reach(self.weights.dtype, zero_points)

    def constant_kernel(self) -> Array | None:
        """The weights as a contraction takes them, with the output channel first. None if it cannot."""
        weights, dtype = self.weights, self.input.codes.dtype
        if weights.data is None or not weights.data.size or self.weights_zero_point:
            return None
        if self.window_rank > 2 and not self._unfolds(weights.data):
            return None
        is_matrix_product = isinstance(self.operator, MatMul)
        if is_matrix_product and math.prod(weights.data.shape[:-2]) != 1:
            return None
        if self.sums_floats and self.float_type == _FLOAT32:
            kernel = weights.tensor.real()
        elif weights.dtype.itemsize == 1 and (
            dtype.itemsize == 1 or (dtype == np.int16 and not self.x.element.zero_point)
        ):
            zero_points = weights.element.zero_points(weights.rank).astype(np.int16)
            is_centered = weights.dtype == np.int8 and not (self.window_rank or zero_points.any())
            kernel = weights.data if is_centered else weights.data - zero_points  # A large matrix is not copied.
        else:
            return None
        return kernel.reshape(kernel.shape[-2:]).T if is_matrix_product else kernel

    def _unfolds(self, kernel: Array) -> bool:
        """Whether a layer of over two spatial axes can be one of two. A depthwise one would lose its vectors."""
        if isinstance(self.operator, TransposedConvolution):
            return merges_phases(self.operator, len(kernel))
        return kernel.shape[-1] > 1 or self.groups == 1

    def safe_pieces(self, kernel: Array) -> list[slice]:
        """Stretches of the depth whose sums neither overflow int32 nor lose their digits in float32.

        None at all if the depth cannot be so split.
        """
        depth = kernel.shape[-1]
        if self.sums_floats:
            count = -(-kernel[0].size // LONGEST_FLOAT32_SUM)
            fits = count <= (min(depth, _MOST_PIECES) if self.groups == 1 else 1)
            return [slice(depth * n // count, depth * (n + 1) // count) for n in range(count)] if fits else []
        if self.largest_sum < 2**31:
            return [slice(0, depth)]
        magnitudes = np.abs(kernel, dtype=np.int16).reshape(len(kernel), -1, depth).sum(1)
        for count in range(1, min(depth, _MOST_PIECES) + 1 if self.groups == 1 else 2):
            starts = [depth * piece // count for piece in range(count)]
            if np.add.reduceat(magnitudes, starts, axis=1).max() * self.input_reach < 2**31:
                return [slice(*ends) for ends in itertools.pairwise([*starts, depth])]
        return []

    def contract_and_finish(self, kernel: Array) -> View:
        element, shape, requantization = self.output.element, self.output.shape, None
        if self.sums_floats:
            expression = clamped(result(np.float32).cast(element.dtype), element, self.operator.bounds, shape)
        else:
            ratios = np.broadcast_to(self.operator.ratios(self.x.element, self.weights.element), len(kernel))
            low, high = (int(code) - element.zero_point for code in stored_bounds(element, self.operator.bounds))
            requantization = Requantization(ratios, self.operator.rounding, low, high)
            expression = (requantization.result + element.zero_point).cast(element.dtype)
        bias = self.bias.data if self.bias else None
        return self._contract(self.input.codes, self.x.element.zero_point, kernel, expression, bias, requantization)

    def contracted_sums(self, kernel: Array, pieces: list[slice]) -> Expression:
        image, zero_point, shape = self.input.codes, self.input.zero_point, self.output.shape
        operator = self.operator
        is_padded = isinstance(operator, Convolution) and operator.window.is_padded
        if zero_point and (is_padded or isinstance(operator, TransposedConvolution)):
            # Outputs near the border meet only some of the weights, so their total cannot make up for the zero point.
            image, zero_point = self._centered(image, self.x, zero_point, np.dtype(np.int16)), None
        summed = _FLOAT32 if self.sums_floats else _INT32
        dtype = summed if self.sums_floats or (len(pieces) == 1 and self.x.dtype.itemsize != 2) else _INT64
        terms = []
        for piece in pieces:
            part = image.slice(image.rank - 1, piece.start, (piece.stop - piece.start) * self.groups)
            terms.append(self._bare_sums(part, kernel[..., piece], result(summed)).cast(dtype))
        if zero_point:
            totals = quantized.constant(-kernel.reshape(len(kernel), -1).sum(1), dtype, shape)
            terms.append(load(zero_point.broadcast(shape)).cast(dtype) * totals)
        return reduce(add, terms)

    def _bare_sums(self, x: View, kernel: Array, sums: Expression) -> Expression:
        operator, zero_point, shape = self.operator, self.x.element.zero_point, self.output.shape
        if not is_mostly_padding(operator, self.x.shape, shape):
            return load(self._contract(x, zero_point, kernel, sums))
        assert isinstance(operator, Convolution)
        x = self._centered(x, self.x, None, _FLOAT32) if self.sums_floats else x
        return tap_by_tap(self.context, self._filter(zero_point, kernel, sums), operator.window, x, shape)

    def _contract(
        self,
        x: View,
        zero_point: int,
        kernel: Array,
        expression: Expression,
        bias: Array | None = None,
        requantization: Requantization | None = None,
    ) -> View:
        context, operator, shape = self.context, self.operator, self.output.shape
        weights = self._filter(zero_point, kernel, expression, bias, requantization)
        if self.sums_floats:
            x = self._centered(x, self.x, None, _FLOAT32)
        if merges_phases(operator, len(kernel)):
            assert isinstance(operator, TransposedConvolution)
            return transposed_at_once(context, weights, operator.window, x, shape)
        if kernel.shape[-1] == 1 and len(kernel) > self.groups > 1:  # A depth multiplier: repeat each input channel.
            x = context.reshape(x.expand(x.rank, len(kernel) // self.groups), (*x.shape[:-1], len(kernel)))
        output = View.allocate(expression.dtype, shape)
        for slide in slides(context, operator, x, zero_point, output):
            weights.emit(context, slide)
        return output

    def _filter(
        self,
        zero_point: int,
        kernel: Array,
        expression: Expression,
        bias: Array | None = None,
        requantization: Requantization | None = None,
    ) -> Filter:
        sum_type = _FLOAT32 if self.sums_floats else _INT32
        bias = np.zeros(len(kernel), sum_type) if bias is None else bias.astype(sum_type)
        return Filter(kernel, bias, self.groups, zero_point, requantization, expression)

    def general_sums(self) -> Expression:
        context, dtype = self.context, self._general_type()
        # float32 holds whole numbers up to 2**24, and matrices are multiplied far faster in it.
        exact = not (self.sums_floats or self.window_rank) and self.largest_sum <= 2**24
        working = _FLOAT32 if exact else dtype
        x = self._centered(self.input.codes, self.x, self.input.zero_point, working)
        zero_point = context.view(self.weights_zero_point) if self.weights_zero_point else None
        weights = self._centered(context.view(self.weights), self.weights, zero_point, working)
        output = View.allocate(working, self.output.shape)
        if self.window_rank:
            for slide in slides(context, self.operator, x, 0, output):
                _reduce_windows(context, slide, weights, self.groups)
        elif isinstance(self.operator, Dense):
            rows = product(x.shape[:-1])
            left, matrix = (context.reshape(view, (rows, view.shape[-1])) for view in (x, output))
            _multiply_matrices(context, left, weights.transpose((1, 0)), matrix)
        else:
            _multiply_matrices(context, x, weights, output)
        return load(output).cast(dtype)

    def _general_type(self) -> DType:
        if self.sums_floats:
            return self.float_type
        if self.input.codes.dtype.itemsize > 2:
            return self.x.dtype
        if self.output.element == Element(_INT32):  # The output wraps anyway.
            return _INT32
        return _INT32 if self.largest_sum < 2**31 and self.x.dtype.itemsize != 2 else _INT64

    def _centered(self, view: View, value: Value, zero_point: View | None, dtype: DType) -> View:
        """An operand as the numbers that are multiplied: real values, or steps from the zero point."""
        numbers, shape = load(view), view.shape
        if self.sums_floats:
            numbers = quantized.decode(numbers, value.element, shape)
        elif zero_point:
            numbers = numbers.cast(np.int32) - load(zero_point.broadcast(shape)).cast(np.int32)
        elif value.element.quantization:
            numbers = quantized.centered(numbers, value.element, shape)
        elif view.dtype == dtype:
            return view
        return view if self.sums_floats and view.dtype == dtype else self.context.map(shape, numbers.cast(dtype))

    def finish(self, sums: Expression) -> View:
        """The output, from sums that have no bias yet."""
        context, element, shape = self.context, self.output.element, self.output.shape
        if self.input.scale:
            scales = quantized.constant(channel_scales(self.weights.element), np.float32, shape)
            sums = sums.cast(np.float32) * (load(self.input.scale.broadcast(shape)) * scales)
        if self.bias:
            sums = sums.cast(_INT64) if self.bias.dtype == _INT64 else sums
            sums += context.stored(self.bias, shape).cast(sums.dtype)
        if element.quantization:
            ratios = self.operator.ratios(self.x.element, self.weights.element)
            sums = quantized.from_steps(quantized.rescale(sums, ratios, shape, self.operator.rounding), element)
        return context.map(shape, clamped(sums.cast(element.dtype), element, self.operator.bounds, shape))


def _reach(dtype: DType, zero_points: Array | None) -> int:
    """The most steps between a code and its zero point, which may be any code if it is not known."""
    low, high = code_range(dtype)
    return high - low if zero_points is None else max(high - int(zero_points.min()), int(zero_points.max()) - low)


def _multiply_matrices(context: Context, left: View, right: View, output: View) -> None:
    *batch, rows, columns = output.shape
    depth = left.shape[-1]
    is_tiled = output.dtype == _FLOAT32 and columns != 1
    # A transposed operand is turned again for each tile of rows. Open rows may be few, unless the product is square.
    has_few_rows = rows <= _MOST_ROWS_TRANSPOSED if isinstance(rows, int) else rows != columns
    if is_tiled and right.strides[-1] != 1 and not (right.strides[-2] == 1 and has_few_rows):
        right = context.map(right.shape, load(right))
    left, right = left.broadcast((*batch, rows, depth)), right.broadcast((*batch, depth, columns))
    matrix_product = MatrixProduct(output, result(output.dtype), left, right)
    context.emit(matrix_product if is_tiled else matrix_product.as_reduce())


def _reduce_windows(context: Context, slide: Slide, weights: View, groups: int) -> None:
    """A sum over [*window, depth] for each of [batch, *space, group, output channel of the group]."""
    window, rank = slide.window, slide.output.rank
    for axis, taps in enumerate(slide.taps, 1):
        weights = weights.slice(axis, taps.start, len(taps), taps.step)
    image = context.pad(slide.image, ((0, 0), *window.padding, (0, 0)), literal(0, weights.dtype))
    output, extents = split_axis(slide.output, rank - 1, groups), weights.shape[1:]
    patches = split_axis(image.windows(window), rank - 1, groups)
    patches = patches.transpose((*range(rank), *range(rank + 1, patches.rank), rank)).expand(rank)
    shape = (*output.shape, *extents)
    products = load(replace(patches, shape=shape)) * load(split_axis(weights, 0, groups).broadcast(shape))
    context.emit(primitives.Reduce(output, result(output.dtype), products, extents, "add"))
