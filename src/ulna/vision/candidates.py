"""Boxes with scores, before they are detections."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ulna.records import Array
from ulna.vision.detection import Detection, Geometry

_MOST_CANDIDATES = 30_000
_MOST_DETECTIONS = 300


@dataclass(frozen=True)
class Candidates:
    """One row for each."""

    boxes: Array
    """Left, top, right and bottom, in the input's pixels."""
    scores: Array
    classes: Array
    extras: Array
    """What follows in a YOLO head, such as a mask's coefficients."""

    def __getitem__(self, rows: Array | slice) -> Candidates:
        return Candidates(self.boxes[rows], self.scores[rows], self.classes[rows], self.extras[rows])

    def best(self, threshold: float) -> Candidates:
        """Those above the threshold, the best first."""
        kept = self[(self.scores > threshold) & np.isfinite(self.boxes).all(1) & np.isfinite(self.classes)]
        return kept[np.argsort(-kept.scores, kind="stable")[:_MOST_CANDIDATES]]

    def suppressed(self, overlap: float) -> Candidates:
        """Without those whose intersection over union with an earlier one of their class is above `overlap`."""
        low, high = self.boxes[:, :2], self.boxes[:, 2:]
        areas, left, taken = (high - low).prod(1), np.arange(len(low)), list[int]()
        while len(left) and len(taken) < _MOST_DETECTIONS:
            best, left = left[0], left[1:]
            shared = np.maximum(np.minimum(high[left], high[best]) - np.maximum(low[left], low[best]), 0).prod(1)
            is_apart = shared <= overlap * (areas[left] + areas[best] - shared)
            left = left[is_apart | (self.classes[left] != self.classes[best])]
            taken.append(best)
        return self[np.array(taken, np.intp)]

    def detections(self, geometry: Geometry, logits: Callable[[Array], Array] | None = None) -> Iterator[Detection]:
        """Those that reach into the photo. `logits` gives a mask's map of the input from a row of extras."""
        for row, (left, top, right, bottom) in enumerate(geometry.in_photo(self.boxes).tolist()):
            if left < right and top < bottom:
                found = Detection(int(self.classes[row]), None, float(self.scores[row]), (left, top, right, bottom))
                yield (
                    replace(found, mask=geometry.exceeds(logits(self.extras[row]), 0, found.region))
                    if logits
                    else found
                )
