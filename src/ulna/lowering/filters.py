"""The tables through which a resize reads along one axis.

They are constants where the sizes are known. Otherwise small kernels fill them, which costs nothing beside the image.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ulna.graph import Dimension, dimensions
from ulna.graph.types import DType
from ulna.lowering.context import Context
from ulna.lowering.expression import Expression, call, coordinate, literal, load, maximum, minimum, select, size
from ulna.lowering.functions import multiply_add
from ulna.lowering.views import View
from ulna.ops.resize import ALIGNED, CENTERED, FRACTION_BITS, HALF_PIXELS, Coordinates, Interpolation, Nearest, Resize
from ulna.records import Array


class Filter(NamedTuple):
    """For each output index along an axis, the input indices that it reads and their weights: [taps, outputs] each."""

    axis: int
    indices: View
    weights: View

    @property
    def taps(self) -> Dimension:
        return self.indices.shape[0]

    @property
    def outputs(self) -> Dimension:
        return self.indices.shape[1]


@dataclass(frozen=True)
class ResizedAxis:
    """`axes[which]` of the operator, which in the input has that extent. Its scale and its region may be data."""

    context: Context
    operator: Resize
    which: int
    extent: Dimension
    scales: View | None = None
    region: View | None = None

    @property
    def axis(self) -> int:
        return self.operator.axes[self.which]

    @property
    def outputs(self) -> Dimension:
        return self.operator.sizes[self.which]

    @property
    def _is_known(self) -> bool:
        return isinstance(self.extent, int) and isinstance(self.outputs, int) and not (self.scales or self.region)

    def filter(self, dtype: DType) -> Filter:
        """`Resize.taps`."""
        operator = self.operator
        if self._is_known:
            return self._constant(*operator.taps(self.which, int(self.extent)), dtype)
        shape = (1 if operator.interpolation is Interpolation.NEAREST else 2 * self._reach, self.outputs)
        # This also keeps a position that is not a number within the range of an index.
        position = maximum(minimum(self._position(shape), 2.0**30), -(2.0**30))
        low = call("floor", position)
        if operator.interpolation is Interpolation.NEAREST:
            indices = self._inside(shape, low.cast(np.int32) + self._rounds_up(position - low).cast(np.int32))
            return Filter(self.axis, indices, View.of_array(np.ones((1, 1), dtype)).broadcast(shape))
        offset = coordinate(0) + size(1 - self._reach)
        index = low.cast(np.int32) + offset
        distance = abs(offset.cast(dtype) - (position - low).cast(dtype))
        weight = self._weight(distance * minimum(self._scale(shape), 1).cast(dtype) if operator.antialias else distance)
        if operator.excludes_outside:
            weight = select((index >= 0) & (index < size(self.extent)), weight, 0)
        weights = self.context.map(shape, weight)
        if operator.antialias or operator.excludes_outside:
            totals = self.context.reduce(shape[1:], shape[:1], load(weights.transpose((1, 0))), "add")
            total = load(totals.broadcast(shape))
            weights = self.context.map(shape, load(weights) / select(total.equals(0), 1, total))
        return Filter(self.axis, self._inside(shape, index), weights)

    def fixed_point_filter(self, dtype: DType) -> Filter:
        """`Resize.fixed_point_taps`."""
        operator, shape, one = self.operator, (2, self.outputs), 1 << FRACTION_BITS
        if self._is_known:
            return self._constant(*operator.fixed_point_taps(self.which, int(self.extent)), dtype)
        less = dimensions.minimum(dimensions.maximum(self.outputs - 1, 0), 1) * (operator.coordinates in ALIGNED)
        gaps = dimensions.maximum(self.outputs - less, 1)
        step = (one * (self.extent - less) + gaps // 2) // gaps
        start = (step // 2 - one // 2) * (operator.coordinates in HALF_PIXELS)
        position = coordinate(1).cast(np.int64) * size(step, np.int64) + size(start, np.int64)
        position = minimum(maximum(position, 0), size((self.extent - 1) * one, np.int64))
        fraction = (position & (one - 1)).cast(dtype)
        indices = self._inside(shape, (position >> FRACTION_BITS).cast(np.int32) + coordinate(0))
        return Filter(self.axis, indices, self._pair(one - fraction, fraction))

    def float32_filter(self) -> Filter:
        """`Resize.float32_taps`."""
        if self._is_known:
            return self._constant(*self.operator.float32_taps(self.which, int(self.extent)), np.dtype(np.float32))
        position = self._position(shape := (2, self.outputs))
        low = maximum(call("floor", position), 0)
        indices = self._inside(shape, select(coordinate(0).equals(0), low, call("ceiling", position)).cast(np.int32))
        return Filter(self.axis, indices, self._pair(1 - (position - low), position - low))

    def outside(self) -> View:
        """For each output, whether its place in the region lies beyond the input."""
        position = self._position(shape := (1, self.outputs))
        return self.context.map(shape, (position < 0) | (position > size(self.extent - 1, np.float32)))

    def _constant(self, indices: Array, weights: Array, dtype: DType) -> Filter:
        return Filter(self.axis, View.of_array(indices.astype(np.int32)), View.of_array(weights.astype(dtype)))

    def _inside(self, shape: dimensions.Shape, index: Expression) -> View:
        """The edge repeats beyond the input."""
        return self.context.map(shape, minimum(maximum(index, 0), size(self.extent - 1)))

    def _pair(self, first: Expression, second: Expression) -> View:
        return self.context.map((2, self.outputs), select(coordinate(0).equals(0), first, second))

    @property
    def _reach(self) -> Dimension:
        """Enough taps on either side of a position."""
        operator, reach = self.operator, 1 + (self.operator.interpolation is Interpolation.CUBIC)
        if not operator.antialias:
            return reach
        if operator.scales and not self.scales:
            return math.ceil(reach / min(operator.scales[self.which], 1))
        # A size that was rounded from a scale may be up to a half too large.
        halves = dimensions.maximum(2 * self.outputs - bool(self.scales), 1)
        return dimensions.maximum(dimensions.ceiling_divide(2 * reach * self.extent, halves), reach)

    def _weight(self, distance: Expression) -> Expression:
        if self.operator.interpolation is Interpolation.LINEAR:
            return maximum(1 - distance, 0)
        a, left = self.operator.cubic_coefficient, minimum(distance - 2, 0)
        near = multiply_add(multiply_add(distance, a + 2, -a - 3), distance * distance, 1)
        return select(distance <= 1, near, (distance - 1) * a * left * left)

    def _rounds_up(self, fraction: Expression) -> Expression:
        margin = self.operator.tie_margin
        return {
            Nearest.FLOOR: fraction >= 1,
            Nearest.CEILING: fraction > 0,
            Nearest.HALF_UP: fraction - 0.5 >= -margin,
            Nearest.HALF_DOWN: fraction - 0.5 > margin,
        }[self.operator.nearest]

    def _scale(self, shape: dimensions.Shape) -> Expression:
        if self.scales:
            return load(self.scales.index(0, self.which).broadcast(shape))
        if self.operator.scales:
            return literal(self.operator.scales[self.which], np.float32)
        return size(self.outputs, np.float32) / size(self.extent, np.float32)

    def _position(self, shape: dimensions.Shape) -> Expression:
        """`Resize.positions`, over [taps, outputs]."""
        operator, mode = self.operator, self.operator.coordinates
        given, wanted, scale = size(self.extent, np.float32), size(self.outputs, np.float32), self._scale(shape)
        index = coordinate(1).cast(np.float32) + 0.5 * (mode in CENTERED)
        length = given * scale if operator.scales or self.scales else wanted
        if mode is Coordinates.REGION:
            start, end = (
                load(self.region.index(0, self.which).index(0, side).broadcast(shape)).cast(np.float64)
                if self.region
                else literal(operator.region[self.which][side], np.float64)
                for side in range(2)
            )
            along = select(length > 1, index.cast(np.float64) / (length - 1).cast(np.float64), 0.5)
            return ((start + along * (end - start)) * size(self.extent - 1, np.float64)).cast(np.float32)
        position = index / scale if operator.divides else index * (given / length)
        if mode in ALIGNED:
            aligned = index * (given - 1) / (length - 1) if operator.divides else index * ((given - 1) / (length - 1))
            return select(length > 1, aligned, position)
        if mode is Coordinates.HALF_PIXEL_SYMMETRIC:
            position += given / 2 * (1 - wanted / length)
        position -= 0.5 * (mode in HALF_PIXELS)
        return select(wanted > 1, position, 0) if mode is Coordinates.HALF_PIXEL_OR_ORIGIN else position
