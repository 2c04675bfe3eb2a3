"""Where a picture of any size lands in a model's input."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from ulna.graph.dimensions import Dimension, maximum, minimum

Fit: TypeAlias = Literal["stretch", "crop", "letterbox"]
Colours: TypeAlias = Literal["rgb", "bgr", "grey", "nv12"]
LETTERBOX_GREY = 114
"""What YOLO models are trained with."""


class Span(NamedTuple):
    """Along one axis, in the input's pixels. A cropped picture starts before the input does, and ends after it."""

    start: Dimension
    length: Dimension


def spans(picture: tuple[Dimension, Dimension], size: tuple[int, int], fit: Fit) -> tuple[Span, Span]:
    """Each pair is of rows, then columns."""

    def span(axis: int) -> Span:
        other = maximum(picture[1 - axis], 1)
        in_proportion = (2 * picture[axis] * size[1 - axis] + other) // (2 * other)
        if fit == "crop":
            length = maximum(in_proportion, size[axis])
            return Span(-((length - size[axis]) // 2), length)
        length = maximum(minimum(in_proportion, size[axis]), 1) if fit == "letterbox" else size[axis]
        return Span((size[axis] - length) // 2, length)

    return span(0), span(1)
