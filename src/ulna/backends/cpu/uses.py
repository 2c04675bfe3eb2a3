"""Which buffers the statements of a routine touch, once its steps are in chains."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ulna.backends.cpu.chains import Chain
from ulna.backends.cpu.kernels.kernel import Location
from ulna.graph.dimensions import symbols_in
from ulna.lowering import safety
from ulna.lowering.routine import Assign, Extend, Repeat, bodies
from ulna.lowering.views import Buffer, View

Item: TypeAlias = Any
"""A statement of a routine in which chains have taken the place of steps."""


class Uses:
    def __init__(self) -> None:
        self._found: dict[int, dict[Buffer, None]] = {}

    def of(self, item: Item) -> dict[Buffer, None]:
        """In order, with those of its bodies, but for what lives in a chain's bands."""
        if id(item) not in self._found:
            found: list[Buffer] = [buffer for body in bodies(item) for inner in body for buffer in self.of(inner)]
            if isinstance(item, Chain):
                in_bands = {step.reads.buffer for step in item.steps[1:] if step.reads}
                found = [a.buffer for step in item.steps for a in step.arguments if isinstance(a, Location)]
                found += [step.writes.buffer for step in item.steps if step.writes]
                found = [buffer for buffer in found if buffer not in in_bands]
            elif isinstance(item, Assign) and isinstance(item.value, View):
                found = [item.value.buffer]
            elif isinstance(item, Extend):
                found = [item.buffer]
            elif isinstance(item, Repeat):
                following = {following for _, following in item.carried}
                found = [buffer for buffer in found if buffer not in following] + [
                    current for current, _ in item.carried
                ]
            self._found[id(item)] = dict.fromkeys(found)
        return self._found[id(item)]


def nested(items: Sequence[Item], kind: type) -> Iterator[Any]:
    """Those of one kind, at any depth."""
    for item in items:
        if isinstance(item, kind):
            yield item
        for body in bodies(item):
            yield from nested(body, kind)


def lasting_buffers(item: Item) -> set[Buffer]:
    """Those in which a loop's turn may leave something for a later one."""
    if not isinstance(item, Repeat):
        return set()
    steps = (step for chain in nested(item.body, Chain) for step in chain.steps)
    views = (access.view for step in steps for access in safety.accesses(step.primitive))
    return {view.buffer for view in views if item.index in symbols_in((view.offset,))} | {c for c, _ in item.carried}
