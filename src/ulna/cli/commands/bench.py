"""`ulna bench`."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from ulna import Model, system
from ulna.cli import options, terminal
from ulna.cli.explaining import inputs_or_noise
from ulna.cli.images import image_options
from ulna.cli.inputs import InputFile
from ulna.cli.ranges import varying_noise
from ulna.records import Array

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
WARM_UP_SHARE = 0.1


@click.command("bench")
@options.model_argument
@click.argument("inputs", metavar="[[NAME=]INPUT]...", nargs=-1)
@click.option("--seconds", metavar="S", type=click.FloatRange(0, 86400), default=2.0, help="How long.  [default: 2]")
@click.option("--runs", metavar="N", type=click.IntRange(min=1), help="Time exactly this many runs instead.")
@click.option(
    "--sizes",
    metavar="NAME=4:80",
    multiple=True,
    help="Draw each run's size from a range: for an axis by name, or for an input as in x=1,3,64:512,64:512.",
)
@options.compiled_option
@terminal.json_option
@image_options
@options.load_options
def command(
    model_path: Path,
    inputs: tuple[str, ...],
    seconds: float,
    runs: int | None,
    sizes: tuple[str, ...],
    compiled: bool,
    as_json: bool,
    imaging: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Measure a model's latency, load time and peak memory.

    Inputs are given as for `ulna run`. Those left out are seeded noise.
    """
    input_files = [InputFile.parse(argument) for argument in inputs]
    start = time.perf_counter()
    with options.load(model_path, settings, compiled=compiled) as model:
        load_seconds = time.perf_counter() - start
        if sizes and inputs:
            raise click.UsageError("--sizes makes its own inputs, so it cannot be given files too")
        stream: Iterator[Mapping[str, Array]] = varying_noise(model.inputs, sizes)
        if not sizes:
            stream = itertools.repeat(inputs_or_noise(input_files, model, imaging))
        warm_up = _time(model, stream, 0 if runs else seconds * WARM_UP_SHARE, 1)
        samples = _time(model, stream, 0 if runs else seconds, runs or 1)

    latency = {name: 1e3 * float(np.percentile(samples, rank)) for name, rank in PERCENTILES.items()}
    report: dict[str, Any] = {
        "model": str(model_path),
        "threads": settings.get("threads") or system.usable_cores(),
        "layers": dict(Counter(entry.backend for entry in model.placement)),
        "load_ms": 1e3 * load_seconds,
        "first_run_ms": 1e3 * warm_up[0],
        "runs": len(samples),
        "latency_ms": latency | {"mean": 1e3 * float(np.mean(samples))},
        "peak_memory_bytes": system.peak_memory_bytes(),
    }
    if as_json:
        terminal.show_json(report)
        return
    lines = {
        "model": report["model"],
        "layers": ", ".join(f"{count} on {backend}" for backend, count in report["layers"].items()) or "none",
        "threads": report["threads"],
        "load": f"{report['load_ms']:.1f} ms",
        "first run": f"{report['first_run_ms']:.3f} ms",
        "latency": "  ".join(f"{name} {value:.3f}" for name, value in latency.items()) + f" ms, of {len(samples)} runs",
        "peak memory": f"{report['peak_memory_bytes'] / 2**20:.1f} MiB, for the whole process",
    }
    for heading, text in lines.items():
        terminal.show(f"{heading:12} {text}")


def _time(model: Model, stream: Iterator[Mapping[str, Array]], seconds: float, least_runs: int) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples) < least_runs:
        inputs, start = next(stream), time.perf_counter()
        model.run(inputs)
        samples.append(time.perf_counter() - start)
    return samples
