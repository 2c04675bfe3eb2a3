"""Where the cpu backend keeps a program's tensors while it runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ulna import system
from ulna.backends.cpu.plan import Address, Plan
from ulna.backends.cpu.schedule import make_schedule
from ulna.graph import Source
from ulna.graph.dimensions import Sizes
from ulna.insight.layers import label


@dataclass(frozen=True)
class Block:
    """A buffer. `first` and `last` count the chains of layers that run together."""

    layer: str
    """The one that writes it."""
    offset: int
    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Arena:
    size: int
    scratch: int
    """The bands of rows that pass between the layers of a chain, for all threads together."""
    blocks: tuple[Block, ...]

    @classmethod
    def of(
        cls, plan: Plan, sizes: Sizes, threads: int, lead: Callable[[Sequence[Source]], Source] = operator.itemgetter(0)
    ) -> Arena:
        """`lead` chooses the layer that stands for several fused ones."""
        schedule = make_schedule(plan, sizes, threads, system.level_2_cache_bytes())
        writers: dict[int, str] = {}
        for step in schedule.steps:
            for argument in step.arguments:
                if isinstance(argument, Address):
                    writers.setdefault(argument.buffer, label(lead(step.sources)) if step.sources else "")
        blocks = tuple(
            Block(writers.get(buffer, ""), schedule.offsets[buffer], life.size, life.first, life.last)
            for buffer, life in schedule.lifetimes.items()
        )
        return cls(schedule.arena_bytes, schedule.scratch_bytes * schedule.threads, blocks)
