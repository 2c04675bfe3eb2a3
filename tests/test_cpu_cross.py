"""Kernels cross-compiled for another instruction set, run under emulation."""

import shutil
import subprocess

import numpy as np
import pytest

from cases import Case, activation
from cases.linear import convolution
from tflite_files import litert
from ulna.backends.cpu import ir, llvm, walker
from ulna.backends.cpu.compiler import Compilation
from ulna.backends.cpu.job import Job
from ulna.backends.cpu.plan import kernel_name
from ulna.backends.cpu.schedule import make_schedule
from ulna.backends.cpu.targets import Target
from ulna.runtime.loading import import_graph

TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")
HOST = """
#include <stdint.h>
#include <stdio.h>
int ulna_run(int64_t *), ulna_fill(), ulna_move(), {declared};
static void *kernels[] = {{ulna_fill, ulna_move, {kernels}}};
static int64_t table[] = {{{table}}}, job[{words}];
static unsigned char constants[] = {{{constants}}}, arena[{arena}], scratch[{scratch}], x[{x}], y[{y}];
int main(void) {{
    void *bases[] = {{arena, constants, scratch, x, y}};
    job[{TABLE}] = (int64_t)table, job[{KERNELS}] = (int64_t)kernels, job[{BASES}] = (int64_t)bases, job[{THREADS}] = 1;
    return !fread(x, sizeof x, 1, stdin) || ulna_run(job) || !fwrite(y, sizeof y, 1, stdout);
}}
"""


@pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {' and '.join(TOOLS)}")
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_convolution_with_sdot(dtype, tmp_path):
    case = Case(dtype, [convolution(dtype, activation(dtype, (2, 11, 13, 7), offset=37), 21, (3, 3), (2, 1))])
    (x,), (want,) = case.feed().values(), litert(case.model())(case.feed()).values()
    target = Target("aarch64-linux-gnu", "generic", frozenset({"neon", "dotprod"}))
    compilation = Compilation(import_graph(memoryview(case.model()), None, {}, None), target)
    text = ir.module(compilation.kernels | walker.runtime_functions(compilation.recipes))
    assert "sdot" in llvm.assembly(text, *target.machine)

    plan = compilation.plan_without_code()
    schedule = make_schedule(plan, {}, 1, 256 << 10)
    names = [kernel_name(number) for number in range(plan.kernel_count)]
    source = HOST.format(
        declared=", ".join(f"{name}()" for name in names),
        kernels=", ".join(names),
        table=", ".join(map(str, schedule.table)),
        constants=", ".join(map(str, plan.constants)),
        words=Job.WORDS,
        arena=schedule.arena_bytes,
        scratch=schedule.scratch_bytes,
        x=x.nbytes,
        y=want.nbytes,
        **Job.__members__,
    )
    (tmp_path / "host.c").write_text(source)
    (tmp_path / "model.o").write_bytes(llvm.compile_object(text, *target.machine))
    subprocess.run([TOOLS[0], "-static", "host.c", "model.o", "-o", "host"], cwd=tmp_path, check=True)
    command = [TOOLS[1], "-cpu", "cortex-a76", "./host"]
    done = subprocess.run(command, cwd=tmp_path, input=x.tobytes(), capture_output=True, check=True)
    np.testing.assert_array_equal(np.frombuffer(done.stdout, want.dtype).reshape(want.shape), want)
