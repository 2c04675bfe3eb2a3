"""Pooling is a reduction over a view of windows."""

from __future__ import annotations

import math

import numpy as np

from ulna.graph import Node, Shape
from ulna.graph.types import code_range, is_float
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, coordinate, literal, load, maximum, minimum, select, size
from ulna.lowering.views import View
from ulna.ops.pooling import Pool, Pooling
from ulna.ops.windows import Window


@lowers(Pool)
def lower_pool(context: Context, node: Node, operator: Pool) -> View:
    (x,), shape, window = node.operands, node.output.shape, operator.window
    floating, largest = is_float(x.dtype), operator.kind is Pooling.MAXIMUM
    fill = 0 if not largest else -math.inf if floating else code_range(x.dtype)[0]
    padded = context.pad(context.view(x), ((0, 0), *window.padding, (0, 0)), literal(fill, x.dtype))
    taps = load(padded.windows(window))
    if floating:
        taps = taps.cast(np.promote_types(x.dtype, np.float32))
    if largest:
        return context.reduce(shape, window.size, taps, "maximum", lambda top: top.cast(x.dtype))
    count = _taps_inside(window, x.shape[1:-1])
    if floating:
        return context.reduce(
            shape, window.size, taps, "add", lambda total: (total / count.cast(total.dtype)).cast(x.dtype)
        )

    def average(total: Expression) -> Expression:
        divisor = count.cast(total.dtype)
        return (select(total < 0, total - (divisor >> 1), total + (divisor >> 1)) / divisor).cast(x.dtype)

    wide = np.int32 if math.prod(window.size) * 256**x.dtype.itemsize < 2**31 else np.int64
    return context.reduce(shape, window.size, taps.cast(wide), "add", average)


def _taps_inside(window: Window, space: Shape) -> Expression:
    """How many taps of the window at the current output position miss the padding; at least 1."""
    if not window.is_padded:
        return literal(math.prod(window.size), np.int32)
    count = literal(1, np.int32)
    for axis, extent in enumerate(space):
        start = coordinate(axis + 1) * window.strides[axis] - size(window.padding[axis][0])
        gap, taps = window.dilations[axis], window.size[axis]
        first, end = (minimum((maximum(edge - start, 0) + (gap - 1)) / gap, taps) for edge in (0, size(extent)))
        count = count * (end - first)
    return maximum(count, 1)
