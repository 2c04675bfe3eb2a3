"""Convolutions and matrix products, of floats and of integers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import sizes, terms
from ulna.formats.onnx.rows.call import Call, is_constant, row
from ulna.formats.onnx.rows.quantization import FLOAT32, Scaling, dequantized_constant, plain, rearranged
from ulna.formats.onnx.rows.windows import automatic_padding, explicit_window, window_over
from ulna.graph import Element, Quantization, Value, require
from ulna.graph.dimensions import maximum
from ulna.graph.rewrite import apply, apply_many
from ulna.graph.types import is_float
from ulna.ops.dynamic_range import DynamicQuantize
from ulna.ops.layouts import reshape
from ulna.ops.linear import Convolution, Dense, MatMul, TransposedConvolution, matmul, transpose_matrices
from ulna.ops.movement import Reinterpret
from ulna.ops.rounding import Rounding

INT32 = Element(np.dtype(np.int32))
Product: TypeAlias = Callable[..., Value]
"""Takes an input, weights, their zero points if they are not in the types, and attributes of `SumOfProducts`."""


def _convolution(call: Call, bias: Value | None) -> Product:
    """Its input and its output are channels-last."""

    def convolve(x: Value, weights: Value, zero_points: Sequence[Value | None] = (), **attributes: Any) -> Value:
        window = window_over(call, x.shape[1:-1], weights.type.static_shape[2:])
        layer = Convolution(window, call.attribute("group", 1), **attributes)
        operands = [bias, *zero_points] if any(zero_points) else [bias] if bias else []
        return apply(layer, x, rearranged(weights, terms.channels_last), *operands)

    return convolve


def _matrix_product(left: Value, right: Value, zero_points: Sequence[Value | None] = (), **attributes: Any) -> Value:
    return matmul(left, right, MatMul(**attributes), *zero_points)


@row("Conv")
def convolution(call: Call) -> Value:
    return terms.channels_first(_convolution(call, call.optional(2))(terms.channels_last(call[0]), call[1]))


@row("ConvTranspose")
def transposed_convolution(call: Call) -> Value:
    x, weights, groups = terms.channels_last(call[0]), call[1], call.attribute("group")
    require(weights.rank == x.rank and groups > 0, f"cannot spread {call[0].type} by {weights.type}")
    inputs, outputs, *size = weights.type.static_shape
    if groups == 1:
        weights = rearranged(weights, lambda kernel: terms.move_axis(kernel, 0, -1))
    else:
        grouped = reshape(weights, (groups, inputs // groups, outputs, *size))
        weights = reshape(terms.move_axis(grouped, 1, -1), (groups * outputs, *size, inputs // groups))
    window, automatic, space = explicit_window(call, size), automatic_padding(call), x.shape[1:-1]
    layer = TransposedConvolution(window, groups, tuple(call.attribute("output_padding", ())))
    wanted = call.attribute("output_shape", [])[-len(size) :]
    if automatic and not wanted:
        wanted = [extent * stride for extent, stride in zip(space, window.strides, strict=True)]
    if wanted:
        unpadded = replace(layer, window=replace(window, padding=((0, 0),) * len(size))).output_space(space)
        totals = [maximum(whole - extent, 0) for whole, extent in zip(unpadded, wanted, strict=True)]
        padding = tuple(((total + (automatic != "SAME_UPPER")) // 2, 0) for total in totals)
        layer = replace(layer, window=replace(window, padding=padding)).resized(space, tuple(wanted))
    return terms.channels_first(apply(layer, x, weights, *filter(None, [call.optional(2)])))


@row("MatMul")
def matrix_product(call: Call) -> Value:
    left, right = call[0], call[1]
    require(left.dtype == right.dtype, f"cannot multiply {left.type} by {right.type}")
    if dequantized_constant(right) and right.rank == 2 and left.rank:
        return apply(Dense(), left, rearranged(right, transpose_matrices))
    return matmul(left, right)


def _gemm_operands(call: Call, left: Value, right: Value) -> tuple[Value, Value]:
    """[..., depth] and [columns, depth]."""
    require(left.rank and right.rank == 2, f"cannot multiply {left.type} by {right.type}")
    left = transpose_matrices(left) if call.flag("transA") and left.rank > 1 else left
    return left, right if call.flag("transB") else rearranged(right, transpose_matrices)


@row("Gemm")
def gemm(call: Call) -> Value:
    (x, weights), alpha, beta = (
        _gemm_operands(call, call[0], call[1]),
        call.attribute("alpha", 1),
        call.attribute("beta", 1),
    )
    offset = call.optional(2) if beta else None
    if alpha == 1 and beta == 1 and offset and offset.shape in ((weights.shape[0],), (1, weights.shape[0]))[: x.rank]:
        return apply(Dense(), x, weights, offset if offset.rank == 1 else reshape(offset, weights.shape[:1]))

    def scaled(value: Value, factor: float) -> Value:
        value = value if alpha == beta == 1 or is_float(value.dtype) else terms.cast(value, np.float64)
        return value if factor == 1 else terms.multiply(value, factor)

    working = terms.working_type(x.dtype)
    result = scaled(apply(Dense(result=None if working == x.dtype else Element(working)), x, weights), alpha)
    if offset:
        total = terms.add(result, scaled(terms.widened(offset), beta))
        require(total.rank == x.rank, f"{offset.type} does not broadcast to {result.type}")
        result = total
    return terms.cast(result, x.dtype)


def _integer_sums(
    product: Product, x: Value, x_zero_point: Value | None, weights: Value, zero_point: Value | None, axis: int
) -> Value:
    """`axis` is the weights' output channel. Constant zero points go into the types, where kernels fold them."""
    require(all(v.dtype in (np.int8, np.uint8) for v in (x, weights)), f"cannot multiply {x.type} by {weights.type}")
    operands: list[Value] = []
    zero_points: list[Value | None] = []
    for codes, point, vector_axis in ((x, x_zero_point, -2), (weights, zero_point, axis)):
        single = point and point.type.size == 1
        if point and is_constant(point) and (single or (codes is weights and point.rank == 1)):
            numbers = sizes.known(point).ravel()
            require(point.dtype == codes.dtype, f"the zero point of {codes.type} is {point.dtype}")
            quantization = Quantization(np.ones(len(numbers)), numbers, axis % max(codes.rank, 1))
            codes, point = apply(Reinterpret(quantization), codes), None
        elif point and (single or point.rank == 1):
            point = reshape(point, ()) if single else terms.along(point, vector_axis, codes.rank)
        operands.append(codes)
        zero_points.append(point)
    return product(*operands, zero_points, result=INT32)


def _ratio(x: Scaling, weights: Scaling) -> Value:
    """The real value of one step of the sums, to broadcast against them."""
    scales = [terms.cast(scaling.scale, FLOAT32) for scaling in (x, weights)]
    own, other = (reshape(scale, ()) if scale.type.size == 1 else scale for scale in scales)
    return terms.multiply(terms.along(own, 0, 2) if own.rank == 1 else own, other)


def _requantized(product: Product, x: Value, weights: Value, scalings: Sequence[Scaling]) -> Value:
    """A product of codes as codes. One integer layer does it all if the scales are constant."""
    of_x, of_weights, of_result = scalings
    require(of_result.scale.type.size == 1, "the output must have one scale")
    dtype = (of_result.zero_point or x).dtype
    typed, typed_weights, result = of_x.typed(x), of_weights.typed(weights), of_result.quantization(0)
    if typed and typed_weights and result and of_x.scale.type.size == 1:
        return plain(product(typed, typed_weights, result=Element(dtype, result), rounding=Rounding.FLOAT32_EVEN))
    sums = _integer_sums(product, x, of_x.zero_point, weights, of_weights.zero_point, of_weights.axis)
    ratio = terms.divide(_ratio(of_x, of_weights), terms.cast(reshape(of_result.scale, ()), FLOAT32))
    return of_result.store(terms.multiply(terms.cast(sums, FLOAT32), ratio), dtype)


@row("ConvInteger")
def integer_convolution(call: Call) -> Value:
    x, x_zero_point = terms.channels_last(call[0]), call.optional(2)
    require(not x_zero_point or x_zero_point.type.size == 1, "the input must have one zero point")
    return terms.channels_first(_integer_sums(_convolution(call, None), x, x_zero_point, call[1], call.optional(3), 0))


@row("QLinearConv", "com.microsoft.QLinearConv")
def quantized_convolution(call: Call) -> Value:
    last = call.flag("channels_last")
    require(call[1].type.size == 1, "the input must have one scale")
    scalings = Scaling.at(call, 1), Scaling.at(call, 4, axis=0), Scaling.at(call, 6)
    x = call[0] if last else terms.channels_last(call[0])
    result = _requantized(_convolution(call, call.optional(8)), x, call[3], scalings)
    return result if last else terms.channels_first(result)


@row("MatMulInteger")
def integer_matrix_product(call: Call) -> Value:
    return _integer_sums(_matrix_product, call[0], call.optional(2), call[1], call.optional(3), -1)


@row("QLinearMatMul")
def quantized_matrix_product(call: Call) -> Value:
    scalings = Scaling.at(call, 1, axis=-2), Scaling.at(call, 4, axis=-1), Scaling.at(call, 6)
    return _requantized(_matrix_product, call[0], call[3], scalings)


def real_product(x: Value, of_x: Scaling, weights: Value, of_weights: Scaling, bias: Value | None) -> Value:
    sums = _integer_sums(_matrix_product, x, of_x.zero_point, weights, of_weights.zero_point, -1)
    result = terms.multiply(terms.cast(sums, FLOAT32), _ratio(of_x, of_weights))
    return terms.cast(terms.add(result, terms.widened(bias)) if bias else result, of_weights.scale.dtype)


@row("com.microsoft.MatMulIntegerToFloat")
def integer_product_as_float(call: Call) -> Value:
    of_x, of_weights = Scaling(call[2], call.optional(4)), Scaling(call[3], call.optional(5))
    return real_product(call[0], of_x, call[1], of_weights, call.optional(6))


@row("com.microsoft.DynamicQuantizeMatMul")
def dynamically_quantized_product(call: Call) -> Value:
    codes, scale, zero_point = apply_many(DynamicQuantize(), call[0])
    return real_product(codes, Scaling(scale, zero_point), call[1], Scaling.at(call, 2), call.optional(4))


@row("com.microsoft.QGemm")
def quantized_gemm(call: Call) -> Value:
    (x, weights), bias, alpha = _gemm_operands(call, call[0], call[3]), call.optional(6), call.attribute("alpha", 1)
    of_x, of_weights = Scaling.at(call, 1), Scaling.at(call, 4, axis=0)
    require(of_x.scale.type.size == 1, "the input must have one scale")
    of_x = replace(of_x, scale=terms.multiply(of_x.scale, alpha)) if alpha != 1 else of_x
    if bias and bias.rank and bias.type.size != bias.shape[-1]:
        raise UnsupportedError("a bias that differs between rows is not supported")
    bias = bias and terms.broadcast_to(reshape(bias, [-1]), weights.shape[:1])

    def dense(x: Value, weights: Value, zero_points: Sequence[Value | None] = (), **attributes: Any) -> Value:
        return apply(Dense(**attributes), x, weights, bias, *zero_points)

    if call.optional(7):
        return _requantized(dense, x, weights, (of_x, of_weights, Scaling.at(call, 7)))
    sums = _integer_sums(dense, x, of_x.zero_point, weights, of_weights.zero_point, 0)
    return terms.multiply(terms.cast(sums, FLOAT32), _ratio(of_x, of_weights))
