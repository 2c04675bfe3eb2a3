"""The kernel of `Map`: a plain loop nest, or tiles where it changes a layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ulna.backends.cpu.ir import Index
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.nest import (
    Nest,
    fitted,
    independent_of,
    lanes_for,
    loop_axes,
    loops_over,
    operation_count,
)
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.backends.cpu.kernels.strided import is_short, is_unit, load_transposed, store_interleaved
from ulna.graph import Shape
from ulna.graph.dimensions import bounds, product
from ulna.lowering.axes import Axis
from ulna.lowering.expression import Access, Expression, rebuild, walk
from ulna.lowering.primitives import Map
from ulna.lowering.views import View

TRANSPOSED_BLOCK = 64
"""A transposing map comes back to each line of its source, so it works on only this many at a time."""
COSTLIEST_TRANSPOSED = 64
"""A tile repeats the expression's code, and beyond this the arithmetic hides the loads anyway."""


def emit_map(kernel: Kernel, primitive: Map, *, by_rows: bool) -> Extent:
    """With `by_rows`, the kernel's rows are the indices of axis 1."""
    output, expression = primitive.output, primitive.expression
    if not output.rank:  # Such as the product of two scales, which each dynamically quantized layer has.
        expression = rebuild(expression, lambda node: _as_argument(node, ()) if node.dtype == np.float32 else node)
    elif expression.dtype.kind in "iu":  # A detector fills its list of labels a class at a time.
        expression = _as_argument(expression, output.shape)
    axes = loop_axes(output.shape, 0, [output], [expression], by_rows)
    nest = Nest(kernel, axes, lanes_for(kernel, axes[-1].extent, [expression]))
    operations = product(output.shape) * operation_count(primitive.expression)
    if _interleaves(primitive, axes[by_rows:]):
        nest = Nest(kernel, axes[:-1], fitted(kernel.recipes.lanes, axes[-2].extent))
        _emit_interleaving(nest, primitive, axes[-1])
        return nest.extent(operations, "interleaving map")
    if across := _contiguous_in_source(expression, axes):
        _emit_transposing(kernel, primitive, axes, across, by_rows=by_rows)
        return replace(nest.extent(operations, "transposing map"), grain=4 if across is axes[0] else 1)
    for outer in nest.outer_loops():
        invariants = Renderer(Position(kernel, outer))
        for node in independent_of(nest.inner.number, expression):
            invariants(node)
        for position in nest.inner_loop(outer):
            position.store(output, Renderer(position, values=dict(invariants.values))(expression))
    return nest.extent(operations, "map")


def _as_argument(node: Expression, shape: Shape) -> Expression:
    """A literal as a load, so that maps which differ only in their numbers share a kernel."""
    if node.function != "literal":
        return node
    return Expression("load", node.dtype, (), Access(View.of_array(np.array(node.detail, node.dtype)).broadcast(shape)))


def _interleaves(primitive: Map, axes: Sequence[Axis]) -> bool:
    """Whether the last axis is too short for a vector, as an image's colours are, and the one before it will do."""
    if len(axes) < 2 or axes[-1].extent not in (2, 3):
        return False
    (pixels, _), (channels, count) = axes[-2:]
    loads = [node for node in walk(primitive.expression) if node.function == "load"]
    are_plain = all(not node.arguments and is_short(node.detail.view.strides[pixels]) for node in loads)
    return are_plain and (primitive.output.strides[pixels], primitive.output.strides[channels]) == (count, 1)


def _emit_interleaving(nest: Nest, primitive: Map, channels: Axis) -> None:
    for outer in nest.outer_loops():
        for position in nest.inner_loop(outer):
            places = ({**position.coordinates, channels.number: channel} for channel in range(channels.extent))
            planes = (Renderer(replace(position, coordinates=place))(primitive.expression) for place in places)
            store_interleaved(position.address(primitive.output), [plane.splat(position.lanes) for plane in planes])


def _transposed_loads(expression: Expression, inner: Axis, across: Axis) -> list[Expression]:
    loads = (node for node in walk(expression) if node.function == "load" and not node.arguments)
    return [
        n
        for n in loads
        if n.detail.view.strides[across.number] == 1 and not is_unit(n.detail.view.strides[inner.number])
    ]


def _contiguous_in_source(expression: Expression, axes: Sequence[Axis]) -> Axis | None:
    """An outer axis along which a load is contiguous that is not so along the inner one, if tiles would pay."""
    *outer, inner = axes
    if bounds(inner.extent)[1] < 4 or operation_count(expression) > COSTLIEST_TRANSPOSED:
        return None
    long = (axis for axis in outer if bounds(axis.extent)[1] >= 4)
    return next((axis for axis in long if _transposed_loads(expression, inner, axis)), None)


def _emit_transposing(kernel: Kernel, primitive: Map, axes: Sequence[Axis], across: Axis, *, by_rows: bool) -> None:
    """Tiles of a few indices of `across` by a vector of the inner axis."""
    inner, rows = axes[-1], (kernel.first_row, kernel.end_row)
    loads = _transposed_loads(primitive.expression, inner, across)
    is_narrow = all(node.dtype.itemsize < 4 for node in loads)
    lanes = fitted(8 if is_narrow else kernel.recipes.lanes, inner.extent)
    height = fitted(min(8 if is_narrow else 4, lanes), across.extent)

    def strips() -> Iterator[tuple[Index, int]]:
        if across is axes[0] and by_rows:  # A band's buffer holds no other rows.
            yield from ((rows[0] + some.start, some.width) for some in kernel.sweep(rows[1] - rows[0], height))
        else:
            span = rows if across is axes[0] else None
            yield from ((some.start, some.width) for some in kernel.sweep(kernel.size(across.extent), height, span))

    def tile(corner: dict[int, Index], count: int, lanes: int) -> None:
        position = Position(kernel, corner, inner.number, lanes)
        views = (node.detail.view for node in loads)
        lines = [load_transposed(position.address(view), position.lane_stride(view), lanes, count) for view in views]
        for offset, values in enumerate(zip(*lines, strict=True)):
            line = replace(position, coordinates=corner | {across.number: corner[across.number] + offset})
            renderer = Renderer(line, values=dict(zip(loads, values, strict=True)))
            line.store(primitive.output, renderer(primitive.expression))

    others = [axis for axis in axes[:-1] if axis is not across]
    length, is_long = kernel.size(inner.extent), bounds(inner.extent)[1] > 2 * TRANSPOSED_BLOCK
    for outer in loops_over(kernel, others, None if across is axes[0] else rows, unrolled=False):
        for block in kernel.blocks(length, TRANSPOSED_BLOCK) if is_long else [None]:
            for first, count in strips():
                for stretch in kernel.sweep(length, lanes, block):
                    tile(outer | {across.number: first, inner.number: stretch.start}, count, stretch.width)
