"""`ulna quantize`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

import ulna
from ulna import InputError, TensorSpec, formats, text
from ulna.cli import files, folders, options, terminal
from ulna.cli.framing import frame_option, taking_frames
from ulna.cli.hints import stated_of
from ulna.cli.images import Imaging, image_options
from ulna.cli.inputs import InputFile, read_inputs
from ulna.cli.tables import show_table
from ulna.compiler.sources import described_graph
from ulna.graph.fitting import Colours
from ulna.graph.metadata import Normalization
from ulna.options import checked_shapes
from ulna.quantization import DEFAULT_BUDGET, WEIGHT_BITS
from ulna.quantization.report import Report
from ulna.quantization.samples import SampleError
from ulna.records import Array
from ulna.runtime.specs import describe

_TIMED_RUNS, _TIMING_SECONDS = 50, 2.0


@click.command("quantize")
@options.model_argument
@click.argument("paths", metavar="[SAMPLES] OUT.ulna", nargs=-1, required=True, type=Path)
@click.option(
    "--budget",
    metavar="ERROR",
    type=click.FloatRange(0, min_open=True),
    default=DEFAULT_BUDGET,
    show_default=True,
    help="The most error in any output, as a share of its norm.",
)
@click.option("--weights", type=click.Choice(list(WEIGHT_BITS)), help="Quantize only those. It needs no samples.")
@click.option(
    "--block-size", metavar="N", default=32, show_default=True, help="With --weights, how many share a scale."
)
@frame_option
@terminal.json_option
@image_options
@options.import_options
def command(
    model_path: Path,
    paths: tuple[Path, ...],
    budget: float,
    weights: Any,
    block_size: int,
    frame: Colours | None,
    as_json: bool,
    imaging: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Quantize a float model to int8.

    SAMPLES is a folder of images or arrays, one file for each run, which are read as `ulna run` reads them. Layers
    that would cost too much accuracy stay in float. If the budget cannot be met, nothing is written.
    """
    *sample_folders, destination = paths
    if destination.suffix.lower() != ".ulna":
        raise click.BadParameter("Ulna writes only its own format, so end the name in .ulna", param_hint="OUT.ulna")
    if len(sample_folders) > 1 or not all(folder.is_dir() for folder in sample_folders):
        raise click.BadParameter("it must be one folder, with a file for each sample", param_hint="SAMPLES")
    if not (sample_folders or weights):
        raise click.UsageError("give a folder of samples, or --weights int8 or int4 to quantize without any")
    sample_paths = folders.files_in(sample_folders[0]) if sample_folders else []
    destination = files.checked_destination(destination, model_path, sample_paths)
    reader = Imaging(**imaging)

    with terminal.waiting(f"Reading {model_path.name}"):
        source = described_graph(model_path, checked_shapes(settings.get("shapes", {})), settings.get("signature"))
    if frame:  # Whatever is wrong with the options shows before the long work.
        taking_frames(source, frame, reader)
    samples = _Samples(sample_paths, source, reader)
    reports: list[Report] = []
    try:
        quantized = ulna.quantize(
            source,
            samples if sample_paths else None,
            budget=budget,
            weights=weights,
            block_size=block_size,
            report=reports.append,
            progress=terminal.progress,
        )
    except SampleError as error:
        raise InputError(f"{samples.paths[error.position]}: {error.problem}") from error
    summary = asdict(reports[0]) | {"outliers": [str(samples.paths[position]) for position in reports[0].outliers]}
    with terminal.waiting("Timing"):
        summary["milliseconds"] = _times({"float": source, "quantized": quantized}, samples.first)
    ulna.save(taking_frames(quantized, frame, reader) if frame else _with_scaling(quantized, reader), destination)
    before = sum(path.stat().st_size for path in formats.files_of(model_path) if path.is_file())
    summary["bytes"] = {"float": before, "quantized": destination.stat().st_size}
    if as_json:
        terminal.show_json(summary)
    else:
        _show(summary)


class _Samples:
    """A file that cannot be read is reported and left out, as a folder's stray notes and thumbnails should be."""

    def __init__(self, paths: Sequence[Path], graph: ulna.Graph, imaging: Imaging) -> None:
        self._all, self._imaging = paths, imaging
        self._specs: list[TensorSpec] = [describe(value.name, value.type) for value in graph.inputs]
        self._stated = stated_of(self._specs, graph.metadata)
        self.paths: list[Path] = []
        """Of the samples that were given."""
        self.first: dict[str, Array] | None = None

    def __iter__(self) -> Iterator[dict[str, Array]]:
        for path in terminal.progress(self._all, "Reading samples"):
            try:
                arrays = read_inputs([InputFile(path)], self._specs, self._imaging, self._stated)
            except (InputError, OSError) as error:
                terminal.skipped(path, error)
                continue
            self.paths.append(path)
            yield arrays
            self.first = self.first or arrays


def _with_scaling(graph: ulna.Graph, imaging: Imaging) -> ulna.Graph:
    """The file remembers how its samples were scaled, so that `ulna run` need not be told again."""
    if not imaging.normalization or imaging.bgr or len(graph.inputs) != 1:
        return graph
    return replace(graph, metadata=replace(graph.metadata, normalizations=(Normalization(*imaging.normalization),)))


def _times(graphs: Mapping[str, ulna.Graph], inputs: Mapping[str, Array] | None) -> dict[str, float] | None:
    """The median milliseconds of each. They take turns, so that they meet the same disturbances."""
    if inputs is None:
        return None
    models, times = {name: ulna.load(graph) for name, graph in graphs.items()}, {name: list[float]() for name in graphs}
    deadline = time.perf_counter() + _TIMING_SECONDS
    for turn in range(_TIMED_RUNS):
        for name, model in models.items():
            start = time.perf_counter()
            model.run(inputs)
            times[name].append(1000 * (time.perf_counter() - start))
        if turn >= 2 and time.perf_counter() > deadline:
            break
    return {name: statistics.median(runs) for name, runs in times.items()}


def _show(summary: Mapping[str, Any]) -> None:
    floats, sizes = summary["float_layers"], summary["bytes"]
    terminal.show(f"Layers:   {summary['quantized_layers']} quantized, {len(floats)} left in float")
    terminal.show(f"Size:     {text.as_bytes(sizes['quantized'])}, from {text.as_bytes(sizes['float'])}")
    if times := summary["milliseconds"]:
        terminal.show(f"Speed:    {text.as_duration(times['quantized'])} here, from {text.as_duration(times['float'])}")
    if accuracy := summary["accuracy"]:
        terminal.show(f"Samples:  {summary['calibration_samples']} to calibrate, {accuracy['samples']} to measure")
        for name, error in accuracy["errors"].items():
            terminal.show(f"Error:    {error:.3g} in {name}")
        if accuracy["top_1_agreement"] is not None:
            terminal.show(f"Top-1:    {accuracy['top_1_agreement']:.0%} agree with the float model")
    else:
        terminal.show("Error:    not measured, since there are no samples")
    for path in summary["outliers"]:
        terminal.show(f"Outlier:  {path} is left out, for values far beyond the other samples'")
    if floats:
        terminal.show("")
        show_table({"Left in float": "name", "Why": "<"}, ([each["layer"], each["reason"]] for each in floats))
