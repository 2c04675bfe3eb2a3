import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from compiler.test_extra_outputs import litert_tensors
from support.command_line import ulna_command, write_echo
from support.explained_models import AWKWARD, QUANTIZED_INPUT, SPELLED_OUT, quantized_network, running_total
from support.tflite_files import Tensor
from ulna.cli import terminal


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/deeper").mkdir(parents=True)
    Path("total.tflite").write_bytes(running_total())
    for name, content in {"a.txt": "1", "b.txt": "oops", "deeper/c.txt": "3", ".hidden": "4"}.items():
        Path("in", name).write_text(content)


def test_a_bad_file_is_reported_and_the_rest_run_from_fresh_state():
    Path("in/gone.npy").symlink_to("nowhere")
    os.mkfifo("in/pipe")
    outcome = ulna_command("run", "total.tflite", "in", "--json", "-o", "out")
    report = json.loads(outcome.out)
    assert (outcome.status, report["failed"]) == (1, 2)
    assert {file["path"]: "error" in file or file["outputs"][0]["values"] for file in report["files"]} == {
        "in/a.txt": [1.0],
        "in/b.txt": True,
        "in/deeper/c.txt": [3.0],
        "in/gone.npy": True,
    }
    assert "Skipped: in/b.txt" in outcome.err and "Skipped: in/gone.npy: No such file" in outcome.err
    assert "Error: 2 of the 4 files" in outcome.err
    saved = {str(path): np.load(path)["total"].item() for path in Path("out").rglob("*.npz")}
    assert saved == {"out/a.txt.npz": 1, "out/deeper/c.txt.npz": 3}


def test_other_inputs_stay_fixed_and_a_note_is_given_once():
    model = write_echo(Path(), Tensor("int8", (1,), 0.5, 0, name="k"), Tensor("float32", (1, 2, 2, 1), name="image"))
    Path("photos").mkdir()
    for name, shade in {"black.png": 0, "white\x1b.png": 255}.items():
        Image.new("L", (2, 2), shade).save(Path("photos", name))
    Path("k.txt").write_text("1.0")
    ulna_command("run", model, "image=photos", "k.txt").assert_refused("--normalize", status=2)
    outcome = ulna_command("run", model, "image=photos", "k.txt", "--normalize", "signed")
    assert (outcome.status, outcome.err.count("Note: ")) == (0, 1)
    lines = [line.strip() for line in outcome.out.splitlines() if "[1" not in line]
    assert lines == ["photos/black.png", "1", "-1 -1 -1 -1", "photos/white\\x1b.png", "1", "1 1 1 1"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [("in -o in/results", "lies within"), ("in -o all.npz", "must be a folder"), ("empty", "no files in empty")],
)
def test_refusals(arguments, phrase):
    Path("empty").mkdir()
    ulna_command("run", "total.tflite", *arguments.split()).assert_refused(phrase)


def test_a_terminal_gets_a_progress_bar():
    screen, line = os.openpty()
    with open(line, "w") as stream, contextlib.redirect_stderr(stream):
        assert list(terminal.progress("abc")) == ["a", "b", "c"]
        stream.flush()
        drawn = b""
        while b"\n" not in drawn:
            drawn += os.read(screen, 4096)
    os.close(screen)
    assert b"1/3" in drawn and b"3/3" in drawn


def test_inner_tensors_are_shown_and_saved():
    Path("model.tflite").write_bytes(content := quantized_network(["padded", AWKWARD, "sum", "pooled", "scores"]))
    np.save("x.npy", QUANTIZED_INPUT)
    expected = litert_tensors(content)
    report = ulna_command("run", "model.tflite", "x.npy", "--extra-output", "sum", "--watch", "--json", "-o", "y.npz")
    assert [output["name"] for output in report.json["outputs"]] == ["scores", "sum"]
    assert report.json["layers"][1]["max"] == pytest.approx(0.4 * (int(expected[AWKWARD].max()) - 2))
    with np.load("y.npz") as saved:
        assert len(saved) == 5 and all(np.array_equal(saved[name], expected[name]) for name in saved)
    assert SPELLED_OUT in ulna_command("run", "model.tflite", "x.npy", "--watch").out
