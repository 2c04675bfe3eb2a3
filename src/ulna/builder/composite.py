"""Layers that are small networks in themselves."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from ulna.builder.steps import step
from ulna.builder.tensor import Operand, Tensor, value_of
from ulna.graph import Dimension, Value, require
from ulna.graph.rewrite import apply, apply_many
from ulna.ops.detection import DetectionPostProcess
from ulna.ops.layouts import transpose
from ulna.ops.movement import Broadcast
from ulna.ops.recurrent import LSTM, Operands


@step
def lstm(
    x: Operand,
    weights: Operand,
    recurrent_weights: Operand,
    bias: Operand | None = None,
    *,
    hidden: Operand | None = None,
    cell: Operand | None = None,
    gates: str = "ifco",
    peepholes: Operand | None = None,
    layer_norm: Operand | None = None,
    projection: Operand | None = None,
    projection_bias: Operand | None = None,
    cell_clip: float | None = None,
    projection_clip: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run over [batch, steps, features]. Gives [batch, steps, width], then the last hidden and cell states.

    Args:
        weights: [gates * units, features], a block of rows for each gate. `recurrent_weights` is
            [gates * units, width], and `bias` [gates * units].
        hidden: [batch, width], by default zeros. Likewise `cell`, [batch, units]. Quantized states must be
            given, and the outputs have their types.
        gates: The order of the blocks: input, forget, candidate, output. Without "i", that gate is 1 - forget.
        peepholes: [(gates - 1) * units], by which each gate but the candidate sees the cell.
        layer_norm: [gates * units]. Each gate is normalized and multiplied by these before it gets its bias.
        projection: [width, units]. Without it, width = units.
    """
    sequence, recurrent = value_of(x), value_of(recurrent_weights)
    require(sequence.rank == 3, f"expected [batch, steps, features], not {sequence.type}")
    require(recurrent.rank == 2, f"the recurrent weights {recurrent.type} are not a matrix")
    require(isinstance(gates, str) and gates, f"{gates!r} are not the gates of an LSTM")

    def state(given: Operand | None, width: Dimension) -> Value:
        if given is not None:
            return value_of(given, sequence)
        require(not sequence.element.quantization, "a quantized LSTM needs `hidden` and `cell`")
        return apply(Broadcast((sequence.shape[0], width)), value_of(0, sequence))

    def optional(given: Operand | None) -> Value | None:
        return None if given is None else value_of(given)

    operands = Operands(
        transpose(sequence, (1, 0, 2)),
        value_of(weights),
        recurrent,
        optional(bias),
        state(hidden, recurrent.shape[1]),
        cell=state(cell, recurrent.shape[0] // len(gates)),
        peepholes=optional(peepholes),
        gains=optional(layer_norm),
        projection=optional(projection),
        projection_bias=optional(projection_bias),
    )
    clips = [None if bound is None else float(bound) for bound in (cell_clip, projection_clip)]
    outputs, last_hidden, last_cell = apply_many(
        LSTM(gates=gates, cell_clip=clips[0], projection_clip=clips[1]), *operands
    )
    return Tensor(transpose(outputs, (1, 0, 2))), Tensor(last_hidden), Tensor(last_cell)


@step
def detection_post_process(
    encodings: Operand,
    scores: Operand,
    anchors: Operand,
    *,
    classes: int,
    max_detections: int,
    iou_threshold: float,
    score_threshold: float,
    scales: Sequence[float] = (10, 10, 5, 5),
    classes_per_box: int = 1,
    max_per_class: int | None = None,
) -> tuple[Tensor, ...]:
    """The last stage of an SSD detector. Gives boxes (top, left, bottom, right), classes, scores and a count.

    Encodings [images, anchors, 4], anchors [anchors, 4] and `scales` are all (y, x, height, width). The scores are
    [images, anchors, classes], and may have a first column for the background. With `max_per_class`, boxes
    suppress each other only within a class.
    """
    y, x, height, width = map(float, scales)
    layer = DetectionPostProcess(
        operator.index(classes),
        operator.index(max_detections),
        (y, x, height, width),
        float(iou_threshold),
        float(score_threshold),
        operator.index(classes_per_box),
        None if max_per_class is None else operator.index(max_per_class),
    )
    return tuple(map(Tensor, apply_many(layer, *map(value_of, (encodings, scores, anchors)))))
