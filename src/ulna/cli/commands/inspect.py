"""`ulna inspect`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import click

import ulna
from ulna.cli import explaining, options, terminal
from ulna.cli.tables import show_table
from ulna.insight.inspection import LATE, RUNS, UNSUPPORTED, Inspection, LayerFacts
from ulna.text import as_bytes, as_count


@click.command("inspect")
@options.model_argument
@click.option("--layers", is_flag=True, help="List every layer, with the tensors that it writes.")
@click.option("--dot", metavar="FILE", type=Path, help="Draw the graph as it is imported, for Graphviz.")
@click.option("--optimized-dot", metavar="FILE", type=Path, help="Draw it after optimization, with the backends.")
@terminal.json_option
@options.load_options
def command(
    model_path: Path,
    layers: bool,
    dot: Path | None,
    optimized_dot: Path | None,
    as_json: bool,
    settings: dict[str, Any],
) -> None:
    """Describe a model, and say whether it will run.

    The status is 0 also if it will not.
    """
    dot, optimized_dot = explaining.checked_destinations([dot, optimized_dot], model_path)
    with terminal.waiting(f"Inspecting {model_path.name}"):
        report = ulna.inspect(model_path, **settings)
    for path, optimized in ((dot, False), (optimized_dot, True)):
        if path:
            explaining.save_text(path, report.dot(optimized=optimized))
    if as_json:
        terminal.show_json(report.as_dict())
        return
    _show_ends(report)
    terminal.show("")
    if layers:
        _show_layers(report)
    else:
        _show_operators(report)
    terminal.show("")
    _show_verdict(report)


def _show_ends(report: Inspection) -> None:
    rows = [
        (role, spec.name, spec.dtype, f"[{', '.join(map(str, spec.shape))}]", _quantization(spec.quantization))
        for role, specs in (("input", report.inputs), ("output", report.outputs))
        for spec in specs
    ]
    show_table({"": "<", "name": "<", "type": "<", "shape": "<", "quantization": "<"}, rows)


def _quantization(quantization: ulna.Quantization | None) -> str:
    if quantization and quantization.axis is not None:
        return f"{len(quantization.scales)} scales on axis {quantization.axis}"
    return f"scale {quantization.scale:.9g}, zero point {quantization.zero_point}" if quantization else ""


def _show_operators(report: Inspection) -> None:
    rows = []
    for operator, count in report.operators.items():
        own = [layer for layer in report.layers if layer.operator == operator]
        work = [layer.multiply_adds for layer in own]
        total = sum(number for number in work if isinstance(number, int))
        places = ", ".join(f"{number} {place}" for place, number in Counter(map(_place, own)).items())
        varies = any(isinstance(number, str) for number in work)
        rows.append(
            (operator, count, _count(sum(x.parameters for x in own)), "varies" if varies else _count(total), places)
        )
    show_table({"operator": "<", "layers": ">", "parameters": ">", "multiply-adds": ">", "runs on": "<"}, rows)


def _show_layers(report: Inspection) -> None:
    rows = [
        (x.name, x.operator, _count(x.parameters), _count(x.multiply_adds), _place(x), _tensors(x))
        for x in report.layers
    ]
    headings = {"layer": "name", "operator": "<", "parameters": ">", "multiply-adds": ">", "runs on": "<"}
    show_table(headings | {"writes": "<"}, rows)


def _tensors(layer: LayerFacts) -> str:
    """A tensor's name is left out if it is the layer's."""
    pairs = layer.tensors.items()
    return ", ".join(f"{name * (name != layer.name)} {type or ''}".strip() for name, type in pairs)


def _place(layer: LayerFacts) -> str:
    return "+".join(layer.backends) if layer.status == RUNS else layer.status


def _count(number: int | str) -> str:
    return "varies" if isinstance(number, str) else as_count(number) if number else ""


def _show_verdict(report: Inspection) -> None:
    totals = [f"{len(report.layers)} layers", f"{as_count(report.parameters)} parameters"]
    if isinstance(report.multiply_adds, int):
        totals.append(f"{as_count(report.multiply_adds)} multiply-adds")
    if report.arena_bytes is not None and "cpu" in report.backends:
        totals.append(f"an arena of {as_bytes(report.arena_bytes)}")
    terminal.show(", ".join(totals) + ".")
    if any(isinstance(extent, str) for spec in report.inputs for extent in spec.shape):
        terminal.show("Multiply-adds and the arena depend on the inputs' sizes: give those with --shape.")
    late = sum(layer.status == LATE for layer in report.layers)
    for backend in report.backends:
        declined = [layer for layer in report.layers if backend in layer.declined]
        verdict = f"declines {len(declined)} layer(s):" if declined else f"takes every {'known ' * bool(late)}layer."
        terminal.show(f"{backend} {verdict}")
        for layer in declined:
            terminal.show(f"  {layer.operator} {layer.name}: {layer.declined[backend]}")
    if late:
        terminal.show(f"{late} layer(s) are compiled during a run, which is slow, and are not counted here:")
        for cause in dict.fromkeys(layer.cause for layer in report.layers if layer.cause):
            terminal.show(f"  {cause}")
    if unsupported := sum(layer.status == UNSUPPORTED for layer in report.layers):
        terminal.show(f"The model cannot run: {unsupported} layer(s) have no backend.")
