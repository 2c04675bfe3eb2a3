import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import ulna
from support import onnx_files
from support.command_line import ulna_command
from support.explained_models import AWKWARD, SPELLED_OUT, float_network, late_network, quantized_network, running_total
from support.mock_backends import install_picky

CONVOLUTION, DENSE = 8 * 8 * 8 * 3 * 3 * 3, 5 * 32


def test_the_command_counts_what_the_file_holds(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(quantized_network())
    report = ulna_command("inspect", path, "--json").json
    assert report["inputs"][0]["shape"] == [1, 8, 8, 3]
    assert report["outputs"][0]["quantization"] == {"scales": [2.0], "zero_points": [0], "axis": None}
    assert report["operators"] == dict.fromkeys(["PAD", "CONV_2D", "ADD", "MAX_POOL_2D", "FULLY_CONNECTED"], 1)
    assert (report["parameters"], report["multiply_adds"]) == (8 * 27 + 8 + 5 * 32 + 5, CONVOLUTION + DENSE)
    assert [layer["multiply_adds"] for layer in report["layers"]] == [0, CONVOLUTION, 0, 0, DENSE]
    assert report["layers"][1]["tensors"] == {"conv": "int8[1, 8, 8, 8]"}
    assert report["can_run"] and 8 * 8 * 8 <= report["arena_bytes"] < 1 << 16
    assert "scale 2, zero point 0" in ulna_command("inspect", path).out


def test_a_model_that_cannot_run_is_described(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(quantized_network(middle="Mystery"))
    report = ulna.inspect(path)
    assert [layer.status for layer in report.layers] == ["runs", "runs", "unsupported", "runs", "runs"]
    assert set(report.layers[2].declined) == {"cpu", "reference"}
    assert (report.can_run, report.arena_bytes, report.multiply_adds) == (False, None, CONVOLUTION + DENSE)
    assert "cannot run" in report.dot(optimized=True)
    outcome = ulna_command("inspect", path)
    assert outcome.status == 0
    assert "Mystery sum: Ulna does not have this operator" in outcome.out and "The model cannot run" in outcome.out


def test_every_backend_is_asked_even_if_an_earlier_one_takes_the_layer(monkeypatch):
    install_picky(monkeypatch, "Dense")
    *_, dense = ulna.inspect(quantized_network(), backends=["reference", "picky"]).layers
    assert (dense.backends, dense.declined) == (("reference",), {"picky": "no Dense"})


def test_sizes_that_vary_and_layers_that_come_late():
    content = float_network().SerializeToString()
    varying, fixed = ulna.inspect(content), ulna.inspect(content, shapes={"x": [2, 2, 6, 6]})
    each = 4 * 4 * (4 * 2 * 9 + 3 * 4)
    assert (varying.multiply_adds, varying.arena_bytes) == (f"{each}*N", None)
    assert fixed.multiply_adds == 2 * each and fixed.arena_bytes
    assert [(layer.name, layer.status) for layer in fixed.layers][2:4] == [("second", "runs"), ("#3", "removed")]
    late = ulna.inspect(late_network().SerializeToString())
    assert [layer.status for layer in late.layers] == ["runs", "late", "late", "late"] and late.can_run


@pytest.mark.parametrize(
    ("inputs", "body", "weights", "expected"),
    [
        ("float[1, 4, 5, 5] x", "y = ConvTranspose<group = 2, strides = [2, 2]>(x, w)", (4, 3, 2, 2), 25 * 4 * 3 * 4),
        ("float[1, 4, 5, 5] x", "y = Conv<group = 4>(x, w)", (4, 1, 3, 3), 9 * 4 * 9),
        ("float[7, 2, 3] x", "y = MatMul(x, w)", (7, 3, 5), 7 * 2 * 3 * 5),
        ("float[5, 2, 3] x", "y = GRU<hidden_size = 3>(x, w, w)", (1, 9, 3), 5 * 2 * 2 * 27),
    ],
)
def test_multiply_adds(inputs, body, weights, expected):
    model = onnx_files.build(inputs, body, w=onnx_files.noise(*weights))
    assert ulna.inspect(model.SerializeToString(), backends=["reference"]).multiply_adds == expected


def drawn_lines(dot):
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    drawing = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True)
    boxes = ElementTree.fromstring(drawing.stdout).iterfind(".//{*}g[@class='node']")
    return [[line.text for line in box.iterfind("{*}text")] for box in boxes]


def test_graphviz_draws_awkward_names_as_text_before_and_after_fusion(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(quantized_network(["padded", AWKWARD, "sum", "pooled", "scores"]))
    outcome = ulna_command("inspect", path, "--layers", "--dot", tmp_path / "a", "--optimized-dot", tmp_path / "b")
    assert SPELLED_OUT in outcome.out and "\x1b" not in outcome.out
    before, after = (drawn_lines((tmp_path / name).read_text("utf-8")) for name in "ab")
    assert ["Convolution", f"CONV_2D {SPELLED_OUT}"] in [lines[:2] for lines in before]
    assert ["Convolution on cpu", "PAD padded", f"CONV_2D {SPELLED_OUT}"] in [lines[:3] for lines in after]


def test_graphviz_draws_subgraphs_and_state():
    branches = "then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }"
    model = onnx_files.build("bool c, float[2] x", f"y = If<{branches}>(c)").SerializeToString()
    inspection = ulna.inspect(model, backends=["reference"])
    assert sum(lines[0].endswith("on reference") for lines in drawn_lines(inspection.dot(optimized=True)) if lines) == 3
    assert any(lines[0].startswith("state") for lines in drawn_lines(ulna.inspect(running_total()).dot()))


def test_no_drawing_replaces_the_model_or_the_other_drawing(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(running_total())
    ulna_command("inspect", path, "--dot", path).assert_refused("will not write over")
    ulna_command("inspect", path, "--dot", tmp_path / "a", "--optimized-dot", tmp_path / "a").assert_refused("both")
    assert path.read_bytes() == running_total()
