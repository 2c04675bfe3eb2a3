"""Cutting regions out of images [batch, height, width, channels], each to one (height, width)."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulna import builder as nn
from ulna.builder import Tensor
from ulna.builder.steps import element, integers, one_of
from ulna.builder.tensor import Operand, stored, value_of, values_of
from ulna.compute.kinds import real, require_eighths, require_kind, stored_like
from ulna.graph import Quantization, require
from ulna.graph.rewrite import apply
from ulna.limits import MOST_ELEMENTS
from ulna.ops.cast import Cast
from ulna.ops.indexing import Gather
from ulna.ops.regions import RegionAlign, RegionMaximum
from ulna.records import Array

_BLENDS = {"bilinear": True, "nearest": False}


def roi_align(
    x: Operand,
    regions: Operand,
    size: Sequence[int],
    *,
    scale: float = 1.0,
    samples: int = 0,
    quantization: Quantization | None = None,
) -> Tensor:
    """Average bilinear samples in each cell of the regions [count, 5]: (image, left, top, right, bottom).

    `scale` turns their units into pixels. `samples` is the count along each side of a cell; 0 is one for each pixel.
    Quantized images take regions of uint16 eighths, in which the image's index is a plain number.
    """
    images = Tensor(value_of(x))
    boxes = Tensor(value_of(regions) if images.quantization else values_of(x, regions)[1])
    _require_regions(boxes)
    pixels, corners = images, boxes[:, 1:]
    if images.quantization:
        require_kind("quantized images", images, "QASYMM8", "QASYMM8_SIGNED")
        require_eighths("the regions of quantized images", boxes, "QASYMM16")
        pixels, corners = real(images), real(corners)
    layer = RegionAlign(_cells(size), float(scale), operator.index(samples), half_pixel=False)
    pooled = apply(layer, *map(value_of, (pixels, corners, boxes[:, 0].astype("int32"))))
    return stored_like(images, Tensor(pooled), quantization)


def roi_pool(
    x: Operand, regions: Operand, size: Sequence[int], *, scale: float = 1.0, quantization: Quantization | None = None
) -> Tensor:
    """The maximum in each cell of the uint16 regions [count, 5]: (image, left, top, right, bottom).

    A region's corner and size are multiplied by `scale` and rounded, and its cells' edges are rounded down. A cell
    that holds no pixel gives zero.
    """
    images, boxes = Tensor(value_of(x)), Tensor(value_of(regions))
    require_kind("the images", images, "F32", "F16", "QASYMM8", "QASYMM8_SIGNED")
    require_kind("the regions", boxes, "U16")
    _require_regions(boxes)
    require(0 < scale < math.inf, "the scale must be positive and finite")

    def rounded(pixels: Tensor) -> Tensor:
        return Tensor(apply(Cast(element("int32"), rounds=True), value_of(pixels * scale))).astype("float32")

    def edges(start: Tensor, end: Tensor, cells: int) -> Tensor:
        shares = np.arange(cells + 1, dtype=np.float32) / np.float32(cells)
        return (nn.floor(nn.maximum(rounded(end - start), 1) * shares) + rounded(start)).astype("int32")

    (height, width), (left, top, right, bottom) = _cells(size), (real(boxes[:, side, None]) for side in range(1, 5))
    operands = real(images), edges(top, bottom, height), edges(left, right, width), boxes[:, 0].astype("int32")
    return stored_like(images, Tensor(apply(RegionMaximum(), *map(value_of, operands))), quantization)


def crop_resize(
    x: Operand,
    boxes: Operand,
    images: Operand,
    size: Sequence[int],
    *,
    method: str = "bilinear",
    extrapolation: float = 0.0,
) -> Tensor:
    """Crop each of the boxes [count, 4] from the image that `images` [count] names, and resize it, as float32.

    A box is (top, left, bottom, right), from 0 at the first pixel to 1 at the last, and is rounded to whole pixels. One
    that ends before it starts is mirrored. The crop is sampled from its top left, by "bilinear" or "nearest". A pixel
    outside the image or the crop is `extrapolation`.
    """
    pixels, corners, numbers = (Tensor(value_of(operand)) for operand in (x, boxes, images))
    require_kind("the images", pixels, "U8", "U16", "S16", "U32", "S32", "F16", "F32")
    require_kind("the boxes", corners, "F32")
    require_kind("the images' indices", numbers, "S32")
    require(pixels.ndim == 4 and all(pixels.shape), f"expected [batch, height, width, channels], not {pixels!r}")
    require(numbers.ndim == 1 and corners.shape == (*numbers.shape, 4), "expected a box of four numbers for each index")
    (batch, height, width, channels), cells = value_of(pixels).type.static_shape, _cells(size)
    blends = one_of(_BLENDS, method)
    rows = _taps(corners[:, 0, None, None], corners[:, 2, None, None], height, np.arange(cells[0])[:, None], blends)
    columns = _taps(corners[:, 1, None, None], corners[:, 3, None, None], width, np.arange(cells[1]), blends)
    # Unlike `take`, this fails the run on a negative index.
    first_rows = Tensor(apply(Gather(0), stored(np.arange(batch) * height, "int32"), value_of(numbers)))[:, None, None]

    def term(row: _Tap, column: _Tap) -> Tensor:
        found = nn.take(pixels.reshape(-1, channels), (first_rows + row.pixel) * width + column.pixel, 0)
        found = nn.where((row.is_inside & column.is_inside)[..., None], real(found), extrapolation)
        return found * (row.weight * column.weight)[..., None] if blends else found

    first, *others = (term(row, column) for row in rows for column in columns)
    return sum(others, first)


class _Tap(NamedTuple):
    """For each box and each place along one axis of the result, a pixel that it reads."""

    pixel: Tensor
    is_inside: Tensor
    weight: Tensor


def _taps(start: Tensor, end: Tensor, extent: int, places: Array, blends: bool) -> list[_Tap]:
    first, last = (nn.floor(side * (extent - 1) + 0.5) for side in (start, end))
    length = abs(last - first) + 1
    position = length / places.size * places.astype(np.float32)
    near = nn.floor(position)

    def tap(offset: Tensor, weight: Tensor) -> _Tap:
        index = nn.where(last < first, first - offset, first + offset)
        is_inside = (offset < length) & (index >= 0) & (index < extent)
        return _Tap(nn.where(is_inside, index, 0).astype("int32"), is_inside, weight)

    return [tap(near, 1 - (position - near)), tap(near + 1, position - near)][: 1 + blends]


def _require_regions(regions: Tensor) -> None:
    require(regions.ndim == 2 and regions.shape[1] == 5, f"expected regions of [count, 5], not {list(regions.shape)}")


def _cells(size: Sequence[int]) -> tuple[int, int]:
    cells = integers(size, 2)
    require(len(cells) == 2 and min(cells) > 0, f"the size must be a positive (height, width), not {size!r}")
    require(math.prod(cells) <= MOST_ELEMENTS, f"a size of {size!r} is too large")
    return cells[0], cells[1]
