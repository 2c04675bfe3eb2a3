"""`ulna quantize`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ulna
from support.command_line import ulna_command
from support.float_networks import Layers, classifier, image, pictures
from ulna import builder as nn


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number, picture in enumerate(pictures(12)):
        Image.fromarray(np.uint8(picture[0] * 255)).save(f"photos/{number}.png")
    ulna.save(nn.graph(Layers().conv(image(), 8, 3)), "small.ulna")


def test_a_folder_of_photos_gives_a_model_and_a_report():
    ulna.save(classifier(), "float.ulna")
    Path("photos/notes.md").write_text("Taken on Monday")
    outcome = ulna_command("quantize", "float.ulna", "photos", "int8.ulna", "--normalize", "unit")
    assert "Skipped: photos/notes.md" in outcome.err
    report = dict(line.split(":", 1) for line in outcome.out.splitlines())
    assert list(report) == ["Layers", "Size", "Speed", "Samples", "Error", "Top-1"]
    assert report["Layers"].strip() == "4 quantized, 0 left in float"
    exact = ulna_command("run", "float.ulna", "photos/0.png", "--normalize", "unit", "--json").json["outputs"][0]
    ours = ulna_command("run", "int8.ulna", "photos/0.png", "--json").json["outputs"][0]  # It remembers the scaling.
    assert ours["values"] == pytest.approx(exact["values"], abs=0.01 * np.linalg.norm(exact["values"]))


def test_the_result_may_take_frames():
    options = ("--normalize", "unit", "--frame", "grey", "--json")
    report = ulna_command("quantize", "small.ulna", "photos", "int8.ulna", *options).json
    assert report["bytes"]["quantized"] == Path("int8.ulna").stat().st_size
    assert 0 < report["accuracy"]["errors"]["output"] < 0.01
    assert ulna.load("int8.ulna").run(np.zeros((30, 50), np.uint8))["output"].shape == (1, 12, 12, 8)


def test_weights_need_no_samples():
    ulna.save(nn.graph(nn.dense(nn.input("x", [1, 256]), np.eye(256))), "dense.ulna")
    report = ulna_command("quantize", "dense.ulna", "int4.ulna", "--weights", "int4", "--json").json
    assert report["accuracy"] is None and report["bytes"]["quantized"] < report["bytes"]["float"] / 6


@pytest.mark.parametrize(
    ("arguments", "phrase", "status"),
    [
        (["photos", "out.ulna", "--normalize", "unit", "--budget", "1e-6"], "cannot meet the error budget", 1),
        (["photos", "out.ulna"], "--normalize", 2),
        (["out.ulna"], "give a folder of samples", 2),
        (["photos/0.png", "out.ulna"], "one folder", 2),
        (["photos", "out.tflite"], "end the name in .ulna", 2),
        (["photos", "small.ulna"], "will not write over", 1),
    ],
)
def test_nothing_is_written_after_a_refusal(arguments, phrase, status):
    ulna_command("quantize", "small.ulna", *arguments).assert_refused(phrase, status=status)
    assert not list(Path().glob("out*"))


def test_a_bad_sample_is_named():
    np.save("photos/5.npy", pictures(1)[0] * np.inf)
    outcome = ulna_command("quantize", "small.ulna", "photos", "out.ulna", "--normalize", "unit")
    outcome.assert_refused("photos/5.npy: the input 'image' holds values that are not finite")
