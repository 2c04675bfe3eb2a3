"""The commands of docs/raspberry-pi.md, which download a model and two photos."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import ROOT

PAGE = (ROOT / "docs/raspberry-pi.md").read_text()
NUMBER = r"\d[\d,.]*"

pytestmark = pytest.mark.skipif(
    not os.environ.get("ULNA_TEST_DOWNLOADS"), reason="set ULNA_TEST_DOWNLOADS=1 to allow downloading models"
)


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)


def numbers(line):
    return [float(number.replace(",", "")) for number in re.findall(NUMBER, line)]


def test_the_page_gives_what_it_shows(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    printed = {re.sub(NUMBER, "", line): line for line in run("bash", "-ec", "".join(blocks("sh"))).splitlines()}
    report, found = (block.splitlines() for block in blocks("text"))
    # Another processor rounds floats otherwise, and may then keep some layers in float. So only the form is fixed.
    assert {re.sub(NUMBER, "", line) for line in report} <= printed.keys()
    detection = numbers(printed[re.sub(NUMBER, "", found[-1])])
    assert detection == pytest.approx(numbers(found[-1]), rel=0.03, abs=8)
    assert numbers(next(line for line in printed.values() if line.startswith("Error")))[0] < 0.1
    drawn, published = (np.asarray(Image.open(folder / "selfie.jpg"), float) for folder in (tmp_path, ROOT / "docs"))
    assert np.abs(drawn - published).mean() < 3
    assert (tmp_path / "selfie.compiled").is_file()

    run("ulna", "compile", "selfie.ulna", "selfie.compiled")
    on_device = run(sys.executable, "-c", *blocks("python"))
    assert on_device.startswith("selfie ") and numbers(on_device) == detection[1:]
