"""Boxes and masks on a copy of a photo."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ulna.errors import InputError
from ulna.records import Array
from ulna.text import abridged, printable
from ulna.vision.detection import Detection

if TYPE_CHECKING:
    from PIL.Image import Image

_GOLDEN_TURN = 0.618
"""Of the colour wheel, from one class to the next, so that no two come close soon."""
_MASK_OPACITY = 115


def draw(photo: Image | Array, detections: Sequence[Detection]) -> Image:
    """An RGB copy of a Pillow image, or of a uint8 array of RGB or grey, with each detection and its label."""
    from PIL import Image, ImageDraw, ImageFont

    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.ndim < 2 or photo.shape[2:] not in ((), (3,)):
            raise InputError(f"cannot draw on {photo.dtype}{list(photo.shape)}: it is not uint8 of RGB or grey")
        photo = Image.fromarray(photo)
    canvas = photo.convert("RGB")
    line = max(round(max(canvas.size) / 320), 1)
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(max(7 * line, 11))
    for detection in detections:
        if detection.mask is not None:
            rows, columns = detection.region
            opacity = Image.fromarray(detection.mask.astype(np.uint8) * _MASK_OPACITY)
            canvas.paste(_colour(detection.index), (columns.start, rows.start), opacity)
    for detection in reversed(detections):  # The best ends on top.
        (left, top, right, bottom), colour = detection.box, _colour(detection.index)
        pen.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), outline=colour, width=line)
        caption = abridged(printable(detection.label or str(detection.index)))
        caption += "" if detection.score is None else f" {detection.score:.2f}"
        _, _, width, height = (side + 2 * line for side in pen.textbbox((0, 0), caption, font))
        x, y = max(min(left, canvas.width - width), 0), top - height if top >= height else top
        pen.rectangle((x, y, x + width, y + height), colour)
        pen.text((x + line, y), caption, "black", font)
    return canvas


def _colour(index: int) -> tuple[int, ...]:
    """Light enough for black text."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.33 + index * _GOLDEN_TURN) % 1, 0.65, 1))
