"""The random operators: their distributions, and when they repeat."""

import math

import numpy as np
import pytest

import ulna
from support.onnx_files import build
from support.tflite_files import Layer, Tensor, constant, options, write
from ulna.graph import Element, Graph, placeholder
from ulna.graph.rewrite import apply
from ulna.ops.random import Threefry

BACKENDS = ["reference", "cpu"]
COUNT = 40_000
ZEROS = np.zeros(COUNT, np.float32)


def loaded(body, backend="reference", inputs="float[n] x", outputs="y", seed=1, **keywords):
    return ulna.load(build(inputs, body, outputs, **keywords).SerializeToString(), backends=[backend], seed=seed)


def assert_follows(samples, cumulative):
    """Kolmogorov's test, at a level of one in a million."""
    expected = np.array([cumulative(sample) for sample in np.sort(samples.astype(float).ravel()).tolist()])
    assert np.abs(expected - (np.arange(samples.size) + 0.5) / samples.size).max() < 2.7 / math.sqrt(samples.size)


def assert_independent(*series):
    correlations = np.corrcoef(series) - np.eye(len(series))
    assert np.abs(correlations).max() < 5 / math.sqrt(len(series[0]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_generator_gives_the_published_answers(backend):
    """Those of Random123 for Threefry-2x32-20."""
    keys = [0, 2**64 - 1, 0x03707344_13198A2E]
    counters = [0, 2**64 - 1, 0x85A308D3_243F6A88]
    inputs = [placeholder(Element(np.dtype(np.int64)).of_shape([3]), name) for name in ("key", "counter")]
    model = ulna.load(Graph(inputs, [apply(Threefry(), *inputs)], ["y"]), backends=[backend])
    key, counter = np.array([keys, counters], np.uint64).view(np.int64)
    result = model.run({"key": key, "counter": counter})["y"].view(np.uint64)
    assert result.tolist() == [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C]


@pytest.mark.parametrize("backend", BACKENDS)
def test_distributions(backend):
    body = f"""
        u = RandomUniformLike <low=-2.0, high=6.0> (x)
        v = RandomUniformLike <low=-2.0, high=6.0> (x)
        h = RandomUniformLike <dtype=10> (x)
        d = RandomUniform <dtype=11, shape=[2, {COUNT // 2}]> ()
        g = RandomNormalLike <mean=3.0, scale=0.5> (x)
        s = RandomNormal <shape=[{COUNT}]> ()
    """
    model = loaded(body, backend, outputs="u, v, h, d, g, s")
    first, second = model.run(ZEROS), model.run(ZEROS)
    assert_follows(first["u"], lambda x: (x + 2) / 8)
    assert_follows(first["g"], lambda x: (1 + math.erf((x - 3) / 0.5 / math.sqrt(2))) / 2)
    assert_follows(first["s"], lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)
    for name, dtype in (("h", np.float16), ("d", np.float64)):
        assert first[name].dtype == dtype and 0 <= first[name].min() <= first[name].max() < 1
        assert_follows(first[name], lambda x: x)
    series = [samples.ravel() for results in (first, second) for samples in results.values()]
    assert_independent(*series, np.roll(first["u"], 1), np.roll(first["s"], 1))
    assert model.run(ZEROS[:0])["g"].shape == (0,)


@pytest.mark.parametrize("backend", BACKENDS)
def test_draws_follow_their_probabilities(backend):
    chances = np.array([0, 0.1, 0.6, 0.3, 0], np.float32)
    body = f"b = Bernoulli <dtype=9> (p) m = Multinomial <sample_size={COUNT}, dtype=7> (logits)"
    model = loaded(body, backend, "float[n, 6] p, float[rows, 5] logits", "b, m")
    with np.errstate(divide="ignore"):
        logits = np.log([chances, chances[::-1]]) + np.float32(200)
    results = model.run({"p": np.tile(np.float32([*chances, 1]), (COUNT, 1)), "logits": logits})
    assert (results["b"].dtype, results["m"].dtype) == (bool, np.int64)
    shares = [results["b"].mean(0), *(np.bincount(row, minlength=5) / COUNT for row in results["m"])]
    for share, expected in zip(shares, [np.append(chances, 1), chances, chances[::-1]], strict=True):
        assert (np.abs(share - expected) <= 5 * np.sqrt(expected * (1 - expected) / COUNT)).all()


@pytest.mark.parametrize("saved", [False, True])
def test_only_seeded_numbers_repeat(saved, tmp_path):
    body = "free = RandomUniformLike (x) own = RandomUniformLike <seed=7.0> (x)"
    source = build("float[8] x", body, "free, own").SerializeToString()
    if saved:
        ulna.save(source, source := tmp_path / "model.ulna")

    def runs(model):
        """[output, run, element]"""
        return np.stack([list(model.run(ZEROS[:8]).values()) for _ in range(2)], 1)

    models = [ulna.load(source, seed=seed) for seed in (None, None, 5, 5, 6)]
    free, own = np.stack([runs(model) for model in models], 1)
    assert (own == own[0]).all() and (own[0, 0] != own[0, 1]).all()
    assert (free[2] == free[3]).all() and len(np.unique(free.reshape(-1, 8), axis=0)) == 8
    np.testing.assert_array_equal(runs(ulna.load(source, seed=5, backends=["reference"])), [free[2], own[2]])
    for model in models:
        model.reset()
    np.testing.assert_array_equal(runs(models[2]), [free[2], own[2]])
    assert (runs(models[0]) == [free[0], own[0]]).all((1, 2)).tolist() == [False, True]


def test_each_call_branch_and_iteration_draws_its_own():
    body = """
        a = local.Noise (x)
        b = local.Noise (x)
        c = If (flag) <then_branch = g1 () => (r) { r = local.Noise (x) }, else_branch = g2 () => (r) { r = Neg (x) }>
        d = Loop (two, "") <body = g3 (i, go) => (go, r) { r = RandomNormalLike (x) }>
        e = Scan (d) <num_scan_inputs = 1, body = g4 (row) => (r) { r = RandomNormalLike (row) }>
    """
    functions = '<domain: "local", opset_import: ["": 18]> Noise (x) => (y) { y = RandomNormalLike (x) }'
    model = loaded(body, "cpu", "float[4000] x, bool flag", "a, b, c, d, e", functions=functions, two=2)
    runs = [model.run({"x": ZEROS[:4000], "flag": True}) for _ in range(2)]
    assert_independent(*np.vstack([samples for results in runs for samples in results.values()]))


def test_a_shape_may_come_from_data():
    model = loaded("z = ConstantOfShape (x) y = RandomNormalLike (z)", inputs="int64[1] x")
    assert_independent(*(model.run([length])["y"][:2000] for length in (2000, 2000, 2001)))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("y = RandomUniformLike <low=1.0, high=0.0> (x)", "no numbers from"),
        ("y = RandomNormalLike <dtype=6> (x)", "cannot be int32"),
        ("y = RandomNormal <shape=[-1]> ()", "shape"),
        ("y = Multinomial (x)", "not a matrix"),
    ],
)
def test_bad_attributes_are_refused(body, problem):
    with pytest.raises(ulna.ModelError, match=problem):
        loaded(body)


@pytest.mark.parametrize("seed", [-1, 0.5, "one"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ulna.Error, match="seed must be"):
        loaded("y = RandomNormalLike (x)", seed=seed)


@pytest.mark.parametrize("seed", [0, 3])
def test_tflite(seed):
    settings, shape = options("Random", seed2=seed), constant([2, 2000], "int32")
    logits = constant(np.log([[0.25, 0.75]]), "float32")
    source = write(
        Layer("RANDOM_UNIFORM", [shape], [u := Tensor("float32", (2, 2000))], settings),
        Layer("RANDOM_STANDARD_NORMAL", [shape], [g := Tensor("float32", (2, 2000))], settings),
        Layer("MULTINOMIAL", [logits, constant(2000, "int32")], [m := Tensor("int32", (1, 2000))], settings),
        Layer("CAST", [m], [classes := Tensor("float32", (1, 2000))]),
        Layer("CONCATENATION", [u, g, classes], [Tensor("float32", (5, 2000), name="y")], options("Concatenation")),
    )
    model = ulna.load(source, backends=["cpu"], seed=1)
    first, second, other = (each.run({})["y"] for each in (model, model, ulna.load(source)))
    assert_follows(first[:2], lambda x: x)
    assert_follows(first[2:4], lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)
    assert abs(first[4].mean() - 0.75) < 0.05
    assert_independent(*first, *second)
    assert np.array_equal(first, other) == bool(seed)


def test_both_sides_of_a_comparison_draw_the_same_numbers():
    model = loaded("n = RandomNormalLike (x) y = Add (x, n)", "cpu", seed=None)
    comparison = ulna.compare(model, ZEROS[:50])
    assert len(comparison.layers) == 2 and not comparison.first_divergence
