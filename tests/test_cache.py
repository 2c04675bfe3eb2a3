"""The disk cache: when it is used, and that trouble with it never costs a result."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tflite_files import Layer, Tensor, constant, write

import ulna
from ulna import cache
from ulna.backends.reference import ReferenceBackend
from ulna.runtime import loading

X = np.float32([[1, 2, 3]])


def scaler(factor):
    x = Tensor("float32", (1, 3), name="x")
    return write(Layer("MUL", [x, constant([factor] * 3, "float32")], [Tensor("float32", name="y")]))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Loads a `scaler`, checks what it computes, and tells whether that took a compilation."""
    calls, compile_model = [], loading.compile_model
    monkeypatch.setattr(loading, "compile_model", lambda *given: calls.append(1) or compile_model(*given))

    def load(factor=2, source=None, **options):
        calls.clear()
        model = ulna.load(source or scaler(factor), **options)
        x = np.broadcast_to(X, model.inputs[0].shape)
        np.testing.assert_array_equal(model.run(x)["y"], x * factor)
        return bool(calls)

    return load


def test_a_second_load_is_a_hit(compiles, folder):
    assert [compiles(), compiles()] == [True, False]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.iterdir()))


def test_the_key_is_the_content_not_the_path(compiles, tmp_path):
    path = tmp_path / "model.tflite"
    for factor in (2, 3):
        path.write_bytes(scaler(factor))
        os.utime(path, (0, 0))
        assert compiles(factor, path)
        assert not compiles(factor)


def test_the_key_has_the_options_the_device_and_the_code(compiles, monkeypatch):
    assert compiles()
    assert compiles(backends=["reference"])
    assert compiles(shapes={"x": [2, 3]})
    assert not compiles(shapes={"x": (np.int64(2), 3)})
    monkeypatch.setattr(ReferenceBackend, "fingerprint", lambda _: "another device")
    assert compiles()
    monkeypatch.setattr(cache, "_code_version", lambda: b"another version")
    assert compiles()


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: bytes(len(data)),
        lambda data: flipped(data, 7),
        lambda data: flipped(data, 200),
        lambda data: flipped(data, len(data) - 1),
    ],
)
def test_a_damaged_entry_is_replaced(compiles, folder, damage):
    compiles()
    (entry,) = folder.glob("*.plan")
    data = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(damage(data))
    assert [compiles(), compiles()] == [True, False]


def test_a_cache_that_cannot_be_made(compiles, folder):
    folder.write_text("a file is in the way")
    assert [compiles(), compiles()] == [True, True]


def test_a_read_only_cache_is_still_read(compiles, folder, monkeypatch):
    def refuse(*_):  # Permission bits would not stop a test that runs as root.
        raise OSError(30, "Read-only file system")

    compiles(2)
    before = set(folder.iterdir())
    monkeypatch.setattr(Path, "replace", refuse)
    assert [compiles(2), compiles(3), compiles(3)] == [False, True, True]
    assert set(folder.iterdir()) == before


def test_a_warm_start_imports_no_compiler():
    model = Path(__file__).parents[1] / "examples/digits.tflite"
    script = "import sys, ulna; ulna.load(sys.argv[1]).run([[[[0]] * 8] * 8]); print(*sys.modules)"
    for _ in ("cold", "warm"):
        modules = subprocess.check_output([sys.executable, "-c", script, model], text=True)
    heavy = (
        "ulna.ops",
        "ulna.passes",
        "ulna.lowering.rules",
        "ulna.formats.tflite",
        "ulna.backends.cpu.kernels",
        "onnx",
        "ml_dtypes",
    )
    assert [name for name in modules.split() if name.startswith(heavy)] == []
