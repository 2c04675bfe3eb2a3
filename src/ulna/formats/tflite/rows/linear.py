"""Convolutions, dense layers and matrix products."""

from __future__ import annotations

import struct
from types import SimpleNamespace

import numpy as np
import tflite

from ulna.errors import UnsupportedError
from ulna.formats.tflite.rows.call import Call, activated, padded, row
from ulna.graph import Element, Quantization, Shape, Value, constant, require
from ulna.graph.dimensions import assume_at_least, assume_equal, ceiling_divide, maximum
from ulna.graph.rewrite import apply
from ulna.ops.dynamic_range import DynamicRange
from ulna.ops.linear import (
    Convolution,
    Dense,
    MatMul,
    TransposedConvolution,
    channel_scales,
    matmul,
    transpose_matrices,
)
from ulna.ops.movement import Reinterpret, Reshape, Transpose, resolve_shape
from ulna.ops.rounding import Rounding, product_rounding
from ulna.ops.windows import Window

_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
"""The head of a C structure: the padding, the horizontal stride and the vertical stride."""
_MEDIAPIPE_SAME, _MEDIAPIPE_VALID = 1, 2


@row("CONV_2D")
def convolution(call: Call) -> Value:
    x, weights, bias, options = call[0], _weights(call), _bias(call, 2), call.options(tflite.Conv2DOptions)
    operator = Convolution(
        padded(_window(x, weights, options), x, options),
        groups=_groups(x, weights),
        result=call.result,
        rounding=_rounding_by_bias(x, bias, options),
        dynamic_range=_dynamic_range(x, weights, asymmetric=len(set(channel_scales(weights.element))) > 1),
    )
    return activated(apply(operator, x, weights, bias), options)


@row("DEPTHWISE_CONV_2D")
def depthwise_convolution(call: Call) -> Value:
    # Like LiteRT, take the depth multiplier from the weights: converters often leave the option wrong.
    x, weights = call[0], apply(Transpose((3, 1, 2, 0)), call[1])
    options = call.options(tflite.DepthwiseConv2DOptions)
    operator = Convolution(
        padded(_window(x, weights, options), x, options),
        groups=_groups(x, weights),
        result=call.result,
        rounding=product_rounding(x.dtype),
        dynamic_range=_dynamic_range(x, weights, asymmetric=True),
    )
    return activated(apply(operator, x, weights, _bias(call, 2)), options)


@row("CONV_3D")
def convolution_3d(call: Call) -> Value:
    x, weights, options = call[0], apply(Transpose((4, 0, 1, 2, 3)), call[1]), call.options(tflite.Conv3DOptions)
    operator = Convolution(padded(_window(x, weights, options, "DHW"), x, options), result=call.result)
    return activated(apply(operator, x, weights, _bias(call, 2)), options)


@row("TRANSPOSE_CONV")
def transposed_convolution(call: Call) -> Value:
    return _transposed_convolution(call, call[1], call.options(tflite.TransposeConvOptions), "HW")


@row("CONV_3D_TRANSPOSE")
def transposed_convolution_3d(call: Call) -> Value:
    weights = apply(Transpose((3, 0, 1, 2, 4)), call[1])
    return _transposed_convolution(call, weights, call.options(tflite.Conv3DOptions), "DHW")


def _transposed_convolution(call: Call, weights: Value, options: SimpleNamespace, axes: str) -> Value:
    x, bias, shape = call[2], _bias(call, 3), tuple(call.dimensions(0))
    window = _window(x, weights, options, axes)
    require(
        len(shape) == x.rank and all(assume_at_least(n, 0) for n in shape),
        f"cannot spread {x.type} over an output of {list(shape)}",
    )
    require(options.Padding in (tflite.Padding.SAME, tflite.Padding.VALID), "the padding is neither SAME nor VALID")
    # The padding is that of the convolution which leads from the output back to the input.
    window = window.padded_to_same(shape[1:-1]) if options.Padding == tflite.Padding.SAME else window
    operator = TransposedConvolution(
        window,
        result=call.result,
        rounding=_rounding_by_bias(x, bias, options),
        dynamic_range=_dynamic_range(x, weights, asymmetric=True),
    )
    y = apply(operator.resized(x.shape[1:-1], shape[1:-1]), x, weights, bias)
    require(assume_equal(y.shape[-1], shape[-1]), f"the weights {weights.type} do not give {shape[-1]} channels")
    return activated(y, options)


@row("Convolution2DTransposeBias")
def mediapipe_transposed_convolution(call: Call) -> Value:
    x, weights, stored = call[0], call[1], call.custom_bytes
    require(len(stored) >= _MEDIAPIPE_OPTIONS.size, "its options are cut short")
    padding, horizontal, vertical = _MEDIAPIPE_OPTIONS.unpack_from(stored)
    require(padding in (_MEDIAPIPE_SAME, _MEDIAPIPE_VALID), "the padding is neither SAME nor VALID")
    window = _window(x, weights, SimpleNamespace(StrideH=vertical, StrideW=horizontal))
    operator, space = TransposedConvolution(window, result=call.result), x.shape[1:-1]
    if padding == _MEDIAPIPE_SAME:
        target = _mediapipe_same_space(window, space, call.declared[0].shape[1:-1])
        operator = TransposedConvolution(window.padded_to_same(target), result=call.result).resized(space, target)
    return apply(operator, x, weights, _bias(call, 2))


def _mediapipe_same_space(window: Window, space: Shape, declared: Shape) -> Shape:
    """LiteRT's delegates go by the file's output shape. Where that is stale, MediaPipe's own rule decides."""
    if len(declared) == len(space) and tuple(map(ceiling_divide, declared, window.strides)) == space:
        return declared
    axes = zip(window.covered_space(space), space, window.size, window.strides, strict=True)
    return tuple(covered - maximum(size - 1 - (n - 1) % stride, 0) for covered, n, size, stride in axes)


@row("FULLY_CONNECTED")
def fully_connected(call: Call) -> Value:
    x, weights, options = call[0], _weights(call), call.options(tflite.FullyConnectedOptions)
    if options.WeightsFormat != tflite.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise UnsupportedError("shuffled weights are not supported")
    require(weights.rank == 2, f"the weights {weights.type} are not a matrix")
    if not options.KeepNumDims:
        x = apply(Reshape(resolve_shape((-1, weights.shape[1]), x.type)), x)
    dynamic_range = _dynamic_range(x, weights, asymmetric=options.AsymmetricQuantizeInputs)
    rounding = Rounding.SHORT if weights.dtype == np.int16 else Rounding.FLOAT64
    operator = Dense(result=call.result, rounding=rounding, dynamic_range=dynamic_range)
    return activated(apply(operator, x, weights, _bias(call, 2)), options)


@row("BATCH_MATMUL")
def batch_matmul(call: Call) -> Value:
    options = call.options(tflite.BatchMatMulOptions)
    left = transpose_matrices(call[0]) if options.AdjX else call[0]
    right = transpose_matrices(call[1]) if options.AdjY else call[1]
    result = call.result
    if result.dtype == np.int32:  # The sums of the raw codes, whatever scales and zero points the file declares.
        left, right, result = apply(Reinterpret(None), left), apply(Reinterpret(None), right), Element(result.dtype)
    dynamic_range = _dynamic_range(left, right, asymmetric=options.AsymmetricQuantizeInputs)
    return matmul(
        left, right, MatMul(result=result, rounding=product_rounding(left.dtype), dynamic_range=dynamic_range)
    )


def _window(x: Value, weights: Value, options: SimpleNamespace, axes: str = "HW") -> Window:
    """Unpadded, for weights of [outputs, *size, depth]. `axes` are the letters by which the options name the space."""
    require(x.rank == weights.rank == len(axes) + 2, f"cannot convolve {x.type} with {weights.type}")
    strides = [getattr(options, f"Stride{axis}") for axis in axes]
    dilations = [getattr(options, f"Dilation{axis}Factor", 1) for axis in axes]
    return Window.valid(weights.type.static_shape[1:-1], strides, dilations)


def _groups(x: Value, weights: Value) -> int:
    require(weights.shape[-1] != 0, f"the weights {weights.type} are empty")
    return int(x.shape[-1] // weights.shape[-1])


def _weights(call: Call) -> Value:
    """Early converters stored the signed weights of dynamic-range layers under the type uint8."""
    weights = call[1]
    if call[0].dtype == np.float32 and weights.dtype == np.uint8 and weights.data is not None:
        return constant(weights.data.view(np.int8), Quantization(weights.element.scale))
    return weights


def _bias(call: Call, position: int) -> Value | None:
    bias = call.optional(position)
    return bias and apply(Reshape((bias.type.size,)), bias)


def _rounding_by_bias(x: Value, bias: Value | None, options: SimpleNamespace) -> Rounding:
    """The rule of a kernel that sums in the type of its bias, which an option names if there is none."""
    narrow = bias.dtype == np.int32 if bias else vars(options).get("QuantizedBiasType") == tflite.TensorType.INT32
    return Rounding.TWICE if narrow else product_rounding(x.dtype)


def _dynamic_range(x: Value, weights: Value, *, asymmetric: bool) -> DynamicRange | None:
    if x.dtype != np.float32 or weights.dtype.itemsize != 1:
        return None
    if weights.dtype != np.int8:
        raise UnsupportedError(f"{weights.dtype} weights for a float input are not supported")
    return DynamicRange.ASYMMETRIC if asymmetric else DynamicRange.SYMMETRIC
