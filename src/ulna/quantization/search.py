"""Finding the tensors that cost most accuracy for the least speed, with one compiled model for all trials."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence, Set

import numpy as np

from ulna.graph import Value
from ulna.quantization.accuracy import squared_errors
from ulna.quantization.calibration import Calibration
from ulna.quantization.probe import Probe, Progress
from ulna.quantization.rewriting import Imitation
from ulna.quantization.samples import Sample, spread
from ulna.quantization.sites import Sites, products_per_input
from ulna.records import Array

_PRODUCTS_TO_SPEND = 3e11
"""On each of the search's two stages. Large models are tried on fewer samples, and their large outputs allow it."""
_MOST_SAMPLES = 24
_PRODUCTS_AN_ELEMENT = 8
"""What it costs to hold one element of a tensor in float."""


class Search:
    def __init__(
        self,
        sites: Sites,
        calibration: Calibration,
        parts: Sequence[Value],
        samples: Sequence[Sample],
        progress: Progress,
    ) -> None:
        self._sites, self._parts = sites, parts
        imitation = Imitation(sites, calibration)
        self._copies = {part: imitation.copies.get(part, part) for part in parts}
        self._probe = Probe(imitation.graph, self._copies.values())
        costs = {value: float(_PRODUCTS_AN_ELEMENT * calibration.sizes[value]) for value in sites.tensors}
        for layer in (layer for layer in sites.layers if layer in sites.full.layers):
            costs[sites.origin(layer.operands[0])] += products_per_input(layer) * calibration.sizes[layer.operands[0]]

        def affordable(trials: float) -> list[Sample]:
            return spread(
                samples, int(np.clip(_PRODUCTS_TO_SPEND / (trials * sum(costs.values()) + 1), 1, _MOST_SAMPLES))
            )

        few = affordable(len(sites.tensors))
        exact = self._results(few, set())
        self.harms = {
            value: squared_errors(parts, zip(self._results(few, {value}), exact, strict=True))
            for value in progress(sites.tensors, "Trying layers")
        }
        """For each tensor, the squared error of each part when it alone is rounded."""
        self.order = self._ranked(costs)
        """The tensors to keep in float, the most rewarding first."""
        self._samples = affordable(math.log2(len(sites.tensors)) + 1)
        self._exact = self._results(self._samples, set())
        self.error_with = functools.cache(self._error_with)

    def fewest_for(self, error: float, at_least: int) -> int:
        """How many of `order` to keep in float, for an error of at most this."""
        counts = range(len(self.order))
        return bisect.bisect_left(counts, True, min(at_least, len(counts)), key=lambda n: self.error_with(n) <= error)

    def _error_with(self, count: int) -> float:
        results = self._results(self._samples, self._rounded(set(self.order[:count])))
        return math.sqrt(squared_errors(self._parts, zip(results, self._exact, strict=True)).max())

    def _rounded(self, kept: Set[Value]) -> set[Value]:
        return set(map(self._sites.origin, self._sites.plan(kept).rounded))

    def _results(self, samples: Sequence[Sample], rounded: Set[Value]) -> list[dict[Value, Array]]:
        runs = self._probe.run(samples, np.array([value in rounded for value in self._sites.tensors]))
        return [{part: arrays[copy] for part, copy in self._copies.items()} for arrays in runs]

    def _ranked(self, costs: dict[Value, float]) -> list[Value]:
        """Independent errors add in their squares. Keeping one tensor may spare others, which only served it."""
        tensors = self._sites.tensors
        harms, prices = np.array([self.harms[value] for value in tensors]), np.array([costs[v] + 1 for v in tensors])
        left = (self._rounded({value}) for value in tensors)
        spares = np.array([[other not in rounded for other in tensors] for rounded in left], np.float64)
        order = []
        while spares.any():
            remaining = harms[spares.any(0)].sum(0)  # The part that is furthest off matters most.
            rewards = (spares @ (harms @ remaining)) / np.maximum(spares @ prices, 1)
            best = int(np.where(spares.any(1), rewards, -1).argmax())
            order.append(tensors[best])
            spares *= 1 - spares[best]
        return order
