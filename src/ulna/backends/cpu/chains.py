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
TASK_CYCLES = 600_000
"""Longer shares are split further, so that a slow or busy core can leave some of its work to the others."""
MOST_TASKS_PER_THREAD = 4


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

    def scratch_bytes(self, height: int) -> int:
        """What a band of that many rows holds between its steps."""
        total = 0
        for producer in reversed(self.instances[:-1]):
            assert producer.fed
            total += ((height - 1) * producer.fed.stride + producer.fed.span) * producer.fed.pitch
            height *= producer.fed.stride
        return total

    def _band_height(self, rows: int) -> int:
        least, growth = self.scratch_bytes(1), self.scratch_bytes(2) - self.scratch_bytes(1)
        most = max((self.cache_bytes // 4 - least) // growth + 1, 1) if growth else rows
        height = -(-rows // -(-rows // most))
        grain = self.last.step.grain
        return -(-height // grain) * grain

    def _ways_to_share(self, threads: int) -> Iterator[tuple[float, list[Share]]]:
        """Each with the cycles until its last thread is done."""
        last = self.last
        whole = Share(range(last.images), range(last.rows), range(last.step.panels))
        serial = self._cost(whole)
        yield serial, [whole]
        if threads == 1 or serial < PHASE_CYCLES:
            return
        rounds = min(max(int(serial / threads / TASK_CYCLES), 1), MOST_TASKS_PER_THREAD)
        for count in sorted({threads * rounds, threads}, reverse=True):
            ways = [
                [whole._replace(images=part) for part in _split(last.images, count, 1)],
                [whole._replace(rows=part) for part in _split(last.rows, count, last.step.grain)],
                [whole._replace(panels=part) for part in _split(last.step.panels, count, 1)],
            ]
            for shares in ways:
                costs = list(map(self._cost, shares))
                longest = sum(costs) / threads if len(shares) > threads else max(costs)
                # Finer tasks are worth a little work done twice.
                yield longest * (0.98 if len(shares) > threads else 1) + PHASE_CYCLES, shares

    def _cost(self, share: Share) -> float:
        """Rows at a share's edge are computed by its neighbour too, and every share reads its weights."""
        last, rows = self.last, share.rows
        part = len(share.panels) / last.step.panels
        cycles = last.cycles * part * len(rows) / last.rows
        for producer in reversed(self.instances[:-1]):
            rows = _own_rows(producer, _rows_read(producer.fed, rows))
            cycles += producer.cycles * len(rows) / max(producer.rows, 1)
        weight_bytes = self.weight_bytes - last.step.weight_bytes * (1 - part)
        return cycles * len(share.images) + weight_bytes / 64


def form_chains(members: Sequence[Instance], threads: int, cache_bytes: int) -> list[Chain]:
    for producer, consumer in itertools.pairwise(members):
        producer.fed = consumer.feed
    chains: list[Chain] = []
    for member in members:
        if not member.cycles or not member.images:
            continue
        alone = Chain([member], threads, cache_bytes)
        if chains and member.feed and chains[-1].last.fed is member.feed:
            before = chains[-1]
            joined = Chain([*before.instances, member], threads, cache_bytes)
            # Every band reads all the weights again, unless the only other step is a copy.
            fits = joined.weight_bytes <= cache_bytes // 2 or not before.weight_bytes
            if (
                fits
                and joined.scratch_bytes(1) <= cache_bytes // 3
                and joined.cycles <= before.cycles + alone.cycles + 1
            ):
                chains[-1] = joined
                continue
        chains.append(alone)
    return chains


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
