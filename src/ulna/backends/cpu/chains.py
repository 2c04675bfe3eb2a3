"""Deciding which steps run together in bands, and how threads share them.

Layers that feed each other run a band of rows at a time, so what passes between them stays in one core's cache.
Where a chain ends is decided here, once, by an estimate of cycles at the sizes that a model usually meets.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ulna.backends.cpu.machine.encoding import LONGEST_CHAIN, Axis
from ulna.backends.cpu.steps import Feed, Step
from ulna.graph import Dimension
from ulna.runtime.abi import MOST_TASKS_PER_THREAD

PHASE_CYCLES = 3000
"""What sharing a chain costs: a barrier, and the cache lines that change cores."""
PHASES_TO_START = 12
"""A run that is shorter than this many is over before workers have repaid being called and sent home."""
TASK_CYCLES = 600_000
"""Longer shares are split further, so that a slow or busy core can leave some of its work to the others."""
CALL_CYCLES = 100
BAND_SHARE = 0.4
"""The part of the level 2 cache that a band's rows may fill. Weights and the chain's two ends need the rest."""
NEAR_BYTES_PER_CYCLE, FAR_BYTES_PER_CYCLE = 24, 8
"""Through the level 2 cache, and from beyond it."""
SHARED_BYTES_PER_CYCLE = 1.5
"""Where threads share a tensor by channels, so that they keep taking cache lines from each other."""


class Chain(NamedTuple):
    steps: Sequence[Step]
    axis: Axis | None
    """What threads divide at the usual sizes, if that pays."""
    rounds: int
    """How many tasks each thread then takes."""


def band_bytes(feeds: Sequence[Feed], value: Callable[[Dimension], Any]) -> tuple[Any, Any]:
    """What a band holds between the steps: so much for its first row, and so much for each further one."""
    least = growth = 0
    first = further = 1
    for feed in reversed(feeds):
        first, further = (first - 1) * feed.stride + feed.span, further * feed.stride
        least += min(first, further + feed.span - feed.stride) * value(feed.pitch)
        growth += further * value(feed.pitch)
    return least, growth


def form_chains(
    steps: Sequence[Step], usual: Callable[[Dimension], int], threads: int, cache_bytes: int
) -> list[Chain]:
    """The cheapest way to cut the steps into chains. `usual` gives a formula's value at the usual sizes."""
    best: list[tuple[float, _Estimate | None]] = [(0, None)]  # For each number of steps: the cost, and the last chain.
    for end in range(1, len(steps) + 1):
        ways = []
        for start in reversed(range(max(end - LONGEST_CHAIN, 0), end)):
            estimate = _Estimate(steps[start:end], usual, threads, cache_bytes)
            if estimate.fits:
                ways.append((best[start][0] + estimate.cycles, estimate))
            if not (estimate.fits and start and steps[start].reads):
                break
        best.append(min(ways, key=lambda way: way[0]))
    chains: list[Chain] = []
    end = len(steps)
    while last := best[end][1]:
        chains.append(Chain(last.steps, last.axis, last.rounds))
        end -= len(last.steps)
    return chains[::-1]


class _Share(NamedTuple):
    """One task's part of a chain's last step."""

    images: range
    rows: range
    panels: range


class _Estimate:
    def __init__(
        self, steps: Sequence[Step], usual: Callable[[Dimension], int], threads: int, cache_bytes: int
    ) -> None:
        self.steps, self.last, self.usual, self.cache_bytes = steps, steps[-1], usual, cache_bytes
        self.rows = max(usual(self.last.extent.rows), 1)
        self.weight_bytes = sum(step.extent.weight_bytes for step in steps)
        feeds = [step.reads for step in steps[1:] if step.reads]
        self._links = list(zip(steps, feeds, strict=False))[::-1]
        least, growth = band_bytes(feeds, usual)
        self._carried_bytes = sum(max(feed.span - feed.stride, 0) * usual(feed.pitch) for feed in feeds)
        self._tallest_band = max(int(BAND_SHARE * cache_bytes - least) // growth + 1, 1) if growth > 0 else self.rows
        # With many rows, each band would read all the weights again. With one, threads could not divide the chain.
        is_risky = not isinstance(self.last.extent.rows, int) and self.weight_bytes > cache_bytes / 2
        self.fits = len(steps) == 1 or (least <= 2 * BAND_SHARE * cache_bytes and not is_risky)
        self.cycles, self.axis, self.rounds = min(self._ways_to_share(threads), key=lambda way: way[0])

    def _ways_to_share(self, threads: int) -> Iterator[tuple[float, Axis | None, int]]:
        """Each with the cycles until its last thread is done."""
        extent = self.last.extent
        whole = _Share(range(max(self.usual(self.last.images), 1)), range(self.rows), range(extent.panels))
        serial = self._cost(whole)
        yield serial, None, 1
        if threads == 1 or serial < PHASE_CYCLES:
            return
        grains = 1, extent.grain if self.rows >= 16 * extent.grain else 1, 1
        for rounds in sorted(
            {min(max(int(serial / threads / TASK_CYCLES), 1), MOST_TASKS_PER_THREAD), 1}, reverse=True
        ):
            for axis, name, grain in zip(Axis, whole._fields, grains, strict=True):
                shares = [whole._replace(**{name: part}) for part in _split(len(whole[axis]), threads * rounds, grain)]
                if len(shares) > 1:
                    # Finer tasks are worth a little work done twice.
                    turns = 0.98 * len(shares) / threads if len(shares) > threads else 1
                    yield max(map(self._cost, {shares[0], shares[1], shares[-1]})) * turns + PHASE_CYCLES, axis, rounds

    def _cost(self, share: _Share) -> float:
        """In cycles. Rows at a share's edge are computed by its neighbour too, and each share reads its weights."""
        last, rows, usual = self.last, share.rows, self.usual
        part = len(share.panels) / max(last.extent.panels, 1)
        cycles = usual(last.extent.cycles) * part * len(rows) / self.rows
        each_band = self._carried_bytes / NEAR_BYTES_PER_CYCLE + CALL_CYCLES
        for producer, feed in self._links:
            own, top = usual(producer.extent.rows), usual(feed.top)
            end = (rows.stop - 1) * feed.stride + feed.span - top
            rows = range(max(rows.start * feed.stride - top, 0), min(end, own)) if rows else rows
            row_cycles = usual(producer.extent.cycles) / max(own, 1)
            cycles += row_cycles * len(rows)
            each_band += 3 * CALL_CYCLES + 0.15 * row_cycles * (producer.extent.grain > 1)  # A tile is left part empty.
        weight_bytes = self.weight_bytes - last.extent.weight_bytes * (1 - part)
        if weight_bytes > self.cache_bytes / 2:
            each_band += weight_bytes / FAR_BYTES_PER_CYCLE / 4  # Mostly hidden behind the arithmetic.
        height, grain = -(-len(share.rows) // -(-len(share.rows) // self._tallest_band)), last.extent.grain
        cycles += each_band * -(-len(share.rows) // (-(-height // grain) * grain))
        written = usual(last.output_bytes) * part * len(share.rows) / self.rows
        if last.writes and written > BAND_SHARE * self.cache_bytes:  # It could have stayed in a band.
            cycles += written / FAR_BYTES_PER_CYCLE
        first = self.steps[0].reads
        if first and len(share.rows) < self.rows:  # A neighbour wrote the rows at the edge.
            cycles += max(first.span - first.stride, 0) * usual(first.pitch) / 2 / SHARED_BYTES_PER_CYCLE
        if part < 1:
            read = usual(first.pitch) * len(rows) * first.stride if first else 0
            cycles += (read * (1 - part) + written) / SHARED_BYTES_PER_CYCLE
        return cycles * len(share.images) + weight_bytes / NEAR_BYTES_PER_CYCLE / 2


def _split(extent: int, count: int, grain: int) -> list[range]:
    grains = -(-extent // grain)
    ends = [min(grains * part // count * grain, extent) for part in range(count + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(ends) if start < stop]
