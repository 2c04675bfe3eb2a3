"""The operators with sequential kernels, against their NumPy meaning, on ties, NaN, and sizes down to zero."""

import numpy as np
import pytest

import ulna
from support.opencl_devices import require_device
from ulna.errors import InputError
from ulna.graph import Element, Graph, Node, placeholder
from ulna.graph.dimensions import minimum, substitute, symbol
from ulna.ops.detection import ListSelections, NonMaxSuppression
from ulna.ops.indexing import Merge, NonZero, ScatterElements, ScatterND
from ulna.ops.ordering import TopK
from ulna.ops.overlap import OverlapAdd
from ulna.ops.reduction import CumulativeSum, Reduction, SegmentReduce
from ulna.ops.regions import RegionAlign, RegionMaximum
from ulna.ops.unique import Unique
from ulna.ops.windows import Window

N = symbol("n")
random = np.random.default_rng(0)


def tied(dtype, *shape):
    """An operand: its type, and a function that makes one of a shape. These have many ties, and floats a few NaN."""

    def make(shape):
        numbers = random.integers(-9, 9, shape).astype(dtype)
        return np.where(random.random(shape) < 0.02, np.nan, numbers) if numbers.dtype.kind == "f" else numbers

    return Element(np.dtype(dtype)).of_shape(shape), make


def uniform(dtype, low, high, *shape):
    return Element(np.dtype(dtype)).of_shape(shape), lambda shape: random.uniform(low, high, shape).astype(dtype)


def load(backend, operator, *types):
    inputs = [placeholder(type, f"x{number}") for number, type in enumerate(types)]
    outputs = Node(operator, inputs).outputs
    model = ulna.load(Graph(inputs, outputs, [f"y{n}" for n in range(len(outputs))]), backends=[backend], threads=2)
    return lambda *arrays: list(model.run({f"x{n}": array for n, array in enumerate(arrays)}).values())


def assert_equals_reference(backend, operator, operands, lengths):
    native, reference = (load(name, operator, *(type for type, _ in operands)) for name in (backend, "reference"))
    for length in lengths:
        arrays = [make([substitute(n, {"n": length}) for n in type.shape]) for type, make in operands]
        for got, expected in zip(native(*arrays), reference(*arrays), strict=True):
            slack = 2e-5 * (expected.dtype.kind == "f")
            np.testing.assert_allclose(got, expected, rtol=slack, atol=slack, strict=True)


def suppression(limit, **settings):
    operands = [uniform("f", 0, 9, 2, N, 4), tied("f", 2, 40, N)]
    return NonMaxSuppression(minimum(limit, N), 0.3, **settings), operands


OVERLAPPING = Window((2, 3), (2, 1), (1, 2), ((1, 0), (1, 3)))
PORTABLE = {
    "top_k": (TopK(0, minimum(N, 20)), [tied("f", N, 70)]),
    "suppression": suppression(999, score_threshold=-5),
    "soft_suppression": (
        NonMaxSuppression(9, 0.6, 0.2, sigma=0.5, centered=True),
        [uniform("f", 1, 5, 1, N, 4), uniform("f", 0, 1, 1, 2, N)],
    ),
    "running_sums": (CumulativeSum(1, exclusive=True, reverse=True), [tied("i4", 2, N, 19)]),
    "overlap_add": (OverlapAdd(OVERLAPPING, (5, 21)), [tied("i4", N, 2, 3, 3, 21)]),
    "scatter_rows": (ScatterND(merge=Merge.ADD), [tied("i4", 5, 19), uniform("i8", 0, 5, N, 1), tied("i4", N, 19)]),
}
OTHERS = {
    "sort_int64": (TopK(1, N, largest=False), [tied("i8", 2, N)]),
    "top_k_float64": (TopK(0, N // 3), [tied("f8", N)]),
    "top_k_uint64": (TopK(0, N // 2), [tied("u8", N)]),
    "suppression_to_a_limit": suppression(3),
    "scatter_elements": (
        ScatterElements(axis=1),
        [tied("f", 2, 5, 3), uniform("i4", 0, 5, 2, N, 3), tied("f", 2, N, 3)],
    ),
    "scatter_into_a_corner": (
        ScatterElements(merge=Merge.MAXIMUM, wraps_negative=True),
        [tied("f", 50, 4), uniform("i8", -50, 50, N, 3), tied("f", N, 3)],
    ),
    "scatter_open_rows": (ScatterND(merge=Merge.ADD), [tied("f", 3, N), uniform("i4", 0, 3, 7, 1), tied("f", 7, N)]),
    "non_zero": (NonZero(symbol()), [tied("f", 2, N, 3)]),
    "non_zero_of_a_scalar": (NonZero(symbol()), [uniform("i1", 0, 2)]),
    "selections": (ListSelections(symbol()), [tied("i4", 2, 3, N), uniform("i4", -2, 9, 2, 3)]),
    "unique": (Unique(0, symbol()), [tied("i8", N)]),
    "unique_ascending": (Unique(0, symbol(), ascending=True), [tied("f", N)]),
    "segments": (SegmentReduce(Reduction.MINIMUM, 9), [tied("f", N, 2), uniform("i4", -3, 9, N)]),
}
PORTABLE |= {
    f"regions_{number}": (
        RegionAlign((2, 3), 0.5, **settings),
        [uniform("f", -1, 1, 2, 9, 7, channels), uniform("f", -5, 22, N, 4), uniform("i8", 0, 2, N)],
    )
    for number, (channels, settings) in enumerate(
        [(37, {"samples": 2}), (1, {}), (5, {"half_pixel": False, "takes_largest": True})]
    )
}
PORTABLE["region_maxima"] = (
    RegionMaximum(),
    [tied("f", 2, 9, 7, 11), uniform("i4", -3, 12, N, 3), uniform("i4", -3, 12, N, 4), uniform("i4", 0, 2, N)],
)


@pytest.mark.parametrize("name", PORTABLE | OTHERS)
def test_on_cpu(name):
    assert_equals_reference("cpu", *(PORTABLE | OTHERS)[name], lengths=(0, 1, 7, 32, 75))


def test_windows_add_up_in_an_image_of_any_width():
    assert_equals_reference("cpu", OverlapAdd(OVERLAPPING, (5, N)), [tied("f", 2, 2, 3, 3, N)], lengths=(1, 7, 37))


@pytest.mark.whole_table
@pytest.mark.parametrize("name", PORTABLE)
def test_on_opencl(name):
    require_device()
    assert_equals_reference("opencl", *PORTABLE[name], lengths=(0, 1, 7, 75))


@pytest.mark.parametrize(
    ("right", "image", "problem"),
    [(np.inf, 0, "too large"), (np.nan, 0, "too large"), (2, 1, "image"), (2, -1, "image")],
)
def test_a_bad_region_fails_the_run(right, image, problem):
    arrays = np.ones((1, 3, 3, 2), "f"), np.float32([[0, 0, right, 2]]), np.array([image])
    with pytest.raises(InputError, match=problem):
        load("cpu", RegionAlign((2, 2)), *(Element(array.dtype).of_shape(array.shape) for array in arrays))(*arrays)
