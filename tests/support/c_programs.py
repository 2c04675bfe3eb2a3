"""Linking exported models into C programs, and running those here or under emulation."""

import platform
import shutil
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest

from ulna.backends.cpu import targets

STRICT = ("-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror")
_TOOLS = {
    "x86_64": ("x86_64-linux-gnu", "qemu-x86_64"),
    "aarch64": ("aarch64-linux-gnu", "qemu-aarch64"),
    "armv7": ("arm-linux-gnueabihf", "qemu-arm"),
}
_EMULATED_AS = {"neoverse-v1": "max,sve=off", "x86-64-v2": "Nehalem", "x86-64-v3": "max"}

_HOST = """
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
INCLUDES
struct model {
    int (*init)(void *);
    int (*run)(void *, const void *const *, void *const *);
    int (*share)(void *, const void *const *, void *const *, int);
    int (*sized)(void *, const void *const *, const int64_t *const *, void *const *, int64_t *const *, int);
    size_t arena_bytes, input_count, output_count;
    const size_t *input_sizes, *output_sizes;
};
#define MODEL(name, NAME) {name##_init, name##_run, name##_run_shared, name##_run_sized, NAME##_ARENA_BYTES, \\
    NAME##_INPUT_COUNT, NAME##_OUTPUT_COUNT, (const size_t[])NAME##_INPUT_SIZES, (const size_t[])NAME##_OUTPUT_SIZES}
static const struct model models[] = {MODELS}, *model;
static void *arena, *inputs[64], *outputs[64];
static int threads;
static int64_t given[64][8], found[64][8], *given_shapes[64], *found_shapes[64];

/* Memory that is full of NaNs, and that ends where the process may not go. */
static void *guarded(size_t size) {
    size_t guard = 1 << 16, usable = (size + guard) / guard * guard;
    char *start = mmap(0, usable + guard, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + usable, guard, PROT_NONE)) exit(2);
    return memset(start + usable - size, 0xFF, size);
}

static void *take_part(void *status) {
    *(int *)status = model->share(arena, (const void *const *)inputs, outputs, threads);
    return 0;
}

/* Each input comes as its bytes' count, eight extents and its content. */
static int run_sized(void) {
    for (size_t i = 0; i < 64; i++) given_shapes[i] = given[i], found_shapes[i] = found[i];
    for (size_t i = 0; i < model->input_count; i++) {
        int64_t size;
        if (!fread(&size, 8, 1, stdin) || !fread(given[i], 64, 1, stdin)) exit(3);
        inputs[i] = guarded((size_t)size);
        if (size && !fread(inputs[i], (size_t)size, 1, stdin)) exit(3);
    }
    const int64_t *const *shapes = (const int64_t *const *)given_shapes;
    return model->sized(arena, (const void *const *)inputs, shapes, outputs, found_shapes, 1);
}

/* Each character of the script is a step: i initializes, 1 runs alone, 2 to 9 share a run, and s gives sizes. */
static int perform(char step) {
    pthread_t others[9];
    int statuses[9];
    if (step == 'i') return model->init(arena);
    if (step == 's') return run_sized();
    for (size_t i = 0; i < model->input_count; i++)
        if (fread(inputs[i], 1, model->input_sizes[i], stdin) != model->input_sizes[i]) exit(3);
    for (size_t i = 0; i < model->output_count; i++) memset(outputs[i], 0xFF, model->output_sizes[i]);
    if (step == '1') return model->run(arena, (const void *const *)inputs, outputs);
    threads = step - '0';
    for (int i = 1; i < threads; i++) if (pthread_create(&others[i], 0, take_part, &statuses[i])) exit(4);
    take_part(&statuses[0]);
    for (int i = 1; i < threads; i++) if (pthread_join(others[i], 0) || statuses[i] != statuses[0]) exit(5);
    return statuses[0];
}

int main(int count, char **arguments) {
    for (model = models; count == 2 && model < models + sizeof models / sizeof *models; model++) {
        arena = guarded(model->arena_bytes);
        for (size_t i = 0; i < model->input_count; i++) inputs[i] = guarded(model->input_sizes[i]);
        for (size_t i = 0; i < model->output_count; i++) outputs[i] = guarded(model->output_sizes[i]);
        for (char *step = arguments[1]; *step; step++) {
            int status = perform(*step);
            fwrite(&status, sizeof status, 1, stdout);
            for (size_t i = 0; *step != 'i' && i < model->output_count; i++) {
                int64_t room = (int64_t)model->output_sizes[i];
                fwrite(&room, 8, 1, stdout);
                fwrite(found[i], 64, 1, stdout);
                fwrite(outputs[i], 1, model->output_sizes[i], stdout);
            }
            fflush(stdout);
        }
    }
    return 0;
}
"""


@dataclass
class Subject:
    """An exported model. `outputs` are arrays of the right types and shapes."""

    name: str
    feeds: list
    """The inputs of each run, by name."""
    outputs: dict


class Machine:
    """The tools for one target. Making it skips the test if they are missing."""

    def __init__(self, target, emulated_as=None):
        self.target = target
        architecture = targets.named(target).architecture
        self.prefix, emulator = _TOOLS[architecture]
        self.launcher = [emulator, "-cpu", emulated_as or _EMULATED_AS.get(target, target)]
        if architecture == platform.machine() and not emulated_as and not targets.obstacle(targets.named(target)):
            self.launcher = []
        if missing := [tool for tool in (f"{self.prefix}-gcc", *self.launcher[:1]) if not shutil.which(tool)]:
            pytest.skip(f"needs {' and '.join(missing)}")

    def tool(self, folder, name, *arguments):
        done = subprocess.run([f"{self.prefix}-{name}", *arguments], cwd=folder, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    def build(self, folder, source, *arguments):
        (folder / "host.c").write_text(source)
        self.tool(folder, "gcc", *STRICT, "-static", "-pthread", "host.c", *arguments, "-lm", "-o", "host")

    def execute(self, folder, *arguments, stdin=b""):
        command = [*self.launcher, "./host", *arguments]
        return subprocess.run(command, cwd=folder, input=stdin, capture_output=True, timeout=300)

    def perform(self, folder, subjects, script):
        """Link the subjects into one program. Gives, for each, the status and the outputs of every step."""
        names = [subject.name for subject in subjects]
        source = _HOST.replace("INCLUDES", "".join(f'#include "{name}.h"\n' for name in names))
        source = source.replace("MODELS", ", ".join(f"MODEL({name}, {name.upper()})" for name in names))
        self.build(folder, source, *(f"{name}.o" for name in names))
        arrays = [array for subject in subjects for feed in subject.feeds for array in feed.values()]
        if "s" in script:
            headers = [np.int64([array.nbytes, *array.shape, *[0] * (8 - array.ndim)]) for array in arrays]
            arrays = [part for pair in zip(headers, arrays, strict=True) for part in pair]
        done = self.execute(folder, script, stdin=b"".join(array.tobytes() for array in arrays))
        remaining = memoryview(done.stdout)

        def take(subject, like):
            nonlocal remaining
            assert len(remaining) >= like.nbytes, f"{subject.name} ended the program with {done.returncode}"
            taken, remaining = remaining[: like.nbytes], remaining[like.nbytes :]
            return np.frombuffer(taken, like.dtype).reshape(like.shape)

        def output(subject, like, step):
            room, *extents = take(subject, np.zeros(9, np.int64))
            shape = extents[: like.ndim] if step == "s" else like.shape
            return np.ndarray(shape, like.dtype, take(subject, np.empty(room, np.uint8)))

        def outcome(subject, step):
            status = int(take(subject, np.int32(0)))
            return status, {name: output(subject, like, step) for name, like in subject.outputs.items() if step != "i"}

        outcomes = [[outcome(subject, step) for step in script] for subject in subjects]
        assert (done.returncode, len(remaining)) == (0, 0)
        return outcomes
