import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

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
from support.tflite_files import Layer, Subgraph, Tensor, build, pack
from ulna.insight.comparison import _difference
from ulna.insight.watching import LayerOutput
from ulna.ops.linear import Convolution


@pytest.fixture
def faulty_reference(monkeypatch):
    """Its convolutions are three steps off in two elements."""
    evaluate = Convolution.evaluate

    def faulty(self, *tensors):
        result = np.array(evaluate(self, *tensors))
        result.flat[:2] += np.where(result.flat[:2] > 0, -3, 3).astype(result.dtype)
        return result

    monkeypatch.setattr(Convolution, "evaluate", faulty)


@pytest.mark.parametrize("against", ["reference", ["reference"], "litert"])
def test_a_quantized_model_agrees_to_the_last_step(against):
    report = ulna.compare(ulna.load(quantized_network()), QUANTIZED_INPUT, against)
    assert [entry.tensor for entry in report.layers] == ["padded", "conv", "sum", "pooled", "scores"]
    assert {(entry.unit, entry.max_error) for entry in report.layers + report.outputs} == {("steps", 0)}
    assert report.first_divergence is None


@pytest.mark.parametrize("against", ["cpu", "litert"])
def test_the_faulty_layer_is_named(faulty_reference, against):
    model = ulna.load(quantized_network(), backends=["reference"])
    first = ulna.compare(model, QUANTIZED_INPUT, against).first_divergence
    assert (first.layer, first.operator, first.max_error, first.differing, first.size) == ("conv", "CONV_2D", 3, 2, 512)
    assert first.mean_error == 6 / 512
    assert not ulna.compare(model, QUANTIZED_INPUT, against, steps=3).layers[1].diverges


def test_the_command_has_a_status_for_divergence(faulty_reference, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(quantized_network(["padded", AWKWARD, "sum", "pooled", "scores"]))
    outcome = ulna_command("compare", path)
    assert outcome.status == 3
    assert outcome.out.endswith(f"first diverge at CONV_2D {SPELLED_OUT}: by up to 3 steps, in 2 of 512 elements.\n")
    report = ulna_command("compare", path, "--against", "litert-optimized", "--steps", 2, "--json").json
    assert report["first_divergence"] is None and len(report["layers"]) == 5


@pytest.mark.parametrize(
    ("network", "inputs", "names"),
    [(float_network, onnx_files.noise(2, 2, 6, 6), "abcdy"), (late_network, LATE_INPUTS, "abcy")],
)
def test_against_onnx_runtime(network, inputs, names):
    report = ulna.compare(ulna.load(network().SerializeToString()), inputs, "onnxruntime")
    assert [entry.tensor for entry in report.layers] == list(names)
    assert all(entry.unit == "relative" and entry.max_error < 1e-5 for entry in report.layers + report.outputs)


def test_both_sides_start_from_fresh_state():
    model = ulna.load(running_total())
    model.run([[7]])
    report = ulna.compare(model, [[1]], "litert")
    assert len(report.layers) == 1 and report.first_divergence is None


@pytest.mark.parametrize(
    ("own", "other", "error"),
    [
        ([1, np.nan, np.inf, 4], [2, np.nan, np.inf, 4], 0.25),
        ([1, np.nan], [1.0, 2], np.inf),
        ([1.0, 2], [1, -np.inf], np.inf),
        ([0.5], [0.0], 0.5),
        ([1.0, 1], [[1.0, 1]], np.inf),
        ([], [], 0),
        ([2**63 - 1], [-(2**63)], 2**64 - 1),
        ([True, False], [False, False], 1),
    ],
)
def test_errors_at_the_edges(own, other, error):
    difference = _difference(LayerOutput("", "", "", np.array(own), None), np.array(other), 0, 1e-4)
    assert (difference.max_error, difference.diverges) == (error, error > 0)


def test_a_peer_that_cannot_serve_is_explained(monkeypatch):
    model = ulna.load(running_total())
    with pytest.raises(ulna.Error, match=r"reads only \.onnx"):
        ulna.compare(model, [[1]], "onnxruntime")
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(ulna.Error, match="pip install ai-edge-litert"):
        ulna.compare(model, [[1]], "litert")
    with pytest.raises(ulna.Error, match="no backend 'nothing'"):
        ulna.compare(model, [[1]], "nothing")


def test_litert_runs_the_signature_that_the_model_was_loaded_with():
    def subgraph(operator):
        x, middle, y = (Tensor("float32", (3,), name=name) for name in ("x", "middle", "y"))
        return Subgraph([Layer(operator, [x], [middle]), Layer("ABS", [middle], [y])])

    def end(name, index):
        return [schema.TensorMapT(name=name, tensorIndex=index)]

    file = build(subgraph("NEG"), subgraph("SQUARE"))
    file.signatureDefs = [
        schema.SignatureDefT(end("in", 0), end("out", 2), key, index) for index, key in enumerate(["negate", "square"])
    ]
    report = ulna.compare(ulna.load(pack(file), signature="square"), [1, -2, 3], "litert")
    assert [entry.operator for entry in report.layers] == ["SQUARE", "ABS"]
    assert [entry.tensor for entry in report.outputs] == ["out"] and report.first_divergence is None
