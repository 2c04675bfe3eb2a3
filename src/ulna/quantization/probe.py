"""Running a graph for some of the values inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from ulna.graph import Graph, Value
from ulna.loading import load
from ulna.quantization.samples import Sample
from ulna.records import Array

Progress: TypeAlias = Callable[[Sequence[Any], str], Iterable[Any]]
"""Gives back the items of a long loop, and may show them pass under a heading."""


class Probe:
    """One compiled model, whose outputs are the values."""

    def __init__(self, graph: Graph, values: Iterable[Value]) -> None:
        self._names = {value: f"probe {index}" for index, value in enumerate(values)}
        self.model = load(Graph(graph.inputs, list(self._names), list(self._names.values()), graph.states))

    def run(self, samples: Iterable[Sample], *more_inputs: Array) -> Iterator[dict[Value, Array]]:
        """State starts fresh, and passes from each sample to the next."""
        self.model.reset()
        names = [spec.name for spec in self.model.inputs]
        for sample in samples:
            results = self.model.run(dict(zip(names, [*sample.arrays(), *more_inputs], strict=True)))
            yield {value: results[name] for value, name in self._names.items()}
