"""Sums of millions of terms of one sign, which added one by one in float32 are off by percents."""

import numpy as np
import pytest

import ulna
from support.opencl_devices import require_device
from ulna.graph import Element, Graph, Node, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.ops.linear import Dense, MatMul
from ulna.ops.reduction import CumulativeSum, Reduce, Reduction
from ulna.ops.softmax import Softmax

FLOAT, TERM = Element(np.dtype(np.float32)), np.float32(0.1)
LONG = 2**20 + 3
pytestmark = pytest.mark.parametrize(
    "backend", ["reference", "cpu", pytest.param("opencl", marks=pytest.mark.whole_table)]
)


def run(backend, operator, arrays, *constants, is_open=False):
    if backend == "opencl":
        require_device()
    shapes = [[symbol("n") if is_open and n == LONG else n for n in array.shape] for array in arrays]
    inputs = [placeholder(FLOAT.of_shape(shape), f"x{n}") for n, shape in enumerate(shapes)]
    graph = Graph(inputs, [Node(operator, [*inputs, *map(constant, constants)]).output], ["y"])
    return ulna.load(graph, backends=[backend], threads=1).run({f"x{n}": x for n, x in enumerate(arrays)})["y"]


@pytest.mark.parametrize(
    ("shape", "axes", "is_open"),
    [((LONG, 4), (0,), False), ((LONG, 4), (0,), True), ((2, LONG), (1,), True), ((LONG // 40, 2, 41), (0, 2), False)],
)
def test_a_mean(backend, shape, axes, is_open):
    means = run(backend, Reduce(Reduction.MEAN, axes), [np.full(shape, TERM)], is_open=is_open)
    np.testing.assert_allclose(means, TERM, rtol=2e-5)


def test_a_softmax_along_an_outer_axis(backend):
    logits = np.full((LONG, 2), np.log(TERM))
    logits[0] = 0
    np.testing.assert_allclose(run(backend, Softmax(axis=0), [logits])[0], 1 / (1 + 0.1 * (LONG - 1)), rtol=2e-5)


def test_running_sums(backend):
    sums = run(backend, CumulativeSum(0), [np.full(LONG, TERM)], is_open=True)
    np.testing.assert_allclose(sums, 0.1 * np.arange(1, LONG + 1), rtol=5e-5)


def test_a_product_of_two_inputs(backend):
    operands = [np.full((2, LONG), TERM), np.ones((LONG, 2), np.float32)]
    np.testing.assert_allclose(run(backend, MatMul(), operands, is_open=True), 0.1 * LONG, rtol=5e-5)


def test_a_dense_layer(backend):
    sums = run(backend, Dense(), [np.full((1, 2**17), TERM)], np.ones((2, 2**17), np.float32))
    np.testing.assert_allclose(sums, 0.1 * 2**17, rtol=4e-4)
