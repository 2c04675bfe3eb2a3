"""From a plan, its sizes and a thread count to the table of calls that one native function walks.

Steps that feed one another form a chain. A chain runs a band of rows at a time, through all of its steps, so
what passes between them stays in cache, in the scratch memory of one thread, and needs no barrier. Each chain
is a phase, whose tasks take a share of its last step's rows or panels.

The table is int64: the number of phases P and of tasks T; P + 1 numbers of first tasks; T + 1 positions of
first calls; and the calls. A call is a kernel's number, the call's length, the number of its step, and the
kernel's arguments.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ulna.backends.cpu.chains import Chain, Instance, Portion, Share, form_chains, instances
from ulna.backends.cpu.plan import ARENA, SCRATCH, SLACK_BYTES, Plan, Step
from ulna.graph.dimensions import Sizes
from ulna.lowering.memory import Lifetime, aligned, plan_memory
from ulna.records import Array

FILL, MOVE, FIRST_KERNEL = range(3)
"""The first two kernels are the runtime's own."""
CALL_HEADER = 3


@dataclass(frozen=True, eq=False)
class Schedule:
    table: Array
    arena_bytes: int
    scratch_bytes: int
    """For each thread."""
    threads: int
    """How many can be kept busy."""
    steps: Sequence[Step]
    """By the numbers that the calls give them."""
    lifetimes: dict[int, Lifetime]
    offsets: dict[int, int]
    """Of the buffers in the arena."""

    @property
    def task_count(self) -> int:
        return int(self.table[1])

    def calls(self) -> Iterator[int]:
        """The position of each call in the table."""
        position = 4 + int(self.table[0]) + self.task_count
        while position < len(self.table):
            yield position
            position += int(self.table[position + 1])


def make_schedule(plan: Plan, sizes: Sizes, threads: int, cache_bytes: int) -> Schedule:
    """`cache_bytes` is the size of a core's level 2 cache."""
    chains = form_chains(list(instances(plan.steps, sizes)), threads, cache_bytes)
    lifetimes = _lifetimes(plan, chains)
    offsets, arena_bytes = plan_memory(lifetimes)
    writer = _Writer(plan, offsets, cache_bytes)
    phases: list[list[list[int]]] = []
    for chain in chains:
        tasks = [writer.task(chain, share) for share in chain.shares]
        if len(tasks) == 1 and phases and len(phases[-1]) == 1:
            phases[-1][0] += tasks[0]
        else:
            phases.append(tasks)
    tasks = [task for phase in phases for task in phase]
    first_tasks = itertools.accumulate(map(len, phases), initial=0)
    first_calls = itertools.accumulate(map(len, tasks), initial=len(phases) + len(tasks) + 4)
    table = np.array([len(phases), len(tasks), *first_tasks, *first_calls, *itertools.chain(*tasks)], np.int64)
    busy = min(threads, max(map(len, phases), default=1))
    return Schedule(
        table, arena_bytes + SLACK_BYTES, writer.scratch_bytes, busy, list(writer.steps), lifetimes, offsets
    )


def _lifetimes(plan: Plan, chains: Sequence[Chain]) -> dict[int, Lifetime]:
    lifetimes: dict[int, Lifetime] = {}
    for time, chain in enumerate(chains):
        in_scratch = {instance.feed.buffer for instance in chain.instances[1:] if instance.feed}
        for instance in chain.instances:
            for buffer in instance.buffers:
                if buffer in lifetimes:
                    lifetimes[buffer] = lifetimes[buffer]._replace(last=time)
                elif plan.buffers[buffer].base == ARENA and buffer not in in_scratch:
                    lifetimes[buffer] = Lifetime(instance.evaluate(plan.buffers[buffer].size), time, time)
    return lifetimes


class _Writer:
    """Writes the calls of tasks."""

    def __init__(self, plan: Plan, offsets: dict[int, int], cache_bytes: int) -> None:
        self.places = [
            (storage.base, offsets.get(number, storage.offset)) for number, storage in enumerate(plan.buffers)
        ]
        """The base and offset of each buffer. For a band, where the buffer would start if it were all there."""
        self.cache_bytes = cache_bytes
        self.scratch_bytes = SLACK_BYTES
        self.steps: dict[Step, int] = {}
        self.words: list[int] = []

    def task(self, chain: Chain, share: Share) -> list[int]:
        self.words = []
        bands = list(chain.bands(share.rows))
        starts = self._scratch_starts(chain, bands)
        for image in share.images:
            for band in bands:
                for position, (instance, (rows, kept, padded)) in enumerate(zip(chain.instances, band, strict=True)):
                    if instance is chain.instances[-1]:
                        self._produce(instance, image, rows, padded, share.panels)
                    else:
                        self._slide(instance, image, starts[position], kept, padded)
                        self._produce(instance, image, rows, padded, range(instance.step.panels))
        return self.words

    def _scratch_starts(self, chain: Chain, bands: Sequence[Sequence[Portion]]) -> list[int]:
        sizes = [
            aligned(max(len(band[position].kept) + len(band[position].padded) for band in bands) * follower.feed.pitch)
            + SLACK_BYTES
            for position, follower in enumerate(chain.instances[1:])
            if follower.feed
        ]
        self.scratch_bytes = max(self.scratch_bytes, sum(sizes))
        return list(itertools.accumulate(sizes, initial=0))

    def _slide(self, producer: Instance, image: int, start: int, kept: range, new: range) -> None:
        """Make a band's buffer begin with the rows that the last band made and this one still needs."""
        feed = producer.fed
        assert feed
        if not new:
            return
        first = image * (feed.top + producer.rows + feed.bottom) + (kept.start if kept else new.start)
        source = self.places[feed.buffer][1] + first * feed.pitch
        if kept and source != start:
            self._call(MOVE, producer, [SCRATCH, start, SCRATCH, source, len(kept) * feed.pitch])
        self.places[feed.buffer] = SCRATCH, start - first * feed.pitch

    def _produce(self, instance: Instance, image: int, rows: range, padded: range, panels: range) -> None:
        if instance.fed and panels.start == 0:
            self._fill_border(instance, image, rows, padded)
        if not rows:
            return
        arguments: list[int] = []
        for argument in instance.arguments(image):
            if isinstance(argument, tuple):
                base, offset = self.places[argument[0]]
                arguments += base, offset + argument[1]
            else:
                arguments.append(argument)
        # Each tile of pixels reads all of a call's weights, so those must fit the cache.
        step = instance.step
        together = (
            max(step.panels * self.cache_bytes // 4 // step.weight_bytes, 1) if step.weight_bytes else step.panels
        )
        for first in range(panels.start, panels.stop, together):
            span = [rows.start, rows.stop, first, min(first + together, panels.stop)]
            self._call(FIRST_KERNEL + step.kernel, instance, span + arguments)

    def _fill_border(self, producer: Instance, image: int, rows: range, padded: range) -> None:
        """Pad the producer's new rows on both sides, and write those of `padded` that are all padding."""
        feed = producer.fed
        assert feed
        base, offset = self.places[feed.buffer]
        offset += image * (feed.top + producer.rows + feed.bottom) * feed.pitch
        begin, end = (offset + row * feed.pitch for row in (padded.start, padded.stop))
        stretches = [(begin, end - begin, 1)]
        if rows:
            first, last = (offset + (feed.top + row) * feed.pitch + feed.left for row in (rows[0], rows[-1]))
            between = first + feed.width, feed.pitch - feed.width, len(rows) - 1
            stretches = [(begin, first - begin, 1), between, (last + feed.width, end - last - feed.width, 1)]
        for start, length, count in stretches:
            if length > 0 and count > 0:
                self._call(FILL, producer, [base, start, length, count, feed.pitch, feed.fill])

    def _call(self, kernel: int, instance: Instance, arguments: list[int]) -> None:
        number = self.steps.setdefault(instance.step, len(self.steps))
        self.words += kernel, CALL_HEADER + len(arguments), number, *arguments
