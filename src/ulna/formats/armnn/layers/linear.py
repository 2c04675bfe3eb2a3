"""Convolutions and matrix products."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulna.formats.armnn.layers.call import CHANNELS_FIRST, Call, maps, relabelled, requantized
from ulna.graph import Element, Quantization, Value, require
from ulna.graph.rewrite import apply
from ulna.graph.types import FLOAT32, is_float
from ulna.ops.adjugate import Adjugate
from ulna.ops.cast import Cast
from ulna.ops.layouts import reshape, transpose
from ulna.ops.linear import (
    Convolution,
    Dense,
    Linear,
    MatMul,
    TransposedConvolution,
    channel_scales,
    matmul,
    transpose_matrices,
)
from ulna.ops.rounding import Rounding

_BIAS_SCALE_TOLERANCE = 1e-4
"""Relative. Even a bias that spans an 8-bit output's whole range then moves it by a small part of a step."""


def _weights(call: Call, rank: int) -> Value:
    x, weights = call[0], call.member("Weights", 1)
    require(weights.rank == rank and (rank == 2 or x.rank == rank), f"the weights {weights.type} do not fit {x.type}")
    return weights


def _rounding(x: Value) -> Rounding:
    return Rounding.TWICE if x.dtype.itemsize == 1 else Rounding.FLOAT64


def _layer(call: Call, operator: Linear, x: Value, weights: Value) -> Value:
    """A bias means what its own scale says. Integer sums can take it only if that is the scale of the products."""
    bias = reshape(call.member("Bias", 2), [-1]) if call.options.BiasEnabled else None
    if is_float(x.dtype) or not bias or _is_in_steps_of_products(bias, x, weights):
        return apply(replace(operator, result=call.result, rounding=_rounding(x)), x, weights, bias)
    bias = requantized(bias, FLOAT32) if bias.element.quantization else apply(Cast(FLOAT32), bias)
    return requantized(apply(operator, requantized(x, FLOAT32), requantized(weights, FLOAT32), bias), call.result)


def _is_in_steps_of_products(bias: Value, x: Value, weights: Value) -> bool:
    declared, products = channel_scales(bias.element), x.element.scale * channel_scales(weights.element).astype(float)
    if is_float(bias.dtype) or bias.element.zero_points(1).any():
        return False
    if bias.data is not None and not bias.data.any():
        return True
    comparable = len({len(declared), len(products)} - {1}) < 2
    return comparable and np.allclose(declared, products, rtol=_BIAS_SCALE_TOLERANCE, atol=0)


@maps("Convolution2d")
def convolution(call: Call) -> Value:
    return _convolution(call, call.channels_last(_weights(call, 4)))


@maps("Convolution3d")
def convolution_3d(call: Call) -> Value:
    return _convolution(call, transpose(_by_output_channel(_weights(call, 5)), (4, 0, 1, 2, 3)))


@maps("DepthwiseConvolution2d")
def depthwise_convolution(call: Call) -> Value:
    weights = transpose(_by_output_channel(_weights(call, 4)), (3, 1, 2, 0))
    require(weights.shape[3] == 1, "depthwise weights must be [1, height, width, output channels]")
    return _convolution(call, weights, groups=int(call.image.shape[3]))


def _by_output_channel(weights: Value) -> Value:
    """Arm NN takes several scales to be one for each output channel, here the last axis, whichever axis is named."""
    if not (own := weights.element.quantization) or own.axis is None:
        return weights
    return relabelled(weights, Element(weights.dtype, Quantization(own.scales, own.zero_points, weights.rank - 1)))


def _convolution(call: Call, weights: Value, groups: int = 1) -> Value:
    operator = Convolution(call.window(weights.type.static_shape[1:-1]), groups)
    return call.in_layout(_layer(call, operator, call.image, weights))


@maps("TransposeConvolution2d")
def transposed_convolution(call: Call) -> Value:
    weights, x = call.channels_last(_weights(call, 4)), call.image
    operator = TransposedConvolution(call.window(weights.type.static_shape[1:3]))
    # Several output sizes convolve to the same input size. A file keeps the choice only in the output's shape.
    if (shape := call.declared_shape) and len(shape) == 4 and x.type.is_static:
        wanted = shape[2:] if call.options.DataLayout in CHANNELS_FIRST else shape[1:3]
        axes = zip(wanted, operator.output_space(x.shape[1:3]), operator.window.strides, strict=True)
        if all(abs(size - int(least)) < stride + max(operator.window.size) for size, least, stride in axes):
            operator = operator.resized(x.shape[1:3], wanted)
    return call.in_layout(_layer(call, operator, x, weights))


@maps("FullyConnected")
def fully_connected(call: Call) -> Value:
    weights = _weights(call, 2)
    weights = weights if call.options.TransposeWeightMatrix else transpose_matrices(weights)
    return _layer(call, Dense(), reshape(call[0], (-1, weights.shape[1])), weights)


@maps("BatchMatMul")
def batch_matrix_product(call: Call) -> Value:
    options = call.options
    trailing = options.DataLayoutX not in CHANNELS_FIRST
    require(trailing == (options.DataLayoutY not in CHANNELS_FIRST), "its inputs' layouts differ")

    def matrices(x: Value, transposed: bool, adjoint: bool) -> Value:
        require(x.rank >= 2 + trailing, f"{x.type} holds no matrices")
        require(not (transposed and adjoint), "an input cannot be both transposed and adjoint")
        x = transpose(x, (*range(x.rank - 3), -1, -3, -2)) if trailing else x
        x = requantized(x, FLOAT32) if options.AdjointX or options.AdjointY else x
        return apply(Adjugate(), x) if adjoint else transpose_matrices(x) if transposed else x

    left = matrices(call[0], options.TransposeX, options.AdjointX)
    right = matrices(call[1], options.TransposeY, options.AdjointY)
    y = matmul(left, right, MatMul(result=None if is_float(left.dtype) else call.result, rounding=_rounding(left)))
    return transpose(y, (*range(y.rank - 3), -2, -1, -3)) if trailing else y
