"""Operators that rearrange values. Most are only another view."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.graph import Dimension, Node
from ulna.graph.dimensions import assume_at_least
from ulna.lowering import quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, literal, load
from ulna.lowering.functions import clamp, round_half_away
from ulna.lowering.views import View
from ulna.ops.movement import Broadcast, Concatenate, Pad, PadMode, Reinterpret, Reshape, Slice, Transpose


@lowers(Reshape, Reinterpret)
def lower_reshape(context: Context, node: Node, operator: Reshape | Reinterpret) -> View:
    return context.reshape(context.view(node.operands[0]), node.output.shape)


@lowers(Transpose)
def lower_transpose(context: Context, node: Node, operator: Transpose) -> View:
    return context.view(node.operands[0]).transpose(operator.order)


@lowers(Broadcast)
def lower_broadcast(context: Context, node: Node, operator: Broadcast) -> View:
    return context.view(node.operands[0]).broadcast(operator.shape)


@lowers(Slice)
def lower_slice(context: Context, node: Node, operator: Slice) -> View:
    view = context.view(node.operands[0])
    for axis, (start, count, step) in enumerate(zip(operator.starts, operator.counts, operator.steps, strict=True)):
        view = view.slice(axis, start, count, step)
    return view


@lowers(Concatenate)
def lower_concatenate(context: Context, node: Node, operator: Concatenate) -> View:
    result, parts = node.output.element, []
    for x in node.operands:
        shape = tuple(x.shape[axis] if axis == operator.axis else n for axis, n in enumerate(node.output.shape))
        stored = context.stored(x, shape)
        if x.element != result:
            decline_unless(result.dtype.itemsize <= 2, f"there is no kernel that rescales {result.dtype}")
            factor, offset = map(float, operator.rescaling(x.element, result))
            steps = round_half_away(clamp(stored.cast(np.float32) * factor + offset, -(2.0**20), 2.0**20))
            stored = quantized.from_steps(steps.cast(np.int32), result)
        parts.append((shape[operator.axis], stored))
    return _join(context, View.allocate(result.dtype, node.output.shape), operator.axis, parts)


def _join(context: Context, joined: View, axis: int, parts: Sequence[tuple[Dimension, Expression]]) -> View:
    """Fill a view with parts, each given by its extent along the axis and its elements."""
    start: Dimension = 0
    for extent, elements in parts:
        context.write(joined.slice(axis, start, extent), elements)
        start += extent
    return joined


@lowers(Pad)
def lower_pad(context: Context, node: Node, operator: Pad) -> View:
    (x,) = node.operands
    view = context.view(x)
    if operator.mode is PadMode.CONSTANT:
        return context.pad(view, operator.padding, literal(x.element.encode(operator.value), x.dtype))
    for axis in reversed(range(x.rank)):
        if operator.padding[axis] != (0, 0):
            view = _repeat_edges(context, view, axis, operator)
    return view


def _repeat_edges(context: Context, view: View, axis: int, operator: Pad) -> View:
    """Pad one axis. Each border is one more view of the input, unless it is wider than that."""
    extent, (before, after) = view.shape[axis], operator.padding[axis]
    shape = (*view.shape[:axis], before + extent + after, *view.shape[axis + 1 :])
    # Where the leading and the trailing border start in the input, their direction, and how wide they may be.
    leading, trailing, step, widest = {
        PadMode.REFLECT: (before, extent - 2, -1, extent - 1),
        PadMode.SYMMETRIC: (before - 1, extent - 1, -1, extent),
        PadMode.EDGE: (0, extent - 1, 0, before + after),
        PadMode.WRAP: (extent - before, 0, 1, extent),
    }[operator.mode]
    if assume_at_least(widest, before) and assume_at_least(widest, after):
        for border in (before, after):
            context.require(widest - border)
        parts = view.slice(axis, leading, before, step), view, view.slice(axis, trailing, after, step)
        return _join(context, View.allocate(view.dtype, shape), axis, [(p.shape[axis], load(p)) for p in parts])
    origins = operator.origins(axis, int(extent)).reshape(-1, *[1] * (view.rank - axis - 1))
    index = quantized.constant(origins, np.int32, shape)
    return context.map(shape, load(view.slice(axis, 0, shape[axis], 0), (index, extent, view.strides[axis])))
