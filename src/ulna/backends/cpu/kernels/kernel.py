"""The function that a primitive becomes, and how its arguments reach it.

Every kernel is `int32 kernel(int64 *arguments)`, and returns zero or a problem's number. The arguments start with a
range of rows and a range of panels, and go on with addresses and sizes. Equal layers share a kernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ulna.backends.cpu.ir import INT32, Function, Index, Pointer, Value, Variable, smaller
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.graph import Dimension
from ulna.lowering.views import Buffer, View
from ulna.records import Array


@dataclass(frozen=True)
class Location:
    """An element of a buffer."""

    buffer: Buffer
    offset: Dimension


@dataclass(frozen=True)
class Problem:
    """Stands for the number that the plan gives to this message."""

    message: str


Argument: TypeAlias = "Location | Problem | Dimension"


@dataclass(frozen=True)
class Extent:
    """How a kernel's work may be split, as in `Step`."""

    rows: Dimension
    cycles: Dimension
    description: str
    grain: int = 1
    panels: int = 1
    weight_bytes: int = 0
    streamed_rows: int = 0
    """With no more rows than this the kernel reads each weight once, and is best given all its panels in one call."""


class Kernel(Function):
    def __init__(self, recipes: Recipes) -> None:
        super().__init__(1, recipes.index_type)
        self.recipes = recipes
        self.arguments: list[Argument] = []
        self._values: dict[Argument, Value | Pointer] = {}
        self._words = 0
        self.first_row, self.end_row, self.first_panel, self.end_panel = (self._next_word() for _ in range(4))
        self._status = Variable(self.constant(0, INT32))

    def _next_word(self) -> Value:
        with self.at_entry():
            self._words += 1
            return (self.parameters[0] + (self._words - 1)).load().cast(self.index_type)

    def _argument(self, argument: Argument) -> Value | Pointer:
        if argument not in self._values:
            self.arguments.append(argument)
            if isinstance(argument, Location):
                with self.at_entry():
                    self._words += 1
                    self._values[argument] = (self.parameters[0] + (self._words - 1)).load_pointer(
                        argument.buffer.dtype
                    )
            else:
                self._values[argument] = self._next_word()
        return self._values[argument]

    def size(self, dimension: Dimension) -> Index:
        value = dimension if isinstance(dimension, int) else self._argument(dimension)
        assert not isinstance(value, Pointer)
        return value

    def passed(self, number: Dimension) -> Value:
        """An argument of its own, even if the number is known, so that layers which differ in it share the code."""
        self.arguments.append(number)
        return self._next_word()

    def start_of(self, view: View) -> Pointer:
        pointer = self._argument(Location(view.buffer, view.offset))
        assert isinstance(pointer, Pointer)
        return pointer

    def table(self, array: Array) -> Pointer:
        """The address of constants that the plan will hold."""
        return self.start_of(View.of_array(array))

    def stack(self, dtype: DTypeLike, count: int) -> Pointer:
        """Room for that many elements, for the length of the call."""
        with self.at_entry():
            return self.pointer(
                f"alloca i8, i32 {count * np.dtype(dtype).itemsize}, align {self.recipes.vector_bytes}", np.dtype(dtype)
            )

    def report(self, failed: Value, message: str) -> None:
        """Make the run fail if the condition holds. The kernel goes on, so it must stay safe."""
        number = self._argument(Problem(message))
        assert isinstance(number, Value)
        self._status.value = failed.select(number.cast(INT32), self._status.value)

    def forget_arguments(self) -> None:
        """Once the plan has them. They hold the packed weights, and the kernel's text lives on."""
        self.arguments, self._values = [], {}

    def close(self) -> None:
        self.finish(self._status.value)

    def stretches(self, extent: int, width: int) -> Iterator[tuple[Index, int]]:
        """For sums, which must meet each index once: the start and length of whole stretches, then of the rest."""
        whole = extent - extent % width
        if whole:
            with self.loop(0, whole, width) as start:
                yield start, width
        if extent > whole:
            yield whole, extent - whole

    def blocks(self, extent: Index, size: int) -> Iterator[tuple[Index, Index]]:
        """A loop over spans of at most `size` that cover an axis. None of them is empty."""
        with self.loop(0, extent, size, may_be_empty=True) as first:
            yield first, smaller(first + size, extent)

    def sweep(self, extent: Index, width: int, span: tuple[Index, Index] | None = None) -> Iterator[Stretch]:
        """Loops that cover an axis, or a span of it, in stretches of `width`: `for stretch in sweep(...)`.

        There is no code for a remainder. The last stretch moves back to end with the axis, and overlaps the
        one before it. A known extent must therefore be at least `width`; for a symbolic one a second loop
        takes short axes one element at a time. A span may start anywhere, so its last stretch may go on past it.
        """
        first, end = span or (0, extent)
        if isinstance(extent, int) or width == 1:
            overlaps = width > 1 and (span is not None or extent % width != 0)
            with self.loop(first, end, width, may_be_empty=not span and not (isinstance(extent, int) and extent)) as at:
                yield Stretch(smaller(at, extent - width) if overlaps else at, width, at if overlaps else None)
            return
        with self.when(extent >= width), self.loop(first, end, width) as at:
            yield Stretch(smaller(at, extent - width), width, at)
        with self.when(extent < width), self.loop(first, end, may_be_empty=True) as at:
            yield Stretch(at, 1, None)


@dataclass(frozen=True)
class Stretch:
    start: Index
    width: int
    first_new: Index | None
    """Where it may overlap the stretch before it, the first index that it alone covers."""
