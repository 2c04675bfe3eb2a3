"""A call that is adopted from an equal primitive must be the one that emitting would have given."""

import itertools

import numpy as np
import pytest

from ulna.backends.cpu import targets
from ulna.backends.cpu.kernels import catalog
from ulna.backends.cpu.kernels.dispatch import emit_kernel
from ulna.backends.cpu.kernels.kernel import Location
from ulna.backends.cpu.recipes import recipes_for
from ulna.graph.dimensions import symbol
from ulna.lowering.expression import check, literal, load, result
from ulna.lowering.primitives import Map, Reduce
from ulna.lowering.views import View
from ulna.runtime.abi import kernel_name

FLOAT32, RECIPES = np.dtype(np.float32), recipes_for(targets.host())
M, N = symbol("m"), symbol("n")


def scaled_sum(rows=M, columns=N, starts=(0, 0), factor=2.0, *, one_source=False):
    sources = [View.allocate(FLOAT32, (rows, 9, columns)) for _ in range(2)]
    left, right = (sources[n * (not one_source)].index(1, start) for n, start in enumerate(starts))
    return Map(View.allocate(FLOAT32, (rows, columns)), load(left) * factor + load(right))


def reduced(combiner, length=N):
    source = View.allocate(FLOAT32, (4, length))
    return Reduce(View.allocate(FLOAT32, (4,)), result(FLOAT32), load(source), (length,), combiner)


def checked(first, second):
    x = load(View.allocate(FLOAT32, (N,)))
    return Map(View.allocate(FLOAT32, (N,)), check(x < 1, check(x > 0, x, first), second))


def test_every_call_is_what_emitting_gives():
    primitives = [
        *(scaled_sum(*sizes) for sizes in itertools.product((M, N, 2 * M, N // 2, 5), repeat=2)),
        *(
            scaled_sum(starts=starts, one_source=one_source)
            for starts in ((0, 0), (1, 1), (1, 3), (2, 4), (M, 0))
            for one_source in (False, True)
        ),
        *(scaled_sum(factor=factor) for factor in (0.0, -0.0, np.nan)),
        *(checked(*messages) for messages in ("ab", "ba", "cd", "aa")),
        *(reduced(combiner, length) for combiner in ("add", "maximum") for length in (M, N)),
    ]
    kernels = catalog.Catalog(RECIPES, lambda name, kernel: None)
    for primitive in primitives:
        call = kernels.call(primitive, by_rows=False)
        kernel, extent = emit_kernel(primitive, RECIPES, by_rows=False)
        assert kernels.kernels[kernel_name(call.kernel)].text("kernel") == kernel.text("kernel")
        assert (list(call.arguments), call.extent) == (kernel.arguments, extent)


@pytest.mark.parametrize("twin", [scaled_sum(), scaled_sum(N, symbol("o")), scaled_sum(starts=(3, 1))])
def test_other_buffers_offsets_and_symbols_emit_nothing(twin, monkeypatch):
    kernels = catalog.Catalog(RECIPES, lambda name, kernel: None)
    first = kernels.call(scaled_sum(), by_rows=False)
    monkeypatch.delattr(catalog, "emit_kernel")
    assert kernels.call(twin, by_rows=False).kernel == first.kernel


def test_fills_with_different_integers_share_a_kernel():
    kernels = catalog.Catalog(RECIPES, lambda name, kernel: None)
    for label in (1, 2, 2**40):
        call = kernels.call(Map(View.allocate(np.dtype(np.int64), (N,)), literal(label, np.int64)), by_rows=False)
        buffers = [argument.buffer for argument in call.arguments if isinstance(argument, Location)]
        assert [buffer.data.item() for buffer in buffers if buffer.data is not None] == [label]
    assert len(kernels.kernels) == 1
