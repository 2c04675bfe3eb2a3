"""Deciding which steps run together in bands, and how threads share them. `schedule` says why."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ulna.backends.cpu.plan import IMAGE, Address, Step, StepLoop
from ulna.graph import Dimension
from ulna.graph.dimensions import Sizes, substitute

PHASE_CYCLES = 3000
"""What sharing a phase costs: a barrier, and the cache lines that change cores."""
PHASES_TO_START = 12
"""A run that is shorter than this many is over before workers have repaid being called and sent home."""
TASK_CYCLES = 600_000
"""Longer shares are split further, so that a slow or busy core can leave some of its work to the others."""
MOST_TASKS_PER_THREAD = 4
LONGEST_CHAIN = 6
CALL_CYCLES = 100
BAND_SHARE = 0.4
"""The part of the level 2 cache that a band's rows may fill. Weights and the chain's two ends need the rest."""
NEAR_BYTES_PER_CYCLE, FAR_BYTES_PER_CYCLE = 24, 8
"""Through the level 2 cache, and from beyond it."""
SHARED_BYTES_PER_CYCLE = 1.5
"""Where threads share a tensor by channels, so that they keep taking cache lines from each other."""


class Layout(NamedTuple):
    """A `Feed` with its sizes known."""

    buffer: int
    pitch: int
    top: int
    bottom: int
    left: int
    width: int
    fill: int
    stride: int
    span: int


class Instance:
    """A step with its sizes known."""

    def __init__(self, step: Step, evaluate: Callable[[Dimension], int], sizes: Sizes) -> None:
        self.step, self.evaluate, self._sizes = step, evaluate, sizes
        self.images, self.rows, self.cycles = evaluate(step.images), evaluate(step.rows), evaluate(step.cycles)
        self.output_bytes = evaluate(step.output_bytes)
        self.buffers = [argument.buffer for argument in step.arguments if isinstance(argument, Address)]
        self.feed = Layout(*map(evaluate, step.feed.stored_fields().values())) if step.feed else None
        self.fed: Layout | None = None
        """The next step's feed."""
        self._arguments: dict[int, list[tuple[int, int] | int]] = {}

    def arguments(self, image: int) -> list[tuple[int, int] | int]:
        """Numbers, and pairs of a buffer and an offset."""
        if image not in self._arguments:
            evaluate = self.evaluate if image == 0 else _evaluator({**self._sizes, IMAGE: image})
            self._arguments[image] = [
                (argument.buffer, evaluate(argument.offset)) if isinstance(argument, Address) else evaluate(argument)
                for argument in self.step.arguments
            ]
        return self._arguments[image]


def _evaluator(sizes: Sizes) -> Callable[[Dimension], int]:
    symbolic = functools.cache(lambda dimension: int(substitute(dimension, sizes)))
    return lambda dimension: dimension if isinstance(dimension, int) else symbolic(dimension)


def instances(steps: Sequence[Step | StepLoop], sizes: Sizes) -> Iterator[Instance]:
    """Every step in the order of running, with loops written out."""
    evaluate = _evaluator({**sizes, IMAGE: 0})
    for item in steps:
        if isinstance(item, StepLoop):
            for index in range(evaluate(item.count)):
                yield from instances(item.body, {**sizes, item.index: index})
        else:
            yield Instance(item, evaluate, sizes)


class Share(NamedTuple):
    """One task's part of a chain's last step."""

    images: range
    rows: range
    panels: range


class Portion(NamedTuple):
    """What one step does for one band."""

    rows: range
    """The rows that it computes."""
    kept: range
    """The rows of the buffer that it feeds which the last band made, and this one still needs."""
    padded: range
    """The new rows of that buffer. They count the padding."""


class Chain:
    def __init__(self, members: Sequence[Instance], threads: int, cache_bytes: int) -> None:
        self.instances, self.last, self.cache_bytes = members, members[-1], cache_bytes
        self.weight_bytes = sum(member.step.weight_bytes for member in members)
        self._links = [(producer, producer.fed) for producer in reversed(members[:-1]) if producer.fed]
        # What a band holds between the steps: `least` bytes for its first row, and `growth` for each further one.
        least = growth = self._carried_bytes = 0
        first, further = 1, 1
        for _, feed in self._links:
            first, further = (first - 1) * feed.stride + feed.span, further * feed.stride
            least, growth = (
                least + min(first, further + feed.span - feed.stride) * feed.pitch,
                growth + further * feed.pitch,
            )
            self._carried_bytes += max(feed.span - feed.stride, 0) * feed.pitch
        self.fits = least <= 2 * BAND_SHARE * cache_bytes or len(members) == 1
        self._tallest_band = max(int(BAND_SHARE * cache_bytes - least) // growth + 1, 1) if growth else self.last.rows
        self.cycles, self.shares = min(self._ways_to_share(threads), key=lambda way: way[0])

    def bands(self, rows: range) -> Iterator[list[Portion]]:
        """For each band of the last step's rows, a portion for every step."""
        height = self._band_height(len(rows))
        made = [0] * len(self.instances)
        for first in range(rows.start, rows.stop, height):
            wanted = range(first, min(first + height, rows.stop))
            padded = wanted
            if fed := self.last.fed:  # The first and the last band also write the padding above and below.
                below = fed.bottom * (wanted.stop == self.last.rows)
                padded = range(wanted.start and wanted.start + fed.top, wanted.stop + fed.top + below)
            portions = [Portion(wanted, range(0), padded)]
            for position in reversed(range(len(self.instances) - 1)):
                producer, needed = self.instances[position], _rows_read(self.instances[position].fed, wanted)
                padded = range(max(needed.start, made[position]), needed.stop)
                made[position] = max(made[position], needed.stop)
                wanted = _own_rows(producer, padded)
                portions.append(Portion(wanted, range(needed.start, min(padded.start, needed.stop)), padded))
            yield portions[::-1]

    def _band_height(self, rows: int) -> int:
        height, grain = -(-rows // -(-rows // self._tallest_band)), self.last.step.grain
        return -(-height // grain) * grain

    def _ways_to_share(self, threads: int) -> Iterator[tuple[float, list[Share]]]:
        """Each with the cycles until its last thread is done."""
        last = self.last
        whole = Share(range(last.images), range(last.rows), range(last.step.panels))
        serial = self._cost(whole)
        yield serial, [whole]
        if threads == 1 or serial < PHASE_CYCLES:
            return
        grain = last.step.grain if last.rows >= 16 * last.step.grain else 1
        rounds = min(max(int(serial / threads / TASK_CYCLES), 1), MOST_TASKS_PER_THREAD)
        for count in sorted({threads * rounds, threads}, reverse=True):
            ways = [
                [whole._replace(images=part) for part in _split(last.images, count, 1)],
                [whole._replace(rows=part) for part in _split(last.rows, count, grain)],
                [whole._replace(panels=part) for part in _split(last.step.panels, count, 1)],
            ]
            for shares in ways:
                if len(shares) > 1:
                    # Finer tasks are worth a little work done twice.
                    turns = 0.98 * len(shares) / threads if len(shares) > threads else 1
                    yield max(map(self._cost, {shares[0], shares[1], shares[-1]})) * turns + PHASE_CYCLES, shares

    def _cost(self, share: Share) -> float:
        """In cycles. Rows at a share's edge are computed by its neighbour too, and each share reads its weights."""
        last, rows = self.last, share.rows
        part = len(share.panels) / last.step.panels
        cycles = last.cycles * part * len(rows) / last.rows
        each_band = self._carried_bytes / NEAR_BYTES_PER_CYCLE + CALL_CYCLES
        for producer, feed in self._links:
            rows = _own_rows(producer, _rows_read(feed, rows))
            row_cycles = producer.cycles / max(producer.rows, 1)
            cycles += row_cycles * len(rows)
            each_band += 3 * CALL_CYCLES + 0.15 * row_cycles * (producer.step.grain > 1)  # A tile is left part empty.
        weight_bytes = self.weight_bytes - last.step.weight_bytes * (1 - part)
        if weight_bytes > self.cache_bytes / 2:
            each_band += weight_bytes / FAR_BYTES_PER_CYCLE / 4  # Mostly hidden behind the arithmetic.
        cycles += each_band * -(-len(share.rows) // self._band_height(len(share.rows)))
        written = last.output_bytes * part * len(share.rows) / last.rows
        if last.fed and written > BAND_SHARE * self.cache_bytes:  # It could have stayed in a band.
            cycles += written / FAR_BYTES_PER_CYCLE
        first = self.instances[0].feed
        if first and len(share.rows) < last.rows:  # A neighbour wrote the rows at the edge.
            cycles += max(first.span - first.stride, 0) * first.pitch / 2 / SHARED_BYTES_PER_CYCLE
        if part < 1:
            read = first.pitch * len(rows) * first.stride if first else 0
            cycles += (read * (1 - part) + written) / SHARED_BYTES_PER_CYCLE
        return cycles * len(share.images) + weight_bytes / NEAR_BYTES_PER_CYCLE / 2


def form_chains(members: Sequence[Instance], threads: int, cache_bytes: int) -> list[Chain]:
    """The cheapest way to cut the steps into chains."""
    for producer, consumer in itertools.pairwise(members):
        producer.fed = consumer.feed
    members = [member for member in members if member.cycles and member.images]
    if sum(member.cycles * member.images for member in members) < PHASES_TO_START * PHASE_CYCLES:
        threads = 1
    best: list[tuple[float, Chain | None]] = [(0, None)]  # For each number of steps: their cost, and the last chain.
    for end in range(1, len(members) + 1):
        ways = []
        for start in reversed(range(max(end - LONGEST_CHAIN, 0), end)):
            chain = Chain(members[start:end], threads, cache_bytes)
            if chain.fits:
                ways.append((best[start][0] + chain.cycles, chain))
            if not (chain.fits and start and members[start].feed and members[start - 1].fed is members[start].feed):
                break
        best.append(min(ways, key=lambda way: way[0]))
    chains: list[Chain] = []
    end = len(members)
    while last := best[end][1]:
        chains.append(last)
        end -= len(last.instances)
    return chains[::-1]


def _rows_read(feed: Layout | None, rows: range) -> range:
    assert feed
    return range(rows.start * feed.stride, rows[-1] * feed.stride + feed.span) if rows else range(0)


def _own_rows(producer: Instance, padded: range) -> range:
    """The rows of a padded buffer that are not padding, as their producer counts them."""
    assert producer.fed
    return range(max(padded.start - producer.fed.top, 0), min(padded.stop - producer.fed.top, producer.rows))


def _split(extent: int, count: int, grain: int) -> list[range]:
    grains = -(-extent // grain)
    ends = [min(grains * part // count * grain, extent) for part in range(count + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(ends) if start < stop]
