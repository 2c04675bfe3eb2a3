"""Pooling over windows of [batch, *space, channels]."""

from __future__ import annotations

import enum
import functools
from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np

from ulna.graph import Element, Operator, Shape, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least, ceiling_divide, maximum, minimum
from ulna.graph.types import is_float
from ulna.ops.elementwise import is_real
from ulna.ops.reduction import Reduction, checked_result, identity
from ulna.ops.windows import Window
from ulna.records import Array, Choice


class Pooling(Choice):
    MAXIMUM = enum.auto()
    AVERAGE = enum.auto()
    ROOT_MEAN_SQUARE = enum.auto()
    """Known as L2 pooling."""
    SUM = enum.auto()


@dataclass(frozen=True)
class Pool(Operator):
    """Padding takes no part in a window. An integer average is that of the raw codes, ties away from zero.

    A window that lies wholly in the padding gives zero, or as a maximum the lowest value of the type.
    """

    kind: Pooling
    window: Window
    counts_padding: bool = False
    """Whether the divisor of a mean includes the padding, as zeros. What `ceiling` adds is never counted."""
    ceiling: bool = False
    """Whether a last window that reaches beyond the padding is kept."""
    drops_outside: bool = False
    """Whether the last window is dropped if it starts beyond the input."""
    empty_is_zero: bool = False
    """Whether a maximum, too, is zero for a window that lies wholly in the padding."""
    result: Element | None = None
    """The output's type, if it is not the input's."""
    on_real_values: bool = False
    """Whether quantized codes are decoded and the result encoded, instead of LiteRT's integer arithmetic."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank == len(self.window.size) + 2, f"cannot pool {x} over {len(self.window.size)} axes")
        result = checked_result(x, self.result)
        require(is_real(x.element) or (x.dtype.kind in "iu" and self.is_on_codes(x.element)), f"cannot pool {x}")
        space = self.output_space(x.shape[1:-1])
        require(all(assume_at_least(n, 1) for n in space), f"a window of {list(self.window.spans)} does not fit {x}")
        return result.of_shape((x.shape[0], *space, x.shape[-1]))

    def is_on_codes(self, x: Element) -> bool:
        """Whether stored integers are pooled without being decoded."""
        if is_float(x.dtype) or (self.result or x) != x:
            return False
        averages = self.kind is Pooling.AVERAGE and x.dtype.itemsize <= 4
        return self.kind is Pooling.MAXIMUM or (averages and not (self.on_real_values and x.quantization))

    def output_space(self, space: Shape) -> Shape:
        window, counts = self.window, []
        for extent, (before, after), span, step in zip(
            space, window.padding, window.spans, window.strides, strict=True
        ):
            count = (before + extent + after - span + (step - 1) * self.ceiling) // step + 1
            if self.drops_outside:
                count = maximum(count - 1, minimum(count, ceiling_divide(before + extent, step)))
            counts.append(count)
        return tuple(counts)

    def covering_window(self, space: Shape) -> Window:
        """A window that meets the same input elements, and fits its padding at every place of `output_space`.

        It lacks the taps that only ever meet padding, so a window far larger than its input costs nothing extra.
        """
        window, sizes, padding = self.window, [], []
        for axis, (extent, count) in enumerate(zip(space, self.output_space(space), strict=True)):
            size, gap, (before, after) = window.size[axis], window.dilations[axis], window.padding[axis]
            travel = (count - 1) * window.strides[axis]
            if isinstance(extent, int) and isinstance(before, int) and isinstance(travel, int):
                last = min(size - 1, max(before + extent - 1, 0) // gap)
                first = min(last, max(before - travel, 0) // gap)
                size, before = last - first + 1, before - first * gap
            if self.ceiling or size != window.size[axis]:
                after = maximum(travel + (size - 1) * gap + 1 - before - extent, 0)
            sizes.append(size)
            padding.append((before, after))
        return replace(window, size=tuple(sizes), padding=tuple(padding))

    def evaluate(self, x: Tensor) -> Array:
        result, on_codes, space = self.result or x.element, self.is_on_codes(x.element), x.shape[1:-1]
        values, zero = (x.array, x.element.zero_point) if on_codes else (x.real(), 0)
        inside = self._counts(space, with_padding=False)

        def combined(function: np.ufunc, terms: Array, fill: float) -> Array:
            patches = (patch for _, patch in self.covering_window(space).taps(terms, fill))
            return np.asarray(functools.reduce(function, patches))[:, *map(slice, inside.shape[:-1])]

        if self.kind is Pooling.MAXIMUM:
            largest = combined(np.maximum, values, identity(Reduction.MAXIMUM, values.dtype))
            largest = np.where(inside, largest, zero) if self.empty_is_zero else largest
            return largest if on_codes else result.encode(largest)
        counts = np.maximum(self._counts(space, self.counts_padding), 1)
        if on_codes:
            sums = combined(np.add, values.astype(np.int64), 0) + (counts - inside) * zero
            return np.asarray(np.sign(sums) * ((np.abs(sums) + counts // 2) // counts), result.dtype)
        values = values.astype(np.float64)
        if self.kind is Pooling.ROOT_MEAN_SQUARE:
            return result.encode(np.sqrt(combined(np.add, values * values, 0) / counts))
        return result.encode(combined(np.add, values, 0) / (counts if self.kind is Pooling.AVERAGE else 1))

    def _counts(self, space: Shape, with_padding: bool) -> Array:
        """[*output space, 1]: how many taps of each window meet the input, or also its declared padding."""
        window, lines = self.window, []
        for axis, (extent, count) in enumerate(zip(space, self.output_space(space), strict=True)):
            (before, after), taps = window.padding[axis], range(0, window.spans[axis], window.dilations[axis])
            low, high = (0, before + extent + after) if with_padding else (before, before + extent)
            starts = (index * window.strides[axis] for index in range(count))
            lines.append([bisect_left(taps, high - start) - bisect_left(taps, low - start) for start in starts])
        return functools.reduce(np.multiply.outer, [*lines, [1]], np.ones((), np.int64))
