"""Fitting a frame: one pass blends the rows that are needed, and a second blends across them through tables.

What converts, normalizes and quantizes the pixels fuses into the second. Its constants are repeated for each pixel of
a row, so that vectors run along the row and not over three channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulna.graph import Dimension, Node, Shape
from ulna.graph.fitting import Span
from ulna.lowering import quantized
from ulna.lowering.blend_pixels import SLACK, BlendPixels, blend, slots
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, coordinate, load, maximum, minimum, result, select, size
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
        colours = (plane.sample([0] * operator.channels).cast(np.int32) - VIDEO_BLACK) * VIDEO_GAIN
        if operator.result != "grey":
            chroma = _Plane.of(context, operator, spans, rows.slice(0, height, frame.shape[0] // 3), width // 2, 2)
            for index, factors in enumerate(np.transpose(CHROMA[::-1] if operator.result == "bgr" else CHROMA)):
                row = quantized.constant(np.tile(factors, (operator.width, 1)), np.int32, shape)
                colours += (chroma.sample([index] * 3).cast(np.int32) - NO_CHROMA) * row
        pixels = clamp(_rounded(colours), 0, 255).cast(np.uint8)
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
    pixels: View
    """As the input of `BlendPixels`, with a row for each of the output's that shows the picture."""
    rows: View
    offsets: View
    weights: View
    depth: int

    @classmethod
    def of(
        cls, context: Context, operator: FitFrame, spans: tuple[Span, Span], frame: View, width: Dimension, depth: int
    ) -> _Plane:
        (start, shown), (height, length) = spans[0], frame.shape
        top, count = (start, shown) if operator.fit == "letterbox" else (0, operator.height)
        taps = _taps(Span(start - top, shown), height)
        first, weight = (load(context.map((count,), column).expand(1, length)) for column in taps)
        near, far = (load(frame.slice(0, 0, count, 0), (row, height, frame.strides[0])) for row in (first, first + 1))
        pixels = View.allocate(frame.dtype, (count, length + SLACK))
        context.write(pixels.slice(1, 0, length), blend(near, far, weight))

        first, weight = _taps(spans[1], width)
        rows = context.map((operator.height,), coordinate(0) - size(top))
        offsets = context.map((operator.width,), first * depth)
        return cls(context, operator, pixels, rows, offsets, context.map((operator.width, slots(depth)), weight), depth)

    def sample(self, channels: Sequence[int]) -> Expression:
        """Over [1, height, width, channels]: those of the plane's own channels."""
        output = View.allocate(self.pixels.dtype, (1, self.operator.height, self.operator.width, len(channels)))
        tables = self.rows, self.offsets, self.weights
        return load(
            self.context.emit(BlendPixels(output, result(np.uint8), self.pixels, *tables, self.depth, tuple(channels)))
        )


def _taps(span: Span, extent: Dimension) -> tuple[Expression, Expression]:
    """For each index of axis 0: the first of two pixels, and the second's weight."""
    start, length, pixels = (size(dimension, np.int64) for dimension in (*span, extent))
    center = (((coordinate(0).cast(np.int64) - start) * 2 + 1) * pixels * _ONE + length) / (length * 2)
    position = minimum(maximum(center - _ONE // 2, 0), (pixels - 1) * _ONE)
    return (position >> FRACTION_BITS).cast(np.int32), (position & (_ONE - 1)).cast(np.uint16)


def _rounded(fixed_point: Expression) -> Expression:
    return (fixed_point + _ONE // 2) >> FRACTION_BITS


def _is_inside(context: Context, span: Span, table_shape: Shape, shape: Shape) -> Expression:
    """Whether the picture covers an index of the table's first axis."""
    offset = coordinate(0) - size(span.start)
    covered = context.map(table_shape, ((offset >= 0) & (offset < size(span.length))).cast(np.uint8))
    return load(covered.broadcast(shape)).differs(0)
