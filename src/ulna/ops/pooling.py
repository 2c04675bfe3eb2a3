"""Pooling over windows of [batch, *space, channels]."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, replace

import numpy as np

from ulna.graph import Element, Operator, Shape, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least, ceiling_divide, maximum, minimum
from ulna.graph.types import is_float
from ulna.ops.reduction import Reduction, checked_result, identity, is_real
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
        require(is_real(x) or (x.dtype.kind in "iu" and self.is_on_codes(x.element)), f"cannot pool {x}")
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
        """With the trailing padding that makes it give `output_space`."""
        window = self.window
        if not (self.ceiling or self.drops_outside):
            return window
        axes = zip(space, self.output_space(space), window.padding, window.spans, window.strides, strict=True)
        padding = [
            (before, maximum((count - 1) * step + span - before - extent, 0))
            for extent, count, (before, _), span, step in axes
        ]
        return replace(window, padding=tuple(padding))

    def evaluate(self, x: Tensor) -> Array:
        result, on_codes = self.result or x.element, self.is_on_codes(x.element)
        window, values = self.covering_window(x.shape[1:-1]), x.array if on_codes else x.real()
        zero = x.element.zero_point if on_codes else 0
        inside = self._total(window, np.ones((1, *x.shape[1:-1], 1), np.int64))
        if self.kind is Pooling.MAXIMUM:
            patches = window.taps(values, identity(Reduction.MAXIMUM, values.dtype))
            largest = functools.reduce(np.maximum, (patch for _, patch in patches))
            largest = np.where(inside, largest, zero) if self.empty_is_zero else largest
            return largest if on_codes else result.encode(largest)
        counts = inside
        if self.counts_padding:
            pairs = list(zip(x.shape[1:-1], self.window.padding, window.padding, strict=True))
            padded = np.ones((1, *(n + int(before + after) for n, (before, after), _ in pairs), 1), np.int64)
            overhang = tuple((0, maximum(covered - after, 0)) for _, (_, after), (_, covered) in pairs)
            counts = self._total(replace(window, padding=overhang), padded)[tuple(map(slice, inside.shape))]
        counts = np.maximum(counts, 1)
        if on_codes:
            sums = self._total(window, values.astype(np.int64)) + (counts - inside) * zero
            return np.asarray(np.sign(sums) * ((np.abs(sums) + counts // 2) // counts), result.dtype)
        if self.kind is Pooling.ROOT_MEAN_SQUARE:
            return result.encode(np.sqrt(self._total(window, values * values) / counts))
        return result.encode(self._total(window, values) / (counts if self.kind is Pooling.AVERAGE else 1))

    @staticmethod
    def _total(window: Window, values: Array) -> Array:
        return np.asarray(sum(patch for _, patch in window.taps(values, 0)))
