"""`ulna run`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ulna
from ulna import InputError
from ulna.cli import files, findings, folders, options, results, terminal
from ulna.cli.hints import Hints, read_hints
from ulna.cli.images import Imaging, image_options, read_photo
from ulna.cli.inputs import InputFile, read_inputs
from ulna.cli.labels import Labels
from ulna.records import Array
from ulna.vision import Decoder, Detection

if TYPE_CHECKING:
    from ulna.insight.watching import LayerOutput

DEFAULT_TOP = 5


@click.command("run")
@options.model_argument
@click.argument("inputs", metavar="[NAME=]INPUT...", nargs=-1)
@click.option("--labels", "labels_path", metavar="FILE", type=Path, help="The names of the classes, one a line.")
@click.option(
    "--top",
    metavar="K",
    type=click.IntRange(min=1),
    help=f"Show the K best classes or detections.  [default: {DEFAULT_TOP}]",
)
@click.option(
    "--output",
    "-o",
    metavar="PATH",
    type=Path,
    help="Save the outputs in their stored types: a .npz file, or a folder.",
)
@click.option("--draw", metavar="PATH", type=Path, help="Save the photo with its boxes or masks: a file, or a folder.")
@click.option("--extra-output", metavar="NAME", multiple=True, help="A tensor inside the model. May be repeated.")
@click.option("--watch", is_flag=True, help="Show the range of what each layer gives, and save that too.")
@options.compiled_option
@terminal.json_option
@findings.decoding_options
@image_options
@options.load_options
def command(
    model_path: Path,
    inputs: tuple[str, ...],
    labels_path: Path | None,
    top: int | None,
    output: Path | None,
    draw: Path | None,
    extra_output: tuple[str, ...],
    watch: bool,
    compiled: bool,
    as_json: bool,
    decoding: dict[str, Any],
    imaging: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Run a model on images or arrays.

    An INPUT is an image, a .npy or .npz file, or numbers in a .txt or .csv file. Those without a NAME go to the
    model's inputs in order. One INPUT may be a folder: the model then runs once for each file in it.
    """
    input_files = [InputFile.parse(argument) for argument in inputs]
    labels = Labels.read(labels_path) if labels_path else None
    read = [labels_path, *(file.path for file in input_files)]
    folder = next((file for file in input_files if file.path.is_dir()), None)
    if any(file is not folder and file.path.is_dir() for file in input_files):
        raise click.UsageError("only one input can be a folder; put the inputs of each run in one .npz file")
    if folder:
        paths = folders.files_in(folder.path)
        outputs = folders.result_paths(folder.path, paths, output, model_path, read, ".npz") if output else {}
        drawings = folders.result_paths(folder.path, paths, draw, model_path, read, ".jpg") if draw else {}
    else:
        if output and output.suffix.lower() != ".npz":
            raise click.BadParameter("the outputs are saved as a .npz file, so name it so", param_hint="--output")
        format = findings.picture_format(draw) if draw else ""
        output, draw = (path and files.checked_destination(path, model_path, read) for path in (output, draw))

    with options.load(model_path, settings | {"extra_outputs": extra_output}, compiled=compiled) as model:
        hints, reader = read_hints(model), Imaging(**imaging)
        decoder = findings.decoder_for(model, hints, decoding, reader, labels, draws=bool(draw))
        runner = _Runner(model, hints, reader, decoder, labels, labels_path, top, watch)
        if folder:
            _run_folder(runner, input_files, folder, paths, outputs, drawings, as_json)
            return
        result = runner.run(input_files)
    if draw:
        result.draw(draw, format)
    if output:
        files.save_arrays(output, result.arrays)
    report = runner.describe(result)
    if as_json:
        terminal.show_json(report)
    else:
        for line in _lines(report):
            terminal.show(line)


@dataclass(frozen=True)
class _Result:
    arrays: Mapping[str, Array]
    detections: Sequence[Detection] | None = None
    photo: Array | None = None

    def draw(self, path: Path, format: str) -> None:
        if self.photo is None or self.detections is None:
            raise InputError("--draw needs a photo to draw on, but no input is an image file")
        findings.save_drawing(path, format, self.photo, self.detections)


class _Runner:
    """Each run starts from fresh state, so a file's result does not depend on the files before it."""

    def __init__(
        self,
        model: ulna.Model,
        hints: Hints,
        imaging: Imaging,
        decoder: Decoder | None,
        labels: Labels | None,
        labels_path: Path | None,
        top: int | None,
        watch: bool,
    ) -> None:
        self.hints, self.labels, self.labels_path, self.top = hints, labels, labels_path, top
        self.imaging, self.decoder = imaging, decoder
        self.images = {
            name: replace(stated, fit=decoder.fit) if decoder else stated for name, stated in hints.images.items()
        }
        self.layers: list[LayerOutput] = []
        self.model = ulna.watch(model, self.layers.append) if watch else model

    def run(self, input_files: Sequence[InputFile]) -> _Result:
        self.layers.clear()
        self.model.reset()
        inputs = read_inputs(input_files, self.model.inputs, self.imaging, self.images)
        outputs = self.model.run(inputs)
        arrays = {layer.name: layer.data for layer in self.layers} | outputs
        if not self.decoder:
            return _Result(arrays)
        photo = next((read_photo(file.path) for file in input_files if file.is_image), None)
        shape = findings.array_picture_shape(self.model.inputs, inputs, self.hints) if photo is None else photo.shape
        return _Result(arrays, self.decoder(outputs, shape)[: self.top] if shape else None, photo)

    def describe(self, result: _Result) -> dict[str, Any]:
        """Of the last run."""
        specs, arrays = {spec.name: spec for spec in self.model.outputs}, result.arrays
        summaries = [self._summary(spec, arrays[name]) for name, spec in specs.items()]
        is_named = self.decoder or any("classes" in summary or "labels" in summary for summary in summaries)
        if (self.labels or self.top) and not is_named:
            wanted = f"the {len(self.labels)} labels in {self.labels_path}" if self.labels else "--top"
            shapes = ", ".join(f"{name!r} {list(arrays[name].shape)}" for name in specs)
            advice = (
                ". For a detector or a segmenter, give --head" if any(arrays[name].ndim > 2 for name in specs) else ""
            )
            raise InputError(f"no output is a vector of scores for {wanted}; the outputs are {shapes}{advice}")
        layers = [
            {"name": layer.name, "layer": layer.layer, "operator": layer.operator, "dtype": layer.data.dtype.name}
            | {"shape": list(layer.shape), "min": layer.min, "max": layer.max}
            for layer in self.layers
        ]
        found = {} if result.detections is None else {"detections": findings.describe(result.detections)}
        return {"outputs": summaries} | ({"layers": layers} if layers else {}) | found

    def _summary(self, spec: ulna.TensorSpec, array: Array) -> dict[str, Any]:
        summary, labels = results.summarize(spec, array), self.labels
        if stated := self.hints.value_labels.get(spec.name):
            summary["labels"] = list(map((labels or stated).name_of, array.ravel().tolist()))
        elif not self.decoder and (count := results.class_count(array.shape)):
            chosen = labels or self.hints.score_labels.get(spec.name)
            names = chosen.for_classes(count) if chosen else None
            if names or (self.top and not labels):
                summary["classes"] = results.best_classes(spec.dequantize(array), self.top or DEFAULT_TOP, names)
        return summary


def _run_folder(
    runner: _Runner,
    input_files: Sequence[InputFile],
    folder: InputFile,
    paths: Sequence[Path],
    outputs: Mapping[Path, Path],
    drawings: Mapping[Path, Path],
    as_json: bool,
) -> None:
    """A bad file is reported. Trouble with the labels or with saving would recur, so that ends the command."""
    reports: list[dict[str, Any]] = []
    failed = 0
    for path in terminal.progress(paths):
        try:
            result = runner.run([replace(file, path=path) if file is folder else file for file in input_files])
        except (ulna.Error, OSError, MemoryError) as error:
            report: dict[str, Any] = {"error": terminal.skipped(path, error)}
            failed += 1
        else:
            report = runner.describe(result)
            if path in outputs:
                files.save_arrays(_prepared(outputs[path]), result.arrays)
            if path in drawings and result.photo is not None:
                result.draw(_prepared(drawings[path]), "JPEG")
        if as_json:
            reports.append({"path": str(path)} | report)
        elif "error" not in report:
            terminal.clear_line()
            for line in [str(path), *(f"  {line}" for line in _lines(report))]:
                terminal.show(line)
    if as_json:
        terminal.show_json({"files": reports, "failed": failed})
    if failed:
        raise InputError(f"{failed} of the {len(paths)} files in {folder.path} could not be run")


def _prepared(destination: Path) -> Path:
    destination.parent.mkdir(parents=True, exist_ok=True)
    return files.checked_destination(destination, None)


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    for layer in report.get("layers", ()):
        type = f"{layer['dtype']}{layer['shape']}"
        yield f"{layer['operator']:20} {type:26} min {layer['min']:<11.6g} max {layer['max']:<11.6g} {layer['name']}"
    for summary in report["outputs"]:
        yield from results.as_lines(summary)
    if "detections" in report:
        yield from findings.as_lines(report["detections"])
