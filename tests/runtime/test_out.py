import numpy as np
import pytest

import ulna
from support import onnx_files
from support.explained_models import running_total


@pytest.fixture(scope="module")
def model():
    return ulna.load(onnx_files.build("float[N] x", "a = Neg(x) b = Abs(x)", "a, b").SerializeToString())


def test_outputs_land_in_the_callers_arrays_whatever_their_strides(model):
    x, table = np.float32([1, -2, 3]), np.zeros((3, 2), np.float32)
    out = {"a": table[:, 0], "b": table[::-1, 1]}
    results = model.run(x, out=out)
    assert results["a"] is out["a"] and results["b"] is out["b"]
    assert table.tolist() == [[-1, 3], [2, 2], [-3, 1]]
    assert model.run(x, out={"b": out["b"]})["a"].tolist() == [-1, 2, -3]


def test_wrong_arrays_are_refused_and_nothing_is_written(model):
    memory, good = np.float32([1, 2, 3, 4]), np.zeros(3, np.float32)
    frozen = np.zeros(3, np.float32)
    frozen.flags.writeable = False
    for out, message in [
        (good, "as a dict"),
        ({"a": good, "c": good}, "no output 'c'"),
        ({"a": good, "b": [0, 0, 0]}, "not list"),
        ({"a": good, "b": np.zeros(3)}, r"is float32\[3\], but its array is float64\[3\]"),
        ({"a": good, "b": np.zeros((1, 3), np.float32)}, r"float32\[1, 3\]"),
        ({"a": good, "b": frozen}, "read-only"),
        ({"a": good, "b": np.lib.stride_tricks.as_strided(good.copy(), (3,), (0,))}, "broadcast"),
        ({"a": good, "b": memory[1:]}, "overlaps an input"),
        ({"a": good, "b": good[::-1]}, "'a' and 'b' overlap"),
    ]:
        with pytest.raises(ulna.InputError, match=message):
            model.run(memory[:3], out=out)
        assert not good.any() and memory.tolist() == [1, 2, 3, 4]


def test_state_advances_only_with_a_run_that_succeeds():
    model, total = ulna.load(running_total()), np.zeros((1, 1), np.float32)
    model.run([[2]], out=total)
    with pytest.raises(ulna.InputError):
        model.run([[100]], out=np.zeros(1, np.float32))
    model.run([[3]], out=total)
    assert total.item() == 5
