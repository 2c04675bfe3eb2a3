"""Gathering and scattering. A negative index counts from the end."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ulna.formats import parameters, terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.graph import Value, require
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply, apply_many
from ulna.ops import layouts
from ulna.ops.detection import ListSelections, NonMaxSuppression
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.indexing import (
    Gather,
    GatherElements,
    GatherND,
    Merge,
    OneHot,
    ReverseSequence,
    Scatter,
    ScatterElements,
    ScatterND,
    nonzero,
)
from ulna.ops.layouts import normalized_axis
from ulna.ops.unique import Unique

_MERGES = {"none": Merge.UPDATE, "add": Merge.ADD, "mul": Merge.MULTIPLY, "max": Merge.MAXIMUM, "min": Merge.MINIMUM}


def _axis(call: Call) -> int:
    return normalized_axis(call.attribute("axis"), call[0].rank)


@row("Gather")
def gather(call: Call) -> Value:
    x, indices, axis = call[0], call[1], _axis(call)
    extent = x.shape[axis]
    if indices.data is not None and not indices.rank and isinstance(extent, int):
        (index,) = call.integers(1)
        require(-extent <= index < extent, f"the index {index} is out of range for an axis of extent {extent}")
        return layouts.subscript(x, [*[slice(None)] * axis, index])
    return apply(Gather(axis, wraps_negative=True), x, indices)


@row("GatherElements")
def gather_elements(call: Call) -> Value:
    return apply(GatherElements(_axis(call), wraps_negative=True), call[0], call[1])


@row("GatherND")
def gather_nd(call: Call) -> Value:
    return apply(GatherND(call.attribute("batch_dims", 0), wraps_negative=True), call[0], call[1])


def _scattered(call: Call, operator: Callable[[Merge], Scatter]) -> Value:
    x, indices, updates = call.operands
    if merge := call.choice("reduction", {**_MERGES, "mean": None}, "none"):
        return apply(operator(merge), x, indices, updates)
    wide = terms.widened(x).dtype if x.dtype.kind not in "iu" else np.dtype(np.int64)
    sums = apply(operator(Merge.ADD), terms.cast(x, wide), indices, terms.cast(updates, wide))
    counts = apply(operator(Merge.ADD), terms.filled(x.shape, 1, wide), indices, terms.filled(updates.shape, 1, wide))
    mean = Binary(Arithmetic.FLOOR_DIVIDE if wide.kind == "i" else Arithmetic.DIVIDE)
    return terms.cast(apply(mean, sums, counts), x.dtype)


@row("Scatter", "ScatterElements")
def scatter_elements(call: Call) -> Value:
    return _scattered(call, lambda merge: ScatterElements(_axis(call), merge=merge, wraps_negative=True))


@row("ScatterND")
def scatter_nd(call: Call) -> Value:
    return _scattered(call, lambda merge: ScatterND(merge=merge, wraps_negative=True))


@row("TensorScatter")
def update_cache(call: Call) -> Value:
    cache, update, axis = call[0], call[1], _axis(call)
    require(axis > 0 and update.rank == cache.rank, f"cannot write {update.type} along axis {axis} of {cache.type}")
    places = terms.along(terms.positions(update.shape[axis]), axis, cache.rank)
    if starts := call.optional(2):
        places = terms.add(places, terms.along(starts, 0, cache.rank))
    if call.choice("mode", {"linear": False, "circular": True}):
        places = terms.modulo(places, cache.shape[axis])
    return apply(ScatterElements(axis), cache, terms.broadcast_to(places, update.shape), update)


@row("OneHot")
def one_hot(call: Call) -> Value:
    indices, values = terms.cast(call[0], np.int64), layouts.reshape(call[2], [2])
    require(call[1].type.size == 1, "the depth must be one number")
    depth = call.sizes.measured(*call.sizes.entries(terms.cast(call[1], np.int64)))
    operator = OneHot(depth, normalized_axis(call.attribute("axis"), indices.rank + 1), call.version >= 11)
    return apply(operator, indices, layouts.subscript(values, [1]), layouts.subscript(values, [0]))


@row("ReverseSequence")
def reverse_sequence(call: Call) -> Value:
    return apply(ReverseSequence(call.attribute("batch_axis"), call.attribute("time_axis")), call[0], call[1])


def _places(call: Call, mask: Value) -> Value:
    return call.sizes.once((nonzero, mask), lambda: nonzero(mask))


@row("NonZero")
def non_zero(call: Call) -> Value:
    return layouts.transpose(_places(call, call[0]), (1, 0))


@row("Compress")
def compress(call: Call) -> Value:
    axis = call.attribute("axis", None)
    x = layouts.reshape(call[0], [-1]) if axis is None else call[0]
    require(call[1].rank == 1, f"the condition {call[1].type} is not a vector")
    return apply(Gather(normalized_axis(axis or 0, x.rank)), x, layouts.squeeze(_places(call, call[1]), [1]))


@row("Unique")
def unique(call: Call) -> Sequence[Value]:
    axis = call.attribute("axis", None)
    x = layouts.reshape(call[0], [call[0].type.size]) if axis is None else call[0]
    return apply_many(Unique(normalized_axis(axis or 0, x.rank), symbol(), call.flag("sorted")), x)


@row("NonMaxSuppression")
def non_max_suppression(call: Call) -> Value:
    boxes, scores = call[0], call[1]
    require(scores.rank == 3, f"the scores {scores.type} are not [images, classes, boxes]")
    (wanted,) = call.entries(2) if call.optional(2) else [0]
    limit = call.sizes.measured(parameters.smaller(parameters.larger(wanted, 0), scores.shape[2]))
    operator = NonMaxSuppression(limit, 0, centered=call.flag("center_point_box"))
    indices, _, counts = parameters.suppress(
        call.sizes, operator, boxes, scores, call.optional(3), call.optional(4), None
    )
    return apply(ListSelections(symbol()), indices, counts)
