"""Quantizing floats at run time: two reductions find the range, and a map makes the codes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ulna.graph import Node
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, call, load, maximum, minimum, select
from ulna.lowering.functions import round_half_away
from ulna.lowering.views import View
from ulna.ops.dynamic_range import DynamicQuantize, DynamicRange


class Quantized(NamedTuple):
    """Codes, with a scale and a zero point that are known only at run time and broadcast against them."""

    codes: View
    scale: View | None = None
    zero_point: View | None = None


@lowers(DynamicQuantize)
def lower_dynamic_quantize(context: Context, node: Node, operator: DynamicQuantize) -> tuple[View, ...]:
    x = context.view(node.operands[0])
    low, high = _range(context, x, 0)
    scale = context.map((), select(low.equals(high), 1, (high - low) / 255))
    zero_point = context.map((), _saturated(call("round_even", -low / load(scale)), 0, 255).cast(np.uint8))
    steps = call("round_even", load(x) / load(scale.broadcast(x.shape)))
    codes = _saturated(steps + load(zero_point.broadcast(x.shape)).cast(np.float32), 0, 255)
    return context.map(x.shape, codes.cast(np.uint8)), scale, zero_point


def quantize_slices(context: Context, x: View, kept: int, rule: DynamicRange) -> Quantized:
    """`DynamicRange.quantize` to int8, with a range for each index of the first `kept` axes."""

    def for_each_slice(expression: Expression) -> View:
        return context.reshape(context.map(x.shape[:kept], expression), (*x.shape[:kept], *[1] * (x.rank - kept)))

    def codes(steps: Expression, lowest: int) -> View:
        return context.map(x.shape, _saturated(round_half_away(steps), lowest, 127).cast(np.int8))

    if rule is DynamicRange.SYMMETRIC:
        largest = load(context.reduce(x.shape[:kept], x.shape[kept:], abs(load(x)), "maximum"))
        reach = select(largest <= 0, 127, largest)
        inverse = load(for_each_slice(127 / reach).broadcast(x.shape))
        return Quantized(codes(load(x) * inverse, -127), for_each_slice(reach / 127))
    low, high = (end.cast(np.float64) for end in _range(context, x, kept))
    step = select(low.equals(high), 1, (high - low) / 255)
    below, above = -low / step, high / step
    offset = round_half_away(select(128 + below < 127 + above, below - 128, 127 - above))
    zero_point = for_each_slice(_saturated(offset, -128, 127).cast(np.int8))
    inverse = load(for_each_slice(1 / step.cast(np.float32)).broadcast(x.shape))
    steps = load(zero_point.broadcast(x.shape)).cast(np.float32) + load(x) * inverse
    return Quantized(codes(steps, -128), for_each_slice(step.cast(np.float32)), zero_point)


def _range(context: Context, x: View, kept: int) -> tuple[Expression, Expression]:
    """The least and the greatest of zero and the elements, over all but the first `kept` axes."""
    shape, extents = x.shape[:kept], x.shape[kept:]
    low = context.reduce(shape, extents, load(x), "minimum", lambda least: minimum(0, least))
    high = context.reduce(shape, extents, load(x), "maximum", lambda greatest: maximum(0, greatest))
    return load(low), load(high)


def _saturated(whole: Expression, low: int, high: int) -> Expression:
    """A float as int32 within bounds. NaN becomes the lower one."""
    return minimum(maximum(whole, low), high).cast(np.int32)
