"""Measuring a quantized graph, as it will really run, against the float one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ulna.graph import Graph, Value
from ulna.quantization.accuracy import best_classes, class_scores, measured_parts, squared_errors
from ulna.quantization.probe import Probe
from ulna.quantization.report import Accuracy
from ulna.quantization.samples import Sample
from ulna.records import Array


class Judge:
    def __init__(self, graph: Graph) -> None:
        self._parts_of, self._scores = measured_parts(graph), class_scores(graph)
        self._names = graph.output_names
        self.parts = list(dict.fromkeys(part for parts in self._parts_of.values() for part in parts))
        self.values = [*self.parts, *([self._scores] if self._scores else [])]
        """What a probe of the float graph must give."""

    def showing(self, graph: Graph, twins: Sequence[Value]) -> Graph:
        """A graph with its counterparts of `values` as further outputs, which any rewrite then keeps track of."""
        return replace(graph, outputs=[*graph.outputs, *twins], output_names=())

    def released(self, shown: Graph) -> Graph:
        """With only the model's own outputs again."""
        return replace(shown, outputs=shown.outputs[: len(self._names)], output_names=self._names)

    def measure(self, exact: Probe, graph: Graph, samples: Sequence[Sample]) -> Accuracy:
        """Of a graph that comes from `showing`."""
        twins = dict(zip(self.values, graph.outputs[len(self._names) :], strict=True))
        agreements: list[bool] = []

        def pairs() -> Iterator[tuple[dict[Value, Array], dict[Value, Array]]]:
            for arrays, wanted in zip(Probe(graph, twins.values()).run(samples), exact.run(samples), strict=True):
                got = {value: arrays[twin] for value, twin in twins.items()}
                if scores := self._scores:
                    agreements.extend(best_classes(scores, got[scores]) == best_classes(scores, wanted[scores]))
                yield got, wanted

        squares = dict(zip(self.parts, squared_errors(self.parts, pairs()), strict=True))
        errors = {name: math.sqrt(max(squares[part] for part in parts)) for name, parts in self._parts_of.items()}
        return Accuracy(errors, float(np.mean(agreements)) if agreements else None, len(samples))
