"""Attention, rotary positions and the fused normalizations, against ONNX Runtime."""

import numpy as np
import pytest

import ulna
from support.onnx_files import assert_matches, build, imported, noise, oracle

ANGLES = noise(40, 8)
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
BACKENDS = pytest.mark.parametrize("backends", [["reference"], ["cpu"]], ids=["reference", "cpu"])


def grouped(attributes="", rest="", inputs="", packed=False, **initializers):
    """Six heads of 16 in two groups. The size of a past head is open, as ONNX Runtime's model builder leaves it."""
    declared = "float[b,s,160] q" if packed else "float[b,s,96] q, float[b,s,32] k, float[b,s,32] v"
    return build(
        f"{declared}, float[b,2,p,d] pk, float[b,2,p,d] pv, int32[b] last, int32 total{inputs}",
        f"""y, ck, cv = com.microsoft.GroupQueryAttention<num_heads = 6, kv_num_heads = 2{attributes}>
            (q, {'"", ""' if packed else "k, v"}, pk, pv, last, total{rest})""",
        "y, ck, cv",
        **initializers,
    )


def step(past, count, batch=1, **more):
    total = past + count
    return {"b": batch, "p": past, "s": count, "d": 16, "t": total, "last": [total - 1] * batch, "total": total} | more


GROUPED = {
    "plain": grouped(),
    "window and cap": grouped(", local_window_size = 3, softcap = 2.0, scale = 0.5"),
    "bidirectional": grouped(", causal = 0"),
    "smooth": grouped(", smooth_softmax = 1"),
    "rotary": grouped(", do_rotary = 1", ", cos, sin", packed=True, **TABLES),
    "interleaved": grouped(", do_rotary = 1, rotary_interleaved = 1", ", cos, sin", **TABLES),
    "bias and sinks": grouped("", ', "", "", "", bias, sinks', ", float[b,1,s,t] bias", sinks=noise(6)),
}


@pytest.mark.parametrize("name", GROUPED)
def test_group_query_attention(name):
    assert_matches(GROUPED[name], step(0, 5, batch=2), step(7, 1, batch=2), step(6, 3))


def test_group_query_attention_on_cpu():
    assert_matches(GROUPED["rotary"], step(0, 19, batch=2), step(19, 1, batch=2), step(6, 3), backends=["cpu"])


def test_group_query_attention_takes_positions():
    model = grouped(", do_rotary = 1", ", cos, sin, places", ", int64[b,s] places", **TABLES)
    assert_matches(model, step(4, 1, batch=2, places=[[9], [2]]), step(4, 2, places=[[9, 3]]))
    assert_matches(model, step(0, 2, batch=2, places=[[9, 3], [1, 2]]))


def test_a_padded_prompt():
    assert_matches(GROUPED["rotary"], step(0, 5, batch=2, last=[4, 2]))


def test_a_present_cache_is_the_past_one_and_more():
    graph = imported(GROUPED["rotary"])
    (attention,) = (node for node in graph.nodes if node.operator.name == "Attention")
    for past, present, read in zip(graph.inputs[1:3], graph.outputs[1:], attention.inputs[1:3], strict=True):
        assert (present.operator.name, present.producer.inputs[0], read) == ("Concatenate", past, present)


@BACKENDS
def test_a_cache_that_does_not_grow_at_its_end_is_refused(backends):
    model = ulna.load(GROUPED["plain"].SerializeToString(), backends=backends)
    inputs = {name: noise(2, 1, width) for name, width in zip("qkv", (96, 32, 32), strict=True)}
    inputs |= {"pk": noise(2, 2, 8, 16), "pv": noise(2, 2, 8, 16)}
    for last, total, problem in [([8, 5], 9, "padded only in its first run"), ([3, 3], 4, "preallocated cache")]:
        with pytest.raises(ulna.InputError, match=problem):
            model.run(inputs | {"last": np.int32(last), "total": np.array(total, np.int32)})


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (grouped(", qk_output = 1"), "qk_output"),
        (grouped(", sliding_window_cache = 1"), "sliding_window_cache"),
        (grouped(', k_quant_type = "PER_TENSOR"'), "k_quant_type"),
        (grouped("", ', "", "", "", "", "", scale', scale=[1.0]), "k_scale"),
        (build("float[1,2,4] x", "y, m = com.microsoft.SkipLayerNormalization(x, x, g)", g=noise(4)), "mean"),
    ],
    ids=lambda name: name if isinstance(name, str) else "",
)
def test_refuses_by_name(model, name):
    with pytest.raises(ulna.UnsupportedError, match=name):
        ulna.load(model.SerializeToString())


HEADS = "float[b,4,s,8] q, float[b,2,n,8] k, float[b,2,n,6] v"
JOINED = "float[b,s,8] q, float[b,n,8] k, float[b,n,12] v"
SIZES = {"b": 2, "s": 3, "n": 3, "p": 2, "t": 5}


def standard(inputs, call, outputs="y"):
    return build(inputs, f"{outputs} = Attention{call}", outputs, opset=24)


def fused(inputs, call, outputs="y", **initializers):
    return build(inputs, f"{outputs} = com.microsoft.{call}", outputs, **initializers)


def projected(padding, attributes="", width=24):
    call = f"Attention<num_heads = 2{attributes}>(x, w, bias, mask)"
    return fused(f"float[2,3,8] x, int32{padding} mask", call, w=noise(8, width) / 3, bias=noise(width))


CASES = {
    "standard: rows that see nothing": (
        standard(f"{HEADS}, bool[s,n] m", "<softcap = 1.5>(q, k, v, m)"),
        {"m": np.tri(3, k=-1)},
    ),
    "standard: past": (
        standard(
            f"{HEADS}, float[b,1,s,t] m, float[b,2,p,8] pk, float[b,2,p,6] pv",
            "<is_causal = 1>(q, k, v, m, pk, pv)",
            "y, ck, cv",
        ),
        {},
    ),
    "standard: lengths": (
        standard(f"{HEADS}, int64[b] l", '<is_causal = 1>(q, k, v, "", "", "", l)'),
        {"n": 7, "l": [7, 4]},
    ),
    "standard: joined": (standard(JOINED, "<q_num_heads = 2, kv_num_heads = 2, scale = 0.3>(q, k, v)"), {"n": 4}),
    "multi-head: flags": (
        fused(f"{JOINED}, int32[b,n] m", "MultiHeadAttention<num_heads = 2>(q, k, v, bias, m)", bias=noise(28)),
        {"m": [[1, 0, 1], [1, 1, 0]]},
    ),
    "multi-head: a weak filter": (
        fused(f"{JOINED}, int32[b] m", 'MultiHeadAttention<num_heads = 2, mask_filter_value = -1.0>(q, k, v, "", m)'),
        {"m": [2, 0]},
    ),
    "multi-head: cached keys": (
        fused(
            "float[b,s,8] q, float[b,2,t,4] k, float[b,2,t,4] v",
            "MultiHeadAttention<num_heads = 2>(q, k, v, bias)",
            bias=noise(24),
        ),
        {},
    ),
    "multi-head: past": (
        fused(
            "float[b,s,8] q, float[b,s,8] k, float[b,2,p,4] pk, float[b,2,p,4] pv, float[1,2,s,t] m",
            'MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, q, "", "", m, pk, pv)',
            "y, ck, cv",
        ),
        {},
    ),
    "projected: ends and starts": (projected("[4]"), {"mask": [3, 2, 1, 0]}),
    "projected: flags for each query": (projected("[2,3,3]"), {"mask": [np.tri(3), np.eye(3)]}),
    "projected: sizes": (projected("[2]", ", qkv_hidden_sizes = [4, 4, 12]", 20), {"mask": [3, 2]}),
    "projected: past": (
        fused(
            "float[b,s,8] x, float[2,b,2,p,4] past",
            'Attention<num_heads = 2, unidirectional = 1>(x, w, bias, "", past)',
            "y, present",
            w=noise(8, 24) / 3,
            bias=noise(24),
        ),
        {},
    ),
    "quantized": (
        fused(
            "uint8[b,s,8] x",
            'QAttention<num_heads = 2>(x, w, bias, xs, ws, "", xz)',
            w=noise(8, 24, dtype=np.int8) // 2,
            bias=noise(24),
            xs=0.01,
            ws=np.linspace(0.001, 0.01, 24),
            xz=np.uint8(120),
        ),
        {},
    ),
    "rotary: part of a head": (
        fused(
            "float[b,s,40] x, int64[1] at",
            "RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 16>(x, at, cos, sin)",
            **TABLES,
        ),
        {"at": [5]},
    ),
    "rotary: standard": (
        build("float[b,2,s,8] x, float[b,s,4] c", "y = RotaryEmbedding<interleaved = 1>(x, c, c)", opset=23),
        {},
    ),
    "simplified": (build("float[b,s,8] x", "y = SimplifiedLayerNormalization(x, g)", g=noise(8)), {}),
    "skip": (
        fused("float[b,s,8] x, float[s,8] r", "SkipLayerNormalization(x, r, g, h, g)", g=noise(8), h=-noise(8)),
        {},
    ),
    "skip: simplified": (
        build(
            "float[b,s,8] x, float[b,s,8] r",
            'y, "", "", z = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, r, g, h)',
            "y, z",
            g=noise(8),
            h=-noise(8),
        ),
        {},
    ),
    "embedding": (
        fused(
            "int32[b,s] x, int32[b,s] m",
            "EmbedLayerNormalization(x, m, words, places, kinds, g, g, m)",
            "y, lengths, total",
            words=noise(9, 8),
            places=noise(5, 8),
            kinds=noise(2, 8),
            g=noise(8),
        ),
        {"x": [[1, 8, 0], [4, 4, 2]], "m": [[1, 1, 1], [1, 0, 0]]},
    ),
    "embedding: quantized": (
        fused(
            "int32[b,s] x",
            'QEmbedLayerNormalization(x, "", words, places, "", g, g, "", a, c, "", a, c, z, w, "", z, w)',
            "y, lengths",
            words=noise(9, 8, dtype=np.uint8),
            places=noise(5, 8, dtype=np.uint8),
            g=noise(8, dtype=np.uint8),
            a=0.01,
            c=0.02,
            z=np.uint8(100),
            w=np.uint8(130),
        ),
        {"x": [[1, 8, 0], [4, 4, 2]]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    model, feed = CASES[name]
    assert_matches(model, SIZES | feed)


@BACKENDS
def test_unidirectional_attention_to_more_keys_than_queries(backends):
    model = fused(JOINED, "MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v)")
    loaded = assert_matches(model, SIZES, SIZES | {"s": 1}, backends=backends)
    with pytest.raises(ulna.InputError, match="a key for each query"):
        loaded.run({"q": noise(1, 2, 8), "k": noise(1, 3, 8), "v": noise(1, 3, 12)})


def test_group_query_attention_normalizes_heads():
    """ONNX Runtime has no such kernel for a processor, so the oracle is the same layer on normalized inputs."""
    weights, sizes = noise(16), step(2, 3)
    model = grouped(", qk_norm_epsilon = 0.1", ', "", "", "", "", "", "", "", g, g', g=weights)
    inputs = {"q": noise(1, 3, 96), "k": noise(1, 3, 32), "v": noise(1, 3, 32, seed=1), "pk": noise(1, 2, 2, 16)}
    inputs |= {"pv": inputs["pk"], "last": np.int32(sizes["last"]), "total": np.array(sizes["total"], np.int32)}
    got = ulna.load(model.SerializeToString(), backends=["reference"]).run(inputs)
    for name in "qk":
        heads = inputs[name].reshape(1, 3, -1, 16)
        inputs[name] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 0.1) * weights).reshape(1, 3, -1)
    np.testing.assert_allclose(got["y"], oracle(GROUPED["plain"])(inputs)["y"], atol=1e-5)
