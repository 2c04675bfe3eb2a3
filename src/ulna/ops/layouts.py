"""Layers that are plain compositions of the movement operators, for all importers and the builder.

Axes may be negative here. Spatial tensors are [batch, *space, channels].
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

from ulna.graph import Dimension, Element, Quantization, Value, require
from ulna.graph.dimensions import assume_equal, bounds, ceiling_divide, maximum, minimum, product
from ulna.graph.rewrite import apply
from ulna.ops.movement import Broadcast, Concatenate, Pad, Reinterpret, Reshape, Slice, Transpose, resolve_shape
from ulna.ops.windows import Padding

Subscript: TypeAlias = "Dimension | slice | EllipsisType | None"


def normalized_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def reinterpret(x: Value, quantization: Quantization | None) -> Value:
    """The same stored values under another quantization, or none."""
    return x if x.quantization == quantization else apply(Reinterpret(quantization), x)


def reshape(x: Value, shape: Iterable[Dimension]) -> Value:
    """One extent may be -1."""
    return apply(Reshape(resolve_shape(tuple(shape), x.type)), x)


def transpose(x: Value, order: Iterable[int]) -> Value:
    return apply(Transpose(tuple(normalized_axis(axis, x.rank) for axis in order)), x)


def expand_dims(x: Value, axis: int) -> Value:
    axis = normalized_axis(axis, x.rank + 1)
    return apply(Reshape((*x.shape[:axis], 1, *x.shape[axis:])), x)


def squeeze(x: Value, axes: Iterable[int] | None = None) -> Value:
    """Without the given axes, or by default without all of extent 1."""
    if axes is None:
        axes = [axis for axis, extent in enumerate(x.type.static_shape) if extent == 1]
    dropped = {normalized_axis(axis, x.rank) for axis in axes}
    for axis in dropped:
        require(assume_equal(x.shape[axis], 1), f"cannot squeeze axis {axis} of {x.type}")
    return apply(Reshape(tuple(extent for axis, extent in enumerate(x.shape) if axis not in dropped)), x)


def slice_bounds(
    extent: Dimension, start: Dimension | None, stop: Dimension | None, step: int = 1
) -> tuple[Dimension, Dimension]:
    """The first index and the count of Python's `[start:stop:step]`. Anything but the step may be symbolic."""
    require(step != 0, "the step of a slice must not be zero")
    if step > 0:
        first = 0 if start is None else maximum(from_end(start, extent), 0)
        span = (extent if stop is None else minimum(from_end(stop, extent), extent)) - first
    else:
        first = extent - 1 if start is None else minimum(from_end(start, extent), extent - 1)
        span = first - (-1 if stop is None else maximum(from_end(stop, extent), -1))
    count = maximum(ceiling_divide(span, abs(step)), 0)
    return 0 if count == 0 else first, count


def from_end(index: Dimension, extent: Dimension) -> Dimension:
    """The index, plus the extent if it is negative."""
    if bounds(index)[0] >= 0 or index + 1 == extent:
        return index
    return index + extent * minimum(maximum(-index, 0), 1)


def slice_axes(x: Value, ranges: Mapping[int, tuple[Dimension, Dimension, int]]) -> Value:
    """A (start, count, step) for some axes; the others stay whole."""
    chosen = {normalized_axis(axis, x.rank): triple for axis, triple in ranges.items()}
    triples = [chosen.get(axis, (0, extent, 1)) for axis, extent in enumerate(x.shape)]
    starts, counts = tuple(start for start, _, _ in triples), tuple(count for _, count, _ in triples)
    return apply(Slice(starts, counts, tuple(step for _, _, step in triples)), x)


def subscript(x: Value, items: Sequence[Subscript]) -> Value:
    """NumPy's basic indexing: `x[*items]`."""
    ellipses = sum(item is ... for item in items)
    spare = x.rank - sum(item is not None and item is not ... for item in items)
    require(ellipses <= 1, "a subscript may have only one ellipsis")
    require(spare >= 0, f"too many indices for {x.type}")
    ranges: dict[int, tuple[Dimension, Dimension, int]] = {}
    shape: list[Dimension] = []
    axis = 0
    for item in items if ellipses else (*items, ...):
        if item is None:
            shape.append(1)
        elif isinstance(item, EllipsisType):
            shape += x.shape[axis : axis + spare]
            axis += spare
        elif isinstance(item, slice):
            step = 1 if item.step is None else item.step
            start, count = slice_bounds(x.shape[axis], item.start, item.stop, step)
            ranges[axis], axis = (start, count, step), axis + 1
            shape.append(count)
        else:
            ranges[axis], axis = (from_end(item, x.shape[axis]), 1, 1), axis + 1
    sliced = slice_axes(x, ranges)
    return sliced if sliced.shape == tuple(shape) else apply(Reshape(tuple(shape)), sliced)


def strided_slice(x: Value, begin: Sequence[int], end: Sequence[int], strides: Sequence[int], **masks: int) -> Value:
    return subscript(x, strided_items(begin, end, strides, **masks))


def strided_items(
    begin: Sequence[Any],
    end: Sequence[Any],
    strides: Sequence[Any],
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> list[Any]:
    """TensorFlow's encoding of a subscript: bit i of each mask describes entry i of the three lists."""
    require(len(begin) == len(end) == len(strides), "a slice's begin, end and strides differ in length")
    items: list[Subscript] = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        bit = 1 << position
        if ellipsis_mask & bit:
            items.append(...)
        elif new_axis_mask & bit:
            items.append(None)
        elif shrink_axis_mask & bit:
            items.append(0 if begin_mask & bit else start)
        else:
            items.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step))
    return items


def reverse(x: Value, axes: Iterable[int]) -> Value:
    chosen = [normalized_axis(axis, x.rank) for axis in axes]
    return slice_axes(x, {axis: (x.shape[axis] - 1, x.shape[axis], -1) for axis in chosen})


def concatenate(parts: Sequence[Value], axis: int, result: Element | None = None) -> Value:
    require(parts, "there is nothing to concatenate")
    own = None if result == parts[0].element else result
    return apply(Concatenate(normalized_axis(axis, parts[0].rank), own), *parts)


def split(x: Value, sizes: int | Sequence[Dimension], axis: int) -> list[Value]:
    """Into that many equal parts, or into parts of those sizes, of which one may be -1 for the rest."""
    extent = x.shape[normalized_axis(axis, x.rank)]
    problem = f"cannot split axis {axis} of {x.type} into {sizes if isinstance(sizes, int) else list(sizes)} parts"
    if isinstance(sizes, int):
        require(sizes > 0, problem)
        sizes = [extent // sizes] * sizes
    rest = extent - sum(size for size in sizes if size != -1)
    counts = [rest if size == -1 else size for size in sizes]
    require(list(sizes).count(-1) <= 1 and assume_equal(sum(counts), extent), problem)
    if sum(counts) != extent:  # The sizes are open, and this reshape fails at run time unless they add up.
        axis %= x.rank
        x = apply(Reshape((*x.shape[:axis], sum(counts), *x.shape[axis + 1 :])), x)
    parts: list[Value] = []
    start: Dimension = 0
    for count in counts:
        parts.append(slice_axes(x, {axis: (start, count, 1)}))
        start += count
    return parts


def stack(parts: Sequence[Value], axis: int, result: Element | None = None) -> Value:
    return concatenate([expand_dims(part, axis) for part in parts], axis, result)


def unstack(x: Value, axis: int) -> list[Value]:
    count = int(x.shape[normalized_axis(axis, x.rank)])
    return [squeeze(slice_axes(x, {axis: (index, 1, 1)}), [axis]) for index in range(count)]


def tile(x: Value, multiples: Sequence[Dimension]) -> Value:
    require(len(multiples) == x.rank, f"{x.type} needs {x.rank} multiples, not {len(multiples)}")
    spaced: list[Dimension] = []
    repeated: list[Dimension] = []
    for multiple, extent in zip(multiples, x.shape, strict=True):
        spaced += [extent] if multiple == 1 else [1, extent]
        repeated += [extent] if multiple == 1 else [multiple, extent]
    shape = tuple(multiple * extent for multiple, extent in zip(multiples, x.shape, strict=True))
    return apply(Reshape(shape), apply(Broadcast(tuple(repeated)), apply(Reshape(tuple(spaced)), x)))


def _regroup(x: Value, factors: Sequence[Dimension], order: Sequence[int], shape: Sequence[Dimension]) -> Value:
    """Split the axes into factors, reorder those, and merge them again."""
    return apply(Reshape(tuple(shape)), apply(Transpose(tuple(order)), apply(Reshape(tuple(factors)), x)))


def _blocks(x: Value, extent: Dimension, block: int) -> Dimension:
    require(block > 0 and assume_equal(extent % block, 0), f"the extent {extent} of {x.type} is no multiple of {block}")
    return extent // block


def space_to_depth(x: Value, block: int) -> Value:
    """The output's channels are in the order (block row, block column, channel)."""
    require(x.rank == 4, f"expected [batch, height, width, channels], not {x.type}")
    batch, height, width, channels = x.shape
    rows, columns = _blocks(x, height, block), _blocks(x, width, block)
    factors = (batch, rows, block, columns, block, channels)
    return _regroup(x, factors, (0, 1, 3, 2, 4, 5), (batch, rows, columns, block * block * channels))


def depth_to_space(x: Value, block: int, *, blocks_last: bool = False) -> Value:
    """The inverse of `space_to_depth`. With `blocks_last`, the order is (channel, block row, block column)."""
    require(x.rank == 4, f"expected [batch, height, width, channels], not {x.type}")
    batch, height, width, depth = x.shape
    channels = _blocks(x, _blocks(x, depth, block), block)
    shape = (batch, height * block, width * block, channels)
    if blocks_last:
        return _regroup(x, (batch, height, width, channels, block, block), (0, 1, 4, 2, 5, 3), shape)
    return _regroup(x, (batch, height, width, block, block, channels), (0, 1, 3, 2, 4, 5), shape)


def _require_blocks(x: Value, blocks: Sequence[int], margins: Padding) -> None:
    require(
        len(margins) == len(blocks) < x.rank, f"{len(blocks)} blocks and {len(margins)} margins do not fit {x.type}"
    )
    require(all(block > 0 for block in blocks), f"the block sizes {list(blocks)} must be positive")


def space_to_batch(x: Value, blocks: Sequence[int], padding: Padding) -> Value:
    """Pads the axes after the first with real zeros, and moves each position within a block into the batch."""
    _require_blocks(x, blocks, padding)
    count = len(blocks)
    x = apply(Pad(((0, 0), *padding, *[(0, 0)] * (x.rank - 1 - count))), x)
    batch, rest = x.shape[0], x.shape[1 + count :]
    space = [_blocks(x, extent, block) for extent, block in zip(x.shape[1:], blocks, strict=False)]
    factors = (batch, *(factor for pair in zip(space, blocks, strict=True) for factor in pair), *rest)
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, len(factors)))
    return _regroup(x, factors, order, (batch * product(blocks), *space, *rest))


def batch_to_space(x: Value, blocks: Sequence[int], crops: Padding) -> Value:
    """The inverse of `space_to_batch`."""
    _require_blocks(x, blocks, crops)
    count = len(blocks)
    batch, space, rest = _blocks(x, x.shape[0], int(product(blocks))), x.shape[1 : 1 + count], x.shape[1 + count :]
    factors = (*blocks, batch, *space, *rest)
    interleaved = [axis for index in range(count) for axis in (count + 1 + index, index)]
    shape = (batch, *(extent * block for extent, block in zip(space, blocks, strict=True)), *rest)
    whole = _regroup(x, factors, (count, *interleaved, *range(2 * count + 1, len(factors))), shape)
    kept = {axis: (before, shape[axis] - before - after, 1) for axis, (before, after) in enumerate(crops, 1)}
    return slice_axes(whole, kept)


def channel_shuffle(x: Value, groups: int, axis: int) -> Value:
    """Deals the channels out so that neighbours come from different groups, as in ShuffleNet."""
    axis = normalized_axis(axis, x.rank)
    factors = (product(x.shape[:axis]), groups, _blocks(x, x.shape[axis], groups), product(x.shape[axis + 1 :]))
    return _regroup(x, factors, (0, 2, 1, 3), x.shape)
