"""Branches, loops and sizes from data inside one native call, between guard pages, against ONNX Runtime."""

import logging
import sys

import numpy as np
import pytest

import ulna
from support.guard_pages import guard_runs
from support.onnx_files import assert_matches, build, noise

TRUE = np.array(True)
GROWING = """y, z = Loop <body = step (int64 i, bool go, float[?, 3] a) => (bool on, float[?, 3] b, float[3] top) {
    on = Identity(go) t = Tanh(a) last = Slice(t, minus, end, zeros) b = Concat<axis=0>(a, last)
    top = ReduceMax<keepdims=0>(b, zeros) }> (n, yes, x)"""
UNTIL_SMALL = """y, z = Loop <body = step (int64 i, bool go, a) => (bool on, b, c) {
    b = Mul(a, half) size = ReduceL1<keepdims=0>(b) on = Greater(size, half) c = Neg(b) }> ("", yes, x)"""
SWAPPING = """y, z = Loop <body = step (int64 i, bool go, a, b) => (bool on, c, d) {
    on = Identity(go) c = Transpose(b) m = MatMul(a, b) d = Tanh(m) }> (n, yes, x, x)"""
NESTED = """y = Loop <body = outer (int64 i, bool go, a) => (bool on, d) { on = Identity(go)
    b = Loop <body = inner (int64 j, bool again, p) => (bool more, q) { more = Identity(again) q = Sin(p) }> (i, yes, a)
    few = Less(i, two)
    d = If <then_branch = t () => (u) { u = Concat<axis=0>(b, b) }, else_branch = e () => (v) { v = Neg(b) }> (few)
    }> (n, yes, x)"""
BRANCHING = """y, z = If <then_branch = t () => (a, b) { p = Greater(x, half) a = NonZero(p) b = Identity(x) },
    else_branch = e () => (c, d) { q = Less(x, half) c = NonZero(q) d = Concat<axis=0>(x, x) }> (flag)"""
CONSTANTS = {"yes": TRUE, "half": 0.5, "two": 2, "zeros": [0], "minus": [-1], "end": [2**62]}


@pytest.mark.parametrize(
    ("inputs", "body", "outputs", "feeds"),
    [
        ("float[r, 3] x, int64 n", GROWING, "y, z", [{"r": 2, "n": 5}, {"r": 1, "n": 300}, {"r": 40, "n": 1}]),
        ("float[r] x", UNTIL_SMALL, "y, z", [{"r": 3}, {"r": 500}, {"r": 1}]),
        ("float[9, 9] x, int64 n", SWAPPING, "y, z", [{"n": n} for n in (0, 1, 2, 5)]),
        ("float[r, r] x, int64 n", SWAPPING, "y, z", [{"r": 20, "n": 3}, {"r": 2, "n": 4}]),
        ("float[r] x, int64 n", NESTED, "y", [{"r": 3, "n": 5}, {"r": 0, "n": 3}, {"r": 33, "n": 0}]),
        (
            "float[r, 4] x, bool flag",
            BRANCHING,
            "y, z",
            [{"r": r, "flag": flag} for r in (9, 0, 70) for flag in (0, 1)],
        ),
        ("float[a, 5] x, float[b, 5] w", "y = Add(x, w)", "y", [{"a": 1, "b": 6}, {"a": 6, "b": 6}, {"a": 4, "b": 1}]),
        ("float[a] x, float[b] w", "y = Sub(x, w)", "y", [{"a": 1, "b": 50}, {"a": 50, "b": 50}, {"a": 50, "b": 1}]),
    ],
    ids=["growing", "until small", "swapping", "swapping any size", "nested", "branching", "rows of 1", "lanes of 1"],
)
def test_it_is_one_native_program(inputs, body, outputs, feeds, monkeypatch, caplog):
    guard_runs(monkeypatch, "after")
    model = assert_matches(build(inputs, body, outputs, **CONSTANTS), *feeds, backends=["cpu"])
    assert model._runner.__self__.plan.programs
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_run_at_a_new_size_does_as_little_in_python_as_any():
    constants = {"w": noise(1, 32, 8), "r": noise(1, 32, 8)}
    model = ulna.load(build("float[t, 1, 8] x", "y = LSTM<hidden_size=8>(x, w, r)", **constants).SerializeToString())

    def python_calls(length):
        x, calls = np.ones((length, 1, 8), np.float32), []
        sys.setprofile(lambda *event: calls.append(event[1]))
        model.run(x)
        sys.setprofile(None)
        return calls.count("call")

    python_calls(60_000)
    assert {python_calls(length) for length in (0, 1, 77, 59_999)} == {3}


def test_a_bad_size_is_an_input_error_and_the_model_lives_on():
    model = ulna.load(build("float[a, b] x, float[c, 2] w", "y = MatMul(x, w)").SerializeToString(), backends=["cpu"])
    for x, w in ((noise(2, 3), noise(4, 2)), (noise(2, 3), noise(3, 5)), (np.empty((2**40, 0), "f"), noise(0, 2))):
        with pytest.raises(ulna.InputError):
            model.run({"x": x, "w": w})
    np.testing.assert_array_equal(model.run({"x": np.empty((2, 0), "f"), "w": noise(0, 2)})["y"], np.zeros((2, 2)))


def test_a_product_of_sizes_cannot_wrap():
    """Each extent is a size, and an empty array may have any."""
    model = ulna.load(build("float[a, b, c, d] x", "y = ReduceSum(x, axes)", axes=[3]).SerializeToString())
    with pytest.raises(ulna.InputError, match="too large"):
        model.run(np.lib.stride_tricks.as_strided(np.empty(0, "f"), (2**30, 2**30, 1, 0), (0, 0, 0, 0)))


def test_a_loop_is_profiled_by_layer():
    data = build("float[9, 9] x, int64 n", SWAPPING, "y, z", **CONSTANTS).SerializeToString()
    report = ulna.profile(ulna.load(data, threads=1), {"x": noise(9, 9), "n": 6}, runs=1)
    (product,) = (layer for layer in report.layers if layer.operator == "MatMul")
    assert product.time_ms > 0 and product.multiply_adds == 6 * 9**3
