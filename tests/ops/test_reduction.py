"""Reductions and selection by order, in the types and corners that LiteRT cannot express."""

import numpy as np
import pytest

import ulna
from support.single_operators import REAL_TYPES, assert_stores, compiled, element, on_both_backends, real, run, sample
from ulna.graph import Element, Graph, Node, placeholder
from ulna.graph.dimensions import symbol
from ulna.ops.ordering import ArgExtreme, TopK
from ulna.ops.reduction import CumulativeSum, Reduce, Reduction, SegmentReduce

ORACLES = {
    Reduction.SUM: (np.sum, (0, 2)),
    Reduction.PRODUCT: (np.prod, (1,)),
    Reduction.MAXIMUM: (np.max, (3,)),
    Reduction.MINIMUM: (np.min, (0, 1, 2, 3)),
    Reduction.MEAN: (np.mean, (1, 3)),
}


@on_both_backends
@pytest.mark.parametrize("name", [*REAL_TYPES, "int32", "int64"])
@pytest.mark.parametrize("kind", ORACLES)
def test_reduces_every_type(kind, name, backend):
    (oracle, axes), given, wanted = ORACLES[kind], element(name), element(name, 5)
    x = sample(given, (2, 3, 4, 19))
    expected = oracle(real(x, given), axes, keepdims=True)
    reduced = run(Reduce(kind, axes, wanted, on_real_values=True), backend, x, given)
    assert_stores(reduced, wanted, expected if name in REAL_TYPES else np.trunc(expected))


@on_both_backends
@pytest.mark.parametrize(
    ("kind", "dtype", "expected"),
    [
        (Reduction.SUM, "float32", 0),
        (Reduction.PRODUCT, "int32", 1),
        (Reduction.MAXIMUM, "float32", -np.inf),
        (Reduction.MINIMUM, "int32", 2**31 - 1),
        (Reduction.MEAN, "float32", np.nan),
        (Reduction.MEAN, "int32", 0),
        (Reduction.ANY, "bool", False),
        (Reduction.ALL, "bool", True),
    ],
)
def test_no_elements_give_the_identity(kind, dtype, expected, backend):
    reduced = run(Reduce(kind, (1,)), backend, np.zeros((2, 0, 3), dtype))
    np.testing.assert_array_equal(reduced, np.full((2, 1, 3), expected, dtype), strict=True)


@on_both_backends
def test_large_integers_stay_exact(backend):
    x = np.array([[2**60 + 1, 2**60 + 5], [-7, 0]])
    assert run(Reduce(Reduction.MEAN, (1,)), backend, x).tolist() == [[2**60 + 3], [-3]]


@on_both_backends
def test_mean_divides_by_the_size_of_each_run(backend):
    given = element("float32")
    mean = compiled(Reduce(Reduction.MEAN, (1,)), backend, given.of_shape((2, symbol("n"), 5)))
    for length in (1, 37):
        x = sample(given, (2, length, 5))
        assert_stores(mean(x), given, real(x, given).mean(1, keepdims=True))


@on_both_backends
@pytest.mark.parametrize("name", [*REAL_TYPES, "int32", "int64"])
@pytest.mark.parametrize(
    "operator", [ArgExtreme(2), ArgExtreme(0, largest=False, index_type=np.dtype("int64"), last=True)], ids=repr
)
def test_finds_extremes_among_ties(operator, name, backend):
    given = element(name)
    x = sample(given, 4)[np.random.default_rng(1).integers(0, 4, (7, 2, 21))]

    def search(line):
        indices = [index for index, value in enumerate(line) if value == (max if operator.largest else min)(line)]
        return [indices[-1 if operator.last else 0]]

    expected = np.apply_along_axis(search, operator.axis, real(x, given)).astype(operator.index_type)
    np.testing.assert_array_equal(run(operator, backend, x, given), expected, strict=True)


@on_both_backends
def test_nan_is_the_extreme_in_both_directions(backend):
    x = np.array([[1, np.nan, -np.inf, np.nan], [-np.inf, -np.inf, -np.inf, -np.inf]], np.float32)
    assert run(ArgExtreme(1), backend, x).tolist() == [[1], [0]]
    assert run(ArgExtreme(1, largest=False, last=True), backend, x).tolist() == [[3], [3]]
    np.testing.assert_array_equal(run(Reduce(Reduction.MINIMUM, (1,)), backend, x), [[np.nan], [-np.inf]])


@on_both_backends
def test_running_sums_follow_the_size_of_each_run(backend):
    given = element("int64")
    sums = compiled(CumulativeSum(1, exclusive=True, reverse=True), backend, given.of_shape((1, symbol("n"))))
    assert sums(np.array([[1, 2, 3, 4]])).tolist() == [[9, 7, 4, 0]]
    assert sums(np.array([[5]])).tolist() == [[0]]


@on_both_backends
@pytest.mark.parametrize(
    ("x", "largest", "expected"),
    [
        (np.int32([-(2**31), 2**31 - 1, 0, -(2**31), 2**31 - 1]), True, [1, 4, 2, 0]),
        (np.uint32([2**32 - 1, 0, 2**31, 0, 7]), False, [1, 3, 4, 2]),
        (np.float32([-0.0, np.nan, 0, -np.inf, 1]), False, [1, 3, 0, 2]),
    ],
)
def test_top_k_keeps_ties_in_order(x, largest, expected, backend):
    columns = placeholder(Element(x.dtype).of_shape((5, 2)), "x")
    graph = Graph([columns], Node(TopK(0, 4, largest), [columns]).outputs, ["values", "indices"])
    top = ulna.load(graph, backends=[backend]).run(np.stack([x, x], 1))
    assert top["indices"].T.tolist() == [expected, expected]
    np.testing.assert_array_equal(top["values"][:, 1], x[expected])


def test_a_segment_id_beyond_the_count_is_an_error():
    types = element("float32").of_shape((2,)), element("int32").of_shape((2,))
    with pytest.raises(ulna.Error, match="segment id 3"):
        compiled(SegmentReduce(Reduction.SUM, 3), "reference", *types)(np.ones(2, "float32"), np.int32([0, 3]))


@pytest.mark.parametrize(
    ("operator", "problem"),
    [
        (Reduce(Reduction.SUM, (2,)), "no axes"),
        (Reduce(Reduction.SUM, (1, 0)), "no axes"),
        (Reduce(Reduction.ANY, (0,)), "has no any"),
        (Reduce(Reduction.SUM, (0,), Element(np.dtype("int32"))), "cannot turn"),
        (ArgExtreme(1), "cannot take 1"),
        (ArgExtreme(0, index_type=np.dtype("float32")), "indices cannot"),
        (TopK(0, 4), "cannot take 4"),
        (TopK(0, -1), "cannot take -1"),
    ],
)
def test_refuses_what_does_not_fit(operator, problem):
    with pytest.raises(ulna.Error, match=problem):
        operator.infer(element("float32").of_shape((3, 0)))
