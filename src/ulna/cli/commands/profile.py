"""`ulna profile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import ulna
from ulna.cli import explaining, options, terminal
from ulna.cli.images import image_options
from ulna.cli.inputs import InputFile
from ulna.cli.tables import show_table
from ulna.insight.profiling import LayerTime, Profile
from ulna.text import as_count, as_duration, rounded

FUSED_SHOWN = 3


@click.command("profile")
@options.model_argument
@explaining.inputs_argument
@click.option(
    "--runs", metavar="N", type=click.IntRange(min=1), default=20, help="Take medians of so many.  [default: 20]"
)
@click.option("--top", metavar="K", type=click.IntRange(min=1), help="List only the K slowest layers, slowest first.")
@click.option("--html", metavar="FILE", type=Path, help="Write a report with charts and a sortable table.")
@click.option("--trace", metavar="FILE", type=Path, help="Write a Chrome trace of one run, for Perfetto.")
@terminal.json_option
@image_options
@options.load_options
def command(
    model_path: Path,
    inputs: tuple[str, ...],
    runs: int,
    top: int | None,
    html: Path | None,
    trace: Path | None,
    as_json: bool,
    imaging: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Measure the time that each layer takes.

    Inputs are given as for `ulna run`. Those left out are seeded noise.
    """
    files = [InputFile.parse(argument) for argument in inputs]
    html, trace = explaining.checked_destinations([html, trace], model_path, [file.path for file in files])
    with options.load(model_path, settings) as model:
        arrays = explaining.inputs_or_noise(files, model, imaging)
        report = ulna.profile(model, arrays, runs=runs)
    if html:
        explaining.save_text(html, report.html())
    if trace:
        explaining.save_text(trace, report.chrome_trace())
    if as_json:
        terminal.show_json(report.as_dict())
    else:
        _show(report, top)


def _show(report: Profile, top: int | None) -> None:
    layers = sorted(report.layers, key=lambda layer: -layer.time_ms)[:top] if top else report.layers
    columns = {"layer": "name", "operator": "<", "µs": ">", "share": ">", "GOP/s": ">", "of peak": ">"}
    show_table(columns | {"backend": "<", "kernel": "<", "fused": "<"}, [_row(layer, report) for layer in layers])
    terminal.show("")
    terminal.show(
        f"{as_duration(report.time_ms)} in layers, for {as_count(report.multiply_adds)} multiply-adds. "
        f"A whole run takes {as_duration(report.latency_ms)} on {report.threads} thread(s)."
    )
    if peaks := [f"{rounded(peak)} GOP/s in {dtype}" for dtype, peak in report.peak_gops.items()]:
        terminal.show(f"One core's measured peak is {' and '.join(peaks)}.")


def _row(layer: LayerTime, report: Profile) -> list[str]:
    operators = layer.fused_operators
    return [
        layer.name,
        layer.operator,
        f"{1e3 * layer.time_ms:.1f}",
        f"{layer.time_ms / (report.time_ms or 1):.1%}",
        f"{layer.gops:.1f}" if layer.gops else "",
        f"{layer.of_peak:.0%}" if layer.of_peak else "",
        layer.backend,
        ", ".join(layer.kernels),
        ", ".join(operators[:FUSED_SHOWN] + ["..."] * (len(operators) > FUSED_SHOWN)),
    ]
