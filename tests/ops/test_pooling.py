"""Pooling in every type and convention, against a loop over windows."""

import itertools
import math

import numpy as np
import pytest
from flatbuffers import flexbuffers

import ulna
from support.single_operators import REAL_TYPES, assert_stores, compiled, element, on_both_backends, real, run, sample
from support.tflite_files import Layer, Tensor, write
from ulna.graph.dimensions import symbol
from ulna.ops.pooling import Pool, Pooling
from ulna.ops.windows import Window

PLANE = Window((3, 2), (2, 3), (1, 2), ((1, 1), (2, 0)))
VOLUME = Window((2, 3, 2), (1, 2, 2), (1, 1, 1), ((0, 1), (1, 1), (0, 0)))


def naive(pool, x):
    window, space = pool.window, x.shape[1:-1]
    starts = []
    for extent, (before, after), span, stride in zip(space, window.padding, window.spans, window.strides, strict=True):
        count = (math.ceil if pool.ceiling else math.floor)((before + extent + after - span) / stride) + 1
        line = [index * stride - before for index in range(count)]
        starts.append(line[:-1] if pool.drops_outside and line[-1] >= extent else line)
    output = np.empty((x.shape[0], *map(len, starts), x.shape[-1]))
    ends = np.add(space, [after for _, after in window.padding])
    for position, start in zip(np.ndindex(output.shape[1:-1]), itertools.product(*starts), strict=True):
        taps = [start + np.multiply(tap, window.dilations) for tap in np.ndindex(window.size)]
        values = np.array([x[:, *tap] for tap in taps if (tap >= 0).all() and (tap < space).all()])
        count = sum((tap < ends).all() for tap in taps) if pool.counts_padding else len(values)
        if not len(values):
            output[:, *position] = -np.inf if pool.kind is Pooling.MAXIMUM and not pool.empty_is_zero else 0
            continue
        output[:, *position] = {
            Pooling.MAXIMUM: values.max(0),
            Pooling.SUM: values.sum(0),
            Pooling.AVERAGE: values.sum(0) / count,
            Pooling.ROOT_MEAN_SQUARE: np.sqrt((values**2).sum(0) / count),
        }[pool.kind]
    return output


@on_both_backends
@pytest.mark.parametrize("name", REAL_TYPES)
@pytest.mark.parametrize("kind", [Pooling.MAXIMUM, Pooling.AVERAGE, Pooling.ROOT_MEAN_SQUARE])
@pytest.mark.parametrize("window", [PLANE, VOLUME], ids=["2d", "3d"])
def test_pools_every_type(window, kind, name, backend):
    given, wanted, is_plane = element(name), element(name, 1.5), window is PLANE
    x = sample(given, (2, 6, 8, 9) if is_plane else (1, 3, 4, 5, 3))
    pool = Pool(kind, window, counts_padding=is_plane, ceiling=is_plane, result=wanted, on_real_values=True)
    assert_stores(run(pool, backend, x, given), wanted, naive(pool, real(x, given)))


WIDE_MARGIN = Window((2, 2), (2, 2), (1, 1), ((2, 3), (3, 2)))


@on_both_backends
@pytest.mark.parametrize(
    ("pool", "name"),
    [
        (Pool(Pooling.MAXIMUM, WIDE_MARGIN), "float32"),
        (Pool(Pooling.MAXIMUM, WIDE_MARGIN, empty_is_zero=True, drops_outside=True), "uint8"),
        (Pool(Pooling.AVERAGE, WIDE_MARGIN, ceiling=True, drops_outside=True), "float32"),
        (Pool(Pooling.AVERAGE, WIDE_MARGIN), "uint8"),
        (Pool(Pooling.AVERAGE, PLANE, counts_padding=True, ceiling=True), "uint8"),
        (Pool(Pooling.SUM, PLANE, ceiling=True), "float32"),
    ],
)
def test_conventions_at_the_border(pool, name, backend):
    given = element(name)
    x = sample(given, (1, 6, 8, 3))
    assert_stores(run(pool, backend, x, given), given, naive(pool, real(x, given)))


@on_both_backends
def test_follows_the_size_of_each_run(backend):
    given, pool = element("float32"), Pool(Pooling.AVERAGE, PLANE, ceiling=True, drops_outside=True)
    pooled = compiled(pool, backend, given.of_shape((1, symbol("h"), symbol("w"), 5)))
    for space in [(1, 1), (6, 8), (7, 9)]:
        x = sample(given, (1, *space, 5))
        assert_stores(pooled(x), given, naive(pool, real(x, given)))


@on_both_backends
def test_a_window_far_larger_than_the_input_is_cheap(backend):
    given = element("float32")
    x, window = sample(given, (1, 3, 2, 5)), Window.valid((2**30, 2**30)).padded_to_same((3, 2))
    expected = np.broadcast_to(real(x, given).mean((1, 2), keepdims=True), x.shape)
    assert_stores(run(Pool(Pooling.AVERAGE, window), backend, x), given, expected)


def custom_pool(name, shape, **changes):
    settings = {"data_format": "NDHWC", "ksize": [1, 2, 3, 2, 1], "strides": [1, 1, 2, 2, 1], "padding": "SAME"}
    stored = bytes(flexbuffers.Dumps(settings | changes))
    return write(Layer(name, [Tensor("float32", shape)], [Tensor("float32", name="y")], custom_options=stored))


@pytest.mark.parametrize(("name", "kind"), [("AveragePool3D", Pooling.AVERAGE), ("MaxPool3D", Pooling.MAXIMUM)])
def test_tflite_custom_operators(name, kind):
    given = element("float32")
    x = sample(given, (1, 3, 5, 4, 2))
    pooled = ulna.load(custom_pool(name, x.shape), backends=["reference"]).run(x)["y"]
    assert_stores(pooled, given, naive(Pool(kind, VOLUME), real(x, given)))


@pytest.mark.parametrize("change", [{"ksize": [2, 2, 2]}, {"strides": "1"}, {"padding": 1}, {"data_format": "NCDHW"}])
def test_tflite_custom_options_are_checked(change):
    with pytest.raises(ulna.Error, match=next(iter(change)).replace("_", " ")):
        ulna.load(custom_pool("MaxPool3D", (1, 3, 5, 4, 2), **change))


def test_refuses_a_window_that_does_not_fit():
    with pytest.raises(ulna.Error, match="does not fit"):
        Pool(Pooling.MAXIMUM, Window.valid((3, 3), (2, 2))).infer(element("float32").of_shape((1, 2, 5, 1)))
