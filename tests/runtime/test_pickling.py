import pickle
import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest

import ulna
from support import ROOT, onnx_files
from support.explained_models import QUANTIZED_INPUT, float_network, quantized_network, running_total
from support.tflite_files import litert


def test_a_pickle_holds_the_files_content_and_the_options(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(quantized_network())
    pickled = pickle.dumps(ulna.load(path, backends=["reference"], extra_outputs=["conv"]))
    path.unlink()
    copy = pickle.loads(pickled)
    assert {entry.backend for entry in copy.placement} == {"reference"}
    outputs = copy.run(QUANTIZED_INPUT)
    assert list(outputs) == ["scores", "conv"]
    np.testing.assert_array_equal(outputs["scores"], litert(quantized_network())({"x": QUANTIZED_INPUT})["scores"])
    assert len(pickled) < len(quantized_network()) + 500


def test_a_model_of_several_files_travels_as_its_path(tmp_path, monkeypatch):
    onnx.save(float_network(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    monkeypatch.chdir(tmp_path)
    models = [ulna.load("model.onnx") for _ in ("cold", "warm")]
    monkeypatch.chdir("..")
    inputs = {"x": onnx_files.noise(1, 2, 6, 6)}
    for model in models:
        output = pickle.loads(pickle.dumps(model)).run(inputs)["y"]
        np.testing.assert_allclose(output, onnx_files.oracle(float_network())(inputs)["y"], atol=1e-5)


def test_a_deep_graph_pickles():
    body = " ".join(f"v{index + 1} = Neg(v{index})" for index in range(501))
    graph = onnx_files.imported(onnx_files.build("float[1] v0", body, "v501"))
    assert pickle.loads(pickle.dumps(ulna.load(graph, backends=["reference"]))).run([2])["v501"].item() == -2


def test_a_copy_starts_with_fresh_state():
    model = ulna.load(running_total())
    model.run([[5]])
    assert pickle.loads(pickle.dumps(model)).run([[1]])["total"].item() == 1


def test_a_changed_file_and_a_closed_model_are_refused(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(running_total())
    model = ulna.load(path)
    path.write_bytes(quantized_network())
    with pytest.raises(ulna.ModelError, match="has changed"):
        pickle.dumps(model)
    model.close()
    with pytest.raises(ulna.Error, match="closed"):
        pickle.dumps(model)


def test_the_dask_example_counts_what_litert_does():
    examples = ROOT / "examples"
    printed = subprocess.check_output([sys.executable, examples / "dask_digits.py"], text=True, timeout=300)
    (image,) = ulna.load(examples / "digits.tflite", backends=["reference"]).inputs
    run = litert((examples / "digits.tflite").read_bytes())
    images = runpy.run_path(examples / "dask_digits.py")["noisy_sevens"](1000).reshape(-1, *image.shape)
    digits = [run({image.name: image.quantize(pixels / 127.5 - 1)}).popitem()[1].argmax() for pixels in images]
    assert printed.endswith(f"{np.bincount(digits, minlength=10).tolist()}\n")
