"""Threads may cut a kernel's rows and panels anywhere. It must give the same result, and write nothing else."""

import itertools

import numpy as np
import pytest

from support.kernel_calls import CompiledKernel
from ulna.graph.dimensions import substitute, symbol
from ulna.lowering.expression import load, result
from ulna.lowering.matrix_product import MatrixProduct
from ulna.lowering.primitives import Convolution, Depthwise, Map, Reduce
from ulna.lowering.procedures import Scan, Sort, working_memory
from ulna.lowering.views import View
from ulna.ops.windows import Window

FLOAT, INT, N = np.dtype(np.float32), np.dtype(np.int32), symbol("n")
random = np.random.default_rng(0)


def floats(*shape):
    return View.allocate(FLOAT, shape)


def contraction(kind, width, inputs, outputs, size):
    weights = random.integers(-2, 3, (outputs, size, size, 1 if kind is Depthwise else inputs)).astype(FLOAT)
    image, window = floats(1, 8 + size, width + size - 1, inputs), Window.valid((size, size))
    return kind(floats(1, 9, width, outputs), result(FLOAT), image, weights, np.ones(outputs, FLOAT), window)


KINDS = {
    "map": lambda n: Map(floats(n), load(floats(n)) * 2),
    "transpose": lambda n: Map(floats(n, 19), load(floats(19, n).transpose((1, 0)))),
    "reduce_beside": lambda n: Reduce(floats(n), result(FLOAT), load(floats(300, n).transpose((1, 0))), (300,), "add"),
    "reduce_across": lambda n: Reduce(floats(5), result(FLOAT), load(floats(5, n)), (n,), "add"),
    "matrix_product": lambda n: MatrixProduct(floats(2, 13, n), result(FLOAT), floats(2, 13, 7), floats(2, 7, n)),
    "scan": lambda n: Scan(floats(5, 4, n), result(FLOAT), load(floats(5, 4, n)), exclusive=False),
    "sort": lambda n: Sort(
        View.allocate(INT, (70, 1)), result(INT), load(floats(70, n)).cast(INT), n, working_memory("i8", (70,), 1)
    ),
    "convolution": lambda n: contraction(Convolution, n, 3, 70, 2),
    "winograd": lambda n: contraction(Convolution, n, 16, 70, 3),
    "depthwise": lambda n: contraction(Depthwise, n, 35, 35, 3),
}


def cuts(whole):
    """Into single indices, and at random places."""
    yield [whole[at : at + 1] for at in whole]
    for count in (1, 1, 2, 4):
        ends = sorted({0, len(whole), *random.integers(0, len(whole), count).tolist()})
        yield list(itertools.starmap(range, itertools.pairwise(ends)))


@pytest.mark.parametrize("extent", [32, N], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_any_split_gives_the_result_of_one_call(kind, extent):
    primitive = KINDS[kind](extent)
    kernel = CompiledKernel(primitive)
    for sizes in ({"n": n} for n in ((1, 3, 16, 37, 64) if extent is N else (extent,))):
        # Sums of small whole numbers are exact in any order.
        contents = {v.buffer: random.integers(-3, 4, substitute(v.buffer.size, sizes)) for v in primitive.reads()}
        expected = kernel.run(contents, sizes)
        for rows, panels in zip(*map(cuts, kernel.whole(sizes)), strict=True):
            shares = list(itertools.product(rows, panels))
            np.testing.assert_array_equal(kernel.run(contents, sizes, shares[::-1]), expected)
