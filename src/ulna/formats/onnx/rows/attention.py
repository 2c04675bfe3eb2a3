"""Attention and rotary positions: the standard's operators, and ONNX Runtime's.

Between the rows and `Attention`, tensors are [batch, heads, positions, head size]. A cache that a node gives back is
always the concatenation of the one that it took and its new entries, which `carry` turns into a store in place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.rows.linear import real_product
from ulna.formats.onnx.rows.quantization import Scaling
from ulna.formats.onnx.rows.rotary import angles_at, angles_from, rotated
from ulna.graph import Dimension, Value, require
from ulna.graph.rewrite import apply
from ulna.ops.attention import Attention, join_heads, split_heads
from ulna.ops.checks import Checked
from ulna.ops.layouts import concatenate, expand_dims, reshape, slice_axes, split, stack, transpose, unstack
from ulna.ops.linear import matmul
from ulna.ops.normalization import Normalize


def _scale(call: Call, query: Value) -> float:
    """ONNX Runtime's operators take a scale of zero for the default."""
    return call.attribute("scale", 0) or 1 / math.sqrt(int(query.shape[-1]))


def _refuse_inputs(call: Call, **positions: int) -> None:
    for name, position in positions.items():
        if call.optional(position):
            raise UnsupportedError(f"the input {name!r} is not supported")


def _appended(
    key: Value, value: Value, past_key: Value | None, past_value: Value | None
) -> tuple[Value, Value, Dimension]:
    """All the keys and values so far, and how many of them came before this run."""
    if not (past_key and past_value):
        require(not (past_key or past_value), "past keys and past values must be given together")
        return key, value, 0
    return concatenate([past_key, key], 2), concatenate([past_value, value], 2), past_key.shape[2]


def _window_side(call: Call, name: str) -> int | None:
    size: int = call.attribute(name, -1)
    require(size >= -1, f"the {name} cannot be {size}")
    return None if size == -1 else size


@row("Attention")
def standard_attention(call: Call) -> Sequence[Value | None]:
    if call.wants(3) or len({value.dtype for value in (call[0], call[1], call[2])}) > 1:
        return call.expanded()
    call.ignore("qk_matmul_output_mode")
    call.choice("softmax_precision", dict.fromkeys((1, 10, 11, 16)), 1)  # It is never less than float32.
    query, key, value = call[0], call[1], call[2]
    heads, key_heads = call.attribute("q_num_heads", 0), call.attribute("kv_num_heads", 0)
    if query.rank == 3:
        query, key, value = split_heads(query, heads), split_heads(key, key_heads), split_heads(value, key_heads)
    require(query.rank == key.rank == value.rank == 4, "queries, keys and values must all have three axes, or four")
    key, value, past = _appended(key, value, call.optional(4), call.optional(5))
    present = key, value

    mask = bias = None
    if given := call.optional(3):
        require(given.rank, "the mask must have an axis for the keys")
        if call.version >= 24 and given.shape[-1] != key.shape[2]:  # A short mask hides the keys beyond it.
            key, value = (slice_axes(cache, {2: (0, given.shape[-1], 1)}) for cache in present)
        mask, bias = (given, None) if given.dtype == bool else (None, terms.cast(given, query.dtype))
    lengths = offsets = None
    if counts := call.optional(6):
        require(not call.optional(4), "nonpad_kv_seqlen cannot be given with past keys")
        lengths = terms.cast(counts, np.int32)
        offsets = terms.subtract(lengths, query.shape[2])
    ahead = _window_side(call, "right_window_size")
    layer = Attention(
        0 if call.attribute("scale", None) == 0 else _scale(call, query),
        behind=_window_side(call, "left_window_size"),
        ahead=0 if call.flag("is_causal") else ahead,
        offset=past,
        soft_cap=max(call.attribute("softcap"), 0),
    )
    result = apply(layer, query, key, value, mask, bias, lengths, offsets)
    return join_heads(result) if call[0].rank == 3 else result, *present


@row("com.microsoft.GroupQueryAttention")
def group_query_attention(call: Call) -> Sequence[Value]:
    _refuse_inputs(call, k_scale=12, v_scale=13, query_seqlens=16)
    for name, usual in (("k_quant_type", "NONE"), ("v_quant_type", "NONE"), ("sliding_window_cache", 0)):
        call.choice(name, {usual: None}, usual)
    call.choice("qk_output", {0: None}, 0)
    call.ignore("kv_cache_bit_width")

    query, key, value = _grouped_heads(call)
    past_key, count = call.optional(3), query.shape[2]
    require(not past_key or past_key.rank == 4, "past keys must be [batch, heads, positions, head size]")
    past = past_key.shape[2] if past_key else 0
    query, key = _normalized_heads(call, query, "q", 14), _normalized_heads(call, key, "k", 15)
    interleaved = call.flag("rotary_interleaved")
    if call.flag("do_rotary"):
        places, tables = call.optional(9) and _given_positions(call[9], past), (call[7], call[8])
        angles = [angles_at(table, places) if places else angles_from(table, past, count) for table in tables]
        query, key = (rotated(x, *angles, interleaved=interleaved) for x in (query, key))
    key, value, _ = _appended(key, value, past_key, call.optional(4))

    window, causal = _window_side(call, "local_window_size"), call.flag("causal", 1)
    require(window is None or (causal and window), "local_window_size must be positive, and needs causal attention")
    layer = Attention(
        _scale(call, query),
        behind=window and window - 1,
        ahead=0 if causal else None,
        offset=past,
        soft_cap=max(call.attribute("softcap", 0), 0),
    )
    smooth = call.attribute("smooth_softmax", 0) == 1
    sinks = call.optional(11) or (terms.filled(query.shape[1:2], 0, query.dtype) if smooth else None)
    lengths = _key_lengths(call[5], call[6], past, count)
    return join_heads(apply(layer, query, key, value, None, call.optional(10), lengths, None, sinks)), key, value


def _grouped_heads(call: Call) -> Sequence[Value]:
    heads, key_heads = call.attribute("num_heads"), call.attribute("kv_num_heads")
    if call.optional(1) or call.optional(2):
        return split_heads(call[0], heads), split_heads(call[1], key_heads), split_heads(call[2], key_heads)
    return split(split_heads(call[0], heads + 2 * key_heads), [heads, key_heads, key_heads], 1)


def _given_positions(places: Value, past: Dimension) -> Value:
    """With no past, ONNX Runtime reads only the very first, and counts on from it in every sequence."""
    require(places.rank == 2, f"position_ids must be [batch, positions], not {places.type}")
    first = slice_axes(places, {0: (0, 1, 1), 1: (0, 1, 1)})
    counted = terms.add(first, terms.positions(places.shape[1], places.dtype))
    return terms.select(terms.equal(terms.like(places, past), 0), counted, places)


def _normalized_heads(call: Call, x: Value, letter: str, position: int) -> Value:
    epsilon = call.attribute(f"{letter}_norm_epsilon", call.attribute("qk_norm_epsilon", 1e-6))
    weights = call.optional(position)
    return apply(Normalize((3,), epsilon, centers=False), x, weights) if weights else x


def _key_lengths(last: Value, total: Value, past: Dimension, count: Dimension) -> Value:
    """How many keys each sequence has. The run fails unless the new ones belong at the end of the cache."""
    lengths = terms.add(terms.cast(reshape(last, [-1]), np.int32), 1)
    total = terms.broadcast_to(terms.cast(reshape(total, ()), np.int32), lengths.shape)
    shortest = terms.select(terms.equal(total, count), terms.like(total, 0), total)
    unpadded = Checked("seqlens_k must be total_sequence_length less 1: a batch may be padded only in its first run")
    lengths = apply(unpadded, lengths, terms.both(terms.at_most(shortest, lengths), terms.at_most(lengths, total)))
    # This comes last, as all before it is the same in every layer, and is then computed once.
    grows = Checked("total_sequence_length must be the past length plus the new: a preallocated cache is not supported")
    return apply(grows, lengths, terms.equal(total, past + count))


@row("com.microsoft.MultiHeadAttention")
def multi_head_attention(call: Call) -> Sequence[Value]:
    _refuse_inputs(call, past_sequence_length=8, cache_indirection=9)
    if call.wants(3):
        raise UnsupportedError("the output 'qk' is not supported")
    heads, parts = call.attribute("num_heads"), [part for part in call.inputs[:3] if part]
    if parts[-1].rank == 5:  # Packed, as [batch, positions, heads, 2 or 3, head size].
        parts[-1:] = unstack(transpose(parts[-1], (3, 0, 2, 1, 4)), 0)
    require(len(parts) == 3, "it needs queries, keys and values")
    parts = [split_heads(part, heads) if part.rank == 3 else part for part in parts]
    if bias := call.optional(3):
        shifts = split(bias, [heads * part.shape[-1] for part in parts], 0)
        # Keys and values that come with their heads apart are a cache, which holds its bias already.
        shifted = 1 if (key := call.optional(1)) and key.rank == 4 else 3
        parts[:shifted] = (terms.add(parts[n], reshape(shifts[n], (heads, 1, -1))) for n in range(shifted))
    return _bert_attention(call, parts, call.optional(4), call.optional(5), (call.optional(6), call.optional(7)))


@row("com.microsoft.Attention")
def projected_attention(call: Call) -> Sequence[Value]:
    _refuse_inputs(call, past_sequence_length=6)
    call.ignore("rotary_embedding_dim")
    projected = matmul(call[0], call[1])
    projected = terms.add(projected, call[2]) if call.optional(2) else projected
    return _self_attention(call, projected, call.optional(3), call.optional(5), call.optional(4))


@row("com.microsoft.QAttention")
def quantized_attention(call: Call) -> Sequence[Value]:
    of_x, of_weights = Scaling(call[3], call.optional(6)), Scaling(call[4], call.optional(7))
    projected = real_product(call[0], of_x, call[1], of_weights, call[2])
    return _self_attention(call, projected, call.optional(5), None, call.optional(8))


def _self_attention(
    call: Call, projected: Value, padding: Value | None, bias: Value | None, past: Value | None
) -> Sequence[Value]:
    """For the operators that hold their projection, and keep keys and values in one cache."""
    for name in ("do_rotary", "past_present_share_buffer"):
        call.choice(name, {0: None}, 0)
    heads = call.attribute("num_heads")
    parts = [split_heads(part, heads) for part in split(projected, call.attribute("qkv_hidden_sizes", 3), -1)]
    require(len(parts) == 3, "qkv_hidden_sizes must be three sizes")
    result, key, value = _bert_attention(call, parts, padding, bias, unstack(past, 0) if past else (None, None))
    return (result, stack([key, value], 0)) if call.wants(1) else (result,)


def _bert_attention(
    call: Call, parts: Sequence[Value], padding: Value | None, bias: Value | None, cache: Sequence[Value | None]
) -> tuple[Value, Value, Value]:
    """The result with its heads joined, and all the keys and values. Padding lowers a score by a finite amount."""
    query, key, value = parts
    causal, filter_value = call.flag("unidirectional"), call.attribute("mask_filter_value", -10000)
    offsets = _keys_before(query, key) if causal and key.shape[2] != query.shape[2] else None
    key, value, past = _appended(key, value, *cache)
    if padding:
        lowest = float(np.finfo(np.float16).min) if query.dtype == np.float16 else -math.inf
        kept = _unpadded(padding, query.shape[0], key.shape[2])
        penalty = terms.select(kept, terms.like(query, 0), max(filter_value, lowest))
        bias = terms.add(bias, penalty) if bias else penalty
    layer = Attention(_scale(call, query), ahead=0 if causal else None, offset=past)
    return join_heads(apply(layer, query, key, value, None, bias, None, offsets)), key, value


def _keys_before(query: Value, key: Value) -> Value:
    """How many new keys come before the first query. ONNX Runtime defines that only for a single query."""
    zeros = terms.filled(query.shape[:1], 0, np.int32)
    queries, keys = (terms.add(zeros, x.shape[2]) for x in (query, key))
    is_defined = terms.select(terms.equal(queries, 1), True, terms.equal(queries, keys))
    aligned = Checked("unidirectional attention needs a key for each query, unless there is only one query")
    return apply(aligned, terms.subtract(keys, queries), is_defined)


def _unpadded(padding: Value, batch: Dimension, keys: Dimension) -> Value:
    """Which keys are real, to broadcast against the scores: from flags, from ends, or from ends and then starts."""
    if padding.rank in (2, 3):
        return terms.less(0, expand_dims(padding if padding.rank == 3 else expand_dims(padding, 1), 1))
    if padding.rank != 1 or padding.shape[0] == 3 * batch + 2:
        raise UnsupportedError(f"a padding mask of {padding.type} is not supported")
    places, bounds = terms.positions(keys, padding.dtype), terms.along(padding, 0, 4)
    if padding.shape[0] != 2 * batch or batch == 0:
        return terms.less(places, reshape(bounds, (batch, 1, 1, 1)))
    ends, starts = split(bounds, 2, 0)
    return terms.both(terms.at_most(starts, places), terms.less(places, ends))
