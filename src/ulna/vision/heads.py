"""The ways in which detectors and segmenters lay out their results."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ulna.errors import InputError
from ulna.graph.metadata import PostProcess
from ulna.records import Array
from ulna.runtime import TensorSpec
from ulna.vision.candidates import Candidates
from ulna.vision.detection import Detection, Geometry

_LARGEST_SHARE = 4
"""Some exporters give boxes as shares of the input's size. Boxes in pixels are never all so near the origin."""
_USUAL_PROTOTYPES = 32
_MOST_CLASSES_IN_A_MAP = 1000


class Head:
    """Is made from the model's outputs, and raises `InputError` if they do not fit it."""

    threshold: ClassVar[float] = 0.25
    class_count: int | None = None

    def find(self, outputs: Sequence[Array], geometry: Geometry, threshold: float) -> Iterator[Detection]:
        """From the real values of one run. The detections have no labels yet."""
        raise NotImplementedError


class PostProcessed(Head):
    """TFLite's, whose boxes are top, left, bottom and right, as shares of the input's size."""

    def __init__(self, outputs: Sequence[TensorSpec], places: PostProcess) -> None:
        used = (places.boxes, places.classes, places.scores, places.count or 0)
        _require(all(0 <= place < len(outputs) for place in used), "the results of a post-process", outputs)
        self._places, self.class_count = places, places.class_count

    def find(self, outputs: Sequence[Array], geometry: Geometry, threshold: float) -> Iterator[Detection]:
        places = self._places
        boxes = _only_item(outputs[places.boxes]).reshape(-1, 4)[:, [1, 0, 3, 2]] * np.tile(geometry.input[::-1], 2)
        found = _listed(boxes, outputs[places.scores], outputs[places.classes])
        found = found if places.count is None else found[: int(outputs[places.count].item())]
        return found.best(threshold).detections(geometry)


class Listed(Head):
    """torchvision's: three outputs, with corners in pixels."""

    NAMES = ("boxes", "scores", "labels")

    def __init__(self, outputs: Sequence[TensorSpec]) -> None:
        names = [spec.name for spec in outputs]
        _require(set(names) >= set(self.NAMES), "outputs named boxes, scores and labels", outputs)
        self._places = [names.index(name) for name in self.NAMES]
        _require(outputs[self._places[0]].shape[-1:] == (4,), "boxes of four numbers", outputs)

    def find(self, outputs: Sequence[Array], geometry: Geometry, threshold: float) -> Iterator[Detection]:
        boxes, scores, classes = (outputs[place] for place in self._places)
        return _listed(boxes.reshape(-1, 4), scores, classes).best(threshold).detections(geometry)


class Yolo(Head):
    """A table with a row for each box. Those of a segmenter end in the coefficients of its masks' prototypes."""

    def __init__(self, outputs: Sequence[TensorSpec]) -> None:
        ranks = [len(spec.shape) for spec in outputs]
        _require(ranks.count(3) == 1, "one output of three axes", outputs)
        self._table, self._coefficients = ranks.index(3), 0
        if ranks.count(4) == 1:
            self._prototypes = ranks.index(4)
            shape = outputs[self._prototypes].shape
            self._prototype_axis = channel_axis(shape, _USUAL_PROTOTYPES)
            self._coefficients = int(shape[self._prototype_axis]) if isinstance(shape[self._prototype_axis], int) else 0

    def find(self, outputs: Sequence[Array], geometry: Geometry, threshold: float) -> Iterator[Detection]:
        found = self._candidates(_only_item(outputs[self._table]))
        if not (np.abs(found.boxes) > _LARGEST_SHARE).any():
            found = replace(found, boxes=found.boxes * np.tile(geometry.input[::-1], 2))

        def logits(extras: Array) -> Array:
            return np.tensordot(_only_item(outputs[self._prototypes]), extras, (self._prototype_axis - 1, 0))

        return self._chosen(found.best(threshold)).detections(geometry, logits if self._coefficients else None)

    def _candidates(self, table: Array) -> Candidates:
        raise NotImplementedError

    def _chosen(self, found: Candidates) -> Candidates:
        return found


class SuppressedYolo(Yolo):
    """Each row is two corners, a score and a class."""

    def __init__(self, outputs: Sequence[TensorSpec], class_count: int | None) -> None:
        super().__init__(outputs)
        self.class_count = class_count

    def _candidates(self, table: Array) -> Candidates:
        width = table.shape[1]
        if width < 6 or (self._coefficients and width != 6 + self._coefficients) or (table[:, 5] % 1 > 0).any():
            raise InputError(f"the model's rows of {width} numbers are not each two corners, a score and a class")
        return Candidates(table[:, :4], table[:, 4], table[:, 5], table[:, 6:])


class RawYolo(Yolo):
    """Each row or column is a center and a size, any objectness, and a score for each class."""

    def __init__(
        self,
        outputs: Sequence[TensorSpec],
        class_count: int | None,
        keypoints: int,
        overlap: float,
        *,
        objectness: bool,
    ) -> None:
        """`keypoints` is how many numbers of those follow the scores."""
        super().__init__(outputs)
        self._overlap, self._first_score = overlap, 5 if objectness else 4
        others = self._first_score + self._coefficients + keypoints
        sides = [side if isinstance(side, int) else math.inf for side in outputs[self._table].shape[1:]]
        width = class_count + others if class_count else min(sides)
        _require(width in sides and others < width < math.inf, "a box and a score for each class", outputs)
        self._is_by_columns = width == sides[0] and not (objectness and width == sides[1])
        self.class_count: int = int(width) - others

    def _candidates(self, table: Array) -> Candidates:
        rows, end = table.T if self._is_by_columns else table, self._first_score + self.class_count
        scores = rows[:, self._first_score : end]
        boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
        return Candidates(
            boxes, scores.max(1) * rows[:, 4 : self._first_score].prod(1), scores.argmax(1), rows[:, end:]
        )

    def _chosen(self, found: Candidates) -> Candidates:
        return found.suppressed(self._overlap)


class Segments(Head):
    """A map with a score for each class, or with the classes themselves. Each class that is present is a detection.

    The score of a lone class is a probability, or a logit if any leaves 0..1.
    """

    threshold = 0.5

    def __init__(self, outputs: Sequence[TensorSpec], place: int | None, class_count: int | None) -> None:
        if place is None:
            places = [index for index, spec in enumerate(outputs) if len(spec.shape) in (3, 4)]
            _require(len(places) == 1, "one map of scores or of classes", outputs)
            (place,) = places
        self._place, spec = place, outputs[place]
        self._axis = channel_axis(spec.shape, class_count) if len(spec.shape) == 4 else None
        count = spec.shape[self._axis] if self._axis else 1
        self._holds_classes = count == 1 and spec.dtype.kind in "iub" and not spec.quantization
        self.class_count = count if isinstance(count, int) and not self._holds_classes else None

    def find(self, outputs: Sequence[Array], geometry: Geometry, threshold: float) -> Iterator[Detection]:
        scores = _only_item(outputs[self._place])
        for index, mask in self._masks(
            np.moveaxis(scores, self._axis - 1, 0) if self._axis else scores[None], geometry, threshold
        ):
            rows, columns = np.flatnonzero(mask.any(1)).tolist(), np.flatnonzero(mask.any(0)).tolist()
            if rows:
                found = Detection(index, None, None, (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1))
                yield replace(found, mask=mask[found.region].copy())

    def _masks(self, scores: Array, geometry: Geometry, threshold: float) -> Iterator[tuple[int, Array]]:
        """The largest first."""
        if len(scores) == 1 and not self._holds_classes:
            is_probability = 0 <= scores.min() <= scores.max() <= 1
            cells = scores[0] if is_probability else (1 + np.tanh(scores[0] / 2)) / 2
            yield 0, geometry.exceeds(cells, threshold, (slice(None), slice(None)))
            return
        cells = (scores[0] if self._holds_classes else scores.argmax(0)).astype(np.int32)
        present, counts = np.unique(cells, return_counts=True)
        if len(present) > _MOST_CLASSES_IN_A_MAP:
            raise InputError(f"a map with {len(present):,} different values is not one of classes")
        classes = geometry.nearest(cells, int(present[0]) - 1)
        yield from ((int(index), classes == index) for index in present[np.argsort(-counts, kind="stable")])


def channel_axis(shape: Sequence[int | str], count: int | None) -> int:
    """Of a map of four axes, 1 or 3: that which alone has `count` entries, or else the shorter."""
    first, last = (extent if isinstance(extent, int) else math.inf for extent in (shape[1], shape[3]))
    if (first == count) != (last == count):
        return 1 if first == count else 3
    return 1 if first < last else 3


def _listed(boxes: Array, scores: Array, classes: Array) -> Candidates:
    if not len(boxes) == scores.size == classes.size:
        raise InputError(f"{len(boxes)} boxes do not go with {scores.size} scores and {classes.size} classes")
    return Candidates(boxes, scores.ravel(), classes.ravel(), boxes[:, :0])


def _only_item(batch: Array) -> Array:
    if len(batch) != 1:
        raise InputError(f"detections are decoded for one photo at a time, not for a batch of {len(batch)}")
    return batch[0]


def _require(condition: bool, needed: str, outputs: Sequence[TensorSpec]) -> None:
    if not condition:
        raise InputError(f"such a head has {needed}, but the model gives {', '.join(map(str, outputs))}")
