"""Operators that follow indices. Each loads or stores at computed coordinates, after the indices are checked."""

from __future__ import annotations

import math

import numpy as np

from ulna.errors import InputError
from ulna.graph import Dimension, Element, Node, Shape, Symbolic
from ulna.graph.dimensions import assume_at_least, product
from ulna.graph.types import is_float
from ulna.lowering import procedures, quantized
from ulna.lowering.context import Context, decline_unless, lowers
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
from ulna.lowering.rules.reduction import around_axis, encoded
from ulna.lowering.views import View
from ulna.ops.indexing import (
    Gather,
    GatherElements,
    GatherND,
    Indexing,
    Merge,
    OneHot,
    Range,
    ReverseSequence,
    Scatter,
    ScatterElements,
    ScatterND,
    UpdateSlice,
)
from ulna.ops.overlap import OverlapAdd
from ulna.ops.reduction import Reduction, SegmentReduce, identity
from ulna.records import Array

_SEGMENT_MERGES = {
    Reduction.SUM: Merge.ADD,
    Reduction.PRODUCT: Merge.MULTIPLY,
    Reduction.MAXIMUM: Merge.MAXIMUM,
    Reduction.MINIMUM: Merge.MINIMUM,
}


def _signed(view: View) -> Expression:
    """Indices as int32 where that holds them all, or else as int64."""
    return load(view).cast(np.int32 if np.can_cast(view.dtype, np.int32) else np.int64)


def checked_positions(context: Context, operator: Indexing, indices: View, extent: Dimension) -> View:
    """The indices as checked int32 offsets into an axis."""
    index = _signed(indices)
    limit = size(extent, index.dtype)
    if operator.wraps_negative:
        index = select(index < 0, index + limit, index)
    index = check((index >= 0) & (index < limit), index, f"an index is out of range for an axis of extent {extent}")
    return context.map(indices.shape, index.cast(np.int32))


def _table_and_indices(context: Context, node: Node) -> tuple[View, View]:
    """An empty table gets an element to read, since a kernel finishes before a failed check is seen."""
    x, indices = map(context.view, node.operands)
    if not all(assume_at_least(extent, 1) for extent in x.shape):
        x = View.of_array(np.zeros((), x.dtype)).broadcast(x.shape)
    return x, indices


def _placed(view: View, axes: list[int], shape: Shape) -> View:
    """The view with its axes at these places in a larger shape, and repeated along the others."""
    strides = dict(zip(axes, view.strides, strict=True))
    return View(view.buffer, shape, tuple(strides.get(axis, 0) for axis in range(len(shape))), view.offset)


def _pinned(view: View, axis: int, shape: Shape) -> View:
    """The view over another shape, with `axis` held at index 0 for a computed index to move along."""
    return view.slice(axis, 0, 1).region([0] * view.rank, shape)


@lowers(Gather)
def lower_gather(context: Context, node: Node, operator: Gather) -> View:
    x, indices = _table_and_indices(context, node)
    shape, axis, batch = node.output.shape, operator.axis, operator.batch_rank
    end = axis + indices.rank - batch
    positions = _placed(
        checked_positions(context, operator, indices, x.shape[axis]), [*range(batch), *range(axis, end)], shape
    )
    rest = _placed(x.index(axis, 0), [*range(axis), *range(end, len(shape))], shape)
    return context.map(shape, load(rest, (load(positions), x.shape[axis], x.strides[axis])))


@lowers(GatherND)
def lower_gather_nd(context: Context, node: Node, operator: GatherND) -> View:
    x, indices = _table_and_indices(context, node)
    shape, batch, last = node.output.shape, operator.batch_rank, indices.rank - 1
    rest, moves = x, []
    for entry in range(int(indices.shape[-1])):
        extent, stride = x.shape[batch + entry], x.strides[batch + entry]
        positions = checked_positions(context, operator, indices.index(last, entry), extent)
        moves.append((load(_placed(positions, list(range(last)), shape)), extent, stride))
        rest = rest.index(batch, 0)
    return context.map(shape, load(_placed(rest, [*range(batch), *range(last, len(shape))], shape), *moves))


@lowers(GatherElements)
def lower_gather_elements(context: Context, node: Node, operator: GatherElements) -> View:
    x, indices = _table_and_indices(context, node)
    shape, axis = node.output.shape, operator.axis
    position = load(checked_positions(context, operator, indices, x.shape[axis]))
    return context.map(shape, load(_pinned(x, axis, shape), (position, x.shape[axis], x.strides[axis])))


@lowers(ScatterND)
def lower_scatter_nd(context: Context, node: Node, operator: ScatterND) -> View:
    x, indices, _ = node.operands
    depth, view = int(indices.shape[-1]), context.view(indices)
    row = literal(0, np.int32)
    for entry, extent in enumerate(x.shape[:depth]):
        row = row * size(extent) + load(checked_positions(context, operator, view.index(view.rank - 1, entry), extent))
    return _scatter_rows(context, node, operator, context.map(indices.shape[:-1], row), depth)


@lowers(ScatterElements)
def lower_scatter_elements(context: Context, node: Node, operator: ScatterElements) -> View:
    (x, indices, updates), axis = node.operands, operator.axis
    positions = checked_positions(context, operator, context.view(indices), x.shape[axis])
    if indices.shape[:axis] + indices.shape[axis + 1 :] == x.shape[:axis] + x.shape[axis + 1 :]:
        old, places, new = (around_axis(context, v, axis) for v in (context.view(x), positions, context.view(updates)))
        return context.reshape(scattered(context, old, places, new, operator.merge, x.element), x.shape)
    row = literal(0, np.int32)
    for other, extent in enumerate(x.shape):
        row = row * size(extent) + (load(positions) if other == axis else coordinate(other))
    return _scatter_rows(context, node, operator, context.map(indices.shape, row), x.rank)


def _scatter_rows(context: Context, node: Node, operator: Scatter, targets: View, depth: int) -> View:
    """Scatter into the rows that the first `depth` axes number."""
    x, _, updates = node.operands
    rows, width, count = product(x.shape[:depth]), product(x.shape[depth:]), product(targets.shape)
    old = context.reshape(context.view(x), (1, rows, width))
    new = context.reshape(context.view(updates), (1, count, width))
    if count != 0 and (winners := _constant_winners(node, operator, depth)) is not None:
        last = load(View.of_array(winners).expand(1, width).broadcast(old.shape))
        merged = select(last < 0, load(old), load(_pinned(new, 1, old.shape), (last, count, new.strides[1])))
        return context.reshape(context.map(old.shape, merged), x.shape)
    positions = context.reshape(targets, (1, count)).expand(2, width)
    return context.reshape(scattered(context, old, positions, new, operator.merge, x.element), x.shape)


def scattered(context: Context, old: View, positions: View, updates: View, merge: Merge, element: Element) -> View:
    """A changed copy of `old`. The views are as `procedures.Scatter` has them."""
    if merge is Merge.UPDATE:
        return _merged(context, context.map(old.shape, load(old)), positions, load(updates), merge)
    reals = context.map(old.shape, _summable(old, element))
    return encoded(context, _merged(context, reals, positions, _summable(updates, element), merge), element)


def _merged(context: Context, output: View, positions: View, update: Expression, merge: Merge) -> View:
    standing = result(output.dtype)
    merged = update if merge is Merge.UPDATE else call(merge.name.lower(), standing, update)
    if is_float(output.dtype) and merge in (Merge.MAXIMUM, Merge.MINIMUM):
        merged = select(standing.equals(standing), merged, standing)
    if 0 in positions.shape:
        return output
    decline_unless(output.shape[1] != 0, "there is no kernel that scatters into an empty tensor")
    return context.emit(procedures.Scatter(output, merged, positions))


def _summable(view: View, element: Element) -> Expression:
    real = quantized.decode(load(view), element, view.shape)
    return real.cast(np.int32) if real.dtype.itemsize < 4 else real


@lowers(SegmentReduce)
def lower_segment_reduce(context: Context, node: Node, operator: SegmentReduce) -> View:
    """A scatter, with one more segment for the slices that are left out."""
    (x, ids), segments = node.operands, operator.count
    count, width = product(ids.shape), product(x.shape[ids.rank :])
    index = _signed(context.view(ids))
    limit = size(segments, index.dtype)
    index = check(index < limit, select(index < 0, limit, index), f"a segment id is not below {segments}")
    positions = context.reshape(context.map(ids.shape, index.cast(np.int32)), (1, count)).expand(2, width)
    terms = quantized.decode(load(context.reshape(context.view(x), positions.shape)), x.element, positions.shape)
    start = np.nan_to_num(np.array(identity(operator.kind, terms.dtype), terms.dtype))
    totals = context.map((1, segments + 1, width), literal(start, terms.dtype))
    totals = _merged(context, totals, positions, terms, _SEGMENT_MERGES[operator.kind]).slice(1, 0, segments)
    return encoded(context, context.reshape(totals, node.output.shape), x.element)


def _constant_winners(node: Node, operator: Scatter, depth: int) -> Array | None:
    """For each row the last update that names it, or -1, if that is known now. The scatter is then a gather."""
    x, indices, updates = node.operands
    if operator.merge is not Merge.UPDATE or indices.data is None or not (x.type.is_static and updates.type.is_static):
        return None
    shape = updates.type.static_shape[: updates.rank - x.rank + depth]
    numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    try:
        return node.evaluate([np.full(x.type.static_shape[:depth], -1, np.int32), indices.data, numbers])[0].ravel()
    except InputError:  # The kernel's own check reports it, if the layer ever runs.
        return None


@lowers(OverlapAdd)
def lower_overlap_add(context: Context, node: Node, operator: OverlapAdd) -> View:
    """Each line of places is added to a padded plane at once. A line may start at any element of it."""
    (x,), window = node.operands, operator.window
    (planes, *lines, width), step = x.shape, window.strides[-1]
    terms = context.reshape(context.view(x), (planes, product(lines), width))
    sums = context.map((planes, *operator.padded_space), literal(0, _summable(terms, x.element).dtype))
    moves = zip((*window.dilations, *window.strides[:-1]), (*sums.strides[1:], *sums.strides[1:-1]), strict=True)
    offsets = (coordinate(axis) * size(gap * stride) for axis, (gap, stride) in enumerate(moves))
    starts = context.reshape(context.map(tuple(lines), sum(offsets, literal(0, np.int32))), terms.shape[1:2])
    plane = product(operator.padded_space)
    targets = View(sums.buffer, (planes, plane - (width - 1) * step, width), (plane, 1, step))
    _merged(context, targets, starts.expand(1, width).broadcast(terms.shape), _summable(terms, x.element), Merge.ADD)
    corner = (0, *(before for before, _ in window.padding))
    return encoded(context, sums.region(corner, node.output.shape), x.element)


@lowers(UpdateSlice)
def lower_update_slice(context: Context, node: Node, operator: UpdateSlice) -> View:
    x, update, corner = map(context.view, node.operands)
    if update.shape == x.shape or 0 in update.shape:
        return update if update.shape == x.shape else x
    inside, moves = literal(True, bool), []
    for axis, (extent, own, stride) in enumerate(zip(x.shape, update.shape, update.strides, strict=True)):
        if own != extent:
            start = _signed(corner.index(0, axis).broadcast(x.shape))
            index = coordinate(axis) - minimum(maximum(start, 0), size(extent - own, start.dtype)).cast(np.int32)
            inside &= (index >= 0) & (index < size(own))
            moves.append((index, own, stride))
            update = update.slice(axis, 0, extent, 0)
    return context.map(x.shape, select(inside, load(update, *moves), load(x)))


@lowers(ReverseSequence)
def lower_reverse_sequence(context: Context, node: Node, operator: ReverseSequence) -> View:
    x, lengths = map(context.view, node.operands)
    axis, extent = operator.sequence_axis, x.shape[operator.sequence_axis]
    length = _signed(_placed(lengths, [operator.batch_axis], x.shape))
    fits = (length >= 0) & (length <= size(extent, length.dtype))
    length = check(fits, length, f"a length is out of range for sequences of {extent}").cast(np.int32)
    index = select(coordinate(axis) < length, length - 1 - coordinate(axis), coordinate(axis))
    return context.map(x.shape, load(_pinned(x, axis, x.shape), (index, extent, x.strides[axis])))


@lowers(OneHot)
def lower_one_hot(context: Context, node: Node, operator: OneHot) -> View:
    indices, *numbers = map(context.view, node.operands)
    shape = node.output.shape
    on, off = (load(context.reshape(number, ()).broadcast(shape)) for number in numbers)
    index = _signed(indices.expand(operator.axis, operator.depth))
    if operator.wraps_negative:
        index = select(index < 0, index + size(operator.depth, index.dtype), index)
    return context.map(shape, select(index.equals(coordinate(operator.axis).cast(index.dtype)), on, off))


@lowers(Range)
def lower_range(context: Context, node: Node, operator: Range) -> View:
    wide = operator.working_type
    start, step = (
        size(n, wide) if isinstance(n, Symbolic) else literal(n, wide) for n in (operator.start, operator.step)
    )
    return context.map(node.output.shape, (coordinate(0).cast(wide) * step + start).cast(operator.dtype))
