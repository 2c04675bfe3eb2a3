"""From samples to a range for each tensor, and to int8 weights for each layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Node, Value
from ulna.ops.linear import Linear
from ulna.ops.movement import Concatenate
from ulna.quantization.histogram import Histogram
from ulna.quantization.probe import Probe, Progress
from ulna.quantization.samples import Sample, SampleError, spread
from ulna.quantization.sites import Sites
from ulna.quantization.weights import Moments, RoundedWeights
from ulna.records import Array

NO_GAIN = np.ones(1, np.float32)
_LARGEST_GAIN = 16
_MOMENT_SAMPLES = 32
_SHARING_LOSS = 2.5
"""How much more a tensor may lose to have the codes of a concatenation, which then need not round it again."""


@dataclass(frozen=True)
class Calibration:
    elements: Mapping[Value, Element]
    gains: Mapping[Value, Array]
    """Where only layers write and read a tensor, its weak channels are amplified before they are rounded.

    The layers' weights absorb that on both sides, so it costs nothing when the model runs.
    """
    weights: Mapping[Node, RoundedWeights]
    sizes: Mapping[Value, int]
    """In elements, for one of the samples."""


def calibrate(sites: Sites, probe: Probe, samples: Sequence[Sample], progress: Progress) -> Calibration:
    """The probe gives `sites.observed()`."""
    gains = _gains(sites, probe, samples, progress)
    histograms = {value: Histogram() for value in sites.observed()}
    moments = [Moments(layer) for layer in sites.layers if layer in sites.full.layers]
    for_moments = spread(samples, _MOMENT_SAMPLES)
    for sample, arrays in _finite_runs(probe, samples, progress, "Calibrating"):
        arrays |= {value: arrays[value] * gain for value, gain in gains.items()}
        for value, histogram in histograms.items():
            histogram.add(arrays[value])
        for each in moments if sample in for_moments else ():
            each.add(arrays[each.layer.operands[0]])
        sizes = {value: array.size for value, array in arrays.items()}
    elements = _elements(sites, histograms)
    weights = {}
    for each in progress(moments, "Rounding weights"):
        x = each.layer.operands[0]
        step = min(elements[x].scale, elements[sites.origin(x)].scale)
        weights[each.layer] = each.rounded(gains.get(x, NO_GAIN), step)
    return Calibration(elements, gains, weights, sizes)


def _finite_runs(
    probe: Probe, samples: Sequence[Sample], progress: Progress, heading: str
) -> Iterator[tuple[Sample, dict[Value, Array]]]:
    for sample, arrays in zip(samples, probe.run(progress(samples, heading)), strict=True):
        for value, array in arrays.items():
            if not np.isfinite(array).all():
                where = value.producer or repr(value.name)
                raise SampleError(sample.position, f"{where} gives values that are not finite")
        yield sample, arrays


def _gains(sites: Sites, probe: Probe, samples: Sequence[Sample], progress: Progress) -> dict[Value, Array]:
    peaks: dict[Value, Array] = {
        value: np.zeros(1, np.float32) for value in sites.tensors if _takes_gains(sites, value)
    }
    if not peaks:
        return {}
    for _, arrays in _finite_runs(probe, samples, progress, "Balancing channels"):
        for value, peak in peaks.items():
            peaks[value] = np.maximum(peak, np.abs(arrays[value]).reshape(-1, int(value.shape[-1])).max(0, initial=0))
    gains = {}
    for value, peak in peaks.items():
        if peak.any():
            # A layer that mixes channels loses in its weights what its input gains, so the two share the imbalance.
            mixes = any(reader.operands[1].shape[-1] != 1 for reader in sites.readers[value])
            imbalance = peak.max() / np.maximum(peak, peak.max() / _LARGEST_GAIN)
            gains[value] = imbalance ** np.float32(0.5 if mixes else 0.75)
    return gains


def _takes_gains(sites: Sites, value: Value) -> bool:
    """The writer's bounds need no gains: an amplified value saturates before it would reach them."""
    readers, writer = sites.readers[value], value.operator
    if not (
        isinstance(writer, Linear) and value.producer in sites.layers and writer.bounds[0] <= 0 <= writer.bounds[1]
    ):
        return False
    return len(readers) == sites.graph.uses[value] and all(reader in sites.full.layers for reader in readers)


def _elements(sites: Sites, histograms: Mapping[Value, Histogram]) -> dict[Value, Element]:
    elements = {value: histogram.best_element() for value, histogram in histograms.items()}
    for joined in reversed(sites.tensors):
        if joined.producer and isinstance(joined.operator, Concatenate):
            for part in map(sites.origin, joined.producer.operands):
                if part in sites.full.rounded:
                    losses = [histograms[part].loss(elements[value]) for value in (joined, part)]
                    if losses[0] <= _SHARING_LOSS * losses[1]:
                        elements[part] = elements[joined]
    return elements
