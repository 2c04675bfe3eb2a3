"""Suppression, and the last stage of an SSD detector around it. A place that holds no box has a score of -inf."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulna.graph import Dimension, Node, Shape, Value
from ulna.graph.dimensions import minimum
from ulna.lowering import quantized
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, coordinate, literal, load, result, select
from ulna.lowering.functions import exp, multiply_add
from ulna.lowering.procedures import WIDEST_VECTOR, Suppress, working_memory
from ulna.lowering.rules.ordering import largest_first, sort_keys
from ulna.lowering.views import View
from ulna.ops.detection import DetectionPostProcess, NonMaxSuppression


def _take_best(context: Context, scores: View, limit: Dimension) -> tuple[View, View]:
    """The indices and scores of the `limit` best along the last axis, which may be shorter than that."""
    count = minimum(limit, scores.shape[-1])
    indices = largest_first(context, sort_keys(load(scores)), scores.shape, count)
    taken = context.map(indices.shape, _pick(scores, load(indices), indices.shape))
    padding = (*((0, 0) for _ in scores.shape[1:]), (0, limit - count))
    return context.pad(indices, padding, literal(0, np.int32)), context.pad(taken, padding, literal(-math.inf, "f"))


def _pick(view: View, index: Expression, shape: Shape) -> Expression:
    """The element at a computed index of the view's last axis. Its other axes lead the iteration's shape."""
    first = view.index(view.rank - 1, 0)
    while first.rank < len(shape):
        first = first.expand(first.rank)
    return load(first.broadcast(shape), (index, view.shape[-1], view.strides[-1]))


def _suppress(
    context: Context, operator: NonMaxSuppression, boxes: View, table: View, scores: Value, settings: View | None = None
) -> tuple[View, View, View]:
    """Indices, scores and counts, from boxes [images, boxes, 4] and stored scores [images, classes, boxes]."""
    rows, length, limit = table.shape[:2], table.shape[2], operator.limit
    if table.strides[2] not in (0, 1):  # The kernel reads each row a vector at a time.
        table = context.map(table.shape, load(table))
    output = View.allocate(np.dtype(np.int32), (*rows, 1 + 2 * limit))
    settings = settings or View.of_array(
        np.array([operator.overlap_threshold, operator.score_threshold, operator.sigma], np.float32)
    )
    overlap, score, sigma = (load(settings.index(0, place)) for place in range(3))
    suppress = Suppress(
        output,
        result(output.dtype),
        boxes,
        _real(load(table), scores, table.shape),
        limit,
        overlap,
        score,
        select(sigma > 0, -0.5 / sigma, 0),
        bool(operator.sigma),
        queue=working_memory(np.int64, rows, length),
        taken=working_memory(np.float32, rows, 4, minimum(limit, length) + WIDEST_VECTOR),
        met=working_memory(np.int32, rows, length if operator.sigma else 0),
    )
    counts = context.emit(suppress).index(2, 0)
    is_used = coordinate(2) < load(counts.expand(2, limit))
    indices, bits = (load(output.slice(2, first, limit)) for first in (1, 1 + limit))
    taken = select(is_used, bits.bitcast(np.float32), -math.inf)
    return context.map((*rows, limit), select(is_used, indices, 0)), context.map((*rows, limit), taken), counts


def _boxes(context: Context, shape: Shape, corners: Sequence[Expression]) -> View:
    """[*shape, 4], with each corner dense so that it is computed a vector at a time."""
    planes = View.allocate(np.dtype(np.float32), (4, *shape))
    for number, corner in enumerate(corners):
        context.write(planes.index(0, number), corner)
    return planes.transpose((1, 2, 0))


def _components(context: Context, value: Value, shape: Shape) -> list[Expression]:
    """The first four numbers of the last axis."""
    parts = (load(context.view(value).index(value.rank - 1, i).broadcast(shape)) for i in range(4))
    return [quantized.decode(part, value.element, shape).cast(np.float32) for part in parts]


def _count(context: Context, taken: View) -> View:
    used = select(load(taken) > -math.inf, literal(1, np.float32), 0)
    return context.reduce(taken.shape[:-1], taken.shape[-1:], used, "add")


@lowers(NonMaxSuppression)
def lower_non_max_suppression(context: Context, node: Node, operator: NonMaxSuppression) -> list[View]:
    boxes, scores, *settings = node.operands
    view = context.view(boxes)
    if operator.centered:
        parts = _components(context, boxes, boxes.shape[:2])
        view = _boxes(context, view.shape[:2], [parts[i] + parts[i + 2] * half for half in (-0.5, 0.5) for i in (0, 1)])
    elif boxes.dtype != np.float32:
        view = context.map(boxes.shape, context.real(boxes, boxes.shape).cast(np.float32))
    indices, taken, counts = _suppress(
        context, operator, view, context.view(scores), scores, *map(context.view, settings)
    )
    return [indices, context.map(taken.shape, select(load(taken) > -math.inf, load(taken), 0)), counts]


@lowers(DetectionPostProcess)
def lower_detection_post_process(context: Context, node: Node, operator: DetectionPostProcess) -> list[View]:
    encodings, scores, anchors = node.operands
    shape, classes = encodings.shape[:2], operator.class_count
    offsets = [
        part / scale for part, scale in zip(_components(context, encodings, shape), operator.scales, strict=True)
    ]
    prior = _components(context, anchors, shape)
    centers = [context.map(shape, multiply_add(offsets[i], prior[i + 2], prior[i])) for i in (0, 1)]
    halves = [context.map(shape, exp(offsets[i]) * prior[i] * 0.5) for i in (2, 3)]
    corners = [load(centers[i]) + load(halves[i]) * sign for sign in (-1, 1) for i in (0, 1)]
    boxes = _boxes(context, shape, corners)
    table = replace(context.view(scores), shape=(*shape, scores.shape[2]))  # In the same formulas as the boxes.
    table = table.slice(2, scores.shape[2] - classes, classes)
    choose = _within_classes if operator.limit_per_class else _across_classes
    winners, labels, taken, counts = choose(context, operator, boxes, table, scores)

    outputs = [View.allocate(value.dtype, value.shape) for value in node.outputs[:3]]
    used = load(taken) > -math.inf
    columns = [outputs[0].index(2, i) for i in range(4)] + outputs[1:]
    values = [_pick(boxes.index(2, corner), load(winners), taken.shape) for corner in range(4)]
    for column, value in zip(columns, [*values, load(labels).cast(np.float32), load(taken)], strict=True):
        filled = column.slice(1, 0, taken.shape[1] * taken.shape[2])
        context.write(context.reshape(filled, taken.shape), select(used, value, 0))
        context.write(column.slice(1, filled.shape[1], operator.rows - filled.shape[1]), literal(0, np.float32))
    return [*outputs, counts]


def _real(stored: Expression, scores: Value, shape: Shape) -> Expression:
    return quantized.decode(stored, scores.element, shape).cast(np.float32)


def _across_classes(
    context: Context, operator: DetectionPostProcess, boxes: View, table: View, scores: Value
) -> tuple[View, View, View, View]:
    """Anchors, classes and scores, each [images, detections, rows of a detection], and the counts."""
    images, anchors, classes = table.shape
    # Codes have the order of their values, and a vector holds four times as many.
    keys = load(table) if scores.element.quantization else _real(load(table), scores, table.shape)
    best = context.reduce((images, anchors), (classes,), keys, "maximum").expand(1)
    winners, taken, _ = _suppress(context, operator.suppression, boxes, best, scores)
    winners, taken = winners.index(1, 0), taken.index(1, 0)

    shape = (images, operator.limit, classes)
    rows = table.slice(1, 0, 1).broadcast(shape)
    row = _real(load(rows, (load(winners.expand(2, classes)), anchors, table.strides[1])), scores, shape)
    candidates = select(load(taken.expand(2, classes)) > -math.inf, row, -math.inf)
    labels, ranked = _take_best(context, context.map(shape, candidates), operator.classes_per_box)
    return winners.expand(2, operator.classes_per_box), labels, ranked, _count(context, taken)


def _within_classes(
    context: Context, operator: DetectionPostProcess, boxes: View, table: View, scores: Value
) -> tuple[View, View, View, View]:
    table = table.transpose((0, 2, 1))
    indices, taken, _ = _suppress(context, operator.suppression, boxes, table, scores)
    images, classes, per_class = taken.shape
    merged = (images, classes * per_class)
    places, ranked = _take_best(context, context.reshape(taken, merged), operator.limit)
    winners = context.map(places.shape, _pick(context.reshape(indices, merged), load(places), places.shape))
    labels = context.map(places.shape, load(places) / int(per_class))
    return winners.expand(2), labels.expand(2), ranked.expand(2), _count(context, ranked)
