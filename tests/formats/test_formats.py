"""Telling formats apart, and naming what people pass by mistake."""

import gzip
import io
import re
import zipfile

import onnx
import pytest

import ulna
from support import armnn_files, tflite_files
from ulna import builder as nn
from ulna import formats


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    path = tmp_path_factory.mktemp("formats") / "model"
    ulna.save(nn.graph(-nn.input("x", [2])), path)
    network = armnn_files.Network()
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    tensors = [[tflite_files.Tensor("float32", (2,))] for _ in range(2)]
    return {
        "ulna": path.read_bytes(),
        "armnn": network.pack(network.add("Abs", [network.input(armnn_files.info([2]))], [armnn_files.info([2])])),
        "onnx": onnx.helper.make_model(graph).SerializeToString(),
        "tflite": tflite_files.write(tflite_files.Layer("NEG", *tensors)),
    }


def test_each_format_is_known_by_its_content(models):
    assert [formats.identify(memoryview(data)) for data in models.values()] == list(models)


@pytest.mark.parametrize("format", ["ulna", "armnn", "onnx", "tflite"])
def test_a_cut_off_download_is_named(format, models):
    data = models[format]
    for length in (1, 3, 7, 12, 25, len(data) // 2):
        with pytest.raises(ulna.ModelError, match="cut short"):
            ulna.load(data[:length], backends=["reference"])


def zipped(data):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as file:
        file.writestr("model", data)
    return stream.getvalue()


MISTAKES = {
    "empty": b"",
    "lfs": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "html": b"\n\n<!doctype html>\n<title>Not found</title>",
    "zip": zipped(b"model"),
    "gzip": gzip.compress(b"model"),
    "hdf5": b"\x89HDF\r\n\x1a\n",
}


@pytest.mark.parametrize("word", MISTAKES)
def test_a_wrong_file_is_named_as_that_and_nothing_else(word):
    with pytest.raises(ulna.ModelError) as caught:
        ulna.load(MISTAKES[word])
    assert set(re.findall(r"\w+", str(caught.value).lower())) & set(MISTAKES) == {word}


@pytest.mark.parametrize("data", [b"label one\nlabel two\n" * 9, b"\x89PNG\r\n\x1a\n" + bytes(99), bytes(99)])
def test_anything_else_is_not_a_model(data):
    with pytest.raises(ulna.ModelError, match="not a TFLite, ONNX, Arm NN or Ulna model"):
        ulna.load(data)
