"""Elementwise operators: one expression each."""

from __future__ import annotations

from ulna.graph import Element, Node, Shape
from ulna.graph.types import is_float
from ulna.lowering import quantized
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, call
from ulna.lowering.functions import clamp
from ulna.lowering.views import View
from ulna.ops.elementwise import Arithmetic, Binary, Bounds, Clamp, Convert, stored_bounds

_FUNCTIONS = {Arithmetic.ADD: "add", Arithmetic.SUBTRACT: "subtract", Arithmetic.MULTIPLY: "multiply"}


def clamped(stored: Expression, element: Element, bounds: Bounds, shape: Shape) -> Expression:
    values = quantized.decode(stored, element, shape) if is_float(element.dtype) else stored
    return clamp(values, *stored_bounds(element, bounds)).cast(element.dtype)


@lowers(Clamp)
def lower_clamp(context: Context, node: Node, operator: Clamp) -> View:
    (x,) = node.operands
    return context.map(x.shape, clamped(context.stored(x, x.shape), x.element, operator.bounds, x.shape))


@lowers(Binary)
def lower_binary(context: Context, node: Node, operator: Binary) -> View:
    left, right = node.operands
    shape, element, function = node.output.shape, node.output.element, _FUNCTIONS[operator.function]
    if not element.quantization:
        return context.map(
            shape, call(function, context.real(left, shape), context.real(right, shape)).cast(element.dtype)
        )
    a, b = context.centered(left, shape), context.centered(right, shape)
    if operator.function is Arithmetic.MULTIPLY:
        steps = quantized.rescale(a * b, operator.product_ratio(left.element, right.element), shape)
    else:
        headroom, *ratios, sum_ratio = operator.sum_ratios(left.element, right.element)
        terms = [
            # The input with the larger scale has a ratio of exactly a half, which needs no rounding.
            term << (headroom - 1) if ratio == 0.5 else quantized.rescale(term << headroom, ratio, shape)
            for term, ratio in zip((a, b), ratios, strict=True)
        ]
        steps = quantized.rescale(call(function, *terms), sum_ratio, shape)
    return context.map(shape, quantized.from_steps(steps, element))


@lowers(Convert)
def lower_convert(context: Context, node: Node, operator: Convert) -> View:
    (x,) = node.operands
    shape, element = x.shape, operator.result
    if not (x.element.quantization and element.quantization):
        real = context.real(x, shape)
        return context.map(shape, quantized.encode(real, element, shape, ties_to_even=operator.ties_to_even))
    steps, ratio = context.centered(x, shape), x.element.scale / element.scale
    return context.map(
        shape, quantized.from_steps(steps if ratio == 1 else quantized.rescale(steps, ratio, shape), element)
    )
