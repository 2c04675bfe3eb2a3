"""Making and reading sequences."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulna.formats import sizes, terms
from ulna.formats.onnx import sequences
from ulna.formats.onnx.file import dtype_of
from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.sequences import TensorList, listing
from ulna.formats.sizes import Entry
from ulna.graph import Element, Value, require
from ulna.graph.dimensions import UndecidableError, assume_at_least
from ulna.ops import layouts

_LONGEST_LIST = 256
"""A tensor that is split into more items than this stays one."""


def _sequence(call: Call) -> TensorList:
    sequence = call[0]
    require(isinstance(sequence, TensorList), "its first input must be a sequence")
    assert isinstance(sequence, TensorList)
    return sequence


def _index(call: Call, position: int) -> Entry:
    require(call[position].type.size == 1, "the position must be one integer")
    return call.entries(position)[0]


def _cut(sequence: TensorList, index: Entry, skipped: int) -> tuple[list[Value], list[Value]]:
    """The items before a position, and those from `skipped` after it."""
    count = sequence.length
    if not (isinstance(index, int) and isinstance(count, int) and sequence.layout == "list"):
        raise UndecidableError("a sequence changes at a place that is not known until the model runs")
    require(-count <= index <= count - skipped, f"a sequence of {count} has no position {index}")
    index += count * (index < 0)
    return list(sequence.parts[:index]), list(sequence.parts[index + skipped :])


@row("SequenceEmpty")
def empty(call: Call) -> Value:
    code = call.attribute("dtype", None)
    return listing(Element(dtype_of(code) if code else np.dtype(np.float32)))


@row("SequenceConstruct")
def construct(call: Call) -> Value:
    return listing(call[0].element, call.operands)


@row("SequenceInsert")
def insert(call: Call) -> Value:
    sequence = _sequence(call)
    if not call.optional(2) or _index(call, 2) == sequence.length:
        return sequences.joined(sequence, listing(sequence.element, [call[1]]))
    before, after = _cut(sequence, _index(call, 2), 0)
    return listing(sequence.element, [*before, call[1], *after])


@row("SequenceErase")
def erase(call: Call) -> Value:
    before, after = _cut(_sequence(call), _index(call, 1) if call.optional(1) else -1, 1)
    return listing(call[0].element, before + after)


@row("SequenceAt")
def item_at(call: Call) -> Value:
    return sequences.item_at(call.sizes, _sequence(call), _index(call, 1))


@row("SequenceLength")
def length(call: Call) -> Value:
    return sizes.of(_sequence(call).length)


@row("ConcatFromSequence")
def concatenate(call: Call) -> Value:
    return sequences.concatenated(call.sizes, _sequence(call), call.attribute("axis"), call.flag("new_axis"))


@row("SplitToSequence")
def split(call: Call) -> Value:
    x, lengths, keeps_axis = call[0], call.optional(1), call.flag("keepdims")
    axis = layouts.normalized_axis(call.attribute("axis"), x.rank)
    if lengths and lengths.rank:
        require(lengths.rank == 1, f"the lengths {lengths.type} are not a vector")
        if not lengths.type.is_static:
            return replace(listing(x.element), layout=axis, parts=(x, terms.cast(lengths, np.int64)))
        return listing(x.element, layouts.split(x, call.dimensions(1), axis))
    extent, chunk = x.shape[axis], call.dimension(1) if lengths else 1
    require(assume_at_least(chunk, 1), "the length of an item must be positive")
    if isinstance(extent, int) and isinstance(chunk, int) and extent <= chunk * _LONGEST_LIST:
        ranges = ({axis: (start, min(chunk, extent - start), 1)} for start in range(0, extent, chunk))
        items = (layouts.slice_axes(x, range_) for range_ in ranges)
        return listing(x.element, items if lengths or keeps_axis else (layouts.squeeze(item, [axis]) for item in items))
    if chunk != 1:
        return sequences.in_chunks(x, axis, chunk)
    stack = terms.move_axis(x, axis, 0)
    return listing(x.element).with_parts(
        [layouts.expand_dims(stack, axis + 1) if lengths or keeps_axis else stack], "stack"
    )
