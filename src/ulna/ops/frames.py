"""From a camera's frame to the pixels that a model takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ulna.graph import Dimension, Element, Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least, assume_equal
from ulna.graph.fitting import LETTERBOX_GREY, Colours, Fit, Span, spans
from ulna.records import Array

FRACTION_BITS = 8
"""Of positions between pixels, and of the colour matrices."""
LUMA = (77, 150, 29)
"""Of red, green and blue, by BT.601."""
VIDEO_BLACK, VIDEO_GAIN, NO_CHROMA = 16, 298, 128
CHROMA = ((0, 409), (-100, -208), (516, 0))
"""What U and V add to red, green and blue, by BT.601 in video range."""
LONGEST_SIDE = 1 << 20
_BYTES = Element(np.dtype(np.uint8))


@dataclass(frozen=True)
class FitFrame(Operator):
    """Resizes a uint8 frame, and converts its colours, to uint8 of [1, height, width, 1 or 3].

    The frame is [rows, columns, 3], or [rows, columns] if it is grey. NV12 is [rows * 3 / 2, columns]: the luma, and
    then rows of alternating U and V at half its resolution.

    Interpolation is bilinear between pixel centers, first down and then across, and rounds to a byte each time. All
    arithmetic is on integers, so every backend gives the same pixels.
    """

    colours: Colours
    height: int
    width: int
    fit: Fit = "stretch"
    result: Literal["rgb", "bgr", "grey"] = "rgb"
    fill: int = LETTERBOX_GREY

    @property
    def channels(self) -> int:
        return 1 if self.result == "grey" else 3

    def picture(self, shape: tuple[Dimension, ...]) -> tuple[Dimension, Dimension]:
        """The rows and columns of the picture in a frame of this shape."""
        return shape[0] // 3 * 2 if self.colours == "nv12" else shape[0], shape[1]

    def spans(self, shape: tuple[Dimension, ...]) -> tuple[Span, Span]:
        return spans(self.picture(shape), (self.height, self.width), self.fit)

    def infer(self, frame: TensorType) -> TensorType:
        rank = 3 if self.colours in ("rgb", "bgr") else 2
        fits = frame.element == _BYTES and frame.rank == rank and assume_equal(frame.shape[2:], (3,) * (rank - 2))
        require(fits, f"{frame} is not a frame of {self.colours}")
        require(0 <= self.fill <= 255, f"a letterbox cannot be filled with {self.fill}")
        for side in (*frame.shape[:2], self.height, self.width):
            fits = assume_at_least(side, 1) and assume_at_least(LONGEST_SIDE, side)
            require(fits, f"a picture's side must have from 1 to {LONGEST_SIDE:,} pixels, not {side}")
        if self.colours == "nv12":
            fits = assume_equal((frame.shape[0] % 3, frame.shape[1] % 2), (0, 0))
            require(fits, f"{frame} is not NV12, which has an even width, and half as many rows again as its height")
        return _BYTES.of_shape((1, self.height, self.width, self.channels))

    def evaluate(self, frame: Tensor) -> Array:
        self.infer(frame.type)
        (rows, columns), pixels = self.spans(frame.shape), np.atleast_3d(frame.array)

        def resized(plane: Array) -> Array:
            return _resampled(_resampled(plane, 0, rows, self.height), 1, columns, self.width)

        if self.colours == "nv12":
            height = int(self.picture(frame.shape)[0])
            luma = VIDEO_GAIN * (resized(pixels[:height]) - VIDEO_BLACK)
            chroma = resized(pixels[height:].reshape(height // 2, -1, 2)) - NO_CHROMA
            pixels = _rounded(luma if self.result == "grey" else luma + chroma @ np.transpose(CHROMA)).clip(0, 255)
        else:
            pixels = resized(pixels[..., ::-1] if self.colours == "bgr" else pixels)
        if pixels.shape[2] > self.channels:
            pixels = _rounded(pixels @ LUMA)[..., None]
        result = np.full((1, self.height, self.width, self.channels), self.fill, np.uint8)
        inside = tuple(slice(max(int(start), 0), int(start + length)) for start, length in (rows, columns))
        result[0][inside] = (pixels[..., ::-1] if self.result == "bgr" else pixels)[inside]
        return result


def _rounded(fixed_point: Array) -> Array:
    return (fixed_point + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS


def _resampled(pixels: Array, axis: int, span: Span, count: int) -> Array:
    extent, one, start, length = pixels.shape[axis], 1 << FRACTION_BITS, int(span.start), int(span.length)
    centers = ((2 * (np.arange(count) - start) + 1) * extent * one + length) // (2 * length)
    first, fraction = np.divmod((centers - one // 2).clip(0, (extent - 1) * one), one)
    fraction = fraction.reshape(-1, *[1] * (2 - axis))
    near, far = (pixels.take(indices, axis, mode="clip").astype(np.int64) for indices in (first, first + 1))
    return _rounded(near * (one - fraction) + far * fraction)
