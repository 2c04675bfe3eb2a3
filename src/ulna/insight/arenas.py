"""Where the cpu backend keeps a program's tensors while it runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ulna.backends.cpu.machine.encoding import SLACK_BYTES
from ulna.graph import Source
from ulna.graph.dimensions import Sizes, substitute
from ulna.insight.layers import label
from ulna.lowering.memory import Lifetime, plan_memory
from ulna.runtime.native import NativePlan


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
        cls,
        plan: NativePlan,
        sizes: Sizes,
        threads: int,
        lead: Callable[[Sequence[Source]], Source] = operator.itemgetter(0),
    ) -> Arena | None:
        """None if a buffer's size is not known. `lead` chooses the layer that stands for several fused ones."""
        schedule = plan.notes.schedules[-1 if threads > 1 else 0]
        found = {place: substitute(place.size, sizes) for place in schedule.places}
        lifetimes = {
            p: Lifetime(size, p.first, max(p.first, p.last)) for p, size in found.items() if isinstance(size, int)
        }
        if len(lifetimes) < len(found) and not sizes:
            return None
        blocks, start = [], 0
        for is_planned in (True, False):
            part = {place: life for place, life in lifetimes.items() if bool(place.planned) == is_planned}
            offsets, size = plan_memory(part)
            blocks += [
                Block(label(lead(p.writer)) if p.writer else "", start + offsets[p], *life) for p, life in part.items()
            ]
            start += size
        scratch = schedule.scratch_bytes * (threads if schedule.program.is_shared else 1)
        return cls(start + SLACK_BYTES, scratch, tuple(blocks))
