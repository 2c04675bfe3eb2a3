"""What must still compile during a run does so once, and says so once."""

import numpy as np
import pytest

import ulna
from support.command_line import ulna_command
from support.onnx_files import build, noise
from ulna.backends.cpu import objects

SUMMED = build("float[2, 3] x, int64[1] axes", "[fold] y = ReduceSum<keepdims=0>(x, axes)").SerializeToString()


@pytest.fixture
def compilations(monkeypatch):
    made, finish = [], objects.Builder.finish
    monkeypatch.setattr(objects.Builder, "finish", lambda builder: made.append(1) or finish(builder))
    monkeypatch.setenv("ULNA_CACHE_BYTES", "0")
    return made


def test_an_axis_from_data(compilations, caplog):
    model, x = ulna.load(SUMMED), noise(2, 3)
    compilations.clear()
    for axis in (0, 1, 0, 1):
        np.testing.assert_allclose(model.run({"x": x, "axes": [axis]})["y"], x.sum(axis), 1e-6)
    assert len(compilations) == 2
    assert ["ReduceSum 'fold'" in record.message for record in caplog.records] == [True]


def test_inspect_shows_it(tmp_path):
    (tmp_path / "m.onnx").write_bytes(SUMMED)
    (layer,) = ulna.inspect(SUMMED).layers
    assert layer.status == "late" and layer.cause in ulna_command("inspect", tmp_path / "m.onnx").out


def test_axes_that_share_a_name_and_then_differ_after_the_file_is_gone(tmp_path, caplog):
    (path := tmp_path / "m.onnx").write_bytes(
        build("float[n, 3] a, float[n, 3] b", "y = Add(a, b)").SerializeToString()
    )
    model, a, b = ulna.load(path), noise(4, 3), noise(1, 3)
    path.unlink()
    with pytest.raises(ulna.InputError, match="do not broadcast"):
        model.run({"a": a, "b": a[:2]})
    assert not caplog.records
    for left, right in ((a, b), (a, a), (b, a), (a, b)):
        np.testing.assert_array_equal(model.run({"a": left, "b": right})["y"], left + right)
    assert len(caplog.records) == 1
