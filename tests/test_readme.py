"""The README's examples do what it says."""

import re
import shlex
import subprocess
import sys

import pytest

from support import ROOT

README = (ROOT / "README.md").read_text()


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_the_command_reads_a_seven():
    arguments = shlex.split(re.search(r"^uv run (ulna run .*)$", README, re.MULTILINE)[1])
    assert python("-m", *arguments).splitlines()[1].endswith("seven")


def test_the_python_example_reads_a_seven():
    name, probability = python("-c", re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]).split()
    assert name == "seven"
    assert 0.9 < float(probability) < 1


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
