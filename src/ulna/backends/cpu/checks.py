"""What a program checks of its sizes before the kernels that rely on them, and what each failure means."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from ulna.backends.cpu.assembler import Assembler, Number, least, most
from ulna.backends.cpu.sizes import SizeRegisters
from ulna.backends.cpu.steps import Step
from ulna.graph import Shape, Source
from ulna.graph.dimensions import LARGEST_SIZE
from ulna.lowering import safety
from ulna.lowering.expression import Access

_OUT_OF_RANGE = "it does not take inputs of these sizes"


@dataclass
class Problems:
    """What a program's statuses mean. They count from 1."""

    numbers: dict[tuple[str, bool], int] = field(default_factory=dict)
    """By their text, and whether they follow from the inputs' shapes alone."""

    def status(self, sources: Sequence[Source], message: str, *, of_sizes: bool = False) -> int:
        text = f"{', '.join(map(str, sources))}: {message}" if sources else message
        return self.numbers.setdefault((text, of_sizes), len(self.numbers) + 1)


@dataclass(frozen=True)
class Checks:
    assembler: Assembler
    size: SizeRegisters
    problems: Problems

    def require(self, margin: Number, sources: Sequence[Source] = (), problem: str = _OUT_OF_RANGE) -> None:
        """That it is not negative."""
        of_inputs = isinstance(margin, int) or margin.block is self.assembler.root
        self.assembler.check(margin, lambda: self.problems.status(sources, problem, of_sizes=of_inputs))

    def elements(self, count: Number, sources: Sequence[Source] = ()) -> None:
        self.require(
            LARGEST_SIZE - count, sources, f"a tensor would be too large: the most elements is {LARGEST_SIZE:,}"
        )

    def within(self, value: Number, bound: float, sources: Sequence[Source]) -> None:
        problem = f"a size that depends on data must be from 0 to {int(bound):,}"
        for margin in (value, int(bound) - value):
            self.assembler.check(margin, lambda: self.problems.status(sources, problem))

    def reach(self, step: Step) -> None:
        """All that a kernel touches must lie inside its buffers, whatever the sizes are."""
        iterated = step.primitive.output.shape
        for access in safety.accesses(step.primitive):
            view = access.view
            geometry = *view.shape, *view.strides, *access.extents, *access.steps, view.offset, view.buffer.size
            if not all(isinstance(part, int) for part in geometry):  # Those were proved at compile time.
                key = view.rank, geometry, iterated
                for margin in self.size.remembered(key, functools.partial(self._margins, access, iterated)):
                    self.require(margin, step.sources)

    def _margins(self, access: Access, iterated: Shape) -> list[Number]:
        size, view = self.size, access.view
        margins = list(map(size, view.shape))
        if access.extents or not view.is_whole:
            inside = safety.margin(access, size, least, most)
            inside = functools.reduce(least, [size(extent) - 1 for extent in access.extents], inside)
            margins.append(most(inside, -1) * least(least(size.product(view.shape), size.product(iterated)), 1))
        return margins
