"""Reductions, running sums and selection by order."""

from __future__ import annotations

import tflite

from ulna.formats import parameters, terms
from ulna.formats.tflite.rows.call import Call, row
from ulna.graph import Value, require
from ulna.graph.rewrite import apply, apply_many
from ulna.ops.checks import Checked
from ulna.ops.layouts import normalized_axis, slice_axes
from ulna.ops.movement import Pad
from ulna.ops.ordering import ArgExtreme, TopK
from ulna.ops.reduction import CumulativeSum, Reduce, Reduction, SegmentReduce, without_axes

_REDUCTIONS = {
    "MEAN": Reduction.MEAN,
    "SUM": Reduction.SUM,
    "REDUCE_PROD": Reduction.PRODUCT,
    "REDUCE_MAX": Reduction.MAXIMUM,
    "REDUCE_MIN": Reduction.MINIMUM,
    "REDUCE_ANY": Reduction.ANY,
    "REDUCE_ALL": Reduction.ALL,
}
_SEGMENT_REDUCTIONS = {
    "UNSORTED_SEGMENT_SUM": Reduction.SUM,
    "UNSORTED_SEGMENT_PROD": Reduction.PRODUCT,
    "UNSORTED_SEGMENT_MAX": Reduction.MAXIMUM,
    "UNSORTED_SEGMENT_MIN": Reduction.MINIMUM,
}


@row(*_REDUCTIONS)
def reduce(call: Call) -> Value:
    x = call[0]
    listed = call.integers(1)
    axes = tuple(sorted({normalized_axis(axis, x.rank) for axis in listed if x.rank}))  # A scalar ignores them.
    reduced = apply(Reduce(_REDUCTIONS[call.name], axes, call.result), x)
    return reduced if call.options(tflite.ReducerOptions).KeepDims else without_axes(reduced, axes)


@row("ARG_MAX", "ARG_MIN")
def arg_extreme(call: Call) -> Value:
    axis = normalized_axis(call.integer(1), call[0].rank)
    return without_axes(apply(ArgExtreme(axis, call.name == "ARG_MAX", call.result.dtype), call[0]), [axis])


@row("TOPK_V2")
def top_k(call: Call) -> tuple[Value, ...]:
    require(len(call.declared) == 2, "it must have two outputs")
    axis = normalized_axis(-1, call[0].rank)
    return apply_many(TopK(axis, call.dimension(1), index_type=call.declared[1].dtype), call[0])


@row("CUMSUM")
def cumulative_sum(call: Call) -> Value:
    options = call.options(tflite.CumsumOptions)
    axis = normalized_axis(call.integer(1), call[0].rank)
    return apply(CumulativeSum(axis, options.Exclusive, options.Reverse), call[0])


@row("SEGMENT_SUM")
def segment_sum(call: Call) -> Value:
    ids, problem = call[1], "segment ids must be in order, and not negative"
    require(ids.rank == 1 and ids.dtype.kind == "i", f"segment ids cannot be {ids.type}")
    previous = slice_axes(apply(Pad(((1, 0),)), ids), {0: (0, ids.shape[0], 1)})
    in_order = terms.at_most(previous, ids)
    require(in_order.data is None or in_order.data.all(), problem)
    ids = apply(Checked(problem), ids, in_order)
    (last,) = call.sizes.entries(apply(Reduce(Reduction.MAXIMUM, (0,)), ids))
    count = call.sizes.measured(parameters.total(parameters.larger(last, -1), 1))
    return apply(SegmentReduce(Reduction.SUM, count), call[0], ids)


@row(*_SEGMENT_REDUCTIONS)
def unsorted_segments(call: Call) -> Value:
    return apply(SegmentReduce(_SEGMENT_REDUCTIONS[call.name], call.dimension(2)), call[0], call[1])
