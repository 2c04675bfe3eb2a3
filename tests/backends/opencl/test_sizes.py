"""One program serves every size, zero included."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulna
from support.opencl_devices import baseline  # noqa: F401
from support.opencl_graphs import BYTE, FLOAT, assert_same, compiled, convolution, graph_of, sample
from ulna.backends.opencl.geometry import compile_formulas
from ulna.backends.opencl.requirements import memory_requirements
from ulna.errors import SizeError
from ulna.graph import Element, Graph, Node, constant, placeholder
from ulna.graph.dimensions import maximum, minimum, substitute, symbol
from ulna.lowering.expression import load
from ulna.lowering.primitives import Map
from ulna.lowering.routine import Repeat, Task
from ulna.lowering.views import View
from ulna.ops.indexing import Gather
from ulna.ops.linear import MatMul
from ulna.ops.recurrent import GRU, LSTM
from ulna.ops.reduction import Reduce, Reduction
from ulna.ops.stores import Append
from ulna.ops.windows import Window

# ruff: noqa: F811
M, N, K = map(symbol, "mnk")


def floats(*shape):
    return placeholder(FLOAT.of_shape(shape))


@given(st.integers(0, 50), st.integers(0, 50))
def test_compiled_formulas_agree_with_substitution(m, n):
    odd = symbol("'); import os #")
    formulas = [3, M * N - 7, (M - 9) // 4, (M - 20) // N, minimum(M, N + 1) * maximum(M - N, 2), odd % 3]
    sizes = {"m": m, "n": n, odd.name: m + n}
    assert compile_formulas([formulas, None])(sizes) == (tuple(substitute(each, sizes) for each in formulas), None)


def test_images_of_any_size(baseline):
    window = Window((3, 3), (2, 1), (1, 1), ((2, 1), (N % 2 + 1, 2)))
    first = convolution(BYTE, (K, M, N, 3), 8, window)
    second = convolution(BYTE, first.output, 8, Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1))), groups=8)
    graph = Graph(first.operands[:1], [convolution(BYTE, second.output, 6, Window.valid((1, 1))).output])
    program = compiled(graph, baseline)
    assert len(program.plan.launches) == 2
    for k, m, n in [(1, 2, 3), (2, 9, 10), (1, 1, 1), (1, 0, 4), (0, 3, 3), (1, 2, 3)]:
        assert_same(graph, program, k=k, m=m, n=n)


@pytest.mark.whole_table
def test_products_and_sums_of_any_depth(baseline):
    graph = graph_of(Node(MatMul(), [floats(M, K), floats(K, N)]), Node(Reduce(Reduction.SUM, (1,)), [floats(M, K)]))
    program = compiled(graph, baseline)
    for m, n, k in [(1, 1, 1), (5, 3, 70), (2, 2, 0), (0, 2, 3), (3, 0, 7)]:
        assert_same(graph, program, m=m, n=n, k=k)


@pytest.mark.whole_table
def test_nothing_is_gathered_from_an_empty_table(baseline):
    indices = placeholder(Element(np.dtype(np.int32)).of_shape((N,)))
    program = compiled(graph_of(Node(Gather(), [floats(M, 400), indices])), baseline)
    with pytest.raises(ulna.InputError):
        program.run([np.ones((0, 400), "f"), np.int32([0, 5])], {"m": 0, "n": 2})
    table = sample(FLOAT, (3, 400))
    np.testing.assert_array_equal(program.run([table, np.int32([2, 0])], {"m": 3, "n": 2})[0], table[[2, 0]])


@pytest.mark.parametrize(
    "operator", [GRU(reverse=True), pytest.param(LSTM(), marks=pytest.mark.whole_table)], ids=["GRU", "LSTM"]
)
def test_all_the_turns_of_a_recurrent_layer_are_one_launch(baseline, operator, monkeypatch):
    for module in ("compiler", "session"):
        monkeypatch.setattr(f"ulna.backends.opencl.{module}.TURNS_IN_A_LAUNCH", 4)
    rows = operator.gate_count * 5
    weights, recurrent, bias, gains = (constant(sample(FLOAT, s) / 2) for s in ((rows, 3), (rows, 5), rows, rows))
    inputs = [floats(N, M, 3), weights, recurrent, bias, floats(M, 5)]
    node = Node(operator, [*inputs, None, floats(M, 5), None, gains] if isinstance(operator, LSTM) else inputs)
    graph = Graph([value for value in node.operands if value.data is None], node.outputs)
    program = compiled(graph, baseline)
    assert [launch.turns for launch in program.plan.launches if launch.turns is not None] == [N]
    for steps, batch in [(1, 1), (4, 3), (9, 2), (0, 2), (3, 0)]:
        assert_same(graph, program, n=steps, m=batch)


@pytest.mark.parametrize("room", [0, pytest.param(2, marks=pytest.mark.whole_table)])
def test_a_store_keeps_its_content_when_it_is_appended_to(baseline, room):
    inputs = [floats(M, 2), floats(N, 0), floats(1, 2)]
    program = compiled(Graph(inputs, Node(Append(0, M + room), inputs).outputs), baseline)
    store, new = sample(FLOAT, (4, 2)), sample(FLOAT, (1, 2))
    grown, filled = program.run([store, np.empty((2, 0), "f"), new], {"m": 4, "n": 2})
    np.testing.assert_array_equal(grown[: len(filled)], [*store[:2], *new])


def test_sizes_that_an_operator_does_not_take_are_refused_before_any_launch(baseline):
    graph = graph_of(Node(MatMul(), [floats(2, M), floats(N, 2)]))
    program = compiled(graph, baseline)
    with pytest.raises(SizeError):
        program.run([np.ones((2, 3), "f"), np.ones((2, 2), "f")], {"m": 3, "n": 2})
    assert_same(graph, program, m=3, n=3)


@pytest.mark.whole_table
def test_sizes_beyond_the_device_are_refused(baseline):
    graph = graph_of(Node(MatMul(), [floats(M, 1), floats(1, M)]))
    program = compiled(graph, replace(baseline, largest_buffer_bytes=1000))
    with pytest.raises(ulna.InputError, match="need a buffer of 1,024 bytes"):
        assert_same(graph, program, m=16)


@pytest.mark.parametrize(("m", "n", "is_inside"), [(4, 4, True), (4, 5, False), (0, 0, True), (0, 1, False)])
def test_a_view_that_moves_out_of_its_buffer_is_caught(m, n, is_inside):
    source, target = View.allocate(FLOAT.dtype, (M, 2)), View.allocate(FLOAT.dtype, (N, 2))
    loop = Repeat("k", N, [Task(Map(target.index(0, K), load(source.index(0, K))), ())])
    sizes = {"m": m, "n": n}
    broken = [substitute(r.margin, sizes) < 0 and substitute(r.count, sizes) for r in memory_requirements([loop])]
    assert any(broken) != is_inside
