"""Convolutions and dense layers."""

from __future__ import annotations

from types import SimpleNamespace

import tflite

from ulna.errors import UnsupportedError
from ulna.formats.tflite.rows.call import Call, activated, padded, row
from ulna.graph import Value, require
from ulna.graph.rewrite import apply
from ulna.ops.linear import Convolution, Dense
from ulna.ops.movement import Reshape, Transpose, resolve_shape
from ulna.ops.rounding import Rounding
from ulna.ops.windows import Window


@row("CONV_2D")
def convolution(call: Call) -> Value:
    return _convolution(call, call[1], call.options(tflite.Conv2DOptions))


@row("DEPTHWISE_CONV_2D")
def depthwise_convolution(call: Call) -> Value:
    # Like LiteRT, take the depth multiplier from the weights: converters often leave the option wrong.
    weights = apply(Transpose((3, 1, 2, 0)), call[1])
    return _convolution(call, weights, call.options(tflite.DepthwiseConv2DOptions))


def _convolution(call: Call, weights: Value, options: SimpleNamespace) -> Value:
    x = call[0]
    _refuse_mixed_types(x, weights)
    require(x.rank == weights.rank == 4 and weights.shape[3] != 0, f"cannot convolve {x.type} with {weights.type}")
    window = Window.valid(
        weights.type.static_shape[1:3],
        (options.StrideH, options.StrideW),
        (options.DilationHFactor, options.DilationWFactor),
    )
    operator = Convolution(
        padded(window, x, options),
        groups=int(x.shape[3] // weights.shape[3]),
        result=call.result,
    )
    return activated(apply(operator, x, weights, _bias(call)), options)


@row("FULLY_CONNECTED")
def fully_connected(call: Call) -> Value:
    x, weights, options = call[0], call[1], call.options(tflite.FullyConnectedOptions)
    _refuse_mixed_types(x, weights)
    if options.WeightsFormat != tflite.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise UnsupportedError("shuffled weights are not supported")
    require(weights.rank == 2, f"the weights {weights.type} are not a matrix")
    if not options.KeepNumDims:
        x = apply(Reshape(resolve_shape((-1, weights.shape[1]), x.type)), x)
    return activated(apply(Dense(result=call.result, rounding=Rounding.FLOAT64), x, weights, _bias(call)), options)


def _bias(call: Call) -> Value | None:
    bias = call.optional(2)
    return bias and apply(Reshape((bias.type.size,)), bias)


def _refuse_mixed_types(x: Value, weights: Value) -> None:
    if x.dtype != weights.dtype:
        raise UnsupportedError(f"{weights.dtype} weights for a {x.dtype} input are not supported")
