"""Operators that take or make indices."""

from __future__ import annotations

import numpy as np
import tflite

from ulna.formats import parameters
from ulna.formats.tflite.rows.call import Call, row
from ulna.formats.tflite.rows.movement import as_output
from ulna.formats.translation import known
from ulna.graph import Quantization, Value, constant, require
from ulna.graph.rewrite import apply
from ulna.graph.types import is_float
from ulna.ops import layouts
from ulna.ops.elementwise import Arithmetic, Binary, Convert
from ulna.ops.indexing import Gather, GatherND, Merge, OneHot, ReverseSequence, ScatterND, UpdateSlice, nonzero
from ulna.ops.movement import Broadcast, Reinterpret, channel_axis


@row("GATHER")
def gather(call: Call) -> Value:
    x, indices, options = call[0], call[1], call.options(tflite.GatherOptions)
    batch_rank = options.BatchDims + indices.rank if options.BatchDims < 0 else options.BatchDims
    table = x if x.element == call.result else layouts.reinterpret(x, None)
    return apply(Gather(layouts.normalized_axis(options.Axis, x.rank), batch_rank), table, indices)


@row("GATHER_ND")
def gather_nd(call: Call) -> Value:
    return apply(GatherND(), call[0], call[1])


@row("EMBEDDING_LOOKUP")
def embedding_lookup(call: Call) -> Value:
    """A quantized table stays quantized: only the rows that are looked up become floats."""
    indices, table = call[0], call[1]
    require(indices.rank == 1 and table.rank >= 2, f"cannot look up {indices.type} in {table.type}")
    rows = apply(Gather(), layouts.reinterpret(table, None), indices)
    if not is_float(call.result.dtype):
        return rows
    if is_float(table.dtype):
        return rows if rows.dtype == call.result.dtype else apply(Convert(call.result), rows)
    require(table.element.quantization, "an integer table has no scale")
    require(channel_axis(table.element) in (None, 0), "a table may have a scale for each row, but not each column")
    if table.dtype == np.uint8:  # Old converters stored signed codes as uint8, and LiteRT still reads them so.
        table = constant(known(table).view(np.int8), Quantization(table.element.scales(1), 0, 0))
        rows = apply(Gather(), layouts.reinterpret(table, None), indices)
    scales = constant(table.element.scales(table.rank))
    scales = scales if channel_axis(table.element) is None else apply(Gather(), scales, indices)
    steps = apply(Convert(scales.element), apply(Reinterpret(Quantization(1)), rows))
    real = apply(Binary(Arithmetic.MULTIPLY), steps, scales)
    return real if real.dtype == call.result.dtype else apply(Convert(call.result), real)


@row("SCATTER_ND")
def scatter_nd(call: Call) -> Value:
    """LiteRT starts from the stored value 0 and adds codes, whatever they stand for."""
    indices, updates = call[0], layouts.reinterpret(call[1], None)
    zeros = apply(Broadcast(tuple(call.dimensions(2))), constant(np.zeros((), updates.dtype)))
    return apply(ScatterND(merge=Merge.ADD), zeros, indices, updates)


@row("SPARSE_TO_DENSE")
def sparse_to_dense(call: Call) -> Value:
    """As in LiteRT, the indices may come in any order, whatever `validate_indices` says."""
    indices, values, default = call[0], layouts.reinterpret(call[2], None), layouts.reinterpret(call[3], None)
    require(indices.rank <= 2 and values.rank <= 1, f"cannot place {values.type} at {indices.type}")
    places = indices if indices.rank == 2 else layouts.reshape(indices, (indices.type.size, 1))
    background = apply(Broadcast(tuple(call.dimensions(1))), layouts.reshape(default, ()))
    return apply(ScatterND(), background, places, apply(Broadcast(places.shape[:1]), values))


@row("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(call: Call) -> Value:
    return apply(UpdateSlice(), as_output(call, call[0]), as_output(call, call[1]), call[2])


@row("REVERSE_SEQUENCE")
def reverse_sequence(call: Call) -> Value:
    options = call.options(tflite.ReverseSequenceOptions)
    return apply(ReverseSequence(options.BatchDim, options.SeqDim), call[0], call[1])


@row("ONE_HOT")
def one_hot(call: Call) -> Value:
    indices, depth = call[0], call.dimension(1)
    axis = layouts.normalized_axis(call.options(tflite.OneHotOptions).Axis, indices.rank + 1)
    return apply(OneHot(depth, axis), indices, as_output(call, call[2]), as_output(call, call[3]))


@row("RANGE")
def range_(call: Call) -> Value:
    dtype = call.result.dtype
    require(
        dtype in (np.int32, np.int64, np.float32)
        and all(call[i].dtype == dtype and call[i].type.size == 1 for i in range(3)),
        "start, limit and delta must be three numbers of the output's type: int32, int64 or float32",
    )
    return parameters.count_up(call.sizes, call[0], call[1], call[2], np.float32, may_be_backward=False)


@row("WHERE")
def where(call: Call) -> Value:
    return nonzero(layouts.reinterpret(call[0], None))
