"""A convolution's output channels in panels, each as wide as a register tile.

Weights are packed as [panel, run, group of the depth, vector, lane, group], so an inner loop reads them in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ulna.backends.cpu.ir import Index, Pointer, Value, Variable, smaller
from ulna.backends.cpu.kernels.dense import WeightStorage
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.kernels.output_stage import OutputStage
from ulna.backends.cpu.kernels.pixels import Pixel
from ulna.backends.cpu.recipes.portable import Dot, Recipes
from ulna.graph import Dimension
from ulna.graph.axis_names import hinted
from ulna.lowering.primitives import Contraction
from ulna.records import Array

Sums: TypeAlias = Sequence[Sequence[Variable]]
"""A tile's, by pixel and vector."""
PACKED_AT_ONCE = 1 << 17
"""In weights. The copies that packing makes are this small, and stay in the cache."""
WASTE = 0.03
"""The share of its tiles' pixels that a layer may leave unused before it gets smaller tiles."""


def choose_tile(recipes: Recipes, dot: Dot, pixels: Dimension, channels: int) -> tuple[int, int]:
    """Pixels, and vectors of channels."""
    needed = math.ceil(channels * dot.sum.itemsize / recipes.vector_bytes)
    if isinstance(pixels, int) and pixels <= 3:  # Too few to hide latency, so take more channels.
        pixels += -pixels % dot.pixels
        return pixels, min(needed, 8 // pixels // 2 * 2)
    vectors = min(needed, recipes.registers // 8)
    if hinted(pixels) == 1 and vectors < 4 <= needed:  # An open batch that is one item by default, and mostly is.
        return 2, 4
    # Eight sums barely hide a multiplier's latency, and each pixel's pointer takes a general register.
    most = min(dot.most_pixels(recipes.registers, vectors), 6 if vectors > 1 else 8) // dot.pixels * dot.pixels
    if not isinstance(pixels, int):
        return most, vectors
    counts = range(most, min(most, 4) - 1, -dot.pixels)
    return min(counts, key=lambda count: max(-pixels % count, WASTE * pixels)), vectors


class Panels:
    def __init__(self, kernel: Kernel, stage: OutputStage, primitive: Contraction, dot: Dot, vectors: int) -> None:
        channels, self.storage = len(primitive.weights), WeightStorage(primitive, dot, stage.lanes)
        self.kernel, self.stage, self.dot, self.lanes, self.vectors = kernel, stage, dot, stage.lanes, vectors
        self.width = vectors * self.lanes
        self.full, self.last_channels = divmod(channels, self.width)
        self.count = math.ceil(channels / self.width)
        last = self._order(math.ceil(self.last_channels / self.lanes)) + self.full * self.width
        order = np.append(np.arange(self.full)[:, None] * self.width + self._order(vectors), last)
        self.channels = np.minimum(order, channels - 1).reshape(-1, self.lanes)
        """The one in each lane of each vector of sums."""
        stage.prepare(self.channels)

    def _order(self, vectors: int) -> Array:
        order = [pair[0] * self.lanes + lane for pair in _pairs(vectors) for lane in self.stage.best_order(len(pair))]
        return np.array(order, int)

    def pack(self, weights_of: Callable[[Array], Array], runs: int, run: int) -> Array:
        """`weights_of` gives the [channel, run, element of the run] of some channels."""
        storage, whole = self.storage, self.full * self.vectors
        size = runs * math.ceil(run / self.dot.depth) * storage.size
        packed = np.empty((len(self.channels), size), np.uint8 if storage.has_nibbles else storage.dtype)
        batch = max(PACKED_AT_ONCE // (size * self.vectors), 1) * self.vectors
        spans = [(first, min(first + batch, whole)) for first in range(0, whole, batch)]
        for first, end in [*spans, (whole, len(packed))] if self.last_channels else spans:
            weights = weights_of(self.channels[first:end].ravel()).astype(storage.dtype, copy=False)
            laid = arranged(self.dot, weights.reshape(-1, min(self.vectors, end - first), self.lanes, runs, run))
            packed[first:end] = storage.packed(laid.ravel()).reshape(-1, size)
        return packed.ravel()

    def loops(self) -> Iterator[tuple[Index, int]]:
        """Over the kernel's range: each panel's number, and how many channels it has."""
        kernel = self.kernel
        if not self.full:
            yield 0, self.last_channels
            return
        stop = kernel.end_panel
        if self.last_channels:
            stop = smaller(stop, full := kernel.passed(self.full))  # type: ignore[assignment]
        with kernel.loop(kernel.first_panel, stop, may_be_empty=bool(self.last_channels)) as panel:
            yield panel, self.width
        if self.last_channels:
            with kernel.when(kernel.end_panel > full):
                yield full, self.last_channels

    def multiply(self, sums: Sums, inputs: Sequence[Pointer], packed: Pointer, groups: int, *, slack: bool) -> None:
        """Add some groups to a tile. With `slack`, a register's worth of inputs can be read from any of them."""
        dot, size, vectors = self.dot, self.storage.size, len(sums[0])
        for first in range(0, groups, dot.groups_per_load):

            def weights(group: int, vector: int, first: int = first) -> Value:
                start = packed + ((first + group) * vectors + vector) * size
                return self.storage.load(start, once=self.kernel.recipes.loads_singly)

            starts = [start + first * dot.depth for start in inputs]
            dot.multiply(sums, starts, min(groups - first, dot.groups_per_load), weights, slack=slack)

    def store(
        self, columns: Sequence[Sequence[Value]], pixel: Callable[[Index], Pixel], panel: Index, channels: int
    ) -> None:
        """Finish a tile, given each of its vectors of channels for all its pixels."""
        stage, count = self.stage, len(columns[0])
        spare = self.kernel.recipes.registers - count * len(columns)
        results: list[list[Value]] = [[] for _ in range(count)]
        for pair in _pairs(len(columns)):
            scaled = [list(map(stage.scaling(panel * self.vectors + at, spare), columns[at])) for at in pair]
            order = stage.best_order(len(pair))
            if len(columns) == 1 and count % 2 == 0 and stage.pairs_pixels:
                stage.store_in_pairs(scaled[0], order, lambda n: pixel(n).at_channels(panel * self.width, channels))
                return
            for result, vectors in zip(results, zip(*scaled, strict=True), strict=True):
                result.append(stage.narrow(vectors, order))
        stage.store(results, pixel, panel * self.width, channels)


def arranged(dot: Dot, weights: Array) -> Array:
    """From [panel, vector, lane, run, element] to [panel, run, group, vector, a vector's weights]."""
    if missing := -weights.shape[-1] % dot.depth:
        weights = np.concatenate([weights, np.zeros((*weights.shape[:-1], missing), weights.dtype)], axis=-1)
    return dot.arrange(np.ascontiguousarray(weights).swapaxes(2, 3)).transpose(0, 2, 3, 1, 4)


def _pairs(vectors: int) -> list[range]:
    return [range(first, min(first + 2, vectors)) for first in range(0, vectors, 2)]
