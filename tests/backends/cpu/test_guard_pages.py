"""Kernels run with an unreadable page directly before or after each region that they may touch."""

import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import ulna
from support import ROOT
from support.cases import all_cases
from support.guard_pages import guard_runs
from support.tflite_files import litert
from ulna.backends.cpu import chains, selection


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = all_cases()[:: 1 if metafunc.config.getoption("--thorough") else 12]
        metafunc.parametrize("case", cases, ids=lambda case: case.name)


def test_kernels_stay_inside_their_regions(case, monkeypatch):
    data, inputs = case.model(), case.feed()
    expected = litert(data)(inputs)
    monkeypatch.setattr(chains, "PHASE_CYCLES", 0)  # Even the smallest layer is shared.
    monkeypatch.setenv("ULNA_CACHE_BYTES", "0")
    for side, threads in (("after", 3), ("before", 2)):
        guard_runs(monkeypatch, side)
        case.assert_matches(ulna.load(data, threads=threads).run(inputs), expected)


@pytest.mark.parametrize("side", ["before", "after"])
def test_bands_of_rows_stay_inside_the_scratch_memory(side, monkeypatch):
    nn, random = ulna.builder, np.random.default_rng(0)
    x = nn.input("x", [2, "height", 21, 3])
    for shape, groups in (((19, 3, 3, 3), 1), ((19, 3, 3, 1), 19), ((5, 1, 1, 19), 1)):
        x = nn.conv(x, random.random(shape, np.float32), padding="same", groups=groups)
    graph, small = nn.graph({"y": x}), replace(selection.runnable("native"), level_2_cache_bytes=32 << 10)
    monkeypatch.setattr(selection, "runnable", lambda _: small)
    guard_runs(monkeypatch, side)
    reference, models = ulna.load(graph, backends=["reference"]), [ulna.load(graph, threads=n) for n in (1, 3)]
    for height in (45, 1, 2, 130, 7):
        image = random.random((2, height, 21, 3), np.float32)
        for model in models:
            np.testing.assert_allclose(model.run(image)["y"], reference.run(image)["y"], rtol=1e-4)


def test_the_guards_catch_a_read_of_one_byte_too_many():
    script = """if True:
        import resource, numpy as np, pytest, ulna, support.guard_pages
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        support.guard_pages.guard_runs(pytest.MonkeyPatch(), "after", shortfall=1)
        ulna.load(ulna.builder.graph(-ulna.builder.input("x", [7]))).run(np.ones(7, np.float32))
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests").returncode == -signal.SIGSEGV
