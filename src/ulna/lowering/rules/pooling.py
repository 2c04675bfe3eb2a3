"""Pooling is a reduction over a view of windows."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from ulna.graph import Node, Shape
from ulna.graph.types import FLOAT32, is_float
from ulna.lowering import quantized
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, call, coordinate, literal, load, maximum, minimum, select, size
from ulna.lowering.views import View
from ulna.ops.pooling import Pool, Pooling
from ulna.ops.reduction import Reduction, identity


@lowers(Pool)
def lower_pool(context: Context, node: Node, operator: Pool) -> View:
    (x,), shape, element = node.operands, node.output.shape, node.output.element
    space, on_codes = x.shape[1:-1], operator.is_on_codes(x.element)
    window, largest = operator.covering_window(space), operator.kind is Pooling.MAXIMUM
    at_border = window.is_padded or operator.window.is_padded
    view, given = context.view(x), x.element
    if not on_codes and not is_float(x.dtype):  # Each code is decoded once, not once for each window.
        view, given = context.map(x.shape, context.real(x, x.shape)), FLOAT32
    fill = literal(identity(Reduction.MAXIMUM if largest else Reduction.SUM, view.dtype), view.dtype)
    windows = context.pad(view, ((0, 0), *window.padding, (0, 0)), fill).windows(window)
    taps = load(replace(windows, shape=shape + window.size))
    taps = taps if on_codes else quantized.decode(taps, given, shape + window.size)

    @functools.cache
    def counted(with_padding: bool) -> Expression:
        if not at_border:
            return literal(math.prod(window.size), np.int32)
        counts = context.map(shape[1:-1], _taps_inside(operator, space, with_padding))
        return load(counts.expand(counts.rank).broadcast(shape))

    def finish(total: Expression) -> Expression:
        if largest and operator.empty_is_zero and at_border:
            total = select(counted(False) > 0, total, given.zero_point)
        elif operator.kind in (Pooling.AVERAGE, Pooling.ROOT_MEAN_SQUARE):
            count = maximum(counted(operator.counts_padding), 1).cast(total.dtype)
            if at_border and given.zero_point:  # What the divisor counts beyond the input is a real zero.
                total += (count - counted(False).cast(total.dtype)) * given.zero_point
            total = _rounded_quotient(total, count, reach) if on_codes else total / count
        total = call("square_root", total) if operator.kind is Pooling.ROOT_MEAN_SQUARE else total
        return total.cast(x.dtype) if on_codes else quantized.encode(total, element, shape)

    reach = math.prod((operator.window if operator.counts_padding else window).size) * 256**x.dtype.itemsize
    if on_codes and not largest:
        taps = taps.cast(np.int32 if reach < 2**31 else np.int64)
    taps = taps * taps if operator.kind is Pooling.ROOT_MEAN_SQUARE else taps
    return context.reduce(shape, window.size, taps, "maximum" if largest else "add", finish)


def _rounded_quotient(total: Expression, count: Expression, reach: int) -> Expression:
    """With ties away from zero, for a total within ±reach."""
    total = select(total < 0, total - (count >> 1), total + (count >> 1))
    if reach > 2**22:
        return total / count
    # Vector units cannot divide integers. At this size, no float32 quotient rounds up to a whole number.
    return (total.cast(np.float32) / count.cast(np.float32)).cast(np.int32)


def _taps_inside(operator: Pool, space: Shape, with_padding: bool) -> Expression:
    """Over the output's space: how many taps of each window meet the input, or also its declared padding."""
    window, count = operator.window, literal(1, np.int32)
    for axis, (extent, (before, after)) in enumerate(zip(space, window.padding, strict=True)):
        start, gap, taps = coordinate(axis) * window.strides[axis], window.dilations[axis], window.size[axis]
        edges = (0, before + extent + after) if with_padding else (before, before + extent)
        first, end = (minimum((maximum(size(edge) - start, 0) + (gap - 1)) / gap, taps) for edge in edges)
        count = count * (end - first)
    return count
