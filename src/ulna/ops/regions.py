"""Pooling the regions of an image that a detector proposes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ulna.errors import InputError
from ulna.graph import Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least, assume_equal
from ulna.graph.types import is_float
from ulna.records import Array

MOST_SAMPLES = 2**12
"""Along one side of a cell."""


@dataclass(frozen=True)
class RegionAlign(Operator):
    """Cuts each region into cells, and pools bilinear samples of each cell: RoIAlign.

    Takes images [batch, height, width, channels], regions [count, 4] as (left, top, right, bottom), and the
    index of each region's image. Gives [count, *size, channels].
    """

    size: tuple[int, int]
    scale: float = 1.0
    """From the regions' units to pixels."""
    samples: int = 0
    """Along each side of a cell. Zero means one for each pixel that the side reaches over."""
    half_pixel: bool = True
    """Whether pixel centers lie at halves. If not, a region is also widened to at least one pixel."""
    takes_largest: bool = False
    """Whether a cell is the largest weighted neighbour of any sample, instead of the samples' mean."""

    def infer(self, x: TensorType, regions: TensorType, images: TensorType) -> TensorType:
        require(
            x.rank == 4 and is_float(x.dtype) and all(assume_at_least(n, 1) for n in x.shape[1:3]), f"cannot pool {x}"
        )
        require(
            is_float(regions.dtype) and images.dtype.kind in "iu" and assume_equal(regions.shape, (*images.shape, 4)),
            f"the regions {regions} do not fit their images' indices {images}",
        )
        require(images.rank == 1 and len(self.size) == 2 and min(self.size) > 0, "each region needs rows and columns")
        require(0 <= self.samples <= MOST_SAMPLES, f"cannot take {self.samples} samples")
        return x.with_shape((images.shape[0], *self.size, x.shape[3]))

    def evaluate(self, x: Tensor, regions: Tensor, images: Tensor) -> Array:
        pixels, corners = x.real(), regions.real() * np.float32(self.scale) - 0.5 * self.half_pixel
        cells = np.zeros((len(corners), *self.size, x.shape[3]), pixels.dtype)
        for cell, image, (left, top, right, bottom) in zip(cells, images.array, corners, strict=True):
            if not 0 <= image < len(pixels):
                raise InputError(f"a region lies in image {image} of {len(pixels)}")
            rows, down = self._neighbours(top, bottom, self.size[0], x.shape[1])
            columns, across = self._neighbours(left, right, self.size[1], x.shape[2])
            weights = down[:, :, None, None] * across
            terms = pixels[image][rows[:, :, None, None], columns] * weights[..., None]
            if terms.size:
                samples = down.shape[1] * across.shape[1] // 4
                cell[...] = terms.max((1, 3)) if self.takes_largest else terms.sum((1, 3)) / samples
        return x.element.encode(cells)

    def _neighbours(self, start: float, end: float, cells: int, extent: int) -> tuple[Array, Array]:
        """Along one axis, the two pixels around each sample and their weights, as [cells, 2 * samples]."""
        side = (end - start if self.half_pixel else max(end - start, 1)) / cells
        if not (abs(side) <= MOST_SAMPLES and math.isfinite(start)):
            raise InputError(f"a region from {start} to {end} is too large to sample")
        samples = self.samples or max(math.ceil(side), 0)
        positions = start + side * (np.arange(cells)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1))
        low, fraction = np.divmod(np.clip(positions, 0, extent - 1), 1)
        near = (positions >= -1) & (positions <= extent)
        indices = np.hstack([low, np.minimum(low + 1, extent - 1)]).astype(np.intp)
        return indices, np.hstack([(1 - fraction) * near, fraction * near])


@dataclass(frozen=True)
class RegionMaximum(Operator):
    """The largest pixel in each cell of a grid, or zero where the cell holds none: RoIPool.

    Takes float images [batch, height, width, channels], the int32 edges of each region's rows [count, rows + 1] and
    columns [count, columns + 1], and the int32 index of its image. Gives [count, rows, columns, channels].
    """

    def infer(self, x: TensorType, rows: TensorType, columns: TensorType, images: TensorType) -> TensorType:
        require(
            x.rank == 4 and is_float(x.dtype) and all(assume_at_least(n, 1) for n in x.shape[:3]), f"cannot pool {x}"
        )
        require(images.rank == 1 and images.dtype == np.int32, f"{images} are not the indices of images")
        for edges in (rows, columns):
            require(
                edges.rank == 2
                and edges.dtype == np.int32
                and assume_equal(edges.shape[0], images.shape[0])
                and assume_at_least(edges.shape[1], 2),
                f"{edges} are not the edges of cells for {images}",
            )
        return x.with_shape((images.shape[0], rows.shape[1] - 1, columns.shape[1] - 1, x.shape[3]))

    def evaluate(self, x: Tensor, rows: Tensor, columns: Tensor, images: Tensor) -> Array:
        pixels, down, across = x.real(), np.maximum(rows.array, 0), np.maximum(columns.array, 0)
        cells = np.zeros((len(down), down.shape[1] - 1, across.shape[1] - 1, x.shape[3]), pixels.dtype)
        for region, row, column in np.ndindex(cells.shape[:3]):
            if not 0 <= (image := images.array[region]) < len(pixels):
                raise InputError(f"a region lies in image {image} of {len(pixels)}")
            cell = pixels[image, slice(*down[region, row : row + 2]), slice(*across[region, column : column + 2])]
            if cell.size:
                cells[region, row, column] = cell.max((0, 1))
        return x.element.encode(cells)
