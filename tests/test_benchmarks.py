"""The comparison runs and reports. Its figures are not judged."""

import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support import ROOT


def test_a_folder_gives_a_table_and_a_chart(tmp_path):
    (tmp_path / "a<b.tflite").symlink_to(ROOT / "examples/digits.tflite")
    options = ["--seconds=0", "--backends=reference", "--chart", tmp_path / "chart.svg"]
    table = subprocess.check_output([sys.executable, ROOT / "benchmarks/compare.py", tmp_path, *options], text=True)
    assert "| Model, 1 thread(s) | Ulna | LiteRT | Speed-up |" in table
    assert re.search(r"^\| a<b\.tflite \| [\d.]+ \| [\d.]+ \| [\d.]+x \|$", table, re.MULTILINE)
    assert "a<b.tflite" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_frames_are_prepared_alike_on_both_sides():
    command = [sys.executable, ROOT / "benchmarks/frames.py", "--seconds=0", "--cases", "6"]
    assert "| nv12, stretch | 224x224 nchw, imagenet | " in subprocess.check_output(command, text=True)


def test_a_single_layer_is_timed_beside_its_peer():
    command = [sys.executable, ROOT / "benchmarks/layers.py", "--seconds=0", "--only", "Col2Im*"]
    assert re.search(r"^\| Col2Im.* \| [\d.]+x \|$", subprocess.check_output(command, text=True), re.MULTILINE)


def test_the_table_for_arm(thorough):
    if not thorough:
        pytest.skip("needs --thorough")
    if not all(map(shutil.which, ["qemu-aarch64", "llvm-mca-19", "aarch64-linux-gnu-gcc"])):
        pytest.skip("needs qemu-aarch64, llvm-mca-19 and aarch64-linux-gnu-gcc")
    command = [
        sys.executable,
        ROOT / "benchmarks/arm.py",
        ROOT / "examples",
        "--only=digits.tflite",
        "--core=cortex-a72",
    ]
    assert re.search(r"^\| `digits\.tflite` \| \d+\.\d+ \| ", subprocess.check_output(command, text=True), re.MULTILINE)
