"""Operators that follow indices. Each is a load at computed coordinates, after the indices are checked."""

from __future__ import annotations

import math

import numpy as np

from ulna.errors import InputError
from ulna.graph import Dimension, Node, Shape, Symbolic, Value
from ulna.graph.dimensions import assume_at_least, product
from ulna.graph.types import is_float
from ulna.lowering import quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, check, coordinate, literal, load, maximum, minimum, select, size
from ulna.lowering.primitives import Combiner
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
from ulna.records import Array

_MOST_SCATTER_COMPARISONS = 1 << 22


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
    x, indices, _ = node.operands
    position = load(checked_positions(context, operator, context.view(indices), x.shape[operator.axis]))
    row = literal(0, np.int32)
    for axis, extent in enumerate(x.shape):
        row = row * size(extent) + (position if axis == operator.axis else coordinate(axis))
    return _scatter_rows(context, node, operator, context.map(indices.shape, row), x.rank)


def _scatter_rows(context: Context, node: Node, operator: Scatter, targets: View, depth: int) -> View:
    """Scatter into the rows that the first `depth` axes number.

    A primitive chooses what it reads but not where it writes, so each row searches all the targets for itself.
    """
    x, _, updates = node.operands
    rows, width, count = product(x.shape[:depth]), product(x.shape[depth:]), product(targets.shape)
    shape = (rows, width)
    if count == 0:
        return context.view(x)
    decline_unless(rows != 0, "there is no kernel that scatters into an empty tensor")
    old = load(context.reshape(context.view(x), shape))
    new = context.reshape(context.view(updates), (count, width))

    def updated(winners: View) -> View:
        """From the last update of each row, or -1."""
        last = load(winners.expand(1, width))
        merged = select(last < 0, old, load(_pinned(new, 0, shape), (last, count, new.strides[0])))
        return context.reshape(context.map(shape, merged), x.shape)

    if (winners := _constant_winners(node, operator, depth)) is not None:
        return updated(View.of_array(winners))
    comparisons = rows * count * (1 if operator.merge is Merge.UPDATE else width)
    decline_unless(
        isinstance(comparisons, int) and comparisons <= _MOST_SCATTER_COMPARISONS,
        "there is a kernel only for scatters that are small, or replace at constant indices",
    )
    targets = context.reshape(targets, (count,))
    if operator.merge is Merge.UPDATE:
        hit = load(targets.broadcast((rows, count))).equals(coordinate(0))
        return updated(context.reduce((rows,), (count,), select(hit, coordinate(1), -1), "maximum"))
    searched = (*shape, count)
    hit = load(targets.broadcast(searched)).equals(coordinate(0))
    operand = _summable(load(new.transpose((1, 0)).broadcast(searched)), x, searched)
    combiner, neutral = _combination(operator.merge, operand)
    total = load(context.reduce(shape, (count,), select(hit, operand, neutral), combiner))
    merged = call(operator.merge.name.lower(), _summable(old, x, shape), total)
    if is_float(merged.dtype) and combiner in ("minimum", "maximum"):
        own = _summable(old, x, shape)
        merged = select(own.equals(own), merged, own)
    return context.reshape(context.map(shape, quantized.encode(merged, x.element, shape)), x.shape)


def _constant_winners(node: Node, operator: Scatter, depth: int) -> Array | None:
    """For each row the last update that names it, or -1, if the search can be done now."""
    x, indices, updates = node.operands
    if operator.merge is not Merge.UPDATE or indices.data is None or not (x.type.is_static and updates.type.is_static):
        return None
    shape = updates.type.static_shape[: updates.rank - x.rank + depth]
    numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    try:
        return node.evaluate([np.full(x.type.static_shape[:depth], -1, np.int32), indices.data, numbers])[0].ravel()
    except InputError:  # The kernel's own check reports it, if the layer ever runs.
        return None


def _summable(stored: Expression, x: Value, shape: Shape) -> Expression:
    real = quantized.decode(stored, x.element, shape)
    return real.cast(np.int32) if real.dtype.itemsize < 4 else real


def _combination(merge: Merge, operand: Expression) -> tuple[Combiner, float]:
    """How the updates of one element combine with each other, and the value that changes nothing."""
    low, high = (-math.inf, math.inf) if is_float(operand.dtype) else operand.range
    combinations: dict[Merge, tuple[Combiner, float]] = {
        Merge.MULTIPLY: ("multiply", 1),
        Merge.MAXIMUM: ("maximum", low),
        Merge.MINIMUM: ("minimum", high),
    }
    return combinations.get(merge, ("add", 0))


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
