"""An error blames the right party: the caller, the installation, the model or Ulna."""

import sys
from dataclasses import dataclass

import pytest

import ulna
from support import onnx_files
from support.tflite_files import Layer, Tensor, write
from ulna import formats
from ulna.formats.armnn.layers.call import maps
from ulna.formats.onnx.rows.call import row as onnx_row
from ulna.formats.tflite.rows.call import row as tflite_row
from ulna.lowering import lower  # noqa: F401  Fills the rules.
from ulna.lowering.context import RULES, lowers
from ulna.records import Record

MODEL = onnx_files.build("float[2] x", "y = Neg(x)").SerializeToString()


@pytest.mark.parametrize("function", [ulna.load, ulna.inspect, ulna.save, ulna.export])
def test_a_misspelt_keyword_is_a_type_error(function, tmp_path):
    arguments = [MODEL, tmp_path] if function in (ulna.save, ulna.export) else [MODEL]
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\) got an unexpected keyword argument 'shape'"):
        function(*arguments, shape={})


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.setattr(formats, "importer", lambda _: __import__("onnx"))
    with pytest.raises(ulna.Error, match="without the package onnx") as caught:
        ulna.inspect(MODEL)
    assert type(caught.value) is ulna.Error


def test_a_fault_is_no_refusal(monkeypatch):
    monkeypatch.setattr(formats, "importer", lambda _: len(None))
    with pytest.raises(ulna.InternalError, match="fault in Ulna") as caught:
        ulna.inspect(MODEL)
    assert isinstance(caught.value.__cause__, TypeError) and not isinstance(caught.value, ulna.ModelError)


def test_a_refusal_groups_its_layers():
    tensors = [Tensor("float32", (2,), name=f"t{index}") for index in range(101)]
    layers = [
        Layer("Enigma" if index == 50 else "Mystery", [x], [tensors[index + 1]]) for index, x in enumerate(tensors[:-1])
    ]
    with pytest.raises(ulna.UnsupportedError) as caught:
        ulna.load(write(*layers))
    heading, mystery, enigma = str(caught.value).splitlines()
    assert heading.startswith("100 layer(s)")
    assert mystery.startswith("  Mystery 't1', 't2', 't3' and 96 more (") and enigma.startswith("  Enigma 't51' (")


def test_an_ort_file_is_named():
    with pytest.raises(ulna.ModelError, match=r"\.ort format"):
        ulna.load(b"\x14\0\0\0ORTM" + bytes(64))


@pytest.mark.parametrize("register", [onnx_row("Add"), tflite_row("ADD"), maps("Addition"), lowers(next(iter(RULES)))])
def test_a_name_is_registered_once(register):
    with pytest.raises(ValueError, match="registered twice"):
        register(print)


def test_a_record_cannot_take_the_name_of_another():
    with pytest.raises(ValueError, match="registered twice"):

        @dataclass
        class Graph(Record):
            __module__ = ulna.Graph.__module__
