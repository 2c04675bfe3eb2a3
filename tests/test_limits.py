"""The stated limits: what is over them is refused before it is allocated, and what is under them costs linearly."""

import cProfile
import itertools
import pstats
import tracemalloc

import numpy as np
import pytest

import ulna
from support import onnx_files
from support.tflite_files import Layer, Subgraph, Tensor, build, constant, options, pack, write
from ulna import builder as nn
from ulna.backends.cpu import llvm
from ulna.compiler import pipelines as compiling
from ulna.lowering import safety
from ulna.lowering.expression import coordinate, load
from ulna.lowering.primitives import Map
from ulna.lowering.routine import Repeat, Task
from ulna.lowering.views import View
from ulna.ops.movement import Broadcast
from ulna.passes import optimize
from ulna.runtime.native import Executable

on_both_backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


def negations(count, shape=(2,)):
    tensors = [Tensor("float32", shape) for _ in range(count + 1)]
    return write(*(Layer("NEG", [a], [b]) for a, b in itertools.pairwise(tensors)))


def branches(depth, *, both=False):
    """Each subgraph calls the next from one branch, or from both."""
    subgraphs = []
    for level in range(depth):
        flag, x, y = Tensor("bool"), Tensor("float32", (2,)), Tensor("float32", (2,))
        chosen = options("If", thenSubgraphIndex=level + 1, elseSubgraphIndex=level + 1 if both else depth)
        subgraphs.append(Subgraph([Layer("IF", [flag, flag, x], [y], chosen)]))
    flag, x = Tensor("bool"), Tensor("float32", (2,))
    return pack(build(*subgraphs, Subgraph([Layer("NEG", [x], [Tensor("float32", (2,))])], [flag, x])))


def refusal_and_peak(action):
    tracemalloc.start()
    try:
        with pytest.raises(ulna.Error) as refusal:
            action()
        return refusal.value, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("variable", "data", "needed"),
    [
        ("ULNA_MAX_NODES", negations(5), 5),
        ("ULNA_MAX_NESTING", branches(3), 3),
        ("ULNA_MAX_RANK", negations(1, (1, 2, 1, 2)), 4),
        ("ULNA_MAX_TENSOR_BYTES", negations(9, (256,)), 3 << 10),  # The input, and two tensors at a time.
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_each_limit_is_adjustable_and_holds_for_a_cached_model(variable, data, needed, monkeypatch, tmp_path):
    monkeypatch.setenv(variable, str(needed))
    ulna.load(data)
    monkeypatch.setenv(variable, str(needed - 1))
    for action in (lambda: ulna.load(data), lambda: ulna.export(data, tmp_path)):
        with pytest.raises(ulna.ModelError, match=f"the limit is {needed - 1:,}. If that is meant, raise {variable}"):
            action()


def test_a_limit_is_a_number_with_an_optional_unit(monkeypatch):
    monkeypatch.setenv("ULNA_MAX_TENSOR_BYTES", "3k")
    ulna.load(negations(9, (256,)))
    monkeypatch.setenv("ULNA_MAX_TENSOR_BYTES", "plenty")
    with pytest.raises(ulna.Error, match="ULNA_MAX_TENSOR_BYTES must be a whole number"):
        ulna.load(negations(1))


def test_calls_that_multiply_are_counted_without_being_written_out():
    with pytest.raises(ulna.ModelError, match="the model has 2,147,483,647 nodes"):
        ulna.load(branches(30, both=True))
    with pytest.raises(ulna.ModelError, match="ULNA_MAX_NESTING"):
        ulna.load(branches(1200))


def test_functions_that_multiply_are_counted_without_being_written_out():
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    twice = [f"{header} F{n} (a) => (c) {{ b = local.F{n + 1} (a) c = local.F{n + 1} (b) }}" for n in range(25)]
    functions = " ".join([*twice, f"{header} F25 (a) => (b) {{ b = Neg (a) }}"])
    with pytest.raises(ulna.ModelError, match="ULNA_MAX_NODES"):
        ulna.load(onnx_files.build("float[2] x", "y = local.F0 (x)", functions=functions).SerializeToString())


def test_a_long_run_of_layers_that_merge_is_cut():
    """Or each merge would copy the names of all the layers before it."""
    body = " ".join(f"t{n + 1} = Relu (t{n})" for n in range(450))
    graph = optimize(onnx_files.imported(onnx_files.build("float[2] t0", body, "t450")))
    assert [len(node.sources) for node in graph.nodes] == [200, 200, 50]


def test_a_tensor_that_kernels_cannot_count_is_refused_whatever_the_limits(monkeypatch):
    monkeypatch.setenv("ULNA_MAX_TENSOR_BYTES", "1000G")
    model = onnx_files.build("uint8[1] x", "y = Expand(x, shape)", shape=[2**16, 2**15])
    with pytest.raises(ulna.ModelError, match="too large"):
        ulna.load(model.SerializeToString())


@on_both_backends
@pytest.mark.parametrize(("length", "message"), [(20_000, "ULNA_MAX_TENSOR_BYTES"), (50_000, "too large")])
def test_sizes_that_arrive_with_the_inputs(backend, length, message, monkeypatch):
    monkeypatch.setenv("ULNA_MAX_TENSOR_BYTES", "1G")
    outer = onnx_files.build("float[n, 1] a, float[1, n] b", "y = Mul(a, b)")
    model, row = ulna.load(outer.SerializeToString(), backends=[backend]), np.ones((1, length), np.float32)
    error, peak = refusal_and_peak(lambda: model.run({"a": row.T, "b": row}))
    assert (type(error), message in str(error), peak < 16 << 20) == (ulna.InputError, True, True)
    assert model.run({"a": [[1], [2]], "b": [[3, 4]]})["y"].tolist() == [[3, 4], [6, 8]]


@on_both_backends
def test_sizes_that_arrive_as_values(backend, monkeypatch):
    monkeypatch.setenv("ULNA_MAX_TENSOR_BYTES", "1G")
    x, widths = Tensor("float32", (2,), name="x"), Tensor("int32", (1, 2), name="widths")
    model = ulna.load(write(Layer("PAD", [x, widths], [Tensor("float32", name="y")])), backends=[backend])
    assert model.run({"x": [1, 2], "widths": [[1, 0]]})["y"].tolist() == [0, 1, 2]
    error, peak = refusal_and_peak(lambda: model.run({"x": [1, 2], "widths": [[2**30, 0]]}))
    assert (type(error), "ULNA_MAX_TENSOR_BYTES" in str(error), peak < 16 << 20) == (ulna.InputError, True, True)


@on_both_backends
def test_a_dilation_that_needs_a_huge_border(backend):
    weights, bias = constant(np.ones((2, 3, 3, 2)), "float32"), constant([0, 0], "float32")
    window = options("Conv2D", strideH=1, strideW=1, dilationHFactor=2**20, dilationWFactor=2**20)
    data = write(Layer("CONV_2D", [Tensor("float32", (1, 4, 4, 2)), weights, bias], [Tensor("float32")], window))
    with pytest.raises(ulna.Error, match="too large"):
        ulna.load(data, backends=[backend]).run(np.ones((1, 4, 4, 2), np.float32))


def test_a_loop_cannot_collect_without_end(monkeypatch):
    monkeypatch.setenv("ULNA_MAX_TENSOR_BYTES", "64K")
    body = "body = step (int64 i, bool go) => (bool on, float[256] b) { on = Identity(go) b = Neg(x) }"
    loop = onnx_files.build("float[256] x, bool start", f'y = Loop<{body}>("", start)')
    with pytest.raises(ulna.InputError, match="ULNA_MAX_TENSOR_BYTES"):
        ulna.load(loop.SerializeToString()).run({"x": np.ones(256, np.float32), "start": True})


def test_a_view_outside_its_buffer_never_becomes_code():
    source, output = (View.allocate(np.dtype(np.int32), [4]) for _ in range(2))
    turn = ulna.graph.dimensions.symbol("turn")

    def copy(view, *indices):
        return Task(Map(output.slice(0, 0, view.shape[0]), load(view, *indices)), ())

    def routines(excess):
        yield [copy(source.slice(0, excess, 4))]
        yield [copy(source.slice(0, 3 - excess, 4, -1))]
        yield [copy(source.slice(0, 0, 2), (coordinate(0), 3 + excess, 1))]
        yield [Repeat("turn", 4 + excess, [copy(source.slice(0, turn, 1))])]

    for inside, outside in zip(routines(0), routines(1), strict=True):
        safety.require_safe(inside)
        with pytest.raises(AssertionError, match="outside a buffer"):
            safety.require_safe(outside)


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("error", "message"),
    [(RuntimeError("LLVM IR parsing error"), "fault in Ulna"), (RecursionError(), "deeply"), (MemoryError(), "memory")],
)
def test_no_stray_exception_leaves_a_compilation(error, message, monkeypatch, tmp_path):
    summed = onnx_files.build("float[2, 2] x, int64[1] axes", "y = ReduceSum<keepdims=0>(x, axes)")
    late, feed = ulna.load(summed.SerializeToString()), {"x": [[1, 2], [3, 4]], "axes": [0]}
    monkeypatch.setattr(llvm, "Module", failing(error))
    monkeypatch.setattr(compiling, "optimize", failing(error))
    graph = nn.graph(-nn.input("x", [2]))
    for action in (lambda: ulna.load(graph), lambda: ulna.export(graph, tmp_path), lambda: late.run(feed)):
        with pytest.raises(ulna.Error, match=message):
            action()


@on_both_backends
def test_a_run_without_memory_is_an_error(backend, monkeypatch):
    monkeypatch.setattr(Broadcast, "evaluate", failing(MemoryError()))
    monkeypatch.setattr(Executable, "run", failing(MemoryError()))
    model = ulna.load(nn.graph(nn.broadcast_to(nn.input("x", [1]), [10_000])), backends=[backend])
    with pytest.raises(ulna.Error, match="not enough memory"):
        model.run([1])


def test_the_work_of_a_load_is_linear_in_the_nodes(monkeypatch):
    monkeypatch.setenv("ULNA_CACHE_BYTES", "0")

    def calls(count):
        x, layers = Tensor("float32", (1, 2)), []
        for _ in range(count):
            product, total = Tensor("float32"), Tensor("float32")
            layers.append(Layer("FULLY_CONNECTED", [x, constant(np.eye(2), "float32"), None], [product]))
            layers.append(Layer("ADD", [product, x], [x := total]))
        data = write(*layers)
        with cProfile.Profile() as profile:
            ulna.load(data, threads=1).run([[1, 2]])
        return pstats.Stats(profile).total_calls

    _, few, some, many = map(calls, (2, 5, 15, 45))
    assert (many - some) / 30 < 1.03 * (some - few) / 10
