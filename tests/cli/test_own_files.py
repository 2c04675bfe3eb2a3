"""What a command writes costs the user no file, no privacy, and nothing that the model knew."""

import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import ulna
from support import onnx_files
from support.command_line import echo, ulna_command
from support.tflite_files import Tensor, pack
from ulna.compat import onnxruntime


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((1, 4), np.float32))


def write_dense(data_file="weights"):
    model = onnx_files.build("float[1, 4] x", "y = MatMul(x, w)", w=onnx_files.noise(4, 3))
    onnx.save(model, "model.onnx", save_as_external_data=True, location=data_file, size_threshold=0)


WRITERS = {
    "out.ulna": "convert model.onnx out.ulna",
    "out.npz": "run model.onnx x.npy --output out.npz",
    "out.html": "profile model.onnx --html out.html",
    "out.json": "profile model.onnx --trace out.json",
    "out.dot": "inspect model.onnx --dot out.dot",
    "net.h": "export model.onnx",
    "out.txt": "execute-network -m model.onnx -c CpuRef -w out.txt",
}


@pytest.mark.parametrize("output", WRITERS)
@pytest.mark.parametrize("by_link", [False, True])
def test_external_data_is_never_written_over(output, by_link):
    write_dense("weights" if by_link else output)
    if by_link:
        Path(output).symlink_to("weights")
    before = Path(output).read_bytes()
    ulna_command(*WRITERS[output].split()).assert_refused("will not write over")
    assert Path(output).read_bytes() == before


def test_nor_from_python():
    write_dense()
    with pytest.raises(ulna.Error, match="will not write over"):
        ulna.save("model.onnx", "weights")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "weights"
    with pytest.raises(Exception, match="will not write over"):
        onnxruntime.InferenceSession("model.onnx", options)
    assert Path("weights").stat().st_size == 48


@pytest.mark.parametrize(("output", "mode"), [("out.ulna", 0o600), ("out.npz", 0o664), ("net.h", 0o640)])
def test_a_replaced_output_keeps_its_mode(output, mode):
    write_dense()
    Path(output).touch()
    Path(output).chmod(mode)
    assert ulna_command(*WRITERS[output].split()).status == 0
    status = Path(output).stat()
    assert status.st_size and stat.S_IMODE(status.st_mode) == mode


def test_a_converted_model_keeps_its_open_axes():
    model = echo(Tensor("float32", (1, 2), name="x"))
    model.subgraphs[0].tensors[0].shapeSignature = [-1, 2]
    model.buffers[model.subgraphs[0].tensors[1].buffer].data = np.int32([-1, 2]).view(np.uint8)
    ulna.save(pack(model), "once.ulna")
    ulna.save("once.ulna", "twice.ulna")
    assert ulna.load("twice.ulna").run(np.ones((3, 2), np.float32))["x out"].shape == (3, 2)
    ulna.save("once.ulna", "fixed.ulna", shapes={"x": (2, 2)})
    with pytest.raises(ulna.InputError):
        ulna.load("fixed.ulna").run(np.ones((3, 2), np.float32))


def test_ultralytics_metadata_scales_pixels_before_and_after_conversion():
    model = onnx_files.build("float[1, 3, 2, 2] x", "y = Identity(x)")
    onnx.helper.set_model_props(model, {"author": "Ultralytics", "task": "classify"})
    onnx.save(model, "model.onnx")
    ulna.save("model.onnx", "once.ulna")
    ulna.save("once.ulna", "twice.ulna")
    Image.new("L", (2, 2), 51).save("grey.png")
    for name in ("model.onnx", "twice.ulna"):
        assert ulna_command("run", name, "grey.png", "--json").json["outputs"][0]["max"] == pytest.approx(0.2)
