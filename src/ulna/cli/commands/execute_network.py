"""`ulna execute-network`."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np

import ulna
from ulna import Error, InputError, Model, TensorSpec
from ulna.cli import files, terminal
from ulna.cli.execute_network import text_files
from ulna.cli.execute_network.flags import FLAGS
from ulna.compat import reports
from ulna.compat.engine import Settings, present_backends, tuning_level
from ulna.compiler.sources import import_graph, read_source
from ulna.insight.peers import run_peer
from ulna.insight.watching import LayerOutput
from ulna.loading import origin_of
from ulna.records import Array

Arrays = Mapping[str, Array]


@click.command("execute-network", params=list(FLAGS))
def command(**given: Any) -> None:
    """Run a model as Arm NN's ExecuteNetwork does, with its flags and its text files.

    Lists are separated by commas. Flags that have no meaning in Ulna are accepted, with a note.
    """
    flags = SimpleNamespace(**given)
    tuning = tuning_level(flags.tuning_level), flags.tuning_path
    settings = Settings(present_backends(flags.compute), flags.number_of_threads or None, *tuning)
    sources = list(map(Path, (*flags.input_tensor_data, *flags.compare_output)))
    destinations = [
        files.checked_destination(Path(name), flags.model_path, sources) for name in flags.write_outputs_to_file
    ]
    shapes = _shapes(flags)
    with terminal.waiting(f"Compiling {flags.model_path.name}"):
        model = settings.load(flags.model_path, shapes)
    if flags.visualize_optimized_model:
        path = files.checked_destination(flags.model_path.with_suffix(".dot"), flags.model_path, sources)
        reports.write_dot(path, import_graph(*read_source(flags.model_path), shapes, None), settings)
        terminal.note(f"the graph is in {path}")

    inputs, outputs = _ordered(model.inputs, flags.input_name, "input"), _ordered(model.outputs, flags.output_name)
    _require_all(inputs, model)
    feeds = text_files.read_feeds(inputs, list(map(Path, flags.input_tensor_data)))
    iterations = flags.iterations or len(feeds)
    if len(destinations) not in (0, len(outputs), len(outputs) * iterations):
        raise InputError(f"give -w a file for each of the {len(outputs)} output(s), or for each in each iteration")
    if len(flags.compare_output) not in (0, len(outputs)):
        raise InputError(f"give -C a file for each of the {len(outputs)} output(s)")
    expected = [text_files.read_tensor(Path(name), spec) for name, spec in zip(flags.compare_output, outputs)]  # noqa: B905

    schedule = list(itertools.islice(itertools.cycle(feeds), iterations))
    timings, targets = reports.Timings(model), itertools.cycle(destinations)
    for results in _runs(model, schedule, timings, flags):
        for spec in outputs:
            if not flags.do_not_print_output:
                terminal.show(f"{spec.name}: {text_files.values(results[spec.name])}")
            if destinations:
                text_files.write_tensor(next(targets), spec, results[spec.name])
    for microseconds in timings.microseconds:
        terminal.show(f"Inference time: {microseconds / 1e3:.2f} ms")
    if flags.event_based_profiling:
        click.echo(timings.as_json())
    if flags.output_network_details:
        for entry in model.placement:
            terminal.show(f"{entry.operator} {entry.layer!r} on {entry.backend}")

    if expected:
        _compare(outputs, results, dict(zip((spec.name for spec in outputs), expected, strict=True)), "the files")
    if names := flags.compare_output_with_backend:
        other = replace(settings, backends=present_backends(names)).load(flags.model_path, shapes)
        _compare(outputs, results, _last(other, schedule), ",".join(names))
    if flags.compare_with_tflite:
        model.reset()  # LiteRT starts from fresh state.
        theirs = run_peer("litert", origin_of(model), schedule[-1], [], [spec.name for spec in outputs])
        _compare(outputs, model.run(schedule[-1]), theirs, "TFLite")
    if flags.threshold_time and (slowest := max(timings.microseconds) / 1e3) > flags.threshold_time:
        raise Error(f"an inference took {slowest:.2f} ms, which is over the threshold of {flags.threshold_time:g} ms")


def _shapes(flags: SimpleNamespace) -> dict[str, Sequence[int]]:
    if not flags.input_tensor_shape:
        return {}
    names = flags.input_name or [v.name for v in import_graph(*read_source(flags.model_path), {}, None).inputs]
    if len(names) != len(flags.input_tensor_shape):
        raise InputError(f"give -s a shape for each of the inputs {list(names)}, with colons between them")
    return dict(zip(names, flags.input_tensor_shape, strict=True))


def _ordered(specs: Sequence[TensorSpec], names: Sequence[str], side: str = "output") -> list[TensorSpec]:
    by_name = {spec.name: spec for spec in specs}
    if unknown := [name for name in names if name not in by_name]:
        raise InputError(f"there is no {side} {unknown[0]!r}; the {side}s are {list(by_name)}")
    return [by_name[name] for name in names] or list(specs)


def _require_all(inputs: Sequence[TensorSpec], model: Model) -> None:
    if sorted(spec.name for spec in inputs) != sorted(names := [spec.name for spec in model.inputs]):
        raise InputError(f"give -i each of the inputs {names} once")
    if unsized := [str(spec) for spec in inputs if not all(isinstance(extent, int) for extent in spec.shape)]:
        raise InputError(f"give -s the shapes of the inputs, since these are open: {', '.join(unsized)}")


def _runs(model: Model, schedule: Sequence[Arrays], timings: reports.Timings, flags: Any) -> Iterator[Arrays]:
    line = reports.debug_lines()
    watchers: list[Callable[[LayerOutput], object]] = []
    watchers += [lambda output: click.echo(line(output))] if flags.print_intermediate_layers else []
    watchers += [_layer_writer(line)] if flags.print_intermediate_layers_to_file else []
    run = ulna.watch(model, lambda output: [watcher(output) for watcher in watchers]).run if watchers else model.run
    with ThreadPoolExecutor(flags.thread_pool_size) if flags.thread_pool_size else nullcontext() as pool:
        yield from (pool.map if pool else map)(lambda feed: timings.timed(run, feed), schedule)


def _layer_writer(line: Callable[[LayerOutput], str]) -> Callable[[LayerOutput], object]:
    """Arm NN's folder has a fixed name, which another user of the machine could have taken."""
    folder, numbers = Path(tempfile.mkdtemp(prefix="ArmNNIntermediateLayerOutputs")), dict[str, int]()
    terminal.note(f"the layers' outputs are in {folder}")

    def write(output: LayerOutput) -> None:
        number = numbers.setdefault(output.name, len(numbers))
        stem = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in output.name[-100:])
        (folder / f"{number}_{stem}.numpy").write_text(line(output))

    return write


def _last(model: Model, schedule: Sequence[Arrays]) -> Arrays:
    """Every iteration runs, in case the model has state."""
    for feed in schedule:
        results = model.run(feed)
    return results


def _compare(outputs: Sequence[TensorSpec], ours: Arrays, theirs: Arrays, title: str) -> None:
    """ExecuteNetwork's measure is taken over raw bytes, so of floats it tells little more than whether they differ."""
    for spec in outputs:
        own, other = (np.frombuffer(side[spec.name].tobytes(), np.uint8).astype(float) for side in (ours, theirs))
        if own.size != other.size:
            raise InputError(f"the output {spec.name!r} has {own.size} bytes, but {other.size} in {title}")
        error = math.sqrt(np.square(own - other).sum() / max(own.size, 1))
        terminal.show(f"Byte level root mean square error of {spec.name} against {title}: {error:g}")
