"""The geometry that convolution and pooling share. Tensors are [batch, *space, channels]."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ulna import limits
from ulna.graph import Dimension, Shape, require
from ulna.graph.dimensions import assume_at_least, ceiling_divide, maximum
from ulna.records import Array, Record

Padding: TypeAlias = tuple[tuple[Dimension, Dimension], ...]
"""Elements added before and after, for each axis."""


@dataclass(frozen=True)
class Window(Record):
    """How a kernel slides over the spatial axes. Every field has one entry for each of them."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    @classmethod
    def valid(cls, size: Sequence[int], strides: Sequence[int] = (), dilations: Sequence[int] = ()) -> Window:
        """With no padding. Strides and dilations default to 1."""
        ones = (1,) * len(size)
        return cls(tuple(size), tuple(strides) or ones, tuple(dilations) or ones, ((0, 0),) * len(size))

    def __post_init__(self) -> None:
        require(
            len(self.size) == len(self.strides) == len(self.dilations) == len(self.padding),
            "kernel size, strides, dilations and padding need one entry for each spatial axis",
        )
        numbers = (*self.size, *self.strides, *self.dilations)
        require(all(0 < n < 2**31 for n in numbers), "kernel sizes, strides and dilations must be positive")
        require(all(assume_at_least(n, 0) for pair in self.padding for n in pair), "padding must not be negative")

    @property
    def spans(self) -> tuple[int, ...]:
        """The input elements from the kernel's first tap to its last."""
        return tuple((size - 1) * step + 1 for size, step in zip(self.size, self.dilations, strict=True))

    @property
    def is_padded(self) -> bool:
        return any(pair != (0, 0) for pair in self.padding)

    def padded_to_same(self, space: Shape, *, extra_first: bool = False) -> Window:
        """Padded to give ceil(extent / stride) outputs. An odd total has its extra element last by default."""
        require(len(space) == len(self.size), f"the input must have {len(self.size)} spatial axes")
        padding = []
        for extent, span, stride in zip(space, self.spans, self.strides, strict=True):
            total = maximum((ceiling_divide(extent, stride) - 1) * stride + span - extent, 0)
            before = (total + extra_first) // 2
            padding.append((before, total - before))
        return Window(self.size, self.strides, self.dilations, tuple(padding))

    def output_space(self, space: Shape) -> Shape:
        require(len(space) == len(self.size), f"the input must have {len(self.size)} spatial axes")
        padded = [extent + before + after for extent, (before, after) in zip(space, self.padding, strict=True)]
        require(
            all(map(assume_at_least, padded, self.spans)),
            f"a window of {list(self.spans)} does not fit a padded input of {padded}",
        )
        return tuple(
            (extent - span) // stride + 1 for extent, span, stride in zip(padded, self.spans, self.strides, strict=True)
        )

    def covered_space(self, counts: Shape) -> Shape:
        """The padded space that so many windows reach over."""
        require(len(counts) == len(self.size), f"the input must have {len(self.size)} spatial axes")
        return tuple((n - 1) * stride + span for n, span, stride in zip(counts, self.spans, self.strides, strict=True))

    def taps(self, array: Array, fill: ArrayLike) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each position in the kernel, with the input element that it meets at every output position."""
        space = self.output_space(array.shape[1:-1])
        if self.is_padded:
            widths = [(0, 0), *((int(before), int(after)) for before, after in self.padding), (0, 0)]
            padded = [extent + sum(pair) for extent, pair in zip(array.shape, widths, strict=True)]
            limits.check_tensor(padded, array.itemsize)
            array = np.pad(array, widths, constant_values=fill)
        for tap, positions in self.positions(space):
            yield tap, array[:, *positions]

    def positions(self, counts: Shape) -> Iterator[tuple[tuple[int, ...], list[slice]]]:
        """Each position in the kernel, with where in the padded space it lies in each of `counts` windows."""
        for tap in itertools.product(*map(range, self.size)):
            steps = zip(tap, self.dilations, self.strides, counts, strict=True)
            yield tap, [slice(at * gap, at * gap + (n - 1) * stride + 1, stride) for at, gap, stride, n in steps]
