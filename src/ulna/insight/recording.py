"""A twin of a model whose stages note the time of all that they do, in loops, branches and late layers too."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ulna.backends.evaluating import ReferenceProgram
from ulna.compiler.models import Network
from ulna.compiler.partition import all_nodes, sources
from ulna.compiler.stages import Delegated
from ulna.graph import Graph, Node, Source
from ulna.graph.dimensions import Sizes, substitute
from ulna.graph.rewrite import specialize
from ulna.guard import guarded
from ulna.insight.layers import label, multiply_adds
from ulna.loading import Origin, host_for
from ulna.records import Array
from ulna.runtime import Model
from ulna.runtime.abi import EVENT_WORDS, Job
from ulna.runtime.artifact import ConstantPool
from ulna.runtime.native import Context, Executable, NativePlan
from ulna.runtime.pipeline import Host, Runner, Work

PARTITION = "(partition)"
"""The operator of a made-up layer, which stands for several that can only be timed together."""


class Event(NamedTuple):
    sources: tuple[Source, ...]
    backend: str
    kernel: str
    thread: int
    start: int
    end: int
    """In nanoseconds."""


class Products(NamedTuple):
    """Who does some multiply-adds, and in what arithmetic."""

    sources: tuple[Source, ...]
    is_integer: bool


@dataclass
class Recording:
    """One run, with its programs laid end to end from time zero."""

    events: list[Event] = field(default_factory=list)
    multiply_adds: Counter[Products] = field(default_factory=Counter)
    native: dict[NativePlan, Sizes] = field(default_factory=dict)
    """The plans that ran, with their last sizes."""
    end: int = 0

    def append(self, events: Sequence[Event]) -> None:
        shift = self.end - min((event.start for event in events), default=0)
        self.events += [event._replace(start=event.start + shift, end=event.end + shift) for event in events]
        self.end = max((event.end + shift for event in events), default=self.end)


@guarded("profile")
def recorded_twin(graph: Graph, origin: Origin, recordings: Sequence[Recording]) -> Model:
    """Its runs add to the last of `recordings`."""

    def start(work: Work, host: Host) -> Runner:
        if isinstance(work, NativePlan):
            return _Tracer(work, host, recordings).run
        runner = work.start(host)
        if isinstance(work, Delegated):
            return lambda inputs, sizes: _timed(work, runner, inputs, sizes, recordings[-1])
        return runner

    compiled = Network(graph).compiled(origin.backends, pool := ConstantPool(), origin.options["carry"])
    return Model(
        compiled, host_for(origin.backends, pool.constants())._replace(start=start), seed=origin.options["seed"]
    )


class _Tracer:
    """The interpreter times each call of a kernel, and writes it into a buffer."""

    def __init__(self, plan: NativePlan, host: Host, recordings: Sequence[Recording]) -> None:
        self._plan, self._recordings = plan, recordings
        self._executable = Executable(plan, host)
        self._context = Context(self._executable)
        self._symbols = plan.notes.schedules[plan.programs.index(self._executable.program)].symbols
        self._trace = np.zeros((0, EVENT_WORDS), np.int64)

    def run(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        registers = self._context.registers
        while True:
            registers[[Job.TRACE, Job.TRACE_CAPACITY, Job.TRACE_LENGTH]] = self._trace.ctypes.data, len(self._trace), 0
            outputs = self._executable.run_in(self._context, inputs, sizes)
            if (length := registers[Job.TRACE_LENGTH]) <= len(self._trace):
                break
            self._trace = np.ones((2 * length, EVENT_WORDS), np.int64)
        events, turns = [], defaultdict(set)
        for number, thread, turn, start, end in self._trace[:length].tolist():
            step = self._plan.notes.steps[number]
            events.append(Event(step.sources, "cpu", step.extent.description, thread, start, end))
            turns[step].add(turn)
        recording, graph = self._recordings[-1], self._plan.notes.graph
        recording.native[self._plan] = sizes = {name: int(registers[number]) for name, number in self._symbols.items()}
        recording.append(events)
        repeats = dict.fromkeys(graph.nodes, 1)
        for node in all_nodes(graph.nodes):  # A layer in a loop or a branch ran as often as its steps did.
            if node not in repeats and multiply_adds(node) != 0:
                counts = (len(own) for step, own in turns.items() if not set(node.sources).isdisjoint(step.sources))
                repeats[node] = min(counts, default=0)
        _count_products(repeats, sizes, recording)
        return outputs


def _timed(work: Delegated, runner: Runner, inputs: Sequence[Array], sizes: Sizes, recording: Recording) -> list[Array]:
    assert work.subgraph
    graph, start = work.subgraph.graph, time.perf_counter_ns()
    outputs = runner(inputs, sizes)
    end = time.perf_counter_ns()
    if isinstance(work.program, ReferenceProgram):
        recording.append(_by_node(specialize(graph, sizes) if sizes else graph, inputs, work.backend))
    else:
        layers = tuple(dict.fromkeys(source for node in graph.nodes for source in sources(node)))
        if len(layers) > 1:
            layers = (Source(f"{len(layers)} layers from {label(layers[0])}", PARTITION), *layers)
        recording.append([Event(layers, work.backend, "whole partition", 0, start, end)])
    _count_products(dict.fromkeys(graph.nodes, 1), sizes, recording)
    return outputs


def _count_products(repeats: Mapping[Node, int], sizes: Sizes, recording: Recording) -> None:
    for node, times in repeats.items():
        if isinstance(count := substitute(multiply_adds(node), sizes), int) and count * times:
            recording.multiply_adds[_products(node)] += count * times


def _products(node: Node) -> Products:
    is_integer = node.operands[0].dtype.kind in "iu" or bool(getattr(node.operator, "dynamic_range", None))
    return Products(tuple(sources(node)), is_integer)


def _by_node(graph: Graph, inputs: Sequence[Array], backend: str) -> list[Event]:
    arrays, events = dict(zip(graph.arguments, inputs, strict=True)), []
    for node in graph.nodes:
        operands = [arrays.get(value, value.data) if value else None for value in node.inputs]
        start = time.perf_counter_ns()
        results = node.evaluate(operands)
        events.append(Event(tuple(sources(node)), backend, node.operator.name, 0, start, time.perf_counter_ns()))
        arrays.update(zip(node.outputs, results, strict=True))
    return events
