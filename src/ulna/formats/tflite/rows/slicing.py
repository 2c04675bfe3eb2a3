"""SLICE and STRIDED_SLICE.

A loop typically slices at its counter. Where only the position varies and the size does not, the slice becomes a
gather, so that it need not be translated again for every position.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import tflite

from ulna.formats.tflite.rows.call import Call, row
from ulna.formats.tflite.rows.movement import concatenation
from ulna.graph import Value, constant, require
from ulna.graph.rewrite import apply
from ulna.ops import layouts
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.indexing import Gather, ScatterND
from ulna.ops.movement import Concatenate, Reshape


def _entries(vector: Value) -> list[int | Value]:
    """Each element of a parameter: a number if it is constant, or else a tensor of one element."""
    require(vector.rank == 1 and vector.dtype in (np.int32, np.int64), f"{vector.type} is not a list of indices")
    if vector.data is not None:
        return vector.data.tolist()
    if vector.producer and isinstance(vector.operator, Concatenate):
        return [entry for part in vector.producer.operands for entry in _entries(part)]
    require(int(vector.shape[0]) <= 32, f"{vector.type} has more indices than a tensor has axes")
    if vector.shape == (1,):
        return [vector]
    return [layouts.slice_axes(vector, {0: (index, 1, 1)}) for index in range(int(vector.shape[0]))]


def _has_new_batch(call: Call) -> bool:
    """Whether the input's first axis was fixed at one item, so that `0:1` meant all of it, and now has several."""
    stored, batch = call.stored(0), call.translator.batch
    return batch != 1 and call[0].shape[:1] == (batch,) and stored.type.shape[:1] == (1,) and 0 not in stored.open_axes


@row("SLICE")
def slice_(call: Call) -> Value:
    x, starts, sizes = call[0], _entries(call[1]), call.integers(2)
    require(len(starts) == len(sizes) == x.rank, f"a slice must name each axis of {x.type}")
    if any(size == -1 and isinstance(start, Value) for start, size in zip(starts, sizes, strict=True)):
        starts = list(call.integers(1))
    if _has_new_batch(call) and (starts[0], sizes[0]) == (0, 1):
        sizes[0] = -1
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if isinstance(start, Value):
            require(0 <= size <= x.shape[axis], f"axis {axis} of {x.type} has no {size} elements")
            indices = apply(Binary(Arithmetic.ADD), start, constant(np.arange(size, dtype=start.dtype)))
            x = apply(Gather(axis), x, indices)
        else:
            x = layouts.slice_axes(x, {axis: (start, x.shape[axis] - start if size == -1 else size, 1)})
    return x


def splice(call: Call) -> Value:
    """A concatenation with the two slices around its middle part, as `join_splices` leaves it."""
    x, head_start, head_size, rows, _, tail_start, tail_size = call.operands
    options, rest = call.options(tflite.ConcatenationOptions), x.rank - 1
    if x.rank and all(vector.shape == (x.rank,) for vector in (head_start, head_size, tail_start, tail_size)):
        (index, *widths), (following, *corner) = _entries(head_size), _entries(tail_start)
        if (
            (options.Axis, options.FusedActivationFunction) == (0, tflite.ActivationFunctionType.NONE)
            and x.element == rows.element == call.result
            and rows.shape == (1, *x.shape[1:])
            and [*_entries(head_start), *corner] == [0] * (x.rank + rest)
            and [*widths, *_entries(tail_size)] == [-1] * (x.rank + rest)
            and isinstance(index, Value)
            and isinstance(following, Value)
            and _is_successor(following, index)
        ):
            return apply(ScatterND(), x, layouts.reshape(index, (1, 1)), rows)
    head, tail = slice_(replace(call, inputs=call.inputs[:3])), slice_(replace(call, inputs=call.inputs[4:]))
    return concatenation(replace(call, inputs=[head, rows, tail]))


def _is_successor(following: Value, index: Value) -> bool:
    def origin(value: Value) -> Value:
        return origin(value.producer.operands[0]) if value.producer and isinstance(value.operator, Reshape) else value

    addition = origin(following).producer
    if not (addition and isinstance(addition.operator, Binary) and addition.operator.function is Arithmetic.ADD):
        return False
    terms = [origin(term) if term.data is None else term.data.item() for term in addition.operands]
    return terms in ([origin(index), 1], [1, origin(index)])


@row("STRIDED_SLICE")
def strided_slice(call: Call) -> Value:
    x, options, strides = call[0], call.options(tflite.StridedSliceOptions), call.integers(3)
    renumbers_axes = options.EllipsisMask | options.NewAxisMask

    def bounds(position: int, unused: int) -> list[int]:
        """A parameter whose entries in the mask `unused` need not be known."""
        entries = _entries(call[position])
        if any(isinstance(entry, Value) and not unused >> index & 1 for index, entry in enumerate(entries)):
            return call.integers(position)
        return [0 if isinstance(entry, Value) else entry for entry in entries]

    gathered = 0 if renumbers_axes else options.ShrinkAxisMask & ~options.BeginMask
    begin, end = bounds(1, options.BeginMask | gathered), bounds(2, options.EndMask | options.ShrinkAxisMask)
    for axis, start in enumerate(_entries(call[1])):
        if isinstance(start, Value) and gathered >> axis & 1:
            x, begin[axis] = apply(Gather(axis, wraps_negative=True), x, start), 0
    if options.Offset:  # Each end is a distance from the beginning.
        require(not renumbers_axes, "an end that is an offset cannot go with an ellipsis or a new axis")
        triples = zip(begin, end, x.type.static_shape, strict=False)
        end = [length + (start + extent if start < 0 else start) for start, length, extent in triples]
    if _has_new_batch(call) and begin and end and not renumbers_axes & 1:
        require(not options.ShrinkAxisMask & 1, "it drops the batch axis")
        end[0] = int(x.shape[0]) if end[0] == 1 else end[0]
    return layouts.strided_slice(
        x,
        begin,
        end,
        strides,
        begin_mask=options.BeginMask,
        end_mask=options.EndMask,
        ellipsis_mask=options.EllipsisMask,
        new_axis_mask=options.NewAxisMask,
        shrink_axis_mask=options.ShrinkAxisMask,
    )
