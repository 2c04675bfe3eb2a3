"""Fitting a frame: one pass blends the rows that are needed, and one gathers from those through tables.

The second runs along whole rows of the output, with a table entry for each channel of each pixel. So it is one long
vector loop, swapping or repeating channels costs nothing, and what normalizes and quantizes the pixels fuses into it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulna.graph import Dimension, Node, Shape, dimensions
from ulna.graph.fitting import Span
from ulna.lowering import quantized
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, coordinate, load, maximum, minimum, select, size
from ulna.lowering.functions import clamp
from ulna.lowering.views import View
from ulna.ops.frames import CHROMA, FRACTION_BITS, LUMA, NO_CHROMA, VIDEO_BLACK, VIDEO_GAIN, FitFrame

_ONE = 1 << FRACTION_BITS


@lowers(FitFrame)
def lower_fit_frame(context: Context, node: Node, operator: FitFrame) -> View:
    (frame,), shape = node.operands, node.output.shape
    (height, width), spans = operator.picture(frame.shape), operator.spans(frame.shape)
    depth = 3 if frame.rank == 3 else 1
    rows = context.reshape(context.view(frame), (frame.shape[0], width * depth))
    plane = _Plane.of(context, operator, spans, rows.slice(0, 0, height), width, depth)
    if operator.colours == "nv12":
        luma = (plane.sample([0]).cast(np.int32) - VIDEO_BLACK) * VIDEO_GAIN
        if operator.result == "grey":
            pixels = _byte(luma)
        else:
            chroma = _Plane.of(context, operator, spans, rows.slice(0, height, frame.shape[0] // 3), width // 2, 2)
            pixels = load(_coloured(context, operator, luma, chroma))
    elif depth > operator.channels:
        weights = LUMA[::-1] if operator.colours == "bgr" else LUMA
        red, green, blue = (plane.sample([index]).cast(np.uint16) * weight for index, weight in enumerate(weights))
        pixels = _rounded(red + green + blue).cast(np.uint8)
    else:
        order = [0, 1, 2] if operator.colours == operator.result else [2, 1, 0]
        pixels = plane.sample(order if depth == 3 else [0] * operator.channels)
    if operator.fit == "letterbox":
        inside = _is_inside(context, spans[0], (operator.height, 1, 1), shape)
        pixels = select(inside & _is_inside(context, spans[1], shape[2:], shape), pixels, operator.fill)
    return context.map(shape, pixels)


@dataclass(frozen=True)
class _Plane:
    """A part of the frame, resampled down but not yet across."""

    context: Context
    operator: FitFrame
    rows: View
    """[the output's rows that show the picture, width * depth]."""
    top: Dimension
    """The first of those."""
    columns: Span
    width: Dimension
    depth: int

    @classmethod
    def of(
        cls, context: Context, operator: FitFrame, spans: tuple[Span, Span], pixels: View, width: Dimension, depth: int
    ) -> _Plane:
        (start, length), height = spans[0], pixels.shape[0]
        top, count = (start, length) if operator.fit == "letterbox" else (0, operator.height)
        shape = (count, pixels.shape[1])
        first, weight = (
            load(context.map((count,), column).expand(1, shape[1]))
            for column in _taps(Span(start - top, length), height)
        )
        row = pixels.slice(0, 0, count, 0)
        near, far = (load(row, (index, height, pixels.strides[0])) for index in (first, first + 1))
        return cls(context, operator, context.map(shape, _blend(near, far, weight)), top, spans[1], width, depth)

    def sample(self, channels: Sequence[int]) -> Expression:
        """Over [1, height, width, channels]: those of the plane's own channels."""
        context, table_shape = self.context, (self.operator.width, len(channels))
        shape = (1, self.operator.height, *table_shape)
        first, weight = _taps(self.columns, self.width)
        index = first * self.depth + quantized.constant(channels, np.int32, table_shape)
        index, weight = (load(context.map(table_shape, table).broadcast(shape)) for table in (index, weight))
        row = (coordinate(1) - size(self.top), self.rows.shape[0], self.rows.strides[0])
        # Both taps take one index, so that a kernel moves it out of its vector once.
        step = dimensions.minimum(self.width - 1, 1) * self.depth
        near, far = (
            load(View(self.rows.buffer, shape, (0,) * 4, offset), row, (index, self.rows.shape[1] - step, 1))
            for offset in (0, step)
        )
        return _blend(near, far, weight)


def _taps(span: Span, extent: Dimension) -> tuple[Expression, Expression]:
    """For each index of axis 0: the first of two pixels, which is not the last of several, and the second's weight."""
    start, length, pixels = (size(dimension, np.int64) for dimension in (*span, extent))
    center = (((coordinate(0).cast(np.int64) - start) * 2 + 1) * pixels * _ONE + length) / (length * 2)
    position = minimum(maximum(center - _ONE // 2, 0), (pixels - 1) * _ONE)
    first = minimum(position >> FRACTION_BITS, maximum(pixels - 2, 0))
    return first.cast(np.int32), (position - first * _ONE).cast(np.uint16)


def _blend(near: Expression, far: Expression, weight: Expression) -> Expression:
    """The difference may wrap, but the whole fits 16 bits."""
    near, far = near.cast(np.uint16), far.cast(np.uint16)
    return _rounded((near << FRACTION_BITS) + (far - near) * weight).cast(np.uint8)


def _rounded(fixed_point: Expression) -> Expression:
    return (fixed_point + _ONE // 2) >> FRACTION_BITS


def _byte(fixed_point: Expression) -> Expression:
    return clamp(_rounded(fixed_point), 0, 255).cast(np.uint8)


def _coloured(context: Context, operator: FitFrame, luma: Expression, chroma: _Plane) -> View:
    """Each plane is gathered once, and each colour is then a pass over all three."""
    shape = (1, operator.height, operator.width, 1)
    luma = load(context.map(shape, luma))
    differences = [load(context.map(shape, chroma.sample([index]))).cast(np.int32) - NO_CHROMA for index in (0, 1)]
    pixels = View.allocate(np.dtype(np.uint8), (*shape[:3], 3))
    for channel, factors in enumerate(CHROMA[::-1] if operator.result == "bgr" else CHROMA):
        terms = (difference * factor for difference, factor in zip(differences, factors, strict=True) if factor)
        context.write(pixels.slice(3, channel, 1), _byte(sum(terms, luma)))
    return pixels


def _is_inside(context: Context, span: Span, table_shape: Shape, shape: Shape) -> Expression:
    """Whether the picture covers an index of the table's first axis."""
    offset = coordinate(0) - size(span.start)
    covered = context.map(table_shape, ((offset >= 0) & (offset < size(span.length))).cast(np.uint8))
    return load(covered.broadcast(shape)).differs(0)
