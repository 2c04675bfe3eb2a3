"""Ulna's own file: what it promises for good, and what it does with damage.

Run as a program, this adds new operators, fields and members to stored_names.txt.
"""

import copy
import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors

import ulna
from support import REFUSALS
from support.tflite_files import Layer, Tensor, write
from ulna import archive, system
from ulna import builder as nn
from ulna.compiler.sources import import_graph
from ulna.formats.ulna.schema import field_types, storable_classes
from ulna.records import Choice

HERE = Path(__file__).parent
NAMES = HERE / "stored_names.txt"
WEIGHTS = np.arange(6, dtype=np.float32).reshape(2, 3)


def stored_names():
    names = set(storable_classes())
    for name, kind in storable_classes().items():
        names |= {f"{name}.{part}" for part in (kind.__members__ if issubclass(kind, Choice) else field_types(name))}
    return names


def test_no_stored_name_is_renamed_or_removed():
    assert sorted(set(NAMES.read_text().split()) - stored_names()) == []


def test_a_field_that_old_files_lack_has_a_default():
    promised = set(NAMES.read_text().split())
    required = {
        f"{name}.{field.name}"
        for name, kind in storable_classes().items()
        if name in promised and dataclasses.is_dataclass(kind)
        for field in dataclasses.fields(kind)
        if field.init and field.default is field.default_factory is dataclasses.MISSING
    }
    assert sorted(required - promised) == []


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_version_1_file_always_opens(backend):
    """The file is never to be written again. It holds, for an int8 image x with a named batch:

    features = max_pool(relu(conv(x, [ones, -ones], [0.5, 9], padding="same")), 2), with a scale for each filter
    scores = softmax(pad(features.dequantize().reshape(batch, -1), [(0, 0), (0, 1)]) * 0.5)
    """
    model = ulna.load(HERE / "data/version_1.ulna", backends=[backend], threads=1)
    assert model.inputs[0] == ulna.TensorSpec("x", np.dtype("int8"), ("batch", 2, 2, 1), ulna.Quantization(0.5, -1))
    outputs = model.run(np.int8([[1, 3, -1, 5], [-3, -3, -3, -3]]).reshape(2, 2, 2, 1))  # These sum to 6 and -4.
    features = np.array([[6.5, 3], [0, 13]])
    assert outputs["features"].reshape(2, 2).tolist() == (features / 0.25 - 100).tolist()
    powers = np.exp(np.pad(features, [(0, 0), (0, 1)]) / 2)
    np.testing.assert_allclose(outputs["scores"], powers / powers.sum(1, keepdims=True), rtol=1e-5)


@pytest.fixture
def path(tmp_path):
    x = nn.input("x", ["batch", 3])
    ulna.save(nn.graph(nn.pad(nn.dense(x, WEIGHTS, [1, 2]), 1).max(1)), tmp_path / "model.ulna")
    return tmp_path / "model.ulna"


def run(source):
    outputs = ulna.load(source, backends=["reference"]).run(np.ones((1, 3), np.float32))
    return [number for output in outputs.values() for number in output.ravel().tolist()]


def test_the_safetensors_library_reads_it(path):
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["ulna"])["version"] == 1
        np.testing.assert_array_equal(file.get_tensor("0"), WEIGHTS, strict=True)


@pytest.mark.parametrize(("mode", "is_mapped"), [(0o444, True), (0o644, False)])
def test_weights_are_used_in_place_if_nobody_may_write_them(mode, is_mapped, path):
    path.chmod(mode)
    data = system.map_file(path)
    weights = import_graph(data, path, {}, None).nodes[0].inputs[1].data
    assert np.shares_memory(weights, np.frombuffer(data, np.uint8)) == is_mapped


def test_a_running_model_outlives_changes_to_its_file(path):
    model = ulna.load(path, backends=["reference"])
    path.write_bytes(b"")
    assert model.run(np.ones((1, 3), np.float32))["output"].tolist() == [0, 14, 0]


def test_shapes_are_fixed_on_saving(path):
    ulna.save(path, path, shapes={"x": [5, 3]})
    assert ulna.load(path, backends=["reference"]).inputs[0].shape == (5, 3)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ulna.Error, match="No space left"):
        ulna.save(nn.graph(-nn.input("x", [1])), path)
    assert list(path.parent.iterdir()) == [path]
    assert run(path) == [0, 14, 0]


def test_only_a_place_for_a_new_file_is_written(tmp_path):
    source, data = tmp_path / "model.tflite", write(Layer("NEG", [Tensor("float32", (1,))], [Tensor("float32")]))
    source.write_bytes(data)
    for target, message in [
        (source, "will not write over"),
        (tmp_path, "regular file"),
        (tmp_path / "a/b", "no folder"),
    ]:
        with pytest.raises(ulna.Error, match=message):
            ulna.save(source, target)
    assert source.read_bytes() == data


def test_an_unsupported_layer_is_not_saved(tmp_path):
    with pytest.raises(ulna.UnsupportedError, match="Mystery"):
        ulna.save(write(Layer("Mystery", [Tensor("float32", (1,))], [Tensor("float32", (1,))])), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_layer_translated_at_run_time_is_stored_as_its_original(tmp_path):
    inputs = [Tensor("float32", (4,), name="x"), Tensor("int32", (2,), name="shape")]
    ulna.save(write(Layer("RESHAPE", inputs, [Tensor("float32", (2, 2), name="y")])), tmp_path / "model")
    assert b"Deferred" not in (tmp_path / "model").read_bytes()
    model = ulna.load(tmp_path / "model", backends=["reference"])
    assert model.run({"x": [1, 2, 3, 4], "shape": [4, 1]})["y"].tolist() == [[1], [2], [3], [4]]


def test_any_changed_byte_is_noticed(path):
    data = path.read_bytes()
    for position in range(0, len(data), 7):
        with pytest.raises(ulna.ModelError):
            run(data[:position] + bytes([data[position] ^ 0x04]) + data[position + 1 :])


def rewritten(path, change):
    """The file with another document, and a checksum to match."""
    document, arrays = archive.read(memoryview(path.read_bytes()))
    archive.write(path.with_name("crafted"), json.loads(change(json.dumps(document))), arrays)
    return path.with_name("crafted")


def test_a_newer_version_is_refused(path):
    with pytest.raises(ulna.UnsupportedError, match=r"version 2.*upgrade"):
        run(rewritten(path, lambda text: text.replace('"version": 1', '"version": 2')))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Dense"', '"Teleport"', "'Teleport', which only a newer Ulna"),
        ('"Dense"', '"Deferred"', "'Deferred'"),
        ('"Dense"', '"Compiled"', "'Compiled'"),
        ('"rounding"', '"colour"', "'colour', which only a newer Ulna"),
        ('"value": 0.0', '"value": "0); evil("', "value of Pad is of the wrong type"),
        ("[1, 1]", "[1.5, 1]", "padding of Pad is of the wrong type"),
        ('"float32"', '"object"', "no type 'object'"),
        ('"version": 1', '"edition": 1', "no version"),
    ],
)
def test_a_crafted_file_is_refused(old, new, message, path):
    with pytest.raises(ulna.ModelError, match=message):
        run(rewritten(path, lambda text: text.replace(old, new)))


def places(item, route=()):
    yield route
    if isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            yield from places(item[key], (*route, key))


def test_no_wrong_value_anywhere_gives_a_stray_exception(path):
    document, arrays = archive.read(memoryview(path.read_bytes()))
    refused = 0
    for count, route in enumerate(list(places(document))[1:]):
        for wrong in [None, -1, "text", [], 2.5, {}, True, [[0]], 2][count % 3 :: 3]:
            holder = crafted = copy.deepcopy(document)
            for key in route[:-1]:
                holder = holder[key]
            holder[route[-1]] = wrong
            archive.write(path, crafted, arrays)
            try:
                run(path)
            except REFUSALS:
                refused += 1
    assert refused > 2 * count


if __name__ == "__main__":
    NAMES.write_text("".join(f"{name}\n" for name in sorted(stored_names() | set(NAMES.read_text().split()))))
