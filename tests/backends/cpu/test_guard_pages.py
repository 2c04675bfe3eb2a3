"""Kernels run with an unreadable page directly before or after each region that they may touch."""

import ctypes
import mmap
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ulna
from support.cases import all_cases
from support.tflite_files import litert
from ulna.backends.cpu import program
from ulna.backends.cpu.plan import ARENA, CONSTANTS, SCRATCH
from ulna.backends.cpu.program import Context, CpuProgram
from ulna.errors import InputError

PAGE = mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(content, side, *, writable):
    """A copy of an array whose first or last byte lies against a page that faults."""
    size = content.nbytes
    span = -(-size // PAGE) * PAGE
    block = np.frombuffer(mmap.mmap(-1, span + 2 * PAGE), np.uint8)
    start = PAGE + (span - size if side == "after" else 0)
    copy = np.ndarray(content.shape, content.dtype, block, start)
    copy[...] = content
    address = block.ctypes.data
    assert _protect(address, len(block), 0) == 0
    assert _protect(address + PAGE, span, mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)) == 0
    return copy


def run_guarded(self, inputs, sizes, side, shortfall=0):
    """`CpuProgram.run`, with every region in a mapping of its own. Working memory starts full of rubbish."""
    context = Context(self.plan, self._kernels)
    self._prepare(context, sizes)
    schedule = context.sized.schedule
    outputs = [guarded(np.empty(*tensor), side, writable=True) for tensor in context.outputs]
    regions = {
        ARENA: guarded(np.full(schedule.arena_bytes, 0xFF, np.uint8), side, writable=True),
        SCRATCH: guarded(np.full(schedule.scratch_bytes * schedule.threads, 0xFF, np.uint8), side, writable=True),
        CONSTANTS: guarded(self.plan.constants, side, writable=False),
    }
    inputs = [guarded(array, side, writable=False).reshape(-1).view(np.uint8)[shortfall:] for array in inputs]
    for base, region in regions.items():
        context.bases[base] = region.ctypes.data
    self._workers.hire(context.helpers)
    if status := self._call(context.address, *inputs, *outputs):
        raise InputError(self.plan.problems[status - 1])
    return list(map(np.array, outputs))


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = all_cases()[:: 1 if metafunc.config.getoption("--thorough") else 12]
        metafunc.parametrize("case", cases, ids=lambda case: case.name)


def test_kernels_stay_inside_their_regions(case, monkeypatch):
    data, inputs = case.model(), case.feed()
    expected = litert(data)(inputs)
    for side, threads in (("after", 1), ("before", 2)):
        monkeypatch.setattr(CpuProgram, "run", lambda *given, side=side: run_guarded(*given, side))
        case.assert_matches(ulna.load(data, threads=threads).run(inputs), expected)


@pytest.mark.parametrize("side", ["before", "after"])
def test_bands_of_rows_stay_inside_the_scratch_memory(side, monkeypatch):
    nn, random = ulna.builder, np.random.default_rng(0)
    x = nn.input("x", [2, "height", 21, 3])
    for shape, groups in (((19, 3, 3, 3), 1), ((19, 3, 3, 1), 19), ((5, 1, 1, 19), 1)):
        x = nn.conv(x, random.random(shape, np.float32), padding="same", groups=groups)
    graph, image = nn.graph({"y": x}), random.random((2, 45, 21, 3), np.float32)
    expected = ulna.load(graph, backends=["reference"]).run(image)["y"]
    monkeypatch.setattr(program.system, "level_2_cache_bytes", lambda *_: 32 << 10)
    monkeypatch.setattr(CpuProgram, "run", lambda *given: run_guarded(*given, side))
    np.testing.assert_allclose(ulna.load(graph, backends=["cpu"], threads=3).run(image)["y"], expected, rtol=1e-4)


def test_the_guards_catch_a_read_of_one_byte_too_many():
    script = """if True:
        import resource, numpy as np, backends.cpu.test_guard_pages as t
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        t.CpuProgram.run = lambda *given: t.run_guarded(*given, "after", shortfall=1)
        nn = t.ulna.builder
        t.ulna.load(nn.graph(-nn.input("x", [7]))).run(np.ones(7, np.float32))
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == -signal.SIGSEGV
