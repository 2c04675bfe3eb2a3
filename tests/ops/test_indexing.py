"""What LiteRT cannot express of the indexing operators, against loops over elements."""

import operator

import numpy as np
import pytest

import ulna
from ulna.graph import Element, Graph, Quantization, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply
from ulna.ops import layouts
from ulna.ops.indexing import (
    Gather,
    GatherElements,
    GatherND,
    Merge,
    OneHot,
    Range,
    ReverseSequence,
    ScatterElements,
    ScatterND,
    nonzero,
)

MERGES = {
    Merge.UPDATE: lambda old, new: new,
    Merge.ADD: operator.add,
    Merge.SUBTRACT: operator.sub,
    Merge.MULTIPLY: operator.mul,
    Merge.MAXIMUM: max,
    Merge.MINIMUM: min,
}
X = np.arange(12, dtype=np.float32).reshape(3, 4) - 5


@pytest.fixture(params=["reference", "cpu"])
def run(request):
    def run(operation, *arrays):
        arrays = {f"x{index}": np.asarray(array) for index, array in enumerate(arrays)}
        inputs = [placeholder(Element(array.dtype).of_shape(array.shape), name) for name, array in arrays.items()]
        return ulna.load(Graph(inputs, [apply(operation, *inputs)], ["y"]), backends=[request.param]).run(arrays)["y"]

    return run


def test_negative_indices_wrap_where_asked(run):
    assert run(Gather(1, wraps_negative=True), X, [-1, -4]).tolist() == [[-2, -5], [2, -1], [6, 3]]
    assert run(GatherElements(0, wraps_negative=True), X, [[-1, 0], [1, -3]]).tolist() == [[3, -4], [-1, -4]]
    assert run(GatherND(1, wraps_negative=True), X, [[-1], [0], [2]]).tolist() == [-2, -1, 5]
    assert run(OneHot(3, 1, wraps_negative=True), [-1, -4], 1, 0).tolist() == [[0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("operation", "others"),
    [
        (Gather(), [[0, 3]]),
        (Gather(), [[-1]]),
        (Gather(), [[2**32]]),
        (Gather(wraps_negative=True), [[-4]]),
        (GatherND(), [[[0, 4]]]),
        (GatherElements(1), [[[4]]]),
        (ScatterND(), [[[3]], X[:1]]),
        (ReverseSequence(0, 1), [[1, 5, 0]]),
    ],
)
def test_an_index_out_of_range_fails_the_run(run, operation, others):
    with pytest.raises(ulna.InputError, match="out of range"):
        run(operation, X, *others)


def test_every_index_is_out_of_range_for_an_empty_axis(run):
    with pytest.raises(ulna.InputError, match="out of range"):
        run(Gather(), X[:0], [0])


@pytest.mark.parametrize("merge", MERGES, ids=repr)
def test_scatters_merge_repeated_indices_in_order(run, merge):
    rows, updates = [2, 0, 2], X[::-1] * 2 + 1
    expected = X.copy()
    for (item, column), update in np.ndenumerate(updates):
        expected[rows[item], column] = MERGES[merge](expected[rows[item], column], update)
    np.testing.assert_array_equal(run(ScatterND(merge=merge), X, np.reshape(rows, (3, 1)), updates), expected)
    arrays = X.astype(np.int32), np.transpose([rows] * 4), updates.astype(np.int32)
    np.testing.assert_array_equal(run(ScatterElements(merge=merge), *arrays), expected)


def test_a_large_scatter_at_constant_indices_is_native():
    x, updates = (placeholder(Element("int32").of_shape([n]), name) for n, name in ((6000, "x"), (3000, "updates")))
    y = apply(ScatterND(), x, constant(np.arange(5999, 0, -2)[:, None]), updates)
    model = ulna.load(Graph([x, updates], [y], ["y"]), backends=["cpu"])
    expected = np.full(6000, -7)
    expected[::-2] = range(3000)
    np.testing.assert_array_equal(model.run({"x": [-7] * 6000, "updates": list(range(3000))})["y"], expected)


def test_a_quantized_scatter_adds_real_values():
    x, update = (constant(np.array(codes, np.uint8), Quantization(0.5, 10)) for codes in ([12, 250], [14, 30]))
    assert apply(ScatterND(merge=Merge.ADD), x, constant([[0], [1]]), update).data.tolist() == [16, 255]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_range_and_gather_of_symbolic_length(backend):
    x = placeholder(Element("int64").of_shape([n := symbol("n")]), "x")
    backwards = apply(Range(n - 1, n, -1, np.dtype(np.int64)))
    model = ulna.load(Graph([x], [apply(Gather(), x, backwards)], ["y"]), backends=[backend])
    for length in (5, 1, 0, 23):
        assert model.run(np.arange(length) * 2)["y"].tolist() == list(range(2 * length - 2, -1, -2))


def test_layers_follow_a_size_that_depends_on_data():
    x = placeholder(Element("float32").of_shape((3, 4)), "x")
    model = ulna.load(Graph([x], [layouts.tile(apply(GatherND(), x, nonzero(x)), [2])], ["y"]))
    for array in (X, np.maximum(X, 0), X * 0):
        assert model.run(array)["y"].tolist() == array[array != 0].tolist() * 2
