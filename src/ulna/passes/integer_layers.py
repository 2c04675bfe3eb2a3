"""Run on codes what a model states as: dequantize, compute in floats, quantize.

ONNX writes quantized models so, and means integer kernels by it. TFLite and Arm NN mean the floats, and their results
must not move. They quantize with ties away from zero, so only a graph that quantizes with ties to even is touched.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulna.graph import Attribution, Element, Graph, Node, Operator, Value, constant
from ulna.graph.rewrite import apply, folded, rewrite
from ulna.graph.types import FLOAT32, code_range
from ulna.ops.cast import Cast
from ulna.ops.elementwise import UNBOUNDED, Arithmetic, Binary, Bounds, Clamp, Convert, QuantizedMethod
from ulna.ops.indexing import Gather
from ulna.ops.linear import Dense, Linear, MatMul, SumOfProducts, channel_scales, transpose_matrices
from ulna.ops.movement import Concatenate, Pad, Reshape, Slice, Transpose, channel_axis
from ulna.ops.pooling import Pool, Pooling
from ulna.ops.resize import Interpolation, Resize
from ulna.ops.rounding import Rounding
from ulna.passes.matching import Uses, either_way, is_private
from ulna.records import Array

_INT32 = Element(np.dtype(np.int32))
_ON_CODES = (Arithmetic.ADD, Arithmetic.SUBTRACT, Arithmetic.MULTIPLY, Arithmetic.PRELU)
_DEEPEST_SEARCH = 16
_BIAS_TOLERANCE = 1 / 16
"""In steps of the output: how far a bias may move when it is rounded to the steps of the sums."""


def integer_layers(graph: Graph) -> Graph:
    if not any(map(_quantizes, graph.nodes)):
        return graph
    for rule in (_dequantize_later, _quantize_earlier, _sum_integers):
        graph = rewrite(graph, rule)
    return graph


def _quantizes(node: Node) -> bool:
    if not (isinstance(node.operator, Convert) and node.operator.ties_to_even):
        return False
    return _is_bytes(node.output) and channel_axis(node.output.type) is None and node.operands[0].element == FLOAT32


def _is_bytes(value: Value) -> bool:
    return bool(value.element.quantization) and value.dtype.itemsize == 1


def _codes(value: Value, *, per_channel: bool = False) -> Value | None:
    """The 8-bit codes that the value was dequantized from."""
    if not (value.producer and isinstance(value.operator, Convert) and value.element == FLOAT32):
        return None
    (codes,) = value.producer.operands
    return codes if _is_bytes(codes) and (per_channel or channel_axis(codes.type) is None) else None


def selects(operator: Operator | None) -> bool:
    """Whether each output is one of the first input's elements or zero, chosen alike among codes and among reals."""
    match operator:
        case Reshape() | Transpose() | Slice() | Gather() | Pad(value=0):
            return True
        case Resize(interpolation=Interpolation.NEAREST, fill=0, result=None):
            return True
        case Pool(kind=Pooling.MAXIMUM, result=None, window=window):  # Unless a window may hold only padding.
            sides = [(n, size) for pair, size in zip(window.padding, window.size, strict=True) for n in pair]
            is_dense = set(window.dilations) == {1} and (operator.drops_outside or not operator.ceiling)
            return is_dense and all(isinstance(n, int) and n < size for n, size in sides)
    return False


def _dequantize_later(node: Node, _: Uses) -> Value | None:
    if not selects(node.operator):
        return None
    if not (codes := _codes(node.operands[0], per_channel=isinstance(node.operator, Transpose))):
        return None
    # `apply` would fold the conversion of weights.
    return Node(Convert(FLOAT32), [apply(node.operator, codes, *node.inputs[1:])]).output


def _quantize_earlier(node: Node, uses: Uses) -> Value | None:
    return _quantized(node.operands[0], node.output.element, uses, _DEEPEST_SEARCH) if _quantizes(node) else None


def _quantized(value: Value, element: Element, uses: Uses, depth: int) -> Value:
    """The value's codes, from as far back as they can be computed on codes."""
    if (codes := _codes(value)) and codes.element == element:
        return codes
    if value.producer and depth and is_private(value, uses):
        attribution = Attribution(*value.producer.sources)
        if result := _on_codes(value.producer, element, uses, depth - 1):
            return attribution.of(result)
    return apply(Convert(element, ties_to_even=True), value)


def _on_codes(node: Node, element: Element, uses: Uses, depth: int) -> Value | None:
    if any(value.element != FLOAT32 for value in node.operands):
        return None
    match operator := node.operator:
        case Clamp():
            codes, bounds = _quantized(node.operands[0], element, uses, depth), _on_steps(operator.bounds, element)
            return codes if bounds == UNBOUNDED else apply(Clamp(bounds), codes)
        case Concatenate():
            return apply(Concatenate(operator.axis), *(_quantized(x, element, uses, depth) for x in node.operands))
        case SumOfProducts():
            return _requantizing_layer(node, element, node.inputs[2] if len(node.inputs) > 2 else None)
        case Binary() if operator.function in _ON_CODES and all(pair := [_codes(x) for x in node.operands]):
            return apply(Binary(operator.function, element, QuantizedMethod.REAL_EVEN), *pair)
        case Binary():
            for sums, bias in either_way(node.output, Arithmetic.ADD):
                layer = sums.producer
                if layer and len(layer.operands) == 2 and is_private(sums, uses) and sums.shape == node.output.shape:
                    attribution = Attribution(*layer.sources, *node.sources)
                    if result := _requantizing_layer(layer, element, bias):
                        return attribution.of(result)
        case Reshape() | Transpose() | Pool() if selects(operator):
            return apply(operator, _quantized(node.operands[0], element, uses, depth))
    return None


def _on_steps(bounds: Bounds, element: Element) -> Bounds:
    """Bounds moved to the values of their codes, where no rule for ties matters. None if saturating does their work."""
    codes = element.encode(bounds, ties_to_even=True)
    low, high = element.decode(codes).tolist()
    return UNBOUNDED if tuple(codes.tolist()) == code_range(element.dtype) else (low, high)


def _integer_operands(node: Node) -> tuple[SumOfProducts, Value, Value] | None:
    """A float layer's operator, input and weights, if it can take the last two as codes."""
    layer = node.operator
    if not (isinstance(layer, SumOfProducts) and layer.bounds == UNBOUNDED and node.output.element == FLOAT32):
        return None
    x, weights = _codes(node.operands[0]), _codes(node.operands[1], per_channel=True)
    if not (x and weights and channel_axis(weights.type) in (None, layer.channel_axis(weights.rank))):
        return None
    if isinstance(layer, MatMul) and weights.data is not None and weights.rank == 2:
        return Dense(), x, transpose_matrices(weights)
    return layer, x, weights


def _requantizing_layer(node: Node, element: Element, bias: Value | None) -> Value | None:
    if not (found := _integer_operands(node)):
        return None
    layer, x, weights = found
    layer = replace(layer, result=element, rounding=Rounding.FLOAT32_EVEN)
    if not bias:
        return apply(layer, x, weights)
    channels = node.output.shape[-1]
    if (real := _real_constant(bias)) is None or bias.shape[-1:] != (channels,) or real.size != channels:
        return None
    steps = real.ravel() / _sum_scales(x, weights).astype(np.float64)
    error = np.abs(steps - np.rint(steps)) * layer.ratios(x.element, weights.element)
    if not (np.abs(steps) < 2**30).all() or (error > _BIAS_TOLERANCE).any():
        return None
    return apply(layer, x, weights, constant(np.rint(steps).astype(np.int32)))


def _sum_integers(node: Node, _: Uses) -> Value | None:
    """For a layer whose output stays in floats: integer sums, then their scale and the bias."""
    found = _integer_operands(node)
    if not (found and isinstance(found[0], Linear) and found[2].data is not None):
        return None
    layer, x, weights = found
    if weights.tensor.array[:1].size * 255**2 >= 2**31:  # The sums could wrap.
        return None
    sums = apply(Cast(FLOAT32), apply(replace(layer, result=_INT32), x, weights))
    result = apply(Binary(Arithmetic.MULTIPLY), sums, constant(_sum_scales(x, weights)))
    return apply(Binary(Arithmetic.ADD), result, node.operands[2]) if len(node.operands) > 2 else result


def _sum_scales(x: Value, weights: Value) -> Array:
    return np.float32(x.element.scale) * channel_scales(weights.element)


def _real_constant(value: Value) -> Array | None:
    """A constant's numbers, whether or not it is still to be dequantized."""
    (value,) = (value.producer and isinstance(value.operator, Convert) and folded(value.producer)) or (value,)
    return value.data
