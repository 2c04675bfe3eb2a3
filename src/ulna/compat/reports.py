"""Arm NN's reports in its own forms: the profiler's JSON, the dot graph, and a layer's output as a JSON line."""

from __future__ import annotations

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ulna.compat.engine import ARMNN_NAMES, Settings
from ulna.compiler.partition import sources
from ulna.compiler.pipelines import Compiler
from ulna.errors import Error
from ulna.graph import Graph, Value
from ulna.insight.layers import Imported, label
from ulna.insight.profiling import elapsed_shares
from ulna.insight.recording import Recording, recorded_twin
from ulna.insight.watching import LayerOutput
from ulna.loading import origin_of
from ulna.records import Array
from ulna.runtime import Model
from ulna.text import printable

_WORKLOAD_PREFIXES = {"reference": "Ref", "cpu": "Neon", "opencl": "Cl"}
"""Programs tell a workload's backend by these."""


class Workload(NamedTuple):
    name: str
    backend: str
    microseconds: list[float]


class Timings:
    """The times of a model's runs.

    Timers around each layer would slow those runs down. So layers are timed when a report is asked for,
    on a twin of the model, with the last inputs, and as often as the model has run.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.microseconds: list[float] = []
        self._inputs: dict[str, Array] = {}
        self._recordings: list[Recording] = []

    def timed(self, run: Callable[[Mapping[str, Array]], dict[str, Array]], inputs: Mapping[str, Array]) -> Any:
        start = time.perf_counter_ns()
        outputs = run(inputs)
        self.microseconds.append((time.perf_counter_ns() - start) / 1e3)
        self._inputs = {name: array.copy() for name, array in inputs.items()}
        return outputs

    def workloads(self) -> list[Workload]:
        """A workload is one layer, with those that are fused into it."""
        self._record()
        times: dict[tuple[Any, ...], list[float]] = defaultdict(lambda: [0.0] * len(self._recordings))
        for run, recording in enumerate(self._recordings):
            for event, nanoseconds in zip(recording.events, elapsed_shares(recording.events), strict=True):
                times[event.sources, event.backend][run] += nanoseconds / 1e3
        workloads = []
        for number, ((layers, backend), microseconds) in enumerate(times.items(), start=3):
            kinds = "".join(part[:1].upper() + part[1:] for layer in layers for part in _words(layer.operator))
            kind = f"{_WORKLOAD_PREFIXES[backend]}{kinds or 'Copy'}Workload_Execute_#{number}"
            name = f"{label(layers[0])}_{kind}" if layers and layers[0].name else kind
            workloads.append(Workload(name, ARMNN_NAMES[backend], microseconds))
        return workloads

    def _record(self) -> None:
        if not (missing := len(self.microseconds) - len(self._recordings)):
            return
        origin, recordings = origin_of(self._model), [Recording()]
        with recorded_twin(Imported.again(origin).graph, origin, recordings) as twin:
            for _ in range(missing):
                recordings.append(Recording())
                twin.run(self._inputs)
        self._recordings += recordings[1:]

    def as_json(self) -> str:
        def event(number: int, microseconds: list[float]) -> dict[str, Any]:
            measurement = {"type": "Measurement", "raw": microseconds, "unit": "us"}
            return {"type": "Event", f"Wall clock time_#{number}": measurement}

        if not self.microseconds:
            return json.dumps({"ArmNN": {}})
        workloads = {each.name: event(number, each.microseconds) for number, each in enumerate(self.workloads(), 3)}
        inference = event(1, self.microseconds) | {"Execute_#2": event(2, self.microseconds) | workloads}
        return json.dumps({"ArmNN": {"inference_measurements_#1": inference}}, indent="\t")


def _words(operator: str) -> list[str]:
    return operator.lower().split("_") if operator.isupper() else [operator]


def debug_lines() -> Callable[[LayerOutput], str]:
    """A function from what `ulna.watch` shows to its line. Values are as stored, as Arm NN prints them."""
    guids: dict[str, int] = {}
    slots: dict[str, dict[str, int]] = defaultdict(dict)

    def line(output: LayerOutput) -> str:
        guid, own = guids.setdefault(output.layer, len(guids)), slots[output.layer]
        heading = {"layerGuid": guid, "layerName": output.layer, "outputSlot": own.setdefault(output.name, len(own))}
        data = output.data if output.data.dtype.kind in "iu" else output.real.astype(float)
        extremes = {"min": data.min().item(), "max": data.max().item()} if data.size else {}
        return json.dumps({**heading, "shape": data.shape, **extremes, "data": data.tolist()})

    return line


def write_dot(path: Any, graph: Graph, settings: Settings) -> None:
    """The graph after the passes. A layer that no backend takes is drawn with none."""
    compiler = Compiler(graph, settings.create_backends())
    header = ["digraph Optimized {", 'node [shape="record"];', 'edge [fontsize=8 fontcolor="blue"];']
    text = "\n    ".join([*header, *_statements(compiler.graph, compiler)]) + "\n}\n"
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error


def _statements(graph: Graph, compiler: Compiler) -> Iterator[str]:
    makers: dict[Value, int] = {}
    boxes: list[tuple[str, str, str, list[Value], list[Value]]] = [
        ("Input", value.name, "", [], [value]) for value in graph.inputs
    ]
    for node in graph.nodes:
        layers, backend = sources(node), compiler.assignments[node].backend
        kind, name = " + ".join(layer.operator for layer in layers), " + ".join(map(label, layers))
        boxes.append((kind, name, ARMNN_NAMES[backend.name] if backend else "", node.operands, list(node.outputs)))
    boxes += [("Output", name, "", [value], []) for name, value in zip(graph.output_names, graph.outputs, strict=True)]
    for number, (kind, name, backend_name, inputs, outputs) in enumerate(boxes):
        fields = {"LayerName": name, "LayerType": kind, "BackendID": backend_name}
        lines = "".join(f"{key} : {_escaped(text)}\\l" for key, text in fields.items() if text)
        yield f'{number} [label="{{{_escaped(kind)}|{lines}}}"];'
        for value in filter(makers.__contains__, inputs):
            yield f'{makers[value]} -> {number} [label="[{_escaped(",".join(map(str, value.shape)))}]"];'
        makers |= dict.fromkeys(outputs, number)


def _escaped(text: str) -> str:
    return re.sub(r'[\\"{}|<>]', r"\\\g<0>", printable(text)).replace("&", "&amp;")
