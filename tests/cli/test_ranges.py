"""`ulna bench --sizes`."""

import itertools

import numpy as np
import pytest

import ulna
from support.command_line import ulna_command
from support.decoders import STEP
from ulna.cli.ranges import varying_noise

SPECS = [ulna.TensorSpec(name, np.dtype(np.float32), ("batch", "length", 2)) for name in ("x", "mask")]


@pytest.mark.parametrize("text", ["length=3:5", "x=1,3:5,2"])
def test_axes_of_one_name_change_together(text):
    shapes = {(run["x"].shape, run["mask"].shape) for run in itertools.islice(varying_noise(SPECS, [text]), 50)}
    assert shapes == {((1, n, 2), (1, n, 2)) for n in (3, 4, 5)}


@pytest.mark.parametrize("text", ["length", "length=5:3", "width=1:2", "x=1,3:5", "x=1,3,1:2"])
def test_a_range_that_does_not_fit_is_refused(text):
    with pytest.raises(ulna.InputError):
        next(varying_noise(SPECS, [text]))


def test_the_command(tmp_path):
    (tmp_path / "m.onnx").write_bytes(STEP)
    report = ulna_command("bench", tmp_path / "m.onnx", "--sizes", "s=1:9", "--sizes", "p=0:50", "--runs", 9, "--json")
    assert report.json["runs"] == 9
