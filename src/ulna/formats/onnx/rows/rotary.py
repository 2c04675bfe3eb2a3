"""Rotary positions: pairs of a head's numbers are turned by angles that depend on the position."""

from __future__ import annotations

import numpy as np

from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.graph import Dimension, Value, constant, require
from ulna.graph.dimensions import assume_at_least
from ulna.graph.rewrite import apply
from ulna.ops.attention import join_heads, split_heads
from ulna.ops.indexing import Gather
from ulna.ops.layouts import concatenate, expand_dims, reshape, reverse, slice_axes, split


def angles_at(table: Value, places: Value) -> Value:
    """The rows of a table of cosines or sines for [batch or 1, positions]."""
    require(table.rank == places.rank == 2, f"cannot look the positions {places.type} up in {table.type}")
    return apply(Gather(0), table, places)


def angles_from(table: Value, first: Dimension, count: Dimension) -> Value:
    """The same for consecutive positions, which needs no copy."""
    require(table.rank == 2, f"{table.type} is not a table of angles")
    require(assume_at_least(table.shape[0], first + count), f"the model has only {table.shape[0]} positions")
    return expand_dims(slice_axes(table, {0: (first, count, 1)}), 0)


def rotated(x: Value, cosines: Value, sines: Value, *, interleaved: bool) -> Value:
    """Turn the first pairs of [batch, heads, positions, head size], by angles of [batch or 1, positions, pairs].

    A pair is two neighbours if `interleaved`, and otherwise one number from each half. With an axis for the two,
    exchanging them is a view, so all of this fuses into one map.
    """
    require(x.rank == 4 and cosines.rank == sines.rank == 3, f"cannot turn {x.type} by the angles {cosines.type}")
    pairs, size = int(cosines.shape[-1]), x.shape[-1]
    require(assume_at_least(size, 2 * pairs), f"a head of {size} does not have {pairs} pairs")
    if size != 2 * pairs:
        turned, rest = split(x, [2 * pairs, -1], -1)
        return concatenate([rotated(turned, cosines, sines, interleaved=interleaved), rest], -1)
    axis = -1 if interleaved else -2
    paired = terms.widened(reshape(x, (*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs)))))
    cosines, sines = (terms.cast(expand_dims(expand_dims(t, 1), axis), paired.dtype) for t in (cosines, sines))
    signs = terms.along(constant(np.array([-1, 1], paired.dtype)), axis, 5)
    crossed = terms.multiply(terms.multiply(reverse(paired, [axis]), sines), signs)
    return reshape(terms.cast(terms.add(terms.multiply(paired, cosines), crossed), x.dtype), x.shape)


@row("RotaryEmbedding")
def standard_rotary_embedding(call: Call) -> Value:
    places = call.optional(3)
    angles = [angles_at(table, places) if places else table for table in (call[1], call[2])]
    return _embedding(call, call.attribute("num_heads", 0), *angles)


@row("com.microsoft.RotaryEmbedding")
def rotary_embedding(call: Call) -> Value:
    call.choice("is_packed_batching", {0: None}, 0)
    call.choice("scale", {1: None}, 1)
    x, places, cosines = call[0], call[1], call[2]
    require(x.rank in (3, 4) and cosines.rank == 2, f"cannot turn {x.type} by the angles {cosines.type}")
    if places.rank < 2:  # The first position.
        places = terms.add(reshape(places, (1, 1)), terms.positions(x.shape[-2], places.dtype))
    heads = call.attribute("num_heads", 0)
    require(heads or x.rank == 4 or not call.attribute("rotary_embedding_dim", 0), "it needs num_heads")
    heads = heads or x.shape[-1] // (2 * cosines.shape[1])
    return _embedding(call, heads, angles_at(cosines, places), angles_at(call[3], places))


def _embedding(call: Call, heads: Dimension, cosines: Value, sines: Value) -> Value:
    x = call[0] if call[0].rank == 4 else split_heads(call[0], heads)
    pairs = (call.attribute("rotary_embedding_dim", 0) or x.shape[-1]) // 2
    cosines, sines = (slice_axes(table, {-1: (0, pairs, 1)}) for table in (cosines, sines))
    result = rotated(x, cosines, sines, interleaved=call.flag("interleaved"))
    return result if call[0].rank == 4 else join_heads(result)
