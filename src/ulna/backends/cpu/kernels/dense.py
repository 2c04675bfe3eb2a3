"""What a convolution's kernel does for pointwise and dense layers, whose time may go to reading the weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.backends.cpu.ir import Index, Pointer, Value, Variable, concatenate
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.recipes.outliers import clear_outliers
from ulna.backends.cpu.recipes.portable import Dot
from ulna.lowering.primitives import Contraction
from ulna.records import Array

PREFETCH_BYTES = 2048
"""How far ahead of a single row its weights are fetched. A processor's own prefetcher stops at the end of a page."""
LINE_BYTES = 64
_SEARCHED_AT_ONCE = 1 << 18
"""In weights. The copies that finding outliers makes are this small."""


def may_be_one_row(primitive: Contraction) -> bool:
    """Whether it is a large dense layer whose number of rows is open, as in a decoder."""
    return primitive.is_large_and_dense and not isinstance(primitive.output.shape[1], int)


def fetch_ahead(weights: Pointer, count: int) -> None:
    """For a turn of a loop that reads `count` elements from here."""
    for line in range(0, count * weights.dtype.itemsize, LINE_BYTES):
        (weights.to(np.uint8) + (PREFETCH_BYTES + line)).prefetch()


class WeightStorage:
    """Integers that are widened as they load: bytes where each may be used only once, and nibbles in a large layer."""

    def __init__(self, primitive: Contraction, dot: Dot, lanes: int) -> None:
        weights, (_, height, width, _) = primitive.weights, primitive.output.shape
        self.wanted, self.dtype, self.has_nibbles = dot.weight, dot.weight, False
        if dot.weight.kind == "i" and (height * width == 1 or may_be_one_row(primitive)):
            self.dtype = np.dtype(np.int8) if -128 <= weights.min() <= weights.max() <= 127 else dot.weight
        if dot.weight.kind == "i" and primitive.is_large_and_dense and -8 <= weights.min() <= weights.max() <= 7:
            self.dtype, self.has_nibbles = np.dtype(np.int8), True
        self.size = lanes * dot.depth // (2 if self.has_nibbles else 1)
        """The stored elements of one vector of weights."""

    def packed(self, weights: Array) -> Array:
        """For whole vectors. A vector's first half goes into the low nibbles, and each holds its weight plus 8."""
        if not self.has_nibbles:
            return weights
        halves = (weights + 8).view(np.uint8).reshape(-1, 2, self.size)
        return (halves[:, 0] | halves[:, 1] << 4).ravel()

    def load(self, vector: Pointer, *, once: bool) -> Value:
        stored = vector.load(self.size, once=once)
        if self.has_nibbles:
            stored = concatenate([stored & 15, stored >> 4]).cast(np.int8) - 8
        return stored.cast(self.wanted)


class Outliers:
    """The weights that `ChainedQuadDot` cannot take, as a list for each panel.

    An entry is one index of the depth, with a weight for each of the panel's channels.
    """

    def __init__(self, kernel: Kernel, weights: Array, channels: Array, vectors: int) -> None:
        """Of [channels, depth]. `channels` has the one in each lane of each vector of sums."""
        self.rest = weights.astype(np.int8, order="C")
        """The weights without them."""
        self.kernel, self.width = kernel, vectors * channels.shape[1]
        lanes = np.pad(channels, ((0, -len(channels) % vectors), (0, 0)), "edge").reshape(-1, self.width)
        counts, depths, entries = [], [], []
        batch = max(_SEARCHED_AT_ONCE // (self.width * weights.shape[1]), 1)
        for first in range(0, len(lanes), batch):
            start = first * self.width
            some, rest = (array[start : start + batch * self.width] for array in (weights, self.rest))
            rest[rest != some] = 0  # Less their zero point, a few may not fit a byte.
            clear_outliers(rest)
            panels = (some - rest)[lanes[first : first + batch] - start]
            panel, depth = np.nonzero(panels.any(axis=1))
            counts.append(np.bincount(panel, minlength=len(panels)))
            depths.append(depth)
            entries.append(panels[panel, :, depth])
        self.firsts = kernel.table(np.cumsum(np.concatenate([[0], *counts]), dtype=np.int32))
        # One more entry than is needed, so that no table is empty.
        self.depths = kernel.table(np.concatenate([*depths, [0]]).astype(np.int32))
        self.weights = kernel.table(np.concatenate([*entries, np.zeros((1, self.width), np.int8)]))

    def add(self, sums: Sequence[Sequence[Variable]], inputs: Sequence[Pointer], panel: Index) -> None:
        kernel, lanes = self.kernel, sums[0][0].lanes
        first, end = ((self.firsts + panel + side).load().cast(kernel.index_type) for side in range(2))
        with kernel.loop(first, end, may_be_empty=True) as entry:
            depth, weights = (self.depths + entry).load().cast(kernel.index_type), self.weights + entry * self.width
            factors = [(weights + vector * lanes).load(lanes).cast(np.int32) for vector in range(len(sums[0]))]
            for row, start in zip(sums, inputs, strict=True):
                code = (start + depth).load().cast(np.int32)
                for total, factor in zip(row, factors, strict=True):
                    total.value += factor * code
