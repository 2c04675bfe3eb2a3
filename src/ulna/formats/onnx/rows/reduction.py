"""Reductions, running totals, and finding elements by their order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.graph import Value, require
from ulna.graph.rewrite import apply, apply_many
from ulna.graph.types import is_float
from ulna.ops.layouts import normalized_axis, reverse, slice_axes
from ulna.ops.movement import Pad
from ulna.ops.ordering import ArgExtreme, TopK
from ulna.ops.reduction import CumulativeSum, Reduce, Reduction, without_axes
from ulna.ops.unary import Function

_INT64 = np.dtype(np.int64)
Axes = tuple[int, ...]


def reduced(kind: Reduction, x: Value, axes: Axes) -> Value:
    return apply(Reduce(kind, axes), x) if axes else x


def _sum(x: Value, axes: Axes) -> Value:
    return reduced(Reduction.SUM, x, axes)


def _real(x: Value) -> Value:
    return terms.cast(x, np.float64) if x.dtype.kind in "iu" else x


def _log_sum_exp(x: Value, axes: Axes) -> Value:
    largest = reduced(Reduction.MAXIMUM, x := _real(x), axes)
    shift = terms.select(terms.less(terms.unary(Function.ABS, largest), math.inf), largest, 0)
    return terms.add(terms.unary(Function.LOG, _sum(terms.unary(Function.EXP, terms.subtract(x, shift)), axes)), shift)


_REDUCTIONS: dict[str, Callable[[Value, Axes], Value]] = {
    "ReduceSum": _sum,
    "ReduceMean": lambda x, axes: reduced(Reduction.MEAN, x, axes),
    "ReduceProd": lambda x, axes: reduced(Reduction.PRODUCT, x, axes),
    "ReduceMax": lambda x, axes: reduced(Reduction.MAXIMUM, x, axes),
    "ReduceMin": lambda x, axes: reduced(Reduction.MINIMUM, x, axes),
    "ReduceL1": lambda x, axes: _sum(terms.unary(Function.ABS, x), axes),
    "ReduceL2": lambda x, axes: terms.unary(Function.SQRT, _sum(terms.unary(Function.SQUARE, _real(x)), axes)),
    "ReduceSumSquare": lambda x, axes: _sum(terms.unary(Function.SQUARE, x), axes),
    "ReduceLogSum": lambda x, axes: terms.unary(Function.LOG, _sum(_real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@row(*_REDUCTIONS)
def reduce(call: Call) -> Value:
    x, default = call[0], () if call.flag("noop_with_empty_axes") else range(call[0].rank)
    axes = tuple(sorted({normalized_axis(axis, x.rank) for axis in call.listed("axes", 1) or default}))
    total = _REDUCTIONS[call.name](terms.widened(x), axes)
    total = total if call.flag("keepdims") else without_axes(total, axes)
    result = terms.cast(total, x.dtype)
    if is_float(x.dtype) and result is not total:
        call.scope.unrounded[result] = total
    return result


@row("ArgMax", "ArgMin")
def arg_extreme(call: Call) -> Value:
    axis = normalized_axis(call.attribute("axis"), call[0].rank)
    result = apply(ArgExtreme(axis, call.name == "ArgMax", _INT64, call.flag("select_last_index")), call[0])
    return result if call.flag("keepdims") else without_axes(result, [axis])


@row("TopK")
def top_k(call: Call) -> Sequence[Value]:
    call.ignore("sorted")  # Any order will do for an unsorted result.
    (count,) = [call.attribute("k")] if call.version < 10 else call.dimensions(1)
    axis = normalized_axis(call.attribute("axis"), call[0].rank)
    return apply_many(TopK(axis, count, call.flag("largest", 1), _INT64), call[0])


@row("CumSum")
def cumulative_sum(call: Call) -> Value:
    axis = normalized_axis(call.number(1), call[0].rank)
    return apply(CumulativeSum(axis, call.flag("exclusive"), call.flag("reverse")), call[0])


@row("CumProd")
def cumulative_product(call: Call) -> Value:
    """Each round doubles the number of factors that an element holds."""
    require(call[0].dtype != bool, "bool has no product")
    axis, backward = normalized_axis(call.number(1), call[0].rank), call.flag("reverse")
    x, extent = terms.widened(reverse(call[0], [axis]) if backward else call[0]), int(call[0].shape[axis])

    def delayed(values: Value, distance: int) -> Value:
        padding = tuple((distance * (other == axis), 0) for other in range(x.rank))
        return slice_axes(apply(Pad(padding, 1), values), {axis: (0, extent, 1)})

    x = delayed(x, 1) if call.flag("exclusive") else x
    for doubling in range(max(extent - 1, 0).bit_length()):
        x = terms.multiply(x, delayed(x, 2**doubling))
    return terms.cast(reverse(x, [axis]) if backward else x, call[0].dtype)
