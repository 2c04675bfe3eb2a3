"""Choosing among overlapping boxes: non-max suppression, and the whole last stage of an SSD detector."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ulna.graph import Dimension, Element, Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least, assume_equal
from ulna.ops.elementwise import is_real, require_one_scale
from ulna.records import Array

_FLOAT32, _INT32, _INT64 = (Element(np.dtype(name)) for name in ("float32", "int32", "int64"))


def just_below(threshold: float) -> float:
    """The bound that a float32 exceeds exactly when it reaches the threshold."""
    with np.errstate(over="ignore"):
        return float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))


def _require_real(*types: TensorType) -> None:
    for type in types:
        require(is_real(type.element), f"boxes and scores cannot be {type}")
    require_one_scale(*types)


@dataclass(frozen=True)
class NonMaxSuppression(Operator):
    """For each image and class, takes boxes in order of score, and drops those that overlap a taken one.

    Takes boxes [images, boxes, 4] as two opposite corners, and scores [images, classes, boxes]. Gives int32
    indices and float32 scores, both [images, classes, limit] and padded with zeros, and int32 counts
    [images, classes]. Of equal scores the first wins.

    An optional float32 [3] holds the two thresholds and sigma, in place of the attributes. Then `sigma` only says
    whether the given one may be positive.
    """

    limit: Dimension
    overlap_threshold: float
    """A box is dropped if its intersection over union with a taken one exceeds this."""
    score_threshold: float = -math.inf
    """A box is taken only if its score exceeds this."""
    sigma: float = 0
    """If positive, a taken box also multiplies each other's score by exp(-overlap**2 / (2 * sigma))."""
    centered: bool = False
    """Whether a box is its center and its size instead."""

    def infer(
        self, boxes: TensorType, scores: TensorType, settings: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        require(settings in (None, _FLOAT32.of_shape([3])), f"{settings} is not two thresholds and a sigma")
        require(
            scores.rank == 3 and assume_equal(boxes.shape, (scores.shape[0], scores.shape[2], 4)),
            f"the boxes {boxes} do not fit the scores {scores}",
        )
        _require_real(boxes, scores)
        require(assume_at_least(self.limit, 0) and self.sigma >= 0, "the limit and sigma must not be negative")
        shape = (*scores.shape[:2], self.limit)
        return _INT32.of_shape(shape), _FLOAT32.of_shape(shape), _INT32.of_shape(shape[:2])

    def evaluate(self, boxes: Tensor, scores: Tensor, settings: Tensor | None = None) -> tuple[Array, ...]:
        if settings:
            overlap, score, sigma = settings.array.tolist()
            sigma = sigma if self.sigma and sigma > 0 else 0
            return replace(self, overlap_threshold=overlap, score_threshold=score, sigma=sigma).evaluate(boxes, scores)
        return self.select(boxes.real().astype(np.float32), scores.real().astype(np.float32))

    def select(self, boxes: Array, scores: Array) -> tuple[Array, Array, Array]:
        """`evaluate` on float32 arrays."""
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.centered:
            first, second = first - second / 2, first + second / 2
        lows, highs = np.minimum(first, second), np.maximum(first, second)
        shape = (*scores.shape[:2], int(self.limit))
        indices, taken, counts = np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(shape[:2], np.int32)
        for row in np.ndindex(shape[:2]):
            low, high = lows[row[0]], highs[row[0]]
            left = np.flatnonzero(scores[row] > self.score_threshold)
            standing = scores[row][left]
            while len(left) and counts[row] < shape[2]:
                best = standing.argmax()
                indices[row][counts[row]], taken[row][counts[row]] = left[best], standing[best]
                counts[row] += 1
                overlaps = _intersection_over_union(low[left], high[left], best)
                if self.sigma:
                    standing = standing * np.exp(np.float32(-0.5 / self.sigma) * overlaps * overlaps)
                stays = ~(overlaps > self.overlap_threshold) & (standing > self.score_threshold) & (left != left[best])
                left, standing = left[stays], standing[stays]
        return indices, taken, counts


def _intersection_over_union(low: Array, high: Array, other: np.intp) -> Array:
    areas = (high - low).prod(-1)
    shared = np.maximum(np.minimum(high, high[other]) - np.maximum(low, low[other]), 0).prod(-1)
    return np.where(shared > 0, shared / (areas + areas[other] - shared), 0)


@dataclass(frozen=True)
class ListSelections(Operator):
    """The indices and counts of a `NonMaxSuppression`, as int64 rows of (image, class, box) with no padding."""

    count: Dimension
    """A fresh symbol."""

    def infer(self, indices: TensorType, counts: TensorType) -> TensorType:
        require(
            indices.rank == 3 and indices.dtype == counts.dtype == np.int32,
            f"{indices} and {counts} are not the results of a suppression",
        )
        require(assume_equal(indices.shape[:2], counts.shape), f"the counts {counts} do not fit {indices}")
        return _INT64.of_shape((self.count, 3))

    def evaluate(self, indices: Tensor, counts: Tensor) -> Array:
        used = np.arange(indices.shape[2]) < counts.array[..., None]
        return np.column_stack([*np.nonzero(used)[:2], indices.array[used]]).astype(np.int64)


@dataclass(frozen=True)
class DetectionPostProcess(Operator):
    """Decodes boxes from their anchors, and keeps the best that do not overlap.

    Takes encodings [images, anchors, 4 or more] and anchors [anchors, 4], both as (y, x, height, width), and
    scores [images, anchors, classes], which may have one more column, first, for the background.
    Gives, in float32: boxes [images, rows, 4] as (top, left, bottom, right), their classes and scores
    [images, rows], and counts [images]. There are `limit * classes_per_box` rows; unused ones are zero.
    """

    class_count: int
    limit: int
    scales: tuple[float, float, float, float]
    """What the encodings are divided by."""
    overlap_threshold: float
    score_threshold: float
    """The least score that is kept."""
    classes_per_box: int = 1
    """Boxes compete by their best score. Each that is kept fills this many rows, with its best classes."""
    limit_per_class: int | None = None
    """If given, boxes compete within each class instead, and each winner fills one row."""

    @property
    def rows(self) -> int:
        return self.limit * self.classes_per_box

    @property
    def suppression(self) -> NonMaxSuppression:
        limit = min(self.limit, self.limit_per_class or self.limit)
        return NonMaxSuppression(limit, self.overlap_threshold, just_below(self.score_threshold))

    def infer(self, encodings: TensorType, scores: TensorType, anchors: TensorType) -> tuple[TensorType, ...]:
        require(
            encodings.rank == scores.rank == 3
            and assume_equal(encodings.shape[:2], scores.shape[:2])
            and assume_at_least(encodings.shape[2], 4)
            and assume_at_least(encodings.shape[1], 1)
            and assume_equal(anchors.shape, (encodings.shape[1], 4)),
            f"the encodings {encodings}, scores {scores} and anchors {anchors} do not fit each other",
        )
        _require_real(encodings, scores, anchors)
        counts = (self.class_count, self.limit, self.classes_per_box, self.limit_per_class)
        require(all(n is None or n > 0 for n in counts), "the numbers of classes and detections must be positive")
        require(self.rows < 2**24, f"{self.rows} detections are too many to count in float32")
        require(
            int(scores.shape[2]) - self.class_count in (0, 1), f"{scores} does not score {self.class_count} classes"
        )
        require(len(self.scales) == 4 and all(self.scales), "four scales are needed, none of them zero")
        require(0 <= self.overlap_threshold <= 1, "the overlap threshold must be from 0 to 1")
        images, rows = encodings.shape[0], self.rows
        return tuple(map(_FLOAT32.of_shape, [(images, rows, 4), (images, rows), (images, rows), (images,)]))

    def evaluate(self, encodings: Tensor, scores: Tensor, anchors: Tensor) -> tuple[Array, ...]:
        boxes = self._decode(encodings.real()[..., :4], anchors.real())
        table = scores.real()[..., -self.class_count :].astype(np.float32)
        types = self.infer(encodings.type, scores.type, anchors.type)
        kept_boxes, kept_classes, kept_scores, counts = (np.zeros(type.static_shape, np.float32) for type in types)
        choose = self._within_classes if self.limit_per_class else self._across_classes
        for image in range(len(boxes)):
            rows, winners, classes = choose(boxes[image], table[image])
            kept_boxes[image, rows], kept_classes[image, rows] = boxes[image, winners], classes
            kept_scores[image, rows], counts[image] = table[image, winners, classes], len(rows)
        return kept_boxes, kept_classes, kept_scores, counts

    def _decode(self, encodings: Array, anchors: Array) -> Array:
        offsets = encodings / np.array(self.scales, np.float64)
        centers = (offsets[..., :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
        halves = (np.exp(offsets[..., 2:]) * anchors[:, 2:] / 2).astype(np.float32)
        return np.concatenate([centers - halves, centers + halves], -1)

    def _across_classes(self, boxes: Array, table: Array) -> tuple[Array, Array, Array]:
        """The output rows of one image, with the anchor and the class for each. The first axis counts detections."""
        indices, _, counts = self.suppression.select(boxes[None], table.max(-1)[None, None])
        winners = indices[0, 0, : counts.item()]
        classes = np.argsort(-table[winners], kind="stable")[:, : self.classes_per_box]
        rows = np.arange(len(winners))[:, None] * self.classes_per_box + np.arange(classes.shape[1])
        return rows, winners[:, None], classes

    def _within_classes(self, boxes: Array, table: Array) -> tuple[Array, Array, Array]:
        (indices,), (scores,), (counts,) = self.suppression.select(boxes[None], table.T[None])
        classes, places = np.nonzero(np.arange(indices.shape[1]) < counts[:, None])
        best = np.argsort(-scores[classes, places], kind="stable")[: self.limit]
        return np.arange(len(best)), indices[classes, places][best], classes[best]
