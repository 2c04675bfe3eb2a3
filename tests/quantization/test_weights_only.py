"""`ulna.quantize` of weights alone."""

import numpy as np
import pytest

import ulna
from support.float_networks import relative_error
from support.onnx_files import build, noise

WEIGHTS = {"table": noise(300, 64), "up": noise(64, 256), "down": noise(256, 64), "head": noise(64, 3)}
BODY = "e = Gather(table, ids) a = MatMul(e, up) b = Relu(a) c = MatMul(b, down) y = MatMul(c, head)"
MODEL = build("int64[1, n] ids", BODY, **WEIGHTS).SerializeToString()
SENTENCES = list(np.random.default_rng(0).integers(-300, 300, (8, 1, 20)))


@pytest.mark.parametrize(("weights", "share", "error"), [("int8", 0.32, 0.015), ("int4", 0.2, 0.2)])
def test_tables_and_dense_layers_shrink(weights, share, error, tmp_path):
    reports = []
    ulna.save(ulna.quantize(MODEL, weights=weights, report=reports.append), path := tmp_path / "model.ulna")
    assert path.stat().st_size < share * len(MODEL) and relative_error(path, MODEL, SENTENCES) < error
    (report,) = reports
    assert (report.quantized_layers, report.accuracy) == (3, None)
    assert [layer.reason for layer in report.float_layers] == ["it has too few weights to gain"]


def test_samples_hold_it_to_the_budget():
    reports = []
    graph = ulna.quantize(MODEL, SENTENCES, weights="int8", report=reports.append)
    assert reports[0].accuracy.worst == pytest.approx(relative_error(graph, MODEL, SENTENCES), rel=0.01)
    with pytest.raises(ulna.Error, match=r"cannot meet the error budget of 0\.01 with weights of 4 bits"):
        ulna.quantize(MODEL, SENTENCES, weights="int4", budget=0.01)


def test_branches_are_quantized_too():
    branches = "then_branch = a () => (p) {p = MatMul(x, up)}, else_branch = b () => (q) {m = Neg(x) q = MatMul(m, up)}"
    model = build("float[2, 64] x, bool flag", f"y = If<{branches}>(flag)", up=WEIGHTS["up"]).SerializeToString()
    inputs = [{"x": noise(2, 64), "flag": flag} for flag in (True, False)]
    assert 0.01 < relative_error(ulna.quantize(model, weights="int4"), model, inputs) < 0.15


def test_tables_shrink_when_activations_are_quantized_too(tmp_path):
    sentences = list(np.random.default_rng(1).integers(0, 300, (12, 1, 100)))
    ulna.save(ulna.quantize(MODEL, sentences), path := tmp_path / "model.ulna")
    assert path.stat().st_size < 0.4 * len(MODEL) and relative_error(path, MODEL, SENTENCES) < 0.05
