"""The kernels under Oclgrind, a simulated device that reports races and accesses out of bounds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.whole_table,
    pytest.mark.skipif(not shutil.which("oclgrind"), reason="install the Debian package oclgrind"),
]
TESTS = Path(__file__).parent
PYTEST = ["--whole-table", "--capture=no", "--quiet", "-p", "no:cacheprovider"]


def findings(*arguments, before=""):
    """What Oclgrind prints while pytest runs. Each tensor has a buffer of its own, so an overrun leaves it."""
    checks = ["--data-races", "--uniform-writes", "--max-errors", "5", "--num-threads", "1"]
    checks += ["--build-options", "-cl-opt-disable"]  # So that it checks every access as it is written.
    script = f"{before}\nimport sys, pytest\nsys.exit(pytest.main(sys.argv[1:]))"
    command = ["oclgrind", *checks, sys.executable, "-c", script, *PYTEST, *arguments]
    environment = os.environ | {"ULNA_OPENCL_SEPARATE_BUFFERS": "1"}
    done = subprocess.run(command, cwd=TESTS, env=environment, capture_output=True, text=True)
    # Each report is followed by indented details, which LiteRT's own messages lack.
    return done, done.stderr if "\n\t" in done.stderr else ""


@pytest.mark.parametrize(
    "tests",
    [
        "test_kernels.py",
        "test_sizes.py",
        "test_table.py::test_small_cases_match_litert",
        "../../ops/test_attention.py::test_known_lengths",
        "../../ops/test_blocks.py::test_products_on_opencl",
    ],
)
def test_no_kernel_races_or_leaves_its_tensors(tests):
    done, found = findings(tests, "-k", "opencl")
    assert not found
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("kernel.Span.overlap = 0", "data race"),
        (
            "tile.Tile.positions = lambda tile: [f'({tile.strip.first} + {n})' for n in range(4)]",
            "Invalid read",
        ),
    ],
    ids=["overlapping stores", "rows past the end"],
)
def test_a_planted_fault_is_found(fault, report):
    before = f"from ulna.backends.opencl.kernels import kernel, tile\n{fault}"
    assert report in findings("test_kernels.py", "-k", "no_tiling and 4x4", before=before)[1]
