"""Resizing gathers through small tables of indices and weights, one axis at a time where it interpolates."""

from __future__ import annotations

import functools
import itertools
import operator as operators
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulna.graph import Dimension, Node, Shape, Value
from ulna.graph.dimensions import bounds
from ulna.graph.types import DType
from ulna.lowering import quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, coordinate, load, maximum, minimum, select, size
from ulna.lowering.functions import multiply_add
from ulna.lowering.views import View
from ulna.ops.elementwise import is_real
from ulna.ops.resize import ALIGNED, CENTERED, FRACTION_BITS, HALF_PIXELS, Coordinates, Interpolation, Nearest, Resize
from ulna.records import Array

_MOST_TAPS = 32
"""Along one axis. Each is a load in the kernel."""


class _Tap(NamedTuple):
    """For each output index along an axis, one of the input indices that it reads, and with what weight."""

    axis: int
    indices: View
    weights: View

    def along(self, table: View, shape: Shape) -> Expression:
        for _ in shape[self.axis + 1 :]:
            table = table.expand(table.rank)
        return load(table.broadcast(shape))

    def weight(self, shape: Shape) -> Expression:
        return self.along(self.weights, shape)


@lowers(Resize)
def lower_resize(context: Context, node: Node, operator: Resize) -> View:
    (x,), shape, element = node.operands, node.output.shape, node.output.element
    decline_unless(not operator.region, "resizing a region has no kernel")
    if 0 in shape:
        return View.allocate(element.dtype, shape)
    if operator.is_on_codes(x.element):
        routine = _unsigned_codes if x.dtype.kind == "u" else _signed_codes
        return context.map(shape, routine(context, x, operator, shape).cast(x.dtype))
    values = context.real(x, x.shape)
    taps = [_taps(context, operator, which, x.shape[axis], values.dtype) for which, axis in enumerate(operator.axes)]
    if operator.interpolation is Interpolation.NEAREST or not taps:
        picked = _gather(context.view(x), shape, *(tap for (tap,) in taps))
        if element != x.element:
            picked = quantized.encode(quantized.decode(picked, x.element, shape), element, shape)
        return context.map(shape, picked)
    decline_unless(is_real(x.element), f"interpolating {x.dtype} has no kernel")
    view = context.view(x) if values.dtype == x.dtype else context.map(x.shape, values)
    for axis_taps in _cheapest_first(taps, x.shape):
        view = _blend(context, view, axis_taps)
    return view if view.dtype == element.dtype else context.map(shape, quantized.encode(load(view), element, shape))


def _cheapest_first(taps: list[list[_Tap]], shape: Shape) -> list[list[_Tap]]:
    """An outer axis blends long runs of memory, so it comes when there is most data: first if it shrinks, or last."""
    shrinking = [group for group in taps if bounds(group[0].indices.shape[0] - shape[group[0].axis])[1] < 0]
    return shrinking + [group for group in reversed(taps) if group not in shrinking]


def _gather(view: View, shape: Shape, *taps: _Tap) -> Expression:
    moves = [(tap.along(tap.indices, shape), view.shape[tap.axis], view.strides[tap.axis]) for tap in taps]
    axes = [tap.axis for tap in taps]
    strides = tuple(0 if axis in axes else stride for axis, stride in enumerate(view.strides))
    return load(replace(view, shape=shape, strides=strides), *moves)


def _blend(context: Context, view: View, taps: list[_Tap]) -> View:
    """In the weights' type."""
    axis, dtype = taps[0].axis, taps[0].weights.dtype
    shape = (*view.shape[:axis], *taps[0].indices.shape, *view.shape[axis + 1 :])
    (value, weight), *others = [(_gather(view, shape, tap).cast(dtype), tap.weight(shape)) for tap in taps]
    total = value * weight
    for value, weight in others:
        total = multiply_add(value, weight, total) if dtype.kind == "f" else value * weight + total
    return context.map(shape, total)


def _signed_codes(context: Context, x: Value, operator: Resize, shape: Shape) -> Expression:
    """Integer sums are exact, so the two axes can be blended one after the other."""
    view = context.view(x)
    tables = [operator.fixed_point_taps(which, int(x.shape[axis])) for which, axis in enumerate(operator.axes)]
    taps = [_constant_taps(axis, *pair, np.dtype(np.int32)) for axis, pair in zip(operator.axes, tables, strict=True)]
    first, second = _cheapest_first(taps, x.shape)
    if x.dtype.itemsize > 1:
        second = [
            tap._replace(weights=context.map(tap.weights.shape, load(tap.weights).cast(np.int64))) for tap in second
        ]
    total = load(_blend(context, _blend(context, view, first), second))
    half = 1 << (2 * FRACTION_BITS - 1)
    return (total + (total >> (8 * total.dtype.itemsize - 1)) + half) >> (2 * FRACTION_BITS)  # Ties away from zero.


def _unsigned_codes(context: Context, x: Value, operator: Resize, shape: Shape) -> Expression:
    """Rounding errors decide ties, so the four corners are weighted and added exactly as the definition does."""
    rows, columns = (
        _constant_taps(axis, *operator.float32_taps(which, int(x.shape[axis])), np.dtype(np.float32))
        for which, axis in enumerate(operator.axes)
    )
    corners = (
        _gather(context.view(x), shape, row, column).cast(np.float32) * row.weight(shape) * column.weight(shape)
        for column, row in itertools.product(columns, rows)
    )
    total: Expression = functools.reduce(operators.add, corners)
    return (total + 0.5).cast(np.int32)


def _constant_taps(axis: int, indices: Array, weights: Array, dtype: DType) -> list[_Tap]:
    decline_unless(len(indices) <= _MOST_TAPS, f"a filter of {len(indices)} taps has no kernel")
    pairs = zip(indices.astype(np.int32), weights.astype(dtype), strict=True)
    return [_Tap(axis, View.of_array(index), View.of_array(weight)) for index, weight in pairs]


def _taps(context: Context, operator: Resize, which: int, extent: Dimension, dtype: DType) -> list[_Tap]:
    """Constants if the sizes are known. Otherwise kernels fill the tables, unless the filter needs to wait for them."""
    axis, count = operator.axes[which], operator.sizes[which]
    is_simple = operator.interpolation is not Interpolation.CUBIC and not operator.antialias
    if not is_simple or (isinstance(extent, int) and isinstance(count, int)):
        return _constant_taps(axis, *operator.taps(which, int(extent)), dtype)

    def tap(index: Expression, weight: Expression) -> _Tap:
        # A gather keeps its index within the axis, which repeats the edge.
        return _Tap(axis, context.map((count,), index.cast(np.int32)), context.map((count,), weight.cast(dtype)))

    position = minimum(maximum(_position(operator, which, extent), 0), size(extent - 1, np.float32))
    low = call("floor", position)
    fraction = position - low
    if operator.interpolation is Interpolation.LINEAR:
        return [tap(low, 1 - fraction), tap(low + 1, fraction)]
    rounds_up = {
        Nearest.FLOOR: fraction >= 1,
        Nearest.CEILING: fraction > 0,
        Nearest.HALF_UP: fraction >= 0.5,
        Nearest.HALF_DOWN: fraction > 0.5,
    }[operator.nearest]
    indices = context.map((count,), low.cast(np.int32) + rounds_up.cast(np.int32))
    return [_Tap(axis, indices, View.of_array(np.ones(1, dtype)))]


def _position(operator: Resize, which: int, extent: Dimension) -> Expression:
    """`Resize.positions`, over the output's indices along the axis."""
    mode, given, wanted = operator.coordinates, size(extent, np.float32), size(operator.sizes[which], np.float32)
    index = coordinate(0).cast(np.float32) + 0.5 * (mode in CENTERED)
    length = given * operator.scales[which] if operator.scales else wanted
    scale = operator.scales[which] if operator.scales else length / given
    position = index / scale if operator.divides else index * (given / length)
    if mode in ALIGNED:
        aligned = index * (given - 1) / (length - 1) if operator.divides else index * ((given - 1) / (length - 1))
        return select(length > 1, aligned, position)
    if mode is Coordinates.HALF_PIXEL_SYMMETRIC:
        position += given / 2 * (1 - wanted / length)
    position -= 0.5 * (mode in HALF_PIXELS)
    return select(wanted > 1, position, 0) if mode is Coordinates.HALF_PIXEL_OR_ORIGIN else position
