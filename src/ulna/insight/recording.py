"""Backends whose programs note the time of all that they do.

Wrapping the backends, and not the pipeline, also covers loops, branches and layers that are translated late.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ulna.backends import Backend, Program, Support
from ulna.backends.cpu.program import CpuProgram
from ulna.backends.reference import ReferenceProgram
from ulna.compiler.partition import sources
from ulna.graph import Graph, Node, Source
from ulna.graph.dimensions import Sizes, substitute
from ulna.graph.rewrite import specialize
from ulna.insight.layers import label, multiply_adds
from ulna.records import Array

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
    native: dict[CpuProgram, Sizes] = field(default_factory=dict)
    """The cpu programs that ran, with their last sizes."""
    end: int = 0

    def append(self, events: Sequence[Event]) -> None:
        shift = self.end - min((event.start for event in events), default=0)
        self.events += [event._replace(start=event.start + shift, end=event.end + shift) for event in events]
        self.end = max((event.end + shift for event in events), default=self.end)


class RecordingBackend(Backend):
    """Its programs add to the last of `recordings`."""

    def __init__(self, inner: Backend, recordings: Sequence[Recording]) -> None:
        super().__init__(inner.options)
        self.inner, self.recordings = inner, recordings
        self.name, self.has_own_memory = inner.name, inner.has_own_memory  # type: ignore[misc]

    def supports(self, node: Node) -> Support:
        return self.inner.supports(node)

    def compile(self, graph: Graph) -> Program:
        return _RecordingProgram(self, graph)


class _RecordingProgram(Program):
    def __init__(self, backend: RecordingBackend, graph: Graph) -> None:
        self.backend, self.graph, self.inner = backend, graph, backend.inner.compile(graph)
        self.products = [(_products(node), count) for node in graph.nodes if (count := multiply_adds(node)) != 0]

    def run(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        recording, name = self.backend.recordings[-1], self.backend.name
        start = time.perf_counter_ns()
        outputs = self.inner.run(inputs, sizes)
        end = time.perf_counter_ns()
        if isinstance(self.inner, CpuProgram):
            calls = self.inner.trace(inputs, sizes)
            events = [Event(c.step.sources, name, c.step.description, c.thread, c.start, c.end) for c in calls]
            recording.native[self.inner] = dict(sizes)
        elif isinstance(self.inner, ReferenceProgram):
            events = _by_node(specialize(self.graph, sizes) if sizes else self.graph, inputs, name)
        else:
            layers = tuple(dict.fromkeys(source for node in self.graph.nodes for source in sources(node)))
            if len(layers) > 1:
                layers = (Source(f"{len(layers)} layers from {label(layers[0])}", PARTITION), *layers)
            events = [Event(layers, name, "whole partition", 0, start, end)]
        recording.append(events)
        for products, count in self.products:
            if isinstance(known := substitute(count, sizes), int):
                recording.multiply_adds[products] += known
        return outputs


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
