"""The examples that take a model from the Hugging Face hub."""

import os
import runpy
import sys

import pytest

from support import ROOT

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.skipif(
    not os.environ.get("ULNA_TEST_DOWNLOADS"), reason="set ULNA_TEST_DOWNLOADS=1 to allow downloading models"
)


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Gives the printed lines, each as its number and its text."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        lines = (line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
        return [(float(number.rstrip("%")), text) for number, text in lines]

    return run


@pytest.mark.parametrize("flags", [[], ["--quantized"]])
def test_a_paraphrase_is_nearer_than_another_subject(run_example, flags):
    first, unrelated, paraphrase = "A man is eating food.", "The train to Oslo is late again.", "A man has a meal."
    ranking = run_example("sentence_similarity.py", *flags, first, unrelated, paraphrase, first)
    scores, sentences = zip(*ranking, strict=True)
    assert sentences == (first, paraphrase, unrelated)
    assert scores[0] == 1 and scores[1] > 0.6 and scores[2] < 0.2


def test_resnet_knows_a_parrot(run_example, real_models):
    inputs = real_models / "inputs"
    (percent, label), *_ = run_example("resnet18.py", inputs / "parrot.jpg", "--labels", inputs / "imagenet_labels.txt")
    assert label == "macaw" and percent > 90


def test_resnet_names_a_photo_that_it_cannot_read(run_example, capsys):
    with pytest.raises(SystemExit):
        run_example("resnet18.py", EXAMPLES / "digits.txt")
    assert "digits.txt" in capsys.readouterr().err
