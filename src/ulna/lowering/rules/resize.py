"""Resizing gathers through small tables of indices and weights, one axis at a time where that saves work."""

from __future__ import annotations

import functools
import itertools
import operator as operators
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulna.graph import Element, Node, Shape
from ulna.graph.dimensions import bounds
from ulna.graph.types import code_range
from ulna.lowering import quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, literal, load, select
from ulna.lowering.filters import Filter, ResizedAxis
from ulna.lowering.functions import clamp, multiply_add, round_half_away
from ulna.lowering.views import View
from ulna.ops.elementwise import is_real
from ulna.ops.resize import FRACTION_BITS, Coordinates, DynamicResize, Interpolation, Resize

_MOST_UNROLLED_TAPS = 16
"""Along one axis. A longer filter is a loop."""


@lowers(Resize, DynamicResize)
def lower_resize(context: Context, node: Node, operator: Resize | DynamicResize) -> View:
    (x, *_), shape, element = node.operands, node.output.shape, node.output.element
    operator = operator.layer if isinstance(operator, DynamicResize) else operator
    if 0 in shape:
        return View.allocate(element.dtype, shape)
    geometry = [context.view(value) if value else None for value in node.inputs[1:]]
    axes = [ResizedAxis(context, operator, which, x.shape[axis], *geometry) for which, axis in enumerate(operator.axes)]
    view = context.view(x)
    if operator.is_on_codes(x.element):
        routine = _unsigned_codes if x.dtype.kind == "u" else _signed_codes
        return context.map(shape, routine(context, view, axes, shape).cast(x.dtype))
    if operator.interpolation is Interpolation.NEAREST or not axes:
        stored = _nearest(context, view, [axis.filter(np.dtype(np.float32)) for axis in axes], shape)
        if element != x.element:
            stored = quantized.encode(quantized.decode(stored, x.element, shape), element, shape)
    else:
        decline_unless(is_real(x.element) or x.dtype.itemsize < 8, f"interpolating {x.dtype} has no kernel")
        dtype = np.dtype(np.float64 if x.dtype.itemsize > 2 and x.dtype != np.float32 else np.float32)
        view = context.map(x.shape, context.real(x, x.shape)) if x.quantization else view
        total = _interpolated(context, view, [axis.filter(dtype) for axis in axes])
        stored = quantized.encode(total, element, shape) if is_real(element) else _rounded(total, element, operator)
    for axis in axes if operator.coordinates is Coordinates.REGION else ():
        outside = _along(axis.outside().index(0, 0), axis.axis, shape)
        stored = select(outside, literal(element.encode(operator.fill), element.dtype), stored)
    return context.map(shape, stored)


def _rounded(total: Expression, element: Element, operator: Resize) -> Expression:
    """As a plain integer. Only a cubic filter can leave the range of its inputs."""
    wide = np.int32 if element.dtype.itemsize < 4 else np.int64
    if operator.interpolation is Interpolation.LINEAR and element.dtype.kind == "u":
        return (total + 0.5).cast(wide).cast(element.dtype)
    return round_half_away(clamp(total, *code_range(element.dtype))).cast(wide).cast(element.dtype)


def _shrinks(filter: Filter, shape: Shape) -> bool:
    return bounds(filter.outputs - shape[filter.axis])[1] < 0


def _cheapest_first(filters: Sequence[Filter], shape: Shape) -> list[Filter]:
    """An outer axis blends long runs of memory, so it comes when there is most data: first if it shrinks, or last."""
    shrinking = [filter for filter in filters if _shrinks(filter, shape)]
    return shrinking + [filter for filter in reversed(filters) if filter not in shrinking]


def _resized(shape: Shape, *filters: Filter) -> Shape:
    outputs = {filter.axis: filter.outputs for filter in filters}
    return tuple(outputs.get(axis, extent) for axis, extent in enumerate(shape))


def _along(row: View, axis: int, shape: Shape) -> Expression:
    """One row of a table, at each position's index along the axis."""
    for _ in shape[axis + 1 :]:
        row = row.expand(row.rank)
    return load(row.broadcast(shape))


def _gather(view: View, shape: Shape, indices: dict[int, Expression]) -> Expression:
    """The view at computed indices along some axes. The shape may have further axes, along which it repeats."""
    strides = [0 if axis in indices else stride for axis, stride in enumerate(view.strides)]
    moves = [(index, view.shape[axis], view.strides[axis]) for axis, index in indices.items()]
    return load(replace(view, shape=shape, strides=(*strides, *[0] * (len(shape) - view.rank))), *moves)


def _taps(filter: Filter, shape: Shape) -> list[tuple[Expression, ...]]:
    """The index and the weight of each."""
    return [
        tuple(_along(table.index(0, tap), filter.axis, shape) for table in (filter.indices, filter.weights))
        for tap in range(int(filter.taps))
    ]


def _nearest(context: Context, view: View, filters: Sequence[Filter], shape: Shape) -> Expression:
    def picked(view: View, filters: Sequence[Filter], shape: Shape) -> Expression:
        return _gather(view, shape, {filter.axis: _taps(filter, shape)[0][0] for filter in filters})

    if len(filters) > 1 and filters[-1].axis == view.rank - 1 and not any(_shrinks(f, view.shape) for f in filters):
        # Elements are picked one by one along the last axis, so that is done once for all copies of a row.
        rows = _resized(view.shape, filters[-1])
        view, filters = context.map(rows, picked(view, filters[-1:], rows)), filters[:-1]
    return picked(view, filters, shape)


def _interpolated(context: Context, view: View, filters: Sequence[Filter]) -> Expression:
    """In the weights' type."""
    if all(f.taps == 2 and f.axis < view.rank - 1 and _shrinks(f, view.shape) for f in filters) and len(filters) == 2:
        return _blend(view, filters, _resized(view.shape, *filters), {})  # No row would be used twice.
    *first, last = _cheapest_first(filters, view.shape)
    for filter in first:
        view = context.map(_resized(view.shape, filter), _filtered(context, view, filter))
    return _filtered(context, view, last)


def _filtered(context: Context, view: View, filter: Filter) -> Expression:
    shape = _resized(view.shape, filter)
    if isinstance(filter.taps, int) and filter.taps <= _MOST_UNROLLED_TAPS:
        return _blend(view, [filter], shape, {})
    whole = (*shape, filter.taps)

    def spread(table: View) -> Expression:
        strides = [table.strides[1] * (axis == filter.axis) for axis in range(view.rank)]
        return load(replace(table, shape=whole, strides=(*strides, table.strides[0])))

    values = _gather(view, whole, {filter.axis: spread(filter.indices)}).cast(filter.weights.dtype)
    return load(context.reduce(shape, (filter.taps,), values * spread(filter.weights), "add"))


def _blend(view: View, filters: Sequence[Filter], shape: Shape, indices: dict[int, Expression]) -> Expression:
    """The weighted sum along the filters' axes, where other axes are at `indices`."""
    filter, *others = filters
    total = None
    for index, weight in _taps(filter, shape):
        place = indices | {filter.axis: index}
        value = _blend(view, others, shape, place) if others else _gather(view, shape, place).cast(weight.dtype)
        if total is None:
            total = value * weight
        else:
            total = multiply_add(value, weight, total) if weight.dtype.kind == "f" else value * weight + total
    assert total is not None
    return total


def _signed_codes(context: Context, view: View, axes: Sequence[ResizedAxis], shape: Shape) -> Expression:
    """Integer sums are exact, so the two axes can be blended one after the other."""
    first, second = _cheapest_first([axis.fixed_point_filter(np.dtype(np.int32)) for axis in axes], view.shape)
    if view.dtype.itemsize > 1:
        second = second._replace(weights=context.map(second.weights.shape, load(second.weights).cast(np.int64)))
    total = _filtered(context, context.map(_resized(view.shape, first), _filtered(context, view, first)), second)
    half = 1 << (2 * FRACTION_BITS - 1)
    return (total + (total >> (8 * total.dtype.itemsize - 1)) + half) >> (2 * FRACTION_BITS)  # Ties away from zero.


def _unsigned_codes(context: Context, view: View, axes: Sequence[ResizedAxis], shape: Shape) -> Expression:
    """Rounding errors decide ties, so the four corners are weighted and added exactly as the definition does."""
    vertical, horizontal = (axis.float32_filter() for axis in axes)
    corners = (
        _gather(view, shape, {vertical.axis: row, horizontal.axis: column}).cast(np.float32) * down * across
        for (column, across), (row, down) in itertools.product(_taps(horizontal, shape), _taps(vertical, shape))
    )
    total: Expression = functools.reduce(operators.add, corners)
    return (total + 0.5).cast(np.int32)
