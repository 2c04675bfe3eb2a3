"""Suppression as rounds of an arg-max over the scores that still stand. A dropped score is -inf."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ulna.graph import Dimension, Node, Shape, Value
from ulna.graph.dimensions import bounds
from ulna.lowering import primitives, quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, coordinate, literal, load, maximum, minimum, result, select
from ulna.lowering.functions import exp, multiply_add
from ulna.lowering.views import View
from ulna.ops.detection import DetectionPostProcess, NonMaxSuppression

MOST_ROUNDS = 1024
"""Rounds go on after the last box is taken, so beyond this an early exit is worth more than native code."""

Dropping: TypeAlias = Callable[[Expression, Expression], Expression]
"""From the standing scores and the index of the winner, to what is left of those scores."""


def _take_best(
    context: Context, shape: Shape, scores: Expression, limit: Dimension, drop: Dropping = lambda scores, _: scores
) -> tuple[View, View]:
    """The indices and scores of the `limit` best along the last axis. Where none is left, they are 0 and -inf."""
    decline_unless(bounds(limit)[1] <= MOST_ROUNDS, f"only up to {MOST_ROUNDS} selections have a kernel")
    *rows, count = shape
    axis = len(rows)
    indices, taken = (View.allocate(np.dtype(dtype), (*rows, limit)) for dtype in (np.int32, np.float32))
    left = context.map(shape, scores)
    with context.repeat(limit) as turn:
        standing = context.map(shape, load(left))  # A primitive may not read what it writes.
        best, winner = taken.index(axis, turn), indices.index(axis, turn)
        context.emit(primitives.Reduce(best, result(np.float32), load(standing), (count,), "maximum"))
        places = select(load(standing).equals(load(best.expand(axis, count))), coordinate(axis), 2**31 - 1)
        index = select(load(best) > -math.inf, result(np.int32), 0)
        context.emit(primitives.Reduce(winner, index, places, (count,), "minimum"))
        chosen = load(winner.expand(axis, count))
        context.write(left, select(coordinate(axis).equals(chosen), -math.inf, drop(load(standing), chosen)))
    return indices, taken


def _pick(view: View, index: Expression, shape: Shape) -> Expression:
    """The element at a computed index of the view's last axis. Its other axes lead the iteration's shape."""
    first = view.index(view.rank - 1, 0)
    while first.rank < len(shape):
        first = first.expand(first.rank)
    return load(first.broadcast(shape), (index, view.shape[-1], view.strides[-1]))


def _suppress(
    context: Context, operator: NonMaxSuppression, sides: Sequence[View], shape: Shape, scores: Expression
) -> tuple[View, View]:
    """`sides` are the boxes' top, left, bottom and right, each [images, boxes]; shape is [images, classes, boxes]."""

    def qualified(scores: Expression) -> Expression:
        return select(scores > operator.score_threshold, scores, -math.inf)

    def drop(standing: Expression, winner: Expression) -> Expression:
        own = [load(side.expand(1, shape[1])) for side in sides]
        other = [_pick(side, winner, shape) for side in sides]
        overlap = _intersection_over_union(own, other)
        if operator.sigma:
            standing = qualified(standing * exp(overlap * (-0.5 / operator.sigma) * overlap))
        return select(overlap > operator.overlap_threshold, -math.inf, standing)

    return _take_best(context, shape, qualified(scores), operator.limit, drop)


def _intersection_over_union(own: Sequence[Expression], other: Sequence[Expression]) -> Expression:
    height, width = (maximum(minimum(own[i + 2], other[i + 2]) - maximum(own[i], other[i]), 0) for i in (0, 1))
    area, other_area = ((bottom - top) * (right - left) for top, left, bottom, right in (own, other))
    shared = height * width
    return select(shared > 0, shared / (area + other_area - shared), 0)


def _sides(context: Context, shape: Shape, corners: Sequence[Expression]) -> list[View]:
    """From two opposite corners. Each side is dense, so that the rounds load whole vectors."""
    return [context.map(shape, pick(corners[i], corners[i + 2])) for pick in (minimum, maximum) for i in (0, 1)]


def _components(context: Context, value: Value, shape: Shape) -> list[Expression]:
    """The first four numbers of the last axis."""
    parts = (load(context.view(value).index(value.rank - 1, i).broadcast(shape)) for i in range(4))
    return [quantized.decode(part, value.element, shape).cast(np.float32) for part in parts]


def _count(context: Context, taken: View, dtype: type[np.number]) -> View:
    used = select(load(taken) > -math.inf, literal(1, dtype), 0)
    return context.reduce(taken.shape[:-1], taken.shape[-1:], used, "add")


@lowers(NonMaxSuppression)
def lower_non_max_suppression(context: Context, node: Node, operator: NonMaxSuppression) -> list[View]:
    boxes, scores = node.operands
    corners = _components(context, boxes, boxes.shape[:2])
    if operator.centered:
        corners = [corners[i] + corners[i + 2] * half for half in (-0.5, 0.5) for i in (0, 1)]
    sides, real = _sides(context, boxes.shape[:2], corners), context.real(scores, scores.shape).cast(np.float32)
    indices, taken = _suppress(context, operator, sides, scores.shape, real)
    padded = context.map(taken.shape, select(load(taken) > -math.inf, load(taken), 0))
    return [indices, padded, _count(context, taken, np.int32)]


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
    sides = _sides(context, shape, corners)
    table = context.view(scores).slice(2, scores.shape[2] - classes, classes)
    choose = _within_classes if operator.limit_per_class else _across_classes
    winners, labels, taken, counts = choose(context, operator, sides, table, scores)

    outputs = [View.allocate(value.dtype, value.shape) for value in node.outputs[:3]]
    used = load(taken) > -math.inf
    columns = [outputs[0].index(2, i) for i in range(4)] + outputs[1:]
    center, half = ([_pick(part, load(winners), taken.shape) for part in parts] for parts in (centers, halves))
    values = [center[i] + half[i] * sign for sign in (-1, 1) for i in (0, 1)]
    for column, value in zip(columns, [*values, load(labels).cast(np.float32), load(taken)], strict=True):
        filled = column.slice(1, 0, taken.shape[1] * taken.shape[2])
        context.write(context.reshape(filled, taken.shape), select(used, value, 0))
        context.write(column.slice(1, filled.shape[1], operator.rows - filled.shape[1]), literal(0, np.float32))
    return [*outputs, counts]


def _real(stored: Expression, scores: Value, shape: Shape) -> Expression:
    return quantized.decode(stored, scores.element, shape).cast(np.float32)


def _across_classes(
    context: Context, operator: DetectionPostProcess, sides: Sequence[View], table: View, scores: Value
) -> tuple[View, View, View, View]:
    """Anchors, classes and scores, each [images, detections, rows of a detection], and the counts."""
    images, anchors, classes = table.shape
    # Codes have the order of their values, and a vector holds four times as many.
    keys = load(table) if scores.element.quantization else _real(load(table), scores, table.shape)
    best = context.reduce((images, anchors), (classes,), keys, "maximum").expand(1)
    winners, taken = _suppress(context, operator.suppression, sides, best.shape, _real(load(best), scores, best.shape))
    winners, taken = winners.index(1, 0), taken.index(1, 0)

    shape = (images, operator.limit, classes)
    rows = table.slice(1, 0, 1).broadcast(shape)
    row = _real(load(rows, (load(winners.expand(2, classes)), anchors, table.strides[1])), scores, shape)
    candidates = select(load(taken.expand(2, classes)) > -math.inf, row, -math.inf)
    labels, ranked = _take_best(context, shape, candidates, operator.classes_per_box)
    return winners.expand(2, operator.classes_per_box), labels, ranked, _count(context, taken, np.float32)


def _within_classes(
    context: Context, operator: DetectionPostProcess, sides: Sequence[View], table: View, scores: Value
) -> tuple[View, View, View, View]:
    table = table.transpose((0, 2, 1))
    indices, taken = _suppress(
        context, operator.suppression, sides, table.shape, _real(load(table), scores, table.shape)
    )
    images, classes, per_class = taken.shape
    merged = (images, classes * per_class)
    places, ranked = _take_best(context, merged, load(context.reshape(taken, merged)), operator.limit)
    winners = context.map(places.shape, _pick(context.reshape(indices, merged), load(places), places.shape))
    labels = context.map(places.shape, load(places) / int(per_class))
    return winners.expand(2), labels.expand(2), ranked.expand(2), _count(context, ranked, np.float32)
