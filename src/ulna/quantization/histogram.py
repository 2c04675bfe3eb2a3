"""The distribution of a tensor's values, and the int8 range that loses least of it."""

from __future__ import annotations

import numpy as np

from ulna.graph import Element, Quantization
from ulna.records import Array

_DROPPED_BITS = 19
"""A bin is a float32's sign, exponent and first four bits, so bins never move and each is at most 6% wide."""
_BINS = 1 << (32 - _DROPPED_BITS)
_CENTERS = ((np.arange(_BINS, dtype=np.uint32) << _DROPPED_BITS) + (1 << (_DROPPED_BITS - 1))).view(np.float32)
_SHRINKS = 2 ** (np.arange(-80, 1) / 16)
_CLIPPING_WEIGHT = 4
"""Clipping counts for more than its squared error: it errs one way, at neighbouring places, in the strongest values."""
_STEPS = 255
_TAIL = np.arange(0.25, 6, 0.5)
_TAIL_WEIGHTS = np.exp(-_TAIL) / 2
"""An exponential distribution, in units of its scale."""


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self._extremes: list[tuple[float, float]] = []
        """Of each sample, with zero among its values."""

    def add(self, values: Array) -> None:
        """One sample's, in finite float32."""
        self._counts += np.bincount(values.ravel().view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        self._extremes.append((float(values.min(initial=0)), float(values.max(initial=0))))

    def best_element(self) -> Element:
        values, counts = self._distribution()
        lows, highs = np.meshgrid(values.min() * _SHRINKS, values.max() * _SHRINKS, sparse=True)
        row, column = np.unravel_index(_losses(values, counts, lows, highs).argmin(), (len(_SHRINKS),) * 2)
        low, high = float(lows[0, column]), float(highs[row, 0])
        scale = max((high - low) / _STEPS, 2.0**-60) if high > low else 1.0
        return Element(np.dtype(np.int8), Quantization(scale, round(-low / scale) - 128))

    def loss(self, element: Element) -> float:
        low, high = element.decode(np.array([[-128], [127]], np.int8)).astype(np.float64)
        return float(_losses(*self._distribution(), low, high)[0])

    def _distribution(self) -> tuple[Array, Array]:
        """Values and their counts, without zeros, which have a code of their own.

        As many samples again would bring about one value beyond each extreme, by about as much as the samples' own
        extremes differ. That leaves headroom in a small tensor, and is nothing beside the counts of a large one.
        """
        used = np.flatnonzero(self._counts)
        used = used[used % (_BINS // 2) != 0]
        lows, highs = np.transpose(self._extremes)
        seen = _CENTERS[used].astype(np.float64).clip(lows.min(), highs.max())
        tails = lows.min() - lows.std() * _TAIL, highs.max() + highs.std() * _TAIL
        return np.concatenate([seen, *tails]), np.concatenate([self._counts[used], _TAIL_WEIGHTS, _TAIL_WEIGHTS])


def _losses(values: Array, counts: Array, lows: Array, highs: Array) -> Array:
    """The squared error of each range."""
    below, above = np.maximum(lows[..., None] - values, 0), np.maximum(values - highs[..., None], 0)
    rounding = counts.sum() * ((highs - lows) / _STEPS) ** 2 / 12
    return rounding + _CLIPPING_WEIGHT * (below**2 @ counts + above**2 @ counts)
