"""One thing that a model found, and the way from the model's coordinates to the photo's."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from ulna.graph.fitting import Fit, spans
from ulna.records import Array

Box = tuple[float, float, float, float]


@dataclass(frozen=True, eq=False)
class Detection:
    index: int
    """The class."""
    label: str | None
    score: float | None
    """None for a class of a semantic segmentation."""
    box: Box
    """Left, top, right and bottom, in the photo's pixels."""
    mask: Array | None = field(default=None, repr=False)
    """Booleans for `photo[detection.region]`, if the model segments."""

    @property
    def region(self) -> tuple[slice, slice]:
        """The rows and columns of the photo that the box touches."""
        left, top, right, bottom = self.box
        return slice(math.floor(top), math.ceil(bottom)), slice(math.floor(left), math.ceil(right))


@dataclass(frozen=True)
class Geometry:
    """Sizes are a height and a width."""

    photo: tuple[int, int]
    input: tuple[int, int]
    fit: Fit

    def in_photo(self, boxes: Array) -> Array:
        """Boxes of [..., 4] in the input's pixels, as far as they lie within the photo."""
        starts, lengths = np.array(spans(self.photo, self.input, self.fit))[[1, 0, 1, 0]].T
        sides = np.tile(self.photo[::-1], 2)
        return ((boxes - starts) * sides / lengths).clip(0, sides)

    def positions(self, axis: int, cells: int) -> Array:
        """Where each of the photo's pixel centers lies along a map of the input. Cell i reaches from i to i + 1."""
        start, length = map(int, spans(self.photo, self.input, self.fit)[axis])
        return (start + (np.arange(self.photo[axis]) + 0.5) * length / self.photo[axis]) * cells / self.input[axis]

    def nearest(self, cells: Array, outside: int) -> Array:
        """A map of the input as one of the photo. `outside` stands for what cropping kept from the model."""
        rows, columns = (
            np.floor(self.positions(axis, n)).clip(-1, n).astype(np.intp) for axis, n in enumerate(cells.shape)
        )
        return np.pad(cells, (0, 1), constant_values=outside)[rows][:, columns]

    def exceeds(self, cells: Array, threshold: float, region: tuple[slice, slice]) -> Array:
        """Where a map of the input, interpolated to a region of the photo, is above a threshold."""
        seen = []
        for axis, count in enumerate(cells.shape):
            positions = self.positions(axis, count)[region[axis]]
            seen.append((positions >= 0) & (positions <= count))
            first, fraction = np.divmod((positions - 0.5).clip(0, count - 1), 1)
            near, far = (cells.take(first.astype(np.intp) + step, axis, mode="clip") for step in (0, 1))
            cells = near + (far - near) * np.expand_dims(fraction, 1 - axis).astype(np.float32)
        return (cells > threshold) & seen[0][:, None] & seen[1]
