"""Detection post-processing and non-max suppression."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import parameters, terms
from ulna.formats.tflite.rows.call import Call, row
from ulna.graph import Value, require
from ulna.graph.rewrite import apply, apply_many
from ulna.graph.types import is_float
from ulna.ops.bits import BitCast
from ulna.ops.detection import DetectionPostProcess, NonMaxSuppression
from ulna.ops.layouts import reshape

_Number = TypeVar("_Number", int, float)


@row("TFLite_Detection_PostProcess")
def detection_post_process(call: Call) -> Sequence[Value]:
    options = call.custom_options()

    def option(kind: type[_Number], name: str, default: _Number | None = None) -> _Number:
        value: Any = options.get(name, default)
        require(isinstance(value, int | float) and abs(value) < 2**127, f"the option {name} is missing or no number")
        return kind(value)

    operator = DetectionPostProcess(
        class_count=option(int, "num_classes"),
        limit=option(int, "max_detections"),
        scales=(option(float, "y_scale"), option(float, "x_scale"), option(float, "h_scale"), option(float, "w_scale")),
        overlap_threshold=option(float, "nms_iou_threshold"),
        score_threshold=option(float, "nms_score_threshold"),
        classes_per_box=option(int, "max_classes_per_detection"),
        limit_per_class=option(int, "detections_per_class", 100) if option(int, "use_regular_nms", 0) else None,
    )
    return apply_many(operator, call[0], call[1], call[2])


def _just_below(threshold: Value) -> Value:
    """The next float32 down from a positive one. Any other gives one that every overlap exceeds."""
    threshold = terms.cast(threshold, np.float32)
    previous = apply(BitCast(threshold.dtype), terms.subtract(apply(BitCast(np.dtype(np.int32)), threshold), 1))
    return terms.select(terms.less(0, threshold), previous, -1)


@row("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(call: Call) -> Sequence[Value]:
    boxes, scores, is_soft = call[0], call[1], call.name.endswith("V5")
    if not is_float(boxes.dtype):
        raise UnsupportedError("quantized boxes are not supported")
    require(all(call[i].type.size == 1 for i in range(2, 5 + is_soft)), "each parameter must be one number")
    limit, sigma = call.dimension(2), call[5] if is_soft else None
    rows = reshape(boxes, (1, *boxes.shape)), reshape(scores, (1, 1, *scores.shape))
    # LiteRT also drops a box whose overlap equals the threshold.
    overlap = _just_below(call[3])
    indices, taken, count = parameters.suppress(call.sizes, NonMaxSuppression(limit, 0), *rows, overlap, call[4], sigma)
    return [*(reshape(listed, (limit,)) for listed in (indices, taken)[: 1 + is_soft]), reshape(count, ())]
