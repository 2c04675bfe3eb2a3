"""Attention: its masks, window and lengths become the expressions of one primitive."""

from __future__ import annotations

import math

import numpy as np

from ulna.graph import Dimension, Node, Shape, Value
from ulna.lowering.attention import Attend
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, coordinate, literal, load, maximum, minimum, result, select, size
from ulna.lowering.functions import tanh
from ulna.lowering.views import View
from ulna.ops.attention import LARGEST_HEAD, Attention


@lowers(Attention)
def lower_attention(context: Context, node: Node, operator: Attention) -> View:
    query, key, value = node.operands[:3]
    mask, bias, lengths, offsets, sinks = (node.inputs[3:] + (None,) * 5)[:5]
    decline_unless(query.dtype != np.float64, "attention has no float64 kernel")
    batch, heads, queries, width = node.output.shape
    rows, keys = (batch, heads, queries), key.shape[2]
    fallback = literal(0, np.float32)
    if operator.masked_rows_are_nan:
        fallback = select(size(keys) > 0, math.nan, fallback)
    sink = load(context.view(sinks).expand(1).broadcast(rows)) if sinks else literal(-math.inf, np.float32)
    primitive = Attend(
        # Laid out for joining the heads, which nearly always comes next.
        View.allocate(query.dtype, (batch, queries, heads, width)).transpose((0, 2, 1, 3)),
        result(np.float32).cast(query.dtype),
        _operand(context, query, batch),
        _operand(context, key, batch),
        _operand(context, value, batch),
        operator.scale,
        _score(context, operator, (*rows, keys), mask, bias),
        *_visible_keys(context, operator, rows, keys, lengths, offsets),
        sink.cast(np.float32),
        fallback,
    )
    is_small = all(isinstance(n, int) and 0 < n <= LARGEST_HEAD for n in (query.shape[3], width))
    return context.emit(primitive) if is_small and isinstance(primitive.group, int) else primitive.expand(context)


def _operand(context: Context, x: Value, batch: Dimension) -> View:
    view = context.view(x)
    if view.dtype != np.float32 or view.strides[3] != 1:
        view = context.map(x.shape, load(view).cast(np.float32))
    return view.broadcast((batch, *x.shape[1:]))


def _score(context: Context, operator: Attention, shape: Shape, mask: Value | None, bias: Value | None) -> Expression:
    score = result(np.float32)
    if operator.soft_cap:
        score = tanh(score * (1 / operator.soft_cap)) * operator.soft_cap
    if mask:
        score = select(context.stored(mask, shape), score, operator.masked_score)
    return score + context.stored(bias, shape).cast(np.float32) if bias else score


def _visible_keys(
    context: Context, operator: Attention, rows: Shape, keys: Dimension, lengths: Value | None, offsets: Value | None
) -> tuple[Expression, Expression]:
    """The first key of each query, and the one after its last. The sums are in int64, where none can overflow."""

    def per_sequence(numbers: Value) -> Expression:
        return load(context.view(numbers).expand(1).expand(2).broadcast(rows)).cast(np.int64)

    position = coordinate(2).cast(np.int64) + size(operator.offset, np.int64)
    position = position + per_sequence(offsets) if offsets else position
    count = size(keys, np.int64)
    first = literal(0, np.int64) if operator.behind is None else position - operator.behind
    end = count if operator.ahead is None else position + (operator.ahead + 1)
    end = minimum(end, per_sequence(lengths)) if lengths else end
    first, end = (minimum(maximum(bound, 0), count).cast(np.int32) for bound in (first, end))
    return first, end
