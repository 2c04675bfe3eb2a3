"""Convolutions and dense layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from ulna.graph import Node, Shape, Value
from ulna.graph.dimensions import product
from ulna.graph.types import is_float
from ulna.lowering import primitives, quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, load, result
from ulna.lowering.quantized import Requantization
from ulna.lowering.rules.elementwise import clamped
from ulna.lowering.views import View
from ulna.ops.elementwise import stored_bounds
from ulna.ops.linear import Convolution, Dense, Linear
from ulna.ops.windows import Window
from ulna.records import Array


@lowers(Dense)
def lower_dense(context: Context, node: Node, operator: Dense) -> View:
    x, channels = node.operands[0], node.output.shape[-1]
    rows = product(x.shape[:-1])
    image = context.reshape(context.view(x), (1, rows, 1, x.shape[-1]))
    output = View.allocate(node.output.dtype, (1, rows, 1, channels))
    _contract(context, node, operator, image, _weights(node)[:, None, None], Window.valid((1, 1)), 1, output)
    return context.reshape(output, node.output.shape)


@lowers(Convolution)
def lower_convolution(context: Context, node: Node, operator: Convolution) -> View:
    window, weights = operator.window, _weights(node)
    decline_unless(len(window.size) == 2, "only 2-D convolution has a kernel")
    output = View.allocate(node.output.dtype, node.output.shape)
    _contract(context, node, operator, context.view(node.operands[0]), weights, window, operator.groups, output)
    return output


def _weights(node: Node) -> Array:
    """As the primitives take them: float32, or int16 less their zero point."""
    x, weights = node.operands[:2]
    decline_unless(all(value.data is not None for value in node.operands[1:]), "the weights or bias are not constant")
    decline_unless(not any(node.inputs[3:]), "zero points must be part of the types")
    decline_unless(is_float(x.dtype) == is_float(weights.dtype), "the weights are of another kind than the input")
    decline_unless(weights.type.size, "the weights are empty")
    if is_float(x.dtype):
        decline_unless(x.dtype != np.float64, "there is no float64 kernel")
        return weights.tensor.real().astype(np.float32, copy=False)
    decline_unless(x.dtype.itemsize == weights.dtype.itemsize == 1, "only 8-bit integers have a kernel")
    return weights.tensor.array - weights.element.zero_points(weights.rank).astype(np.int16)


def _contract(
    context: Context,
    node: Node,
    operator: Linear,
    image: View,
    weights: Array,
    window: Window,
    groups: int,
    output: View,
) -> None:
    x, outputs, depth = node.operands[0], len(weights), weights.shape[-1]
    if is_float(x.dtype) and x.dtype != np.float32:
        image = context.map(image.shape, load(image).cast(np.float32))
    kind: type[primitives.Contraction] = primitives.Convolution
    if depth == 1 and groups > 1:
        if outputs > groups:  # A depth multiplier: repeat each input channel.
            image = context.reshape(image.expand(4, outputs // groups), (*image.shape[:3], outputs))
        kind, groups, depth = primitives.Depthwise, 1, outputs
    bias, width = _bias(node, outputs), outputs // groups
    for group in range(groups):
        channels = slice(group * width, (group + 1) * width)
        part = output.slice(3, channels.start, width)
        expression, requantization = _output_stage(node, operator, channels, part.shape)
        inputs = image.slice(3, group * depth, depth)
        zero_point = x.element.zero_point
        context.emit(
            kind(
                part,
                expression,
                inputs,
                weights[channels],
                bias[channels],
                window,
                zero_point,
                requantization,
            )
        )


def _bias(node: Node, outputs: int) -> Array:
    dtype: Any = np.float32 if is_float(node.output.dtype) else np.int32
    bias: Value | None = node.operands[2] if len(node.operands) > 2 else None
    decline_unless(not bias or bias.dtype != np.int64, "only an int32 bias has a kernel")
    return bias.tensor.array.astype(dtype) if bias else np.zeros(outputs, dtype)


def _output_stage(
    node: Node, operator: Linear, channels: slice, shape: Shape
) -> tuple[Expression, Requantization | None]:
    """From the sums of some channels to their stored elements."""
    (x, weights), element = node.operands[:2], node.output.element
    if not element.quantization:
        sums = result(np.float32 if is_float(element.dtype) else np.int32)
        return clamped(sums.cast(element.dtype), element, operator.bounds, shape), None
    ratios = np.broadcast_to(operator.ratios(x.element, weights.element), weights.type.static_shape[:1])[channels]
    if element.dtype.itemsize > 1:
        codes = quantized.from_steps(quantized.rescale(result(np.int32), ratios, shape, operator.rounding), element)
        return clamped(codes, element, operator.bounds, shape), None
    low, high = (int(code) - element.zero_point for code in stored_bounds(element, operator.bounds))
    requantization = Requantization(ratios, operator.rounding, low, high)
    return (requantization.result + element.zero_point).cast(element.dtype), requantization
