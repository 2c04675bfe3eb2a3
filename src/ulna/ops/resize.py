"""Resampling."""

from __future__ import annotations

import enum
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulna.errors import InputError, ModelError
from ulna.graph import Element, Operator, Shape, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least, minimum
from ulna.graph.types import FLOAT32, is_float, round_half_away
from ulna.ops.reduction import checked_result, require_axes
from ulna.ops.rounding import rounding_shift
from ulna.records import Array, Choice

FRACTION_BITS = 10
"""Of the positions between which signed codes are interpolated."""


class Interpolation(Choice):
    NEAREST = enum.auto()
    LINEAR = enum.auto()
    CUBIC = enum.auto()


class Coordinates(Choice):
    """Where in the input the output index i lies. The ratio is that of the input's extent to the output's."""

    ASYMMETRIC = enum.auto()
    """i * ratio."""
    CENTERS = enum.auto()
    """(i + 1/2) * ratio."""
    HALF_PIXEL = enum.auto()
    """(i + 1/2) * ratio - 1/2."""
    HALF_PIXEL_OR_ORIGIN = enum.auto()
    """As HALF_PIXEL, but 0 for an output of extent 1."""
    HALF_PIXEL_SYMMETRIC = enum.auto()
    """As HALF_PIXEL, moved so that what an output rounded down from `scales` leaves out is split evenly."""
    ALIGN_CORNERS = enum.auto()
    """i * ratio, with both extents less 1 if the output's exceeds 1."""
    ALIGN_CORNERS_CENTERS = enum.auto()
    """(i + 1/2) * the ratio of ALIGN_CORNERS. Only for the nearest element."""
    REGION = enum.auto()
    """Evenly spaced from the start of `region` to its end, or for an output of extent 1 at its middle."""


class Nearest(Choice):
    """How a position becomes an index."""

    FLOOR = enum.auto()
    CEILING = enum.auto()
    HALF_UP = enum.auto()
    HALF_DOWN = enum.auto()


ALIGNED = (Coordinates.ALIGN_CORNERS, Coordinates.ALIGN_CORNERS_CENTERS)
HALF_PIXELS = (Coordinates.HALF_PIXEL, Coordinates.HALF_PIXEL_OR_ORIGIN, Coordinates.HALF_PIXEL_SYMMETRIC)
CENTERED = (Coordinates.CENTERS, Coordinates.ALIGN_CORNERS_CENTERS, *HALF_PIXELS)
_IMAGE_COORDINATES = (Coordinates.ASYMMETRIC, Coordinates.HALF_PIXEL, Coordinates.ALIGN_CORNERS)


@dataclass(frozen=True)
class Resize(Operator):
    """Gives some axes new extents. Positions are float32, and the edge repeats beyond the input.

    Bilinear interpolation of 8-bit and 16-bit codes follows LiteRT: in fixed point if they are signed, and
    else in float32 with ties up. Other plain integers are interpolated as numbers and rounded.
    """

    interpolation: Interpolation
    axes: tuple[int, ...]
    """In increasing order."""
    sizes: Shape
    """One for each of the axes, as are `scales` and `region` if they are given."""
    coordinates: Coordinates = Coordinates.ASYMMETRIC
    nearest: Nearest = Nearest.FLOOR
    divides: bool = False
    """Whether positions are divided by output / input, not multiplied by input / output. Ties fall differently."""
    scales: tuple[float, ...] = ()
    """Output / input where `sizes` were rounded from that. Needs `divides`."""
    region: tuple[tuple[float, float], ...] = ()
    """Start and end, with 0 for the input's first index and 1 for its last."""
    fill: float = 0.0
    """The result where `region` leaves the input."""
    cubic_coefficient: float = -0.75
    excludes_outside: bool = False
    """Whether samples beyond the input get no weight, instead of repeating the edge."""
    antialias: bool = False
    """Whether the filter is stretched to cover all of an input that shrinks."""
    result: Element | None = None
    """The output's type, if it is not the input's."""
    on_real_values: bool = False
    """Whether quantized codes are decoded and the result encoded, instead of LiteRT's integer arithmetic."""

    @classmethod
    def of_image(
        cls, interpolation: Interpolation, sizes: Shape, align_corners: bool, half_pixel_centers: bool, **others: Any
    ) -> Resize:
        """Of [batch, height, width, channels], by TensorFlow's two flags."""
        if interpolation is Interpolation.NEAREST:
            modes = (Coordinates.ASYMMETRIC, Coordinates.CENTERS, *ALIGNED)
            nearest = Nearest.HALF_UP if align_corners else Nearest.FLOOR
            return cls(interpolation, (1, 2), sizes, modes[2 * align_corners + half_pixel_centers], nearest, **others)
        require(not (align_corners and half_pixel_centers), "aligned corners exclude half-pixel centers")
        return cls(interpolation, (1, 2), sizes, _IMAGE_COORDINATES[2 * align_corners + half_pixel_centers], **others)

    def infer(self, x: TensorType) -> TensorType:
        require_axes(x, self.axes)
        count = len(self.axes)
        require(len(self.sizes) == count and len(self.scales) in (0, count), f"{count} axes need as many sizes")
        require(len(self.region) == count * (self.coordinates is Coordinates.REGION), "the region does not fit")
        require(self.divides or not self.scales, "scales can only be divided by")
        require(all(2**-30 < scale < 2**30 for scale in self.scales), "scales must be positive and finite")
        numbers = (self.cubic_coefficient, *itertools.chain(*self.region))
        require(all(abs(number) < 2**30 for number in numbers), "the region and the coefficient must be finite")
        if self.interpolation is not Interpolation.NEAREST:
            require(is_float(x.dtype) or x.dtype.kind in "iu", f"cannot interpolate {x}")
            require(self.coordinates is not Coordinates.ALIGN_CORNERS_CENTERS, "aligned corners exclude centers")
        shape = list(x.shape)
        for axis, size in zip(self.axes, self.sizes, strict=True):
            fits = assume_at_least(size, 0) and assume_at_least(x.shape[axis], minimum(size, 1))
            require(fits, f"cannot resize {x} to {list(self.sizes)}")
            require(assume_at_least(2**24, size), f"float32 positions cannot tell {size} outputs apart")
            shape[axis] = size
        return checked_result(x, self.result).of_shape(shape)

    def is_on_codes(self, x: Element) -> bool:
        """Whether this is one of LiteRT's two bilinear routines for integers."""
        plain = not (self.on_real_values or self.divides or self.antialias or self.excludes_outside)
        bilinear = self.interpolation is Interpolation.LINEAR and len(self.axes) == 2
        narrow = x.dtype.name in ("uint8", "int8", "int16") and (self.result or x) == x
        return plain and bilinear and narrow and self.coordinates in _IMAGE_COORDINATES

    @property
    def tie_margin(self) -> float:
        """How near to a half the fraction of a position counts as one. A rounded scale misses most ties."""
        return 1e-6 * self.divides

    def positions(self, which: int, extent: int) -> Array:
        """Where each output lies along `axes[which]`, which in the input has that extent."""
        size, mode, single = int(self.sizes[which]), self.coordinates, np.float32
        index = np.arange(size, dtype=single) + single(0.5 * (mode in CENTERED))
        length = single(self.scales[which] * extent if self.scales else size)
        if mode is Coordinates.REGION:
            start, end = self.region[which]
            along = index.astype(np.float64) / (length - 1) if length > 1 else np.full(size, 0.5)
            return np.asarray((start + along * (end - start)) * (extent - 1), single)
        if mode in ALIGNED and length > 1:
            return index * (extent - 1) / (length - 1) if self.divides else index * ((extent - 1) / (length - 1))
        scale = single(self.scales[which]) if self.scales else length / extent
        position = index / scale if self.divides else index * (extent / length)
        if mode is Coordinates.HALF_PIXEL_OR_ORIGIN and size == 1:
            return np.zeros(1, single)
        if mode is Coordinates.HALF_PIXEL_SYMMETRIC:
            position += extent / 2 * (1 - size / length)
        return np.asarray(position - 0.5 * (mode in HALF_PIXELS))

    def taps(self, which: int, extent: int) -> tuple[Array, Array]:
        """The input indices that each output reads along `axes[which]`, and their weights: [taps, size] each."""
        position = self.positions(which, extent).astype(np.float64)
        if self.interpolation is Interpolation.NEAREST:
            half = 0.5 + self.tie_margin
            shift = {Nearest.HALF_UP: half, Nearest.HALF_DOWN: -half}.get(self.nearest, 0)
            index = (np.floor if self.nearest in (Nearest.FLOOR, Nearest.HALF_UP) else np.ceil)(position + shift)
            return np.clip(index, 0, extent - 1).astype(np.int64)[None], np.ones((1, len(index)))
        scale = self.scales[which] if self.scales else int(self.sizes[which]) / extent
        squeeze, cubic = min(scale, 1) if self.antialias else 1, self.interpolation is Interpolation.CUBIC
        reach = math.ceil((1 + cubic) / squeeze)
        index = np.floor(position).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        t, a = np.abs(index - position) * squeeze, self.cubic_coefficient
        weights = np.maximum(1 - t, 0)
        if cubic:
            weights = np.where(t <= 1, ((a + 2) * t - a - 3) * t * t + 1, a * (t - 1) * np.minimum(t - 2, 0) ** 2)
        if self.excludes_outside:
            weights = weights * ((index >= 0) & (index < extent))
        total = weights.sum(0)
        return np.clip(index, 0, extent - 1), weights / np.where(total, total, 1)

    def evaluate(self, x: Tensor) -> Array:
        result = self.result or x.element
        if 0 in self.sizes:
            return np.empty(self.infer(x.type).static_shape, result.dtype)
        if self.is_on_codes(x.element):
            routine = self._on_unsigned_codes if result.dtype.kind == "u" else self._on_signed_codes
            return routine(x.array).astype(result.dtype)
        copies = (self.interpolation is Interpolation.NEAREST or not self.axes) and result == x.element
        values = x.array if copies else x.real().astype(np.float64)
        for which, axis in enumerate(self.axes):
            indices, weights = self.taps(which, x.shape[axis])
            values = values.take(indices[0], axis) if copies else _blend(values, axis, indices, weights)
        if not copies:
            plain_integers = result.dtype.kind in "iu" and not result.quantization
            values = result.saturate(round_half_away(values)) if plain_integers else result.encode(values)
        for which, axis in enumerate(self.axes if self.region else ()):
            position = _along(axis, self.positions(which, x.shape[axis]), values)
            values = np.where((position < 0) | (position > x.shape[axis] - 1), result.encode(self.fill), values)
        return values

    def fixed_point_taps(self, which: int, extent: int) -> tuple[Array, Array]:
        """The two `taps` for signed codes. Their weights have `FRACTION_BITS`."""
        size, one = int(self.sizes[which]), 1 << FRACTION_BITS
        less = self.coordinates in ALIGNED and size > 1
        step = (one * (extent - less) + (size - less) // 2) // (size - less)
        position = np.arange(size) * step + (step // 2 - one // 2) * (self.coordinates in HALF_PIXELS)
        low, fraction = np.divmod(np.clip(position, 0, (extent - 1) * one), one)
        return np.stack([low, np.minimum(low + 1, extent - 1)]), np.stack([one - fraction, fraction])

    def float32_taps(self, which: int, extent: int) -> tuple[Array, Array]:
        """The two `taps` for unsigned codes, where the last bit of a weight can decide a tie."""
        position = self.positions(which, extent)
        low = np.maximum(np.floor(position), 0)
        indices = np.clip([low, np.ceil(position)], 0, extent - 1).astype(np.int64)
        return indices, np.stack([1 - (position - low), position - low])

    def _on_signed_codes(self, codes: Array) -> Array:
        values = codes.astype(np.int64)
        for which, axis in enumerate(self.axes):
            values = _blend(values, axis, *self.fixed_point_taps(which, codes.shape[axis]))
        return rounding_shift(values, 2 * FRACTION_BITS)

    def _on_unsigned_codes(self, codes: Array) -> Array:
        rows, columns = (zip(*self.float32_taps(i, codes.shape[axis]), strict=True) for i, axis in enumerate(self.axes))
        (vertical, horizontal), total = self.axes, np.zeros((), np.float32)
        for (column, across), (row, down) in itertools.product(columns, rows):
            corner = codes.take(row, vertical).take(column, horizontal)
            total = total + corner * _along(vertical, down, codes) * _along(horizontal, across, codes)
        return np.asarray(total + 0.5)


@dataclass(frozen=True)
class DynamicResize(Operator):
    """A resize whose scales or region are data: float32 [axes] and [axes, 2]. Each replaces the layer's own."""

    layer: Resize

    def infer(self, x: TensorType, scales: TensorType | None, region: TensorType | None) -> TensorType:
        count = len(self.layer.axes)
        require(self.layer.divides and (self.layer.region or not region), "the layer takes no such scales or region")
        for given, shape in ((scales, (count,)), (region, (count, 2))):
            require(not given or given == FLOAT32.of_shape(shape), f"{given} is not float32{list(shape)}")
        return self.layer.infer(x)

    def evaluate(self, x: Tensor, scales: Tensor | None, region: Tensor | None) -> Array:
        layer = replace(self.layer, scales=tuple(scales.array.tolist())) if scales else self.layer
        layer = replace(layer, region=tuple(map(tuple, region.array.tolist()))) if region else layer
        try:
            layer.infer(x.type)
        except ModelError as error:
            raise InputError(str(error)) from error
        return layer.evaluate(x)


def _blend(values: Array, axis: int, indices: Array, weights: Array) -> Array:
    taps = zip(indices, weights, strict=True)
    return np.asarray(sum(values.take(index, axis) * _along(axis, weight, values) for index, weight in taps))


def _along(axis: int, numbers: Array, like: Array) -> Array:
    return numbers.reshape(-1, *[1] * (like.ndim - 1 - axis))
