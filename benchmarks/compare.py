"""Time a folder of models on Ulna and its peers, and print a Markdown table."""

import functools
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import click
import engines
import numpy as np
import report

import ulna
from ulna.cli.inputs import random_inputs

ROUNDS = 5
REST_SECONDS = 0.1


def find_models(folder, patterns):
    """Each model's path, with its inputs as the folder's manifest.json describes them, if it does."""
    manifest = folder / "manifest.json"
    described = (
        {entry["file"]: entry["inputs"] for entry in json.loads(manifest.read_text())} if manifest.exists() else {}
    )
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.suffix in engines.PEERS}
    return {path: described.get(path.name) for path in sorted(paths)}


def make_inputs(path, described):
    if described is None:
        return random_inputs(ulna.load(path, backends=["reference"]).inputs)
    random, inputs = np.random.default_rng(0), {}
    for entry in described:
        dtype, (low, high) = np.dtype(entry["dtype"]), entry["range"]
        draw = random.uniform if dtype.kind == "f" else functools.partial(random.integers, endpoint=True)
        inputs[entry["name"]] = np.asarray(draw(low, high, entry["shape"]), dtype)
    return inputs


def race(path, described, threads, loaders, seconds):
    """Median milliseconds for each engine that runs the model, and the error of each that does not.

    The engines take turns in short blocks, so that a machine whose speed drifts treats them alike.
    """
    inputs, runners, errors = make_inputs(path, described), {}, {}
    for name, load in loaders.items():
        try:
            (run := load(path, threads, inputs))(inputs)
            runners[name] = run
        except Exception as error:  # Each engine refuses a model with exceptions of its own.
            errors[name] = f"{type(error).__name__}: {error}"
    samples = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, run in runners.items():
            time.sleep(REST_SECONDS if threads > 1 else 0)  # The last engine's workers stop spinning.
            run(inputs)
            deadline = time.perf_counter() + seconds / ROUNDS
            while (start := time.perf_counter()) < deadline or not samples[name]:
                run(inputs)
                samples[name].append(time.perf_counter() - start)
    return {name: 1e3 * float(np.median(times)) for name, times in samples.items()}, errors


def race_apart(*arguments):
    """In a new process, so that no model inherits another's threads or heap, and a crash costs one row."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(race, *arguments).result()
        except (ulna.Error, BrokenProcessPool) as error:
            return {}, {"no engine was timed": str(error)}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", "patterns", metavar="GLOB", multiple=True, default=["*"], help="Which files. May be repeated.")
@click.option("--threads", "thread_counts", type=click.IntRange(1), multiple=True, default=[1], help="May be repeated.")
@click.option("--backends", "choices", metavar="A,B", multiple=True, default=["cpu,reference"], help="May be repeated.")
@click.option("--openvino", is_flag=True, help="Time OpenVINO too.")
@click.option("--delegate", is_flag=True, help="Time .tflite files through the delegate too, and check its results.")
@click.option("--seconds", default=1.0, show_default=True, help="For each engine on each model.")
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="Draw the speed-ups in this SVG file.")
def main(folder, patterns, thread_counts, choices, openvino, delegate, seconds, chart):
    if not (models := find_models(folder, patterns)):
        raise click.ClickException(f"no .tflite or .onnx file in {folder} matches")
    ours = {
        "Ulna" if len(choices) == 1 else f"Ulna ({choice})": functools.partial(
            engines.load_ulna, backends=choice.split(",")
        )
        for choice in choices
    }
    delegated = {"Ulna (delegate)": functools.partial(engines.load_delegate, backends=choices[0].split(","))}
    try:
        notes = [report.opencl_device()] if any("opencl" in choice.split(",") for choice in choices) else []
    except ulna.Error as error:
        raise click.ClickException(str(error)) from error
    rows = []
    for threads in thread_counts:
        for path, described in models.items():
            click.echo(f"{path.name}, {threads} thread(s)", err=True)
            peers = engines.PEERS[path.suffix] | ({"OpenVINO": engines.load_openvino} if openvino else {})
            own = ours | (delegated if delegate and path.suffix == ".tflite" else {})
            milliseconds, errors = race_apart(path, described, threads, own | peers, seconds)
            rows.append(report.Row(path.name, threads, milliseconds, tuple(own)))
            for name, error in errors.items():
                click.echo(f"  {name}: {error}", err=True)
    click.echo(report.markdown(rows, notes))
    if chart:
        chart.write_text(report.chart(rows))
    if any(name not in row.milliseconds for row in rows for name in ours):
        raise click.ClickException("Ulna did not run every model")


if __name__ == "__main__":
    main()
