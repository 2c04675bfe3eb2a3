"""`ulna run`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ulna import InputError
from ulna.cli import files, options, results, terminal
from ulna.cli.hints import read_hints
from ulna.cli.images import Imaging, image_options
from ulna.cli.inputs import InputFile, read_inputs
from ulna.cli.labels import Labels

DEFAULT_TOP = 5


@click.command("run")
@options.model_argument
@click.argument("inputs", metavar="[NAME=]INPUT...", nargs=-1)
@click.option("--labels", "labels_path", metavar="FILE", type=Path, help="The names of the classes, one a line.")
@click.option(
    "--top", metavar="K", type=click.IntRange(min=1), help=f"Show the K best classes.  [default: {DEFAULT_TOP}]"
)
@click.option("--output", "-o", metavar="FILE.npz", type=Path, help="Save the outputs, in their stored types.")
@terminal.json_option
@image_options
@options.load_options
def command(
    model_path: Path,
    inputs: tuple[str, ...],
    labels_path: Path | None,
    top: int | None,
    output: Path | None,
    as_json: bool,
    imaging: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Run a model on images or arrays.

    An INPUT is an image, a .npy or .npz file, or numbers in a .txt or .csv file. Those without a NAME go to the
    model's inputs in order.
    """
    input_files = [InputFile.parse(argument) for argument in inputs]
    labels = Labels.read(labels_path) if labels_path else None
    if output:
        if output.suffix.lower() != ".npz":
            raise click.BadParameter("the outputs are saved as a .npz file, so name it so", param_hint="--output")
        output = files.checked_destination(output, [model_path, labels_path, *(file.path for file in input_files)])
    with options.load(model_path, settings) as model:
        hints = read_hints(model_path, model, settings.get("signature"))
        arrays = model.run(read_inputs(input_files, model.inputs, Imaging(**imaging), hints.normalizations))
    if output:
        files.save_arrays(output, arrays)

    summaries = []
    for name, spec in {spec.name: spec for spec in model.outputs}.items():
        summaries.append(summary := results.summarize(spec, arrays[name]))
        if name in hints.value_labels:
            summary["labels"] = list(map((labels or hints.value_labels[name]).name_of, arrays[name].ravel().tolist()))
        elif count := results.class_count(arrays[name].shape):
            chosen = labels or hints.score_labels.get(name)
            names = chosen.for_classes(count) if chosen else None
            if names or (top and not labels):
                summary["classes"] = results.best_classes(spec.dequantize(arrays[name]), top or DEFAULT_TOP, names)
    if (labels or top) and not any("classes" in summary or "labels" in summary for summary in summaries):
        wanted = f"the {len(labels)} labels in {labels_path}" if labels else "--top"
        shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in arrays.items())
        raise InputError(f"no output is a vector of scores for {wanted}; the outputs are {shapes}")

    if as_json:
        terminal.show_json({"outputs": summaries})
    else:
        for summary in summaries:
            for line in results.as_lines(summary):
                terminal.show(line)
