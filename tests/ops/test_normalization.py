"""Normalizations and softmax, in the types, axes and sizes that LiteRT cannot express."""

import numpy as np
import pytest

import ulna
from support.single_operators import REAL_TYPES, assert_stores, compiled, element, on_both_backends, real, run, sample
from ulna.graph import Element, Quantization
from ulna.graph.dimensions import symbol
from ulna.ops.normalization import L2Normalize, LocalResponseNormalize, Normalize
from ulna.ops.softmax import LogSoftmax, Softmax

FLOAT = element("float32")


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@on_both_backends
@pytest.mark.parametrize("name", REAL_TYPES)
@pytest.mark.parametrize("axes", [(1, 2), (2, 3)], ids=["channels_last", "channels_first"])
def test_instance_normalization(axes, name, backend):
    given, wanted, scalar = element(name), element(name, 4), FLOAT.of_shape(())
    x = sample(given, (2, 3, 5, 11))
    normalize = compiled(Normalize(axes, 0.1, result=wanted), backend, given.of_shape(x.shape), scalar, scalar)
    values = real(x, given)
    expected = (values - values.mean(axes, keepdims=True)) / np.sqrt(values.var(axes, keepdims=True) + 0.1) * 1.5 - 0.25
    assert_stores(normalize(x, np.float32(1.5), np.float32(-0.25)), wanted, expected)


@on_both_backends
def test_a_large_mean_does_not_swamp_the_variance(backend):
    x = np.tile(np.float32([4095, 4097]), (3, 16))
    assert_stores(run(Normalize((1,), 0), backend, x), FLOAT, np.tile([-1.0, 1.0], (3, 16)))


@on_both_backends
def test_rms_normalization_follows_the_size_of_each_run(backend):
    width = symbol("width")
    types = FLOAT.of_shape((symbol("rows"), width)), FLOAT.of_shape((width,))
    normalize = compiled(Normalize((1,), centers=False), backend, *types)
    for shape in [(1, 3), (5, 43)]:
        x, scale = sample(FLOAT, shape), sample(FLOAT, shape[1], seed=1)
        assert_stores(normalize(x, scale), FLOAT, x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * scale)


def test_refuses_a_scale_that_does_not_broadcast():
    with pytest.raises(ulna.Error, match="cannot scale"):
        Normalize((1,)).infer(FLOAT.of_shape((1, 4)), FLOAT.of_shape((2, 4)))


@on_both_backends
def test_l2_normalization_has_a_floor(backend):
    x = np.float32([[3, 0.03, 0], [4, 0.04, 0]])
    assert_stores(run(L2Normalize(0, 0.25), backend, x), FLOAT, np.array([[0.6, 0.06, 0], [0.8, 0.08, 0]]))


@on_both_backends
@pytest.mark.parametrize(
    ("reach", "name"), [(((0, 0), (0, 0), (1, 2)), "float32"), (((1, 1), (9, 9), (0, 0)), "uint8")]
)
def test_local_response_normalization(reach, name, backend):
    given = element(name)
    x = sample(given, (4, 3, 10))
    values, expected = real(x, given), np.empty(x.shape)
    for index in np.ndindex(x.shape):
        box = [slice(max(at - before, 0), at + after + 1) for at, (before, after) in zip(index, reach, strict=True)]
        expected[index] = values[index] / (2 + 0.25 * (values[*box] ** 2).sum()) ** 0.75
    assert_stores(run(LocalResponseNormalize(reach, 2, 0.25, 0.75), backend, x, given), given, expected)


@on_both_backends
@pytest.mark.parametrize("name", ["float16", "uint8"])
def test_softmax_of_real_values_along_any_axis(name, backend):
    given, wanted = element(name), element(name, 6)
    x = sample(given, (3, 5, 9))
    expected = softmax(real(x, given) * -1.5, 1)
    assert_stores(run(Softmax(1, -1.5, wanted, True), backend, x, given), wanted, expected)
    assert_stores(run(LogSoftmax(1, -1.5, wanted, True), backend, x, given), wanted, np.log(expected))


@on_both_backends
def test_softmax_follows_the_size_of_each_run(backend):
    rows = compiled(Softmax(1), backend, FLOAT.of_shape((2, symbol("n"))))
    for length in (0, 1, 45):
        x = sample(FLOAT, (2, length))
        x[:, 1::4] = -np.inf
        assert_stores(rows(x), FLOAT, softmax(real(x, FLOAT), 1))


@on_both_backends
def test_fixed_point_sums_of_long_rows_do_not_overflow(backend):
    given, x = element("int8"), np.full((1, 16384), 127, np.int8)
    fine, logarithmic = Element("int16", Quantization(2**-16, -(2**15))), Element("int8", Quantization(1 / 16, 127))
    assert_stores(run(Softmax(1, result=fine), backend, x, given), fine, np.full(x.shape, 1 / 16384))
    logs = run(LogSoftmax(1, result=logarithmic), backend, x, given)
    assert_stores(logs, logarithmic, np.full(x.shape, -np.log(16384)))
