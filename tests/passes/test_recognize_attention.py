"""Attention as exporters write it out, against ONNX Runtime and LiteRT."""

import numpy as np
import pytest

import ulna
from support import tflite_files as tflite
from support.onnx_files import assert_matches, build, imported, noise
from ulna.compiler.sources import import_graph
from ulna.lowering.fusion import fuse
from ulna.lowering.lower import lower
from ulna.lowering.routine import tasks
from ulna.passes import optimize

LOWEST = float(np.finfo(np.float32).min)
HEADS = "float[b,4,s,8] q, float[b,4,t,8] k, float[b,4,t,6] v"
PRODUCT = "kt = Transpose<perm = [0,1,3,2]>(k) p = MatMul(q, kt)"
ENDING = "w = Softmax(z) y = MatMul(w, v)"
SIZES = {"b": 2, "s": 3, "t": 5}
HIDING_A_ROW = np.tri(3, 5, -1, bool)
REPEAT = "{0}5 = Unsqueeze({0}2, two) {0}6 = Expand({0}5, groups) {0} = Reshape({0}6, merged)"

FOUND = {
    "scaled, with padding": (
        build(f"{HEADS}, float[b,1,1,t] m", f"{PRODUCT} d = Div(p, c) z = Add(m, d) {ENDING}", c=3.0),
        {"m": np.float32([[0, 0, 0, LOWEST, LOWEST], [LOWEST] * 5])[:, None, None]},
    ),
    "scaled after its bias": (
        build(f"{HEADS}, float[4,s,t] m", f"{PRODUCT} d = Add(p, m) z = Mul(d, c) {ENDING}", c=0.3),
        {},
    ),
    "scaled on both sides, with a guard": (
        build(
            f"{HEADS}, float[s,t] m",
            """qs = Mul(q, c) kt = Transpose<perm = [0,1,3,2]>(k) ks = Mul(kt, c) p = MatMul(qs, ks) z = Add(p, m)
               w = Softmax(z) n = IsNaN(w) g = Where(n, zero, w) y = MatMul(g, v)""",
            c=0.6,
            zero=0.0,
        ),
        {"m": np.where(HIDING_A_ROW, 0, -np.inf)},
    ),
    "a row of NaN": (
        build(f"{HEADS}, bool[s,t] m", f"{PRODUCT} z = Where(m, p, c) {ENDING}", c=-np.inf),
        {"m": HIDING_A_ROW},
    ),
    "capped, filled and biased": (
        build(
            f"{HEADS}, bool[s,t] m, float[b,1,1,t] e",
            f"{PRODUCT} d = Div(p, c) h = Tanh(d) u = Mul(h, c) f = Where(m, low, u) z = Add(f, e) {ENDING}",
            c=2.0,
            low=-10.0,
        ),
        {"m": ~HIDING_A_ROW},
    ),
    "repeated heads": (
        build(
            "float[1,4,s,8] q, float[1,2,t,8] k2, float[1,2,t,8] v2",
            f"{REPEAT.format('k')} {REPEAT.format('v')} {PRODUCT} z = Identity(p) {ENDING}",
            two=[2],
            groups=[1, 1, 2, 1, 1],
            merged=[1, 4, -1, 8],
        ),
        {},
    ),
    "groups on an axis of their own": (
        build(
            "float[b,2,3,s,8] q, float[b,2,1,t,8] k, float[b,2,1,t,6] v, float[b,1,1,s,t] m",
            f"kt = Transpose<perm = [0,1,2,4,3]>(k) p = MatMul(q, kt) z = Add(p, m) {ENDING}",
        ),
        {},
    ),
    "batch and heads merged": (
        build(
            "float[6,3,8] q, float[6,5,8] k, float[6,5,4] v, float[2,1,3,5] m",
            f"""kt = Transpose<perm = [0,2,1]>(k) p = MatMul(q, kt) r = Reshape(p, apart) a = Add(r, m)
                z = Reshape(a, merged) {ENDING}""",
            apart=[2, 3, 3, 5],
            merged=[6, 3, 5],
        ),
        {},
    ),
    "one matrix": (
        build("float[s,8] q, float[t,8] k, float[t,6] v", f"kt = Transpose(k) z = MatMul(q, kt) {ENDING}"),
        {},
    ),
    "channels first": (
        build(
            "float[b,2,8,5] q, float[b,2,8,5] k, float[b,2,6,5] v",
            """qt = Transpose<perm = [0,1,3,2]>(q) z = MatMul(qt, k) w = Softmax(z)
               wt = Transpose<perm = [0,1,3,2]>(w) y = MatMul(v, wt)""",
        ),
        {},
    ),
}
LEFT_ALONE = {
    "weights that are an output": build(HEADS, f"{PRODUCT} z = Identity(p) {ENDING}", "y, w"),
    "a softmax over the queries": build(HEADS, f"{PRODUCT} w = Softmax<axis = 2>(p) y = MatMul(w, v)"),
    "a scale for each key": build(f"{HEADS}, float[t] c", f"{PRODUCT} z = Mul(p, c) {ENDING}"),
    "a bias under the cap": build(f"{HEADS}, float[t] c", f"{PRODUCT} a = Add(p, c) z = Tanh(a) {ENDING}"),
    "a bias under the mask": build(
        f"{HEADS}, bool[s,t] m, float[t] e", f"{PRODUCT} a = Add(p, e) z = Where(m, a, c) {ENDING}", c=-3.0
    ),
    "a cache that would need turning": build(
        "float[b,4,1,8] q, float[b,4,8,t] k, float[b,4,t,6] v", f"z = MatMul(q, k) {ENDING}"
    ),
    "queries shared by the heads": build(
        "float[2,1,s,8] q, float[2,4,t,8] k, float[2,4,t,6] v", f"{PRODUCT} z = Identity(p) {ENDING}"
    ),
}


def attention_in(graph):
    return [node for node in optimize(graph).nodes if node.operator.name == "Attention"]


@pytest.mark.parametrize("name", FOUND)
def test_finds(name):
    model, feed = FOUND[name]
    (node,) = attention_in(imported(model))
    assert {"MatMul", "Softmax"} <= {source.operator for source in node.sources}
    assert_matches(model, SIZES | feed)


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_leaves_alone(name):
    assert not attention_in(imported(LEFT_ALONE[name]))


def test_repeated_heads_are_read_once():
    graph = imported(FOUND["repeated heads"][0])
    (node,) = attention_in(graph)
    assert [value.shape for value in node.inputs[:3]] == [value.shape for value in graph.inputs]


def test_a_cache_keeps_its_layout():
    body = "n = Transpose<perm = [0,2,1,3]>(new) y = Concat<axis = 2>(past, n)"
    graph = optimize(imported(build("float[1,2,p,4] past, float[1,s,2,4] new", body)))
    assert graph.outputs[0].producer.inputs[0] is graph.inputs[0]


def test_finds_tflites_form():
    query, key, value = (tflite.Tensor("float32", (1, 2, rows, 8)) for rows in (3, 5, 5))
    scores, weights, result = (tflite.Tensor("float32") for _ in range(3))
    layers = [
        tflite.Layer("BATCH_MATMUL", [query, key], [scores], tflite.options("BatchMatMul", adjY=True)),
        tflite.Layer("SOFTMAX", [scores], [weights], tflite.options("Softmax", beta=0.4)),
        tflite.Layer("BATCH_MATMUL", [weights, value], [result], tflite.options("BatchMatMul")),
    ]
    data = tflite.pack(tflite.build(tflite.Subgraph(layers)))
    assert attention_in(import_graph(memoryview(data), None, {}, None))
    model = ulna.load(data, backends=["cpu"])
    feed = {spec.name: noise(*spec.shape, seed=seed) for seed, spec in enumerate(model.inputs)}
    np.testing.assert_allclose(*model.run(feed).values(), *tflite.litert(data)(feed).values(), atol=1e-5)


def test_an_open_axis_may_turn_out_to_broadcast():
    inputs = "float[b,4,s,8] q, float[c,4,t,8] k, float[c,4,t,6] v, float[d,1,e,t] m"
    model = build(inputs, f"{PRODUCT} z = Add(p, m) {ENDING}")
    sizes = [{"c": 2, "d": 1, "e": 1}, {"c": 1, "d": 2, "e": 3}, {"b": 1, "c": 2, "d": 2, "e": 3}]
    assert_matches(model, *(SIZES | each for each in sizes), backends=["cpu"])


def test_a_layer_of_a_decoder_takes_few_kernels():
    """Two for the normalization, one for each turn by the positions, and one for attention."""
    body = """r = Pow(x, two) m = ReduceMean(r, last) e = Add(m, two) d = Sqrt(e) n = Div(x, d) g = Mul(n, scale)
              q = RotaryEmbedding(g, c, c) k = RotaryEmbedding(v, c, c)"""
    inputs, ending = "float[1,4,s,8] x, float[1,4,s,8] v, float[1,s,4] c", f"{PRODUCT} z = Identity(p) {ENDING}"
    model = build(inputs, f"{body} {ending}", opset=23, two=2.0, last=[-1], scale=noise(8))
    kinds = [type(task.primitive).__name__ for task in tasks(fuse(lower(optimize(imported(model)))))]
    assert kinds == ["Reduce", "Map", "Map", "Map", "Attend"]
