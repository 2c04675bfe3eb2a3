"""SLICE and STRIDED_SLICE.

A loop typically slices at its counter. Where only the position varies and the size does not, the slice becomes a
gather, so that the sizes after it stay known.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import tflite

from ulna.formats import parameters, terms
from ulna.formats.tflite.rows.call import Call, row
from ulna.formats.tflite.rows.movement import concatenation
from ulna.graph import Value, require
from ulna.graph.dimensions import assume_at_least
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
    x, starts, sizes = call[0], call.entries(1), call.entries(2)
    require(len(starts) == len(sizes) == x.rank, f"a slice must name each axis of {x.type}")
    if _has_new_batch(call) and (starts[0], sizes[0]) == (0, 1):
        sizes[0] = -1
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if isinstance(size, Value):
            size = terms.select(terms.equal(size, -1), parameters.difference(x.shape[axis], start), size)
        elif isinstance(start, Value) and size != -1:
            fits = assume_at_least(size, 0) and assume_at_least(x.shape[axis], size)
            require(fits, f"axis {axis} of {x.type} has no {size} elements")
            x = apply(Gather(axis), x, terms.add(start, terms.positions(size)))
            continue
        first = call.sizes.measured(start)
        count = x.shape[axis] - first if size == -1 else call.sizes.measured(size)
        x = layouts.slice_axes(x, {axis: (first, count, 1)})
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
    x, options = call[0], call.options(tflite.StridedSliceOptions)
    begin, end, strides = map(call.entries, (1, 2, 3))
    renumbers_axes = options.EllipsisMask | options.NewAxisMask
    if options.Offset:  # Each end is a distance from the beginning.
        require(not renumbers_axes, "an end that is an offset cannot go with an ellipsis or a new axis")
        triples = zip(begin, end, x.shape, strict=False)
        end = [parameters.total(parameters.from_end(start, extent), length) for start, length, extent in triples]
    if _has_new_batch(call) and begin and end and not renumbers_axes & 1:
        require(not options.ShrinkAxisMask & 1, "it drops the batch axis")
        end[0] = x.shape[0] if end[0] == 1 else end[0]
    items = layouts.strided_items(
        begin,
        end,
        strides,
        begin_mask=options.BeginMask,
        end_mask=options.EndMask,
        ellipsis_mask=options.EllipsisMask,
        new_axis_mask=options.NewAxisMask,
        shrink_axis_mask=options.ShrinkAxisMask,
    )
    return parameters.subscript(call.sizes, x, items)
