"""Pooling, and the operators that put windows back in their places."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.rows.reduction import reduced
from ulna.formats.onnx.rows.windows import explicit_window, window_over
from ulna.graph import Value, require
from ulna.graph.dimensions import product
from ulna.graph.rewrite import apply
from ulna.ops.indexing import ScatterElements
from ulna.ops.layouts import reshape, slice_axes, transpose
from ulna.ops.linear import TransposedConvolution
from ulna.ops.movement import Pad
from ulna.ops.overlap import OverlapAdd
from ulna.ops.pooling import Pool, Pooling
from ulna.ops.reduction import Reduction
from ulna.ops.unary import Function


def pool_over(call: Call, kind: Pooling, x: Value) -> Pool:
    """The node's pool, for a channels-last input."""
    window, ceiling = window_over(call, x.shape[1:-1], call.attribute("kernel_shape")), call.flag("ceil_mode")
    return Pool(kind, window, call.flag("count_include_pad"), ceiling, drops_outside=ceiling)


def over_space(kind: Reduction, x: Value) -> Value:
    return reduced(kind, x, tuple(range(1, x.rank - 1)))


def _norm(call: Call, total: Callable[[Value], Value]) -> Value:
    x, exponent = terms.widened(terms.channels_last(call[0])), call.attribute("p")
    require(exponent > 0, "p must be positive")
    norm = terms.power(total(terms.power(terms.unary(Function.ABS, x), exponent)), 1 / exponent)
    return terms.cast(terms.channels_first(norm), call[0].dtype)


@row("AveragePool")
def average_pool(call: Call) -> Value:
    x = terms.channels_last(call[0])
    pool, space = pool_over(call, Pooling.AVERAGE, x), x.shape[1:-1]
    if pool.counts_padding and pool.ceiling and max(pool.window.dilations) > 1:
        ends = zip(pool.covering_window(space).padding, pool.window.padding, strict=True)
        if any(reached > padded for (_, reached), (_, padded) in ends):
            raise UnsupportedError(
                "a dilated window reaches beyond its padding, and implementations differ on what count_include_pad "
                "then counts"
            )
    return terms.channels_first(apply(pool, x))


@row("LpPool")
def norm_pool(call: Call) -> Value:
    return _norm(call, lambda x: apply(pool_over(call, Pooling.SUM, x), x))


@row("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call) -> Value:
    kind = Reduction.MEAN if call.name == "GlobalAveragePool" else Reduction.MAXIMUM
    return terms.channels_first(over_space(kind, terms.channels_last(call[0]))) if call[0].rank != 2 else call[0]


@row("GlobalLpPool")
def global_norm_pool(call: Call) -> Value:
    return _norm(call, functools.partial(over_space, Reduction.SUM))


@row("MaxPool")
def max_pool(call: Call) -> Sequence[Value]:
    x, column_major = terms.channels_last(call[0]), call.flag("storage_order")
    pool = pool_over(call, Pooling.MAXIMUM, x)
    largest = apply(pool, x)
    if not call.wants(1):
        return [terms.channels_first(largest)]
    space = call[0].shape[2:]
    places = reshape(terms.positions(x.type.size), (*call[0].shape[:2], *(space[::-1] if column_major else space)))
    places = transpose(places, (0, 1, *range(x.rank - 1, 1, -1))) if column_major else places
    return terms.channels_first(largest), terms.channels_first(_first_places(pool, x, largest, places))


def _first_places(pool: Pool, x: Value, largest: Value, places: Value) -> Value:
    """For each window, the entry of `places` at the first element that is its largest."""
    window = pool.covering_window(x.shape[1:-1])
    padding = ((0, 0), *window.padding, (0, 0))
    values, places = apply(Pad(padding), x), apply(Pad(padding, -1), terms.channels_last(places))
    found = terms.filled(largest.shape, -1, np.int64)
    for tap in reversed(list(itertools.product(*map(range, window.size)))):
        steps = zip(tap, window.dilations, largest.shape[1:-1], window.strides, strict=True)
        ranges = {axis: (at * gap, count, stride) for axis, (at, gap, count, stride) in enumerate(steps, 1)}
        place = slice_axes(places, ranges)
        hit = terms.both(terms.equal(slice_axes(values, ranges), largest), terms.at_most(0, place))
        found = terms.select(hit, place, found)
    return found


@row("MaxUnpool")
def max_unpool(call: Call) -> Value:
    x, window = call[0], explicit_window(call, call.attribute("kernel_shape"))
    space = TransposedConvolution(window).output_space(x.shape[2:])
    shape = tuple(call.dimensions(2)) if call.optional(2) else (*x.shape[:2], *space)
    zeros = terms.filled([product(shape)], 0, x.dtype)
    require(x.rank == call[1].rank == len(shape), f"the indices {call[1].type} do not fit {x.type}")
    return reshape(apply(ScatterElements(), zeros, reshape(call[1], [-1]), reshape(x, [-1])), shape)


@row("Col2Im")
def columns_to_image(call: Call) -> Value:
    x, space, size = call[0], tuple(call.dimensions(1)), call.integers(2)
    window, taps = explicit_window(call, size), math.prod(size)
    require(x.rank == 3, f"expected [batch, channels * taps, windows], not {x.type}")
    channels, counts = x.shape[1] // taps, window.output_space(space)
    image = apply(OverlapAdd(window, space), reshape(x, (x.shape[0] * channels, *size, *counts)))
    return reshape(image, (x.shape[0], channels, *space))
