"""Maps and matrix products over every kind of layout, with vectors of every width, against NumPy."""

import numpy as np
import pytest

from support.kernel_calls import CompiledKernel
from ulna.backends.cpu import targets
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.graph.dimensions import minimum, substitute, symbol
from ulna.lowering.expression import load, result
from ulna.lowering.matrix_product import MatrixProduct
from ulna.lowering.primitives import Map
from ulna.lowering.views import View

FLOAT, M, N, K = np.dtype(np.float32), symbol("m"), symbol("n"), symbol("k")
random = np.random.default_rng(0)


def with_lanes(lanes):
    """LLVM splits the vectors that this processor lacks."""
    recipes = Recipes(targets.host())
    recipes.vector_bytes, recipes.registers = 4 * lanes, 16 if lanes == 8 else 32
    return recipes


def filled(view, sizes):
    """Content for the view's buffer, and the array that the view makes of it."""
    content = random.integers(-3, 4, substitute(view.buffer.size, sizes)).astype(view.dtype)
    shape, strides = ([substitute(n, sizes) for n in numbers] for numbers in (view.shape, view.strides))
    return content, np.lib.stride_tricks.as_strided(content, shape, [n * content.itemsize for n in strides])


@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "lanes"),
    [
        *(("f4", M, N, lanes) for lanes in (4, 16)),
        *((dtype, 133, 13, 8) for dtype in ("u1", "i2", "f4", "i8", "?")),
        *((dtype, *shape, 8) for dtype in ("u1", "f4", "?") for shape in ((3, 37), (37, 3), (21, 2))),
        ("f4", 5, 6, 16),
    ],
    ids=str,
)
def test_a_transposing_map(dtype, rows, columns, lanes):
    source = View.allocate(np.dtype(dtype), (2, rows, columns)).transpose((0, 2, 1))
    kernel = CompiledKernel(Map(View.allocate(source.dtype, source.shape), load(source)), with_lanes(lanes))
    for sizes in ({"m": m, "n": n} for m, n in ((1, 9), (3, 2), (16, 4), (131, 7))):
        content, expected = filled(source, sizes)
        np.testing.assert_array_equal(kernel.run({source.buffer: content}, sizes), expected.ravel())


def test_an_axis_that_may_be_broadcast_is_loaded_whole():
    source = View(View.allocate(FLOAT, (M,)).buffer, (N,), (minimum(M - 1, 1),))
    kernel = CompiledKernel(Map(View.allocate(FLOAT, (N,)), load(source)), with_lanes(8))
    assert "load <16 x float>" in kernel.kernel.text("map")
    for sizes in ({"m": m, "n": n} for m, n in ((1, 37), (37, 37), (1, 2), (2, 2))):
        content, expected = filled(source, sizes)
        np.testing.assert_array_equal(kernel.run({source.buffer: content}, sizes), expected)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "lanes"),
    [(M, K, N, 8), (5, 8, N, 16), (M, 6, 150, 4), (7, 6, 5, 8), (13, 9, 17, 8), (13, 4, 37, 16), (1, 7, 75, 8)],
    ids=str,
)
def test_a_matrix_product(rows, depth, columns, lanes, is_transposed):
    left, right = View.allocate(FLOAT, (2, rows, depth)), View.allocate(FLOAT, (2, depth, columns))
    right = View.allocate(FLOAT, (2, columns, depth)).transpose((0, 2, 1)) if is_transposed else right
    output = View.allocate(FLOAT, (2, rows, columns))
    kernel = CompiledKernel(MatrixProduct(output, result(FLOAT), left, right), with_lanes(lanes))
    for m, k, n in ((1, 5, 1), (2, 0, 3), (7, 3, 7), (1, 8, 15), (6, 1, 17), (1, 9, 67), (13, 2051, 133)):
        sizes = {"m": m, "k": k, "n": n}
        (left_content, a), (right_content, b) = filled(left, sizes), filled(right, sizes)
        all_rows, panels = kernel.whole(sizes)
        shares = [(all_rows, panels[at : at + 1]) for at in panels]
        got = kernel.run({left.buffer: left_content, right.buffer: right_content}, sizes, shares)
        np.testing.assert_array_equal(got, (a @ b).ravel())
