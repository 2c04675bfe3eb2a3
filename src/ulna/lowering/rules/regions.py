"""Pooling regions: each cell combines as many pixels or bilinear samples as its region's size asks for."""

from __future__ import annotations

import functools
import operator as arithmetic
from typing import NamedTuple

import numpy as np

from ulna.graph import Dimension, Node, Shape, Value
from ulna.lowering import quantized
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import (
    Expression,
    call,
    check,
    coordinate,
    literal,
    load,
    maximum,
    minimum,
    result,
    select,
    size,
)
from ulna.lowering.primitives import RaggedReduce
from ulna.lowering.views import View
from ulna.ops.regions import MOST_SAMPLES, RegionAlign, RegionMaximum


class _Grid(NamedTuple):
    """The samples of each region along one axis. All are [regions]."""

    start: View
    spacing: View
    samples: View
    """In a cell."""


@lowers(RegionAlign)
def lower_region_align(context: Context, node: Node, operator: RegionAlign) -> View:
    x, _, images = node.operands
    view, shape, grids = context.view(x), node.output.shape, [_grid(context, node, operator, axis) for axis in (0, 1)]
    iterated = (*shape, 1)

    def of_region(values: View) -> Expression:
        return load(View(values.buffer, iterated, (*values.strides, 0, 0, 0, 0), values.offset))

    picture = of_region(_checked_images(context, images, x)), x.shape[0], view.strides[0]
    down, across = (literal(operator.samples, np.int32) if operator.samples else of_region(g.samples) for g in grids)
    line = coordinate(4) / across
    samples = coordinate(1) * down + line, coordinate(2) * across + (coordinate(4) - line * across)
    rows, columns = (
        _neighbours(of_region(grid.start), of_region(grid.spacing), sample, extent)
        for grid, sample, extent in zip(grids, samples, x.shape[1:3], strict=True)
    )
    channels = View(view.buffer, iterated, (0, 0, 0, view.strides[3], 0), view.offset)
    terms = []
    for row, row_weight in rows:
        for column, column_weight in columns:
            stored = load(channels, picture, (row, x.shape[1], view.strides[1]), (column, x.shape[2], view.strides[2]))
            pixel = quantized.decode(stored, x.element, iterated)
            terms.append(pixel * (row_weight * column_weight).cast(pixel.dtype))

    down, across = (load(View(g.samples.buffer, shape, (*g.samples.strides, 0, 0, 0))) for g in grids)
    count, total = down * across, result(terms[0].dtype)
    operand = functools.reduce(maximum if operator.takes_largest else arithmetic.add, terms)
    pooled = select(count > 0, total if operator.takes_largest else total * (1 / count.cast(total.dtype)), 0)
    output, expression = View.allocate(x.dtype, shape), quantized.encode(pooled, x.element, shape)
    return context.emit(
        RaggedReduce(output, expression, operand, count, "maximum" if operator.takes_largest else "add")
    )


@lowers(RegionMaximum)
def lower_region_maximum(context: Context, node: Node, operator: RegionMaximum) -> View:
    (x, *grid, images), shape = node.operands, node.output.shape
    view, iterated = context.view(x), (*shape, 1)

    def span(axis: int, over: Shape) -> tuple[Expression, Expression]:
        """Along axis 1 or 2, where a cell starts in the image, and how many pixels it has there."""
        edges = context.view(grid[axis - 1])
        strides = (edges.strides[0], *(edges.strides[1] if other == axis else 0 for other in range(1, len(over))))
        sides = (View(edges.buffer, over, strides, edges.offset + side * edges.strides[1]) for side in range(2))
        start, end = (minimum(maximum(load(side), 0), size(x.shape[axis])) for side in sides)
        return start, maximum(end - start, 0)

    (top, _), (left, across) = span(1, iterated), span(2, iterated)
    line, numbers = coordinate(4) / across, _checked_images(context, images, x)
    image = load(View(numbers.buffer, iterated, (*numbers.strides, 0, 0, 0, 0)))
    indices = zip((image, top + line, left + coordinate(4) - line * across), x.shape, view.strides, strict=False)
    stored = load(View(view.buffer, iterated, (0, 0, 0, view.strides[3], 0), view.offset), *indices)
    pixel, count = quantized.decode(stored, x.element, iterated), span(1, shape)[1] * span(2, shape)[1]
    largest = quantized.encode(select(count > 0, result(pixel.dtype), 0), x.element, shape)
    return context.emit(RaggedReduce(View.allocate(x.dtype, shape), largest, pixel, count, "maximum"))


def _checked_images(context: Context, images: Value, x: Value) -> View:
    image = context.stored(images, images.shape).cast(np.int64)
    image = check((image >= 0) & (image < size(x.shape[0], np.int64)), image, "a region lies in no image of the batch")
    return context.map(images.shape, image.cast(np.int32))


def _grid(context: Context, node: Node, operator: RegionAlign, axis: int) -> _Grid:
    regions, shape = node.operands[1], node.output.shape[:1]
    stored = (load(context.view(regions).index(1, side - axis)) for side in (1, 3))
    reals = (quantized.decode(side, regions.element, shape) for side in stored)
    start, end = (side * operator.scale - 0.5 * operator.half_pixel for side in reals)
    cell = (end - start if operator.half_pixel else maximum(1, end - start)) / operator.size[axis]
    is_sane = (abs(cell) <= MOST_SAMPLES) & (abs(start) < np.inf)
    cell = check(is_sane, select(is_sane, cell, 0), "a region is too large to sample")
    samples = literal(operator.samples, cell.dtype) if operator.samples else maximum(call("ceiling", cell), 0)
    return _Grid(*(context.map(shape, part) for part in (start, cell / maximum(samples, 1), samples.cast(np.int32))))


def _neighbours(
    start: Expression, spacing: Expression, sample: Expression, extent: Dimension
) -> list[tuple[Expression, Expression]]:
    """Along one axis, the two pixels around a sample, with their weights. A load limits the second to the image."""
    position, edge = start + spacing * (sample.cast(start.dtype) + 0.5), size(extent, start.dtype)
    inside = minimum(maximum(position, 0), edge - 1)
    low = inside.cast(np.int32)
    fraction, is_near = inside - low.cast(start.dtype), (position >= -1) & (position <= edge)
    return [(low, select(is_near, 1 - fraction, 0)), (low + 1, select(is_near, fraction, 0))]
