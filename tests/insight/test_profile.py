import itertools
import json
from html.parser import HTMLParser

import numpy as np
import pytest

import ulna
from support import onnx_files
from support.command_line import ulna_command
from support.explained_models import (
    AWKWARD,
    LATE_INPUTS,
    QUANTIZED_INPUT,
    SPELLED_OUT,
    float_network,
    late_network,
    quantized_network,
    running_total,
)
from ulna.backends.cpu import ir, llvm, targets
from ulna.backends.evaluating import ReferenceProgram
from ulna.backends.reference import ReferenceBackend
from ulna.insight import peak
from ulna.insight.profiling import elapsed_shares
from ulna.insight.recording import Event


@pytest.fixture(scope="module")
def report():
    model = ulna.load(quantized_network(["padded", AWKWARD, "sum", "pooled", "scores"]), threads=1)
    return ulna.profile(model, QUANTIZED_INPUT, runs=3)


def test_fused_work_is_listed_under_the_layer_that_multiplies(report):
    convolution, *_, dense = report.layers
    assert (convolution.name, convolution.operator, convolution.index) == (AWKWARD, "CONV_2D", 1)
    assert convolution.backend == "cpu" and {"PAD padded", "ADD sum"} <= set(convolution.fused)
    assert any("convolution" in kernel for kernel in convolution.kernels)
    assert (convolution.multiply_adds, dense.multiply_adds) == (8 * 8 * 8 * 27, 5 * 32)
    assert convolution.gops == pytest.approx(2 * convolution.multiply_adds / convolution.time_ms / 1e6)
    assert convolution.of_peak == pytest.approx(convolution.gops / report.peak_gops["int8"])


def test_buffers_that_live_together_lie_apart_in_the_arena():
    body = "a = MatMul(x, w) b = MatMul(a, w) c = Softmax(b) d = MatMul(c, a) y = MatMul(d, b)"
    model = onnx_files.build("float[8, 8] x", body, w=onnx_files.noise(8, 8))
    (arena,) = ulna.profile(ulna.load(model.SerializeToString()), onnx_files.noise(8, 8), runs=1).arenas
    assert {"#0", "#1"} <= {block.layer for block in arena.blocks if block.size == 256}
    for one, other in itertools.permutations(arena.blocks, 2):
        if one.first <= other.first <= one.last and one.offset <= other.offset:
            assert one.offset + one.size <= other.offset <= arena.size - other.size


def test_the_trace_has_every_layer_in_order_on_its_thread(report):
    calls = [event for event in json.loads(report.chrome_trace())["traceEvents"] if event["ph"] == "X"]
    assert list(dict.fromkeys(call["name"] for call in calls)) == [layer.name for layer in report.layers]
    assert calls[0]["ts"] == 0 and len({call["tid"] for call in calls}) == 1
    assert all(one["ts"] + one["dur"] <= other["ts"] + 1e-6 for one, other in itertools.pairwise(calls))


def test_the_page_stands_alone_and_keeps_names_as_text(report):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.append((tag, dict(pairs))), texts.append
    parser.feed(report.html())
    assert SPELLED_OUT in texts and ("td", {"class": "long name", "title": SPELLED_OUT}) in tags
    assert [tag for tag, _ in tags].count("script") == 1
    assert [tag for tag, _ in tags].count("tr") == 1 + len(report.layers)
    assert all("src" not in attributes and attributes.get("href", "#")[0] == "#" for _, attributes in tags)


def test_overlapping_calls_share_the_elapsed_time():
    events = [Event((), "cpu", "", 0, start, end) for start, end in [(0, 100), (60, 140), (200, 230), (230, 230)]]
    assert elapsed_shares(events) == [80, 60, 30, 0]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_work_is_counted_for_varying_sizes_late_layers_and_every_turn_of_a_loop(backend):
    step = "body = b (int64 i, bool go, float[1, 3] a) => (on, b) { on = Identity(go) b = MatMul(a, w) }"
    loop = onnx_files.build("int64 n, float[1, 3] x", f"y = Loop<{step}>(n, , x)", w=onnx_files.noise(3, 3))
    for network, inputs, expected in [
        (float_network(), onnx_files.noise(3, 2, 6, 6), 3 * 4 * 4 * (4 * 2 * 9 + 3 * 4)),
        (late_network(), LATE_INPUTS, 2 * 3 * 4),
        (loop, {"n": 5, "x": onnx_files.noise(1, 3)}, 5 * 9),
    ]:
        report = ulna.profile(ulna.load(network.SerializeToString(), backends=[backend]), inputs, runs=1)
        assert report.multiply_adds == expected
        assert {layer.operator for layer in report.layers if layer.multiply_adds} <= {"Conv", "MatMul"}
        assert {layer.backend for layer in report.layers} == {backend}
        assert bool(report.peak_gops) == (backend == "cpu") and "<table>" in report.html()


def test_a_backend_that_cannot_be_looked_into_is_timed_as_a_whole(monkeypatch):
    class Sealed(ulna.backends.Program):
        def __init__(self, graph):
            self.inner = ReferenceProgram(graph)

        def run(self, inputs, sizes):
            return self.inner.run(inputs, sizes)

    monkeypatch.setattr(ReferenceBackend, "compile", lambda self, graph: Sealed(graph))
    (layer,) = ulna.profile(ulna.load(quantized_network(), backends=["reference"]), QUANTIZED_INPUT, runs=1).layers
    assert (layer.name, len(layer.fused), layer.multiply_adds) == ("5 layers from padded", 5, 8 * 8 * 8 * 27 + 5 * 32)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction", "each"),
    [("x86-64-v3", "float32", "vfmadd", 8), ("x86-64-v3", "int8", "vpmaddwd", 16), ("cortex-a76", "int8", "sdot", 16)],
)
def test_the_peak_kernel_does_the_work_that_it_claims(target, dtype, instruction, each):
    kernel, multiply_adds = peak._kernel(targets.named(target), np.dtype(dtype))
    assembly = llvm.assembly(ir.module({"peak": kernel}), *targets.named(target).machine)
    assert assembly.count(instruction) * each * peak.ROUNDS == multiply_adds


def test_profiling_leaves_the_models_state_alone():
    model = ulna.load(running_total())
    model.run([[1]])
    ulna.profile(model, [[10]], runs=2)
    assert model.run([[1]])["total"].item() == 2
    with pytest.raises(ulna.Error, match="runs must be"):
        ulna.profile(model, [[1]], runs=0)


def test_the_command_writes_all_three_forms(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(quantized_network(["padded", AWKWARD, "sum", "pooled", "scores"]))
    report = ulna_command("profile", path, "--json", "--html", tmp_path / "a", "--trace", tmp_path / "b").json
    assert (report["model"], report["layers"][0]["name"]) == ("model.tflite", AWKWARD)
    assert (tmp_path / "a").read_text("utf-8").startswith("<!doctype html>")
    assert json.loads((tmp_path / "b").read_text())["traceEvents"]
    assert SPELLED_OUT in ulna_command("profile", path, "--runs", 1).out
