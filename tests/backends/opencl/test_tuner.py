"""The tuner keeps a tiling only if it wins beyond the noise, alone and in the model. The clock is scripted."""

import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest

import ulna
from support.opencl_devices import baseline  # noqa: F401
from support.opencl_graphs import FLOAT, convolution, graph_of, separable
from support.tflite_files import Layer, Tensor, constant, write
from ulna.backends import Options
from ulna.backends.opencl import OpenclBackend
from ulna.backends.opencl.tiling import Tiling
from ulna.graph.dimensions import substitute, symbol
from ulna.ops.windows import Window

tuner = pytest.importorskip("ulna.backends.opencl.tuner", reason="pip install pyopencl")
X, WEIGHTS = np.float32([[0.5, -1, 2]]), np.float32([[1, 2, 3], [0, -1, 1], [0.5, 0, 0]])
DENSE = write(
    Layer(
        "FULLY_CONNECTED",
        [Tensor("float32", (1, 3), name="x"), constant(WEIGHTS, "float32")],
        [Tensor("float32", (1, 3), name="y")],
    )
)


@pytest.fixture
def clock(baseline, monkeypatch, tmp_path):  # noqa: F811
    """Each kernel's last candidate takes `alone` times as long as the others, and a model with it `in_model` times."""
    script = SimpleNamespace(alone=0.5, in_model=0.5, tried=[], path=tmp_path / "new" / "tuning.json")
    time_launches, time_run = tuner.DeviceProgram.time_launches, tuner.DeviceProgram.time_run

    def scripted_launches(program, repeats, sizes):
        launches, seconds = program.plan.launches, np.ones_like(time_launches(program, repeats, sizes))
        assert seconds.shape == (repeats, len(launches))
        if len(launches) > 1:
            script.tried.append(launches)
            seconds[:, -1] = script.alone
        return seconds

    def scripted_run(program, sizes):
        assert time_run(program, sizes) > 0
        (launch,), last = program.plan.launches, script.tried[-1][-1]
        return script.in_model if (launch.items, launch.group) == (last.items, last.group) else 1

    monkeypatch.setattr(tuner.DeviceProgram, "time_launches", scripted_launches)
    monkeypatch.setattr(tuner.DeviceProgram, "time_run", scripted_run)
    script.load = lambda level: ulna.load(DENSE, backends=["opencl"], tuning=level, tuning_file=script.path)
    script.entries = lambda: list(json.loads(script.path.read_text())["devices"][baseline.name].values())
    return script


@pytest.mark.whole_table
def test_a_winner_is_saved_and_measured_once(clock):
    np.testing.assert_array_equal(clock.load("rapid").run(X)["y"], X @ WEIGHTS.T)
    saved, count = [{"lanes": 2, "rows": 1, "group": 128, "level": "rapid", "apart": False}], len(clock.tried)
    assert clock.entries() == saved
    clock.path.unlink()
    for level in ("rapid", "rapid", "off"):  # From the cache, then twice from the file.
        clock.load(level)
        assert (len(clock.tried), clock.entries()) == (count, saved)
    clock.load("normal")
    assert len(clock.tried[-1]) > len(clock.tried[0])
    assert (clock.tried[-1][0].items, clock.tried[-1][0].group) == (2, 128)


@pytest.mark.parametrize(("alone", "in_model"), [(0.97, 0.5), (0.5, 1.1)], ids=["a small gain", "a slower model"])
def test_the_guess_stays_after(clock, alone, in_model):
    clock.alone, clock.in_model = alone, in_model
    clock.load("rapid")
    assert clock.entries() == [{"lanes": 1, "rows": 1, "group": 64, "level": "rapid", "apart": False}]


@pytest.mark.whole_table
@pytest.mark.parametrize("launches", [1, 2])
def test_a_pair_of_layers_is_split_if_that_is_faster(clock, monkeypatch, launches):
    monkeypatch.setattr(
        tuner.DeviceProgram, "time_run", lambda program, _: 1 + (len(program.plan.launches) != launches)
    )
    monkeypatch.setattr(tuner.Tuner, "_costly", lambda *_: {})
    for level in ("rapid", "off"):
        backend = OpenclBackend(Options(tuning=level, tuning_file=str(clock.path)))
        assert len(backend.compile(separable(FLOAT, (1, 2, 2, 2), 2)).plan.launches) == launches


def test_a_gain_within_the_noise_does_not_win():
    steady, noisy = np.full(5, 10.0), np.array([5, 7, 10, 13, 15.0])
    assert tuner.wins(steady - 1, steady, 0.05)
    assert not tuner.wins(steady - 1, steady, 0.2)
    assert not tuner.wins(noisy - 1, steady, 0.05)
    assert not tuner.wins(steady - 1, noisy, 0.05)


def test_an_open_batch_is_tuned_as_one_image_whatever_its_name(clock):
    for name in ("batch", "images"):
        graph = graph_of(convolution(FLOAT, (symbol(name), 1, 1, 3), 3, Window.valid((1, 1))))
        ulna.load(graph, backends=["opencl"], tuning="rapid", tuning_file=clock.path)
        assert len(clock.entries()) == 1
    assert "float32 ~1x1x1x3" in clock.path.read_text()
    assert substitute(clock.tried[0][0].items, {"batch": 1}) == 3  # The guess has the smallest tile.


@pytest.mark.whole_table
def test_a_model_that_refuses_the_usual_sizes_is_not_tuned_in_silence(clock, caplog):
    graph = graph_of(convolution(FLOAT, (1, symbol("rows"), 1, 1), 1, Window.valid((300, 1))))
    with caplog.at_level(logging.WARNING):
        ulna.load(graph, backends=["opencl"], tuning="rapid", tuning_file=clock.path)
    assert "give its inputs shapes" in caplog.text
    assert not clock.path.exists()


def test_each_level_tries_all_that_the_one_below_does():
    valid = [Tiling(lanes, rows, group) for lanes in (1, 4, 8, 16) for rows in (1, 2, 4) for group in (8, 32, 64)]
    rapid, normal, exhaustive = (set(tuner.candidates(valid, Tiling(4, 4, 64), level)) for level in tuner.REPEATS)
    assert {Tiling(4, 4, 64), Tiling(8, 4, 32)} < rapid < normal < exhaustive == set(valid)
