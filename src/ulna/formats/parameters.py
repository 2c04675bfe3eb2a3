"""Layers whose parameters may be data, for the importers that have them.

Where every entry is a number or a formula, so is every size that comes out. Otherwise the arithmetic is left to
tensor operators, and only its result is measured.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulna.formats import sizes, terms
from ulna.formats.formulas import is_whole
from ulna.formats.sizes import Entry, SizeTable
from ulna.graph import Dimension, Value, constant, require
from ulna.graph.dimensions import ceiling_divide, maximum, minimum
from ulna.graph.rewrite import apply, apply_many
from ulna.graph.types import is_float
from ulna.ops import layouts
from ulna.ops.detection import NonMaxSuppression
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.indexing import Gather, Range
from ulna.ops.unary import Function


def as_scalar(entry: Entry) -> Value:
    return entry if isinstance(entry, Value) else sizes.of(entry)


def larger(left: Entry, right: Entry) -> Entry:
    if isinstance(left, Value) or isinstance(right, Value):
        return terms.larger(left, right)
    return maximum(left, right)


def smaller(left: Entry, right: Entry) -> Entry:
    if isinstance(left, Value) or isinstance(right, Value):
        return terms.smaller(left, right)
    return minimum(left, right)


def total(left: Entry, right: Entry) -> Entry:
    return terms.add(left, right) if isinstance(left, Value) or isinstance(right, Value) else left + right


def from_end(index: Entry, extent: Dimension) -> Entry:
    """The index, plus the extent if it is negative."""
    if not isinstance(index, Value):
        return layouts.from_end(index, extent)
    return terms.select(terms.less(index, 0), terms.add(terms.smaller(index, 0), extent), index)


def difference(left: Entry, right: Entry) -> Entry:
    if isinstance(left, Value) or isinstance(right, Value):
        return left if right == 0 else terms.subtract(left, right)
    return left - right


def _steps(span: Entry, step: Entry) -> Entry:
    """The span over the step, rounded up."""
    if not isinstance(span, Value) and isinstance(step, int):
        return ceiling_divide(span if step > 0 else -span, abs(step))
    if step == 1:
        return span
    return difference(0, apply(Binary(Arithmetic.FLOOR_DIVIDE), as_scalar(difference(0, span)), as_scalar(step)))


def reshape(table: SizeTable, x: Value, target: Sequence[Entry], *, zero_copies: bool = False) -> Value:
    """One entry may be -1 for the rest. With `zero_copies`, a 0 stands for the input's extent on that axis."""

    def copied(entry: Entry, extent: Dimension) -> Entry:
        if isinstance(entry, Value):
            return table.once(("copied", entry, extent), lambda: terms.select(terms.equal(entry, 0), extent, entry))
        return extent if entry == 0 else entry

    shape = list(target)
    if zero_copies:
        require(0 not in shape[x.rank :], f"cannot reshape {x.type} to {shape}")
        shape[: x.rank] = map(copied, shape, x.shape)
    if -1 not in shape and any(isinstance(entry, Value) for entry in shape):
        # With one -1 the product is minus that of the others. With two there is no rest, and measuring fails.
        others = terms.subtract(0, functools.reduce(terms.multiply, map(as_scalar, shape)))
        rest = terms.select(terms.less(0, others), terms.divide(x.type.size, terms.larger(others, 1)), -1)
        shape = [terms.select(terms.equal(n, -1), rest, n) if isinstance(n, Value) else n for n in shape]
    return layouts.reshape(x, map(table.measured, shape))


def slice_axis(table: SizeTable, x: Value, axis: int, start: Entry | None, stop: Entry | None, step: Entry) -> Value:
    """Python's `[start:stop:step]` along an axis, where any of the three is data."""
    extent, backward = x.shape[axis], terms.cast(terms.less(as_scalar(step), 0), np.int64)

    def bound(index: Entry | None, forward_default: int) -> Value:
        if index is None:
            return terms.multiply(terms.subtract(1, terms.multiply(backward, 2)), forward_default)
        return as_scalar(index)

    def inside(index: Value) -> Value:
        return terms.smaller(
            terms.larger(from_end(index, extent), terms.subtract(0, backward)), terms.subtract(extent, backward)
        )

    first, last = inside(bound(start, -(2**62))), inside(bound(stop, 2**62))
    count = table.measured(larger(_steps(terms.subtract(last, first), step), 0))
    if not isinstance(step, int):
        return apply(Gather(axis), x, terms.add(terms.multiply(terms.positions(count), as_scalar(step)), first))
    origin = table.measured(table.formulas.folded(terms.larger(first, 0)))
    return layouts.slice_axes(x, {axis: (origin, count, step)})


def subscript(table: SizeTable, x: Value, items: Sequence[Any]) -> Value:
    """NumPy's basic indexing, where indices, bounds and steps are entries."""
    plain, axis = list(items), 0
    spare = x.rank - sum(item is not None and item is not ... for item in items)
    for place, item in enumerate(items if spare >= 0 and items.count(...) <= 1 else ()):
        if isinstance(item, Value):
            x, plain[place] = apply(Gather(axis, wraps_negative=True), x, layouts.reshape(item, [1])), 0
        elif isinstance(item, slice) and not is_formula(item.start, item.stop, item.step):
            x, plain[place] = slice_axis(table, x, axis, item.start, item.stop, item.step), slice(None)
        axis += spare if item is ... else item is not None
    return layouts.subscript(x, plain)


def is_formula(start: Entry | None, stop: Entry | None, step: Entry) -> bool:
    """Whether a slice needs no data."""
    return isinstance(step, int) and not isinstance(start, Value) and not isinstance(stop, Value)


def parts(table: SizeTable, entries: Sequence[Entry], extent: Dimension) -> list[Dimension]:
    """The sizes into which an extent is split, of which one may be -1 for the rest."""
    if -1 in entries or not any(isinstance(entry, Value) for entry in entries):
        return list(map(table.measured, entries))
    rest = difference(extent - 1, functools.reduce(total, entries))
    return [table.measured(terms.select(terms.equal(n, -1), rest, n) if isinstance(n, Value) else n) for n in entries]


def count_up(
    table: SizeTable, start: Value, limit: Value, step: Value, precision: type, *, may_be_backward: bool
) -> Value:
    """From `start` up to `limit`. If that lies behind it, the result is empty or else an error.

    Floats are counted in `precision`.
    """
    dtype = start.dtype
    (first,), (end,), (stride,) = map(table.numbers, (start, limit, step))
    require(stride != 0, "the step must not be zero")
    if not may_be_backward and all(isinstance(number, int | float) for number in (first, end, stride)):
        require((end - first) * stride >= 0, f"cannot count from {first} to {end} in steps of {stride}")  # type: ignore[operator]
    count: Entry
    if not is_float(dtype):
        (origin,), (bound,), (distance,) = map(table.entries, (start, limit, step))
        count = _steps(difference(bound, origin), distance)
    elif isinstance(first, float) and isinstance(end, float) and isinstance(stride, float):
        with np.errstate(all="ignore"):
            ratio = (precision(end) - precision(first)) / precision(stride)
        require(math.isfinite(ratio), f"cannot count from {first} to {end} in steps of {stride}")
        count = math.ceil(ratio)
    elif all(is_whole(n) or (isinstance(n, float) and n.is_integer()) for n in (first, end, stride)):
        first, end, stride = (int(n) if isinstance(n, float) else n for n in (first, end, stride))
        count = _steps(difference(end, first), stride)
    else:
        origin, bound, distance = (terms.cast(layouts.reshape(v, ()), precision) for v in (start, limit, step))
        count = terms.cast(terms.unary(Function.CEIL, terms.divide(terms.subtract(bound, origin), distance)), np.int64)
    count = table.measured(larger(count, 0) if may_be_backward else count)
    if not isinstance(first, Value) and not isinstance(stride, Value):
        return apply(Range(first, count, stride, dtype))
    origin, distance = (terms.widened(layouts.reshape(value, ())) for value in (start, step))
    return terms.cast(terms.add(terms.multiply(terms.positions(count, origin.dtype), distance), origin), dtype)


def suppress(
    table: SizeTable, operator: NonMaxSuppression, boxes: Value, scores: Value, *settings: Value | None
) -> tuple[Value, ...]:
    """`settings` are the overlap threshold, the score threshold and sigma. Where one is None, the operator's holds."""
    own = operator.overlap_threshold, operator.score_threshold, operator.sigma
    require(all(value.type.size == 1 for value in settings if value), "each parameter must be one number")
    numbers = [table.numbers(value)[0] if value else default for value, default in zip(settings, own, strict=True)]
    overlap, score, sigma = (float(n) if isinstance(n, int | float) else 1.0 for n in numbers)
    operator = replace(operator, overlap_threshold=overlap, score_threshold=score, sigma=sigma)
    if all(isinstance(number, int | float) for number in numbers):
        return apply_many(operator, boxes, scores)
    scalars = [terms.cast(terms.like(constant(np.float32(0)), number), np.float32) for number in numbers]
    return apply_many(operator, boxes, scores, layouts.stack(scalars, 0))
