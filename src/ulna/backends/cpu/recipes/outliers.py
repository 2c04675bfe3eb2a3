"""Finding the few 8-bit weights that keep `vpmaddubsw` from being exact.

Of each eight weights of a channel, numbers 0, 1, 4 and 5 are summed in one lane of int16, and the others in the next.
With inputs of up to 255, a lane cannot overflow while its weights of either sign add up to at most 128. Under one
scale for a whole matrix, nearly all do.
"""

from __future__ import annotations

import numpy as np

from ulna.records import Array

CHAIN = 8
_MOST = 128
_SAMPLED_CHANNELS = 64
_TOLERATED_SHARE = 0.01
"""Of the lanes. Beyond this, a kernel spends more on the outliers than it saves on the rest."""


def _lanes(weights: Array) -> Array:
    """A view of [channels, whole chains] as [channels, chains, 2 lanes, 2, 2]."""
    return weights.reshape(len(weights), -1, 2, 2, 2).swapaxes(2, 3)


def _overflows(lanes: Array) -> Array:
    """For [..., 4] weights."""
    return (lanes.clip(0).sum(-1) > _MOST) | (lanes.clip(None, 0).sum(-1) < -_MOST)


def has_few_outliers(weights: Array) -> bool:
    """An estimate, from some channels of [channels, depth]."""
    sample = weights[:: -(-len(weights) // _SAMPLED_CHANNELS), : weights.shape[1] // CHAIN * CHAIN]
    return bool(sample.size and _overflows(_lanes(sample).reshape(-1, 4)).mean() <= _TOLERATED_SHARE)


def clear_outliers(weights: Array) -> None:
    """Sets them to zero in int8 [channels, depth]."""
    whole = np.pad(weights, ((0, 0), (0, -weights.shape[1] % CHAIN)))
    lanes, magnitudes = _lanes(whole), _lanes(np.abs(whole).view(np.uint8))
    totals = sum(magnitudes[..., group, place].astype(np.uint16) for group in range(2) for place in range(2))
    suspects = np.unravel_index(np.flatnonzero(np.asarray(totals) > _MOST), lanes.shape[:3])
    kept = lanes[suspects].reshape(-1, 4).astype(np.int16)
    while len(overflowing := np.flatnonzero(_overflows(kept))):
        kept[overflowing, np.abs(kept[overflowing]).argmax(-1)] = 0
    lanes[suspects] = kept.reshape(-1, 2, 2)
    weights[...] = whole[:, : weights.shape[1]]
