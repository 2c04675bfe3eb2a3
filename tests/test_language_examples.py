"""The speech and language examples, which download their models, against ONNX Runtime."""

import contextlib
import io
import os
import runpy
import subprocess
import sys
import wave

import numpy as np
import onnxruntime
import pytest

import ulna
from support import ROOT

EXAMPLES = ROOT / "examples"
SENTENCE = "Please turn on the kitchen lights."

pytestmark = pytest.mark.skipif(
    not os.environ.get("ULNA_TEST_DOWNLOADS"), reason="set ULNA_TEST_DOWNLOADS=1 to allow downloading models"
)


class Peer(contextlib.nullcontext):
    """ONNX Runtime in the place of `ulna.load`."""

    def __init__(self, source, carry=None):
        super().__init__(self)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session, self.carry, self.carried = onnxruntime.InferenceSession(source, options), carry or {}, {}

    def run(self, inputs):
        names = [output.name for output in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, self.carried | inputs), strict=True))
        self.carried = {name: outputs.pop(source) for name, source in self.carry.items()}
        return outputs


def printed(name, *arguments, load=ulna.load):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.setattr(ulna, "load", load)
        patch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue()


def samples(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16)


def test_chat_answers_as_onnx_runtime_does():
    arguments = "What is the capital of France?", "And of Italy?", "--most-tokens", 8
    text = printed("chat.py", *arguments)
    assert "Paris" in text and "Rome" in text
    assert text == printed("chat.py", *arguments, load=Peer)


def test_whisper_hears_what_piper_says(tmp_path):
    printed("speak.py", SENTENCE, "--output", tmp_path / "speech.wav", "--seed", 1)
    text = printed("transcribe.py", tmp_path / "speech.wav")
    assert "turn on the kitchen lights" in text.lower()
    assert text == printed("transcribe.py", tmp_path / "speech.wav", load=Peer)


def test_transcribe_names_a_file_that_is_no_sound(capsys):
    with pytest.raises(SystemExit):
        printed("transcribe.py", EXAMPLES / "digits.txt")
    assert "digits.txt" in capsys.readouterr().err


def test_pipers_own_command_runs_unchanged(tmp_path):
    from huggingface_hub import hf_hub_download

    example = runpy.run_path(str(EXAMPLES / "speak.py"))
    voice, _ = (hf_hub_download(example["REPOSITORY"], example["VOICE"] + suffix) for suffix in ("", ".json"))
    command = ["-m", "piper", "--model", voice, "--noise-scale", "0", "--noise-w-scale", "0", "--output-file"]
    for name, prefix in (("ours.wav", ["-m", "ulna", "exec"]), ("theirs.wav", [])):
        subprocess.run([sys.executable, *prefix, *command, tmp_path / name], input=SENTENCE, text=True, check=True)
    ours, theirs = (samples(tmp_path / name).astype(float) for name in ("ours.wav", "theirs.wav"))
    assert len(ours) == len(theirs) > 20_000
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)
