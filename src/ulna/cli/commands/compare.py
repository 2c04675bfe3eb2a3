"""`ulna compare`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import ulna
from ulna.cli import explaining, options, terminal
from ulna.cli.images import image_options
from ulna.cli.inputs import InputFile
from ulna.cli.tables import show_table
from ulna.insight.comparison import Comparison, Difference

DIVERGED = 3
"""The exit status. Errors have 1, and mistakes of usage 2."""


@click.command("compare")
@options.model_argument
@explaining.inputs_argument
@click.option(
    "--against",
    metavar="OTHER",
    default="reference",
    help="Backends, or litert, litert-optimized or onnxruntime.  [default: reference]",
)
@click.option("--steps", metavar="N", type=click.IntRange(min=0), default=0, help="Allowed in integers.  [default: 0]")
@click.option(
    "--tolerance",
    metavar="SHARE",
    type=click.FloatRange(min=0),
    default=1e-4,
    help="Allowed in floats, as a share of a tensor's largest magnitude.  [default: 1e-4]",
)
@terminal.json_option
@image_options
@options.load_options
def command(
    model_path: Path,
    inputs: tuple[str, ...],
    against: str,
    steps: int,
    tolerance: float,
    as_json: bool,
    imaging: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Find the first layer where two engines or backends differ.

    Inputs are given as for `ulna run`. Those left out are seeded noise. The status is 3 if any layer diverges.
    """
    files = [InputFile.parse(argument) for argument in inputs]
    other = [name.strip() for name in against.split(",")] if "," in against else against
    with options.load(model_path, settings) as model:
        arrays = explaining.inputs_or_noise(files, model, imaging)
        with terminal.waiting(f"Comparing against {against}"):
            report = ulna.compare(model, arrays, other, steps=steps, tolerance=tolerance)
    if as_json:
        terminal.show_json(report.as_dict())
    else:
        _show(report)
    if report.first_divergence:
        raise click.exceptions.Exit(DIVERGED)


def _show(report: Comparison) -> None:
    _show_differences("tensor", report.layers)
    _show_differences("output", report.outputs)
    sides = f"{','.join(report.backends)} and {report.against}"
    if not (first := report.first_divergence):
        terminal.show(f"{sides} agree in all {len(report.layers)} tensors, and in the outputs.")
        return
    extent = first.problem or f"by up to {_error(first)}, in {first.differing} of {first.size} elements"
    if first in report.layers:
        terminal.show(f"{sides} first diverge at {first.operator} {first.layer}: {extent}.")
    else:
        terminal.show(f"{sides} agree layer by layer, but with layers fused {first.tensor} diverges: {extent}.")


def _show_differences(heading: str, differences: Sequence[Difference]) -> None:
    rows = [
        (
            x.tensor,
            x.operator,
            _error(x),
            f"{x.mean_error:.3g}",
            f"{x.differing}/{x.size}",
            x.problem or "diverges" * x.diverges,
        )
        for x in differences
    ]
    show_table({heading: "name", "operator": "<", "max error": ">", "mean": ">", "differing": ">", "": "<"}, rows)
    terminal.show("")


def _error(difference: Difference) -> str:
    error = difference.max_error
    return f"{error} step{'s' * (error != 1)}" if difference.unit == "steps" else f"{error:.2g}"
