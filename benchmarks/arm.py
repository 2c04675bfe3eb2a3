"""Ulna beside LiteRT and ONNX Runtime on Arm cores, with one thread, as a Markdown table.

With --core the figures are simulated cycles, and any machine will do. Without it they are timings of this machine.
"""

import os
import statistics
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import compare
import engines
import numpy as np
import report
from simulation import MARK, Pipeline, output_of, simulate

import ulna

NEON = "fp asimd cpuid"
DOT_PRODUCTS = f"{NEON} atomics fphp asimdhp asimdrdm asimddp"


@dataclass(frozen=True)
class Core:
    pipeline: Pipeline
    part: int
    """Its number in /proc/cpuinfo, by which the peers choose their kernels."""
    features: str


CORES = {
    "cortex-a53": Core(Pipeline("aarch64", "cortex-a53", "cortex-a53"), 0xD03, NEON),
    "cortex-a55": Core(Pipeline("aarch64", "cortex-a76", "cortex-a55"), 0xD05, DOT_PRODUCTS),
    "cortex-a72": Core(Pipeline("aarch64", "cortex-a72", "cortex-a57"), 0xD08, NEON),
    "cortex-a76": Core(Pipeline("aarch64", "cortex-a76", "neoverse-n1"), 0xD0B, DOT_PRODUCTS),
    "neoverse-v2": Core(Pipeline("aarch64", "max,sve=off,sme=off", "neoverse-v2"), 0xD4F, f"{DOT_PRODUCTS} i8mm"),
}

OWN_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include "net.h"

int main(int count, char **arguments) {
    const size_t input_sizes[] = NET_INPUT_SIZES, output_sizes[] = NET_OUTPUT_SIZES;
    void *inputs[NET_INPUT_COUNT], *outputs[NET_OUTPUT_COUNT], *arena;
    FILE *file = fopen(arguments[1], "rb");
    for (size_t i = 0; i < NET_INPUT_COUNT; i++)
        if (fread(inputs[i] = malloc(input_sizes[i]), 1, input_sizes[i], file) != input_sizes[i]) return 1;
    for (size_t i = 0; i < NET_OUTPUT_COUNT; i++) outputs[i] = malloc(output_sizes[i]);
    if (posix_memalign(&arena, 64, NET_ARENA_BYTES) || net_init(arena)) return 1;
    getsid(MARK);
    for (int run = 0; run < 2; run++) {
        if (net_run(arena, (const void *const *)inputs, outputs)) return 1;
        getsid(MARK);
    }
    return 0;
}
"""

PEER_PROGRAM = f"""
import ctypes, pathlib, sys, engines, numpy
path, inputs, mark = pathlib.Path(sys.argv[1]), dict(numpy.load(sys.argv[2])), ctypes.CDLL(None).getsid
(load,) = engines.PEERS[path.suffix].values()
run = load(path, 1, inputs)
for _ in range(3):
    run(inputs)
    mark({MARK})
"""


def simulate_ulna(path, inputs, target, pipeline, scratch, **options):
    """The model's export, in a static C program."""
    shapes = {name: array.shape for name, array in inputs.items()}
    ulna.export(path, scratch, target=target, name="net", threads=1, shapes=shapes)
    (scratch / "main.c").write_text(OWN_PROGRAM)
    (scratch / "inputs").write_bytes(b"".join(array.tobytes() for array in inputs.values()))
    compiler = f"{pipeline.architecture}-linux-gnu-gcc"
    output_of(compiler, "-static", f"-DMARK={MARK}", "main.c", "net.o", "-lm", "-o", "main", cwd=scratch)
    return simulate([scratch / "main", scratch / "inputs"], pipeline, scratch, **options)


def simulate_peer(path, inputs, core, python, scratch, **options):
    """Its aarch64 wheel, under a root folder that describes a machine with one such core."""
    root = scratch / "root"
    (cpus := root / "sys/devices/system/cpu").mkdir(parents=True)
    for name in ("kernel_max", "online", "possible", "present"):
        (cpus / name).write_text("0\n")
    fields = {"processor": 0, "Features": core.features, "CPU implementer": "0x41", "CPU architecture": 8}
    fields |= {"CPU variant": "0x1", "CPU part": hex(core.part), "CPU revision": 0}
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text("".join(f"{name}\t: {value}\n" for name, value in fields.items()) + "\n")
    for name in ("usr", "lib"):
        (root / name).symlink_to(python / "root" / name)
    np.savez(scratch / "inputs.npz", **inputs)
    modules = os.pathsep.join(map(str, (python / "packages", Path(__file__).parent)))
    environment = os.environ | {"PYTHONHOME": str(root / "usr"), "PYTHONPATH": modules}
    command = root / "usr/bin/python3", "-s", "-c", PEER_PROGRAM, path, scratch / "inputs.npz"
    return simulate(command, core.pipeline, scratch, root=root, environment=environment, **options)


def estimated(name, python, llvm, path, described):
    """Millions of cycles, for Ulna and for the peer."""
    inputs, core = compare.make_inputs(path, described), CORES[name]
    with tempfile.TemporaryDirectory() as scratch:
        own = simulate_ulna(path, inputs, name, core.pipeline, Path(scratch), llvm=llvm)
        peer = python and simulate_peer(path, inputs, core, python, Path(scratch), llvm=llvm)
    return own.cycles / 1e6, peer and peer.cycles / 1e6


def timed(path, described):
    """Milliseconds, for Ulna and for the peer."""
    loaders = {"Ulna": partial(engines.load_ulna, backends=["cpu"]), **engines.PEERS[path.suffix]}
    milliseconds, errors = compare.race_apart(path, described, 1, loaders, 3.0)
    if errors:
        raise click.ClickException(f"{path.name}: {errors}")
    return tuple(milliseconds[name] for name in loaders)


def print_table(core, unit, models, measure):
    click.echo(f"| Model, on {core} | Ulna, {unit} | Peer, {unit} | Speed-up |\n|---|--:|--:|--:|")
    ratios = []
    for path, described in models.items():
        own, peer = measure(path, described)
        ratios += [peer / own] if peer else []
        beside = f"{peer:.3f} | {peer / own:.2f}x" if peer else "- | -"
        click.echo(f"| `{path.name}` | {own:.3f} | {beside} |")
    click.echo(f"| Geometric mean | | | **{statistics.geometric_mean(ratios):.2f}x** |\n" if ratios else "")


FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("folder", type=FOLDER)
@click.option("--only", "patterns", metavar="GLOB", multiple=True, default=["*"], help="Which files. May be repeated.")
@click.option("--core", "cores", type=click.Choice(list(CORES)), multiple=True, help="Simulate it. May be repeated.")
@click.option("--python", type=FOLDER, help="Where .ci/arm64-python put the peers. Without it, only Ulna is simulated.")
@click.option("--llvm", default="19", show_default=True, help="The release of llvm-mca and llvm-mc.")
def main(folder, patterns, cores, python, llvm):
    if not (models := compare.find_models(folder, patterns)):
        raise click.ClickException(f"no .tflite or .onnx file in {folder} matches")
    for name in cores:
        print_table(f"a simulated {name}", "million cycles", models, partial(estimated, name, python, llvm))
    if not cores:
        print_table(report.hardware(), "ms", models, timed)


if __name__ == "__main__":
    main()
