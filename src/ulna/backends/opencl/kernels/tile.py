"""The sums that a work item keeps in registers: a few pixels or rows, by a vector of channels or columns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ulna.backends.opencl.kernels.kernel import INT, Kernel, Span, Value, converted, lane_of, type_name, vector_of
from ulna.backends.opencl.kernels.render import Renderer
from ulna.graph import Dimension
from ulna.graph.dimensions import bounds
from ulna.lowering.expression import Expression, walk
from ulna.lowering.matrix_product import BLOCK_DEPTH
from ulna.lowering.views import View

FLOAT = np.dtype(np.float32)
DEPTH_STEP = 4
"""The inputs of one row that are loaded as a vector."""
FLOAT16_STRETCH = 32
"""The products that are summed in float16 before they join a float32 sum."""


class Strip(NamedTuple):
    """A tile's rows: consecutive positions along some axis."""

    first: str
    rows: int
    end: str | None
    """Where the axis ends, if a strip may reach past that."""

    @classmethod
    def of(cls, kernel: Kernel, number: str, rows: int, extent: Dimension) -> Strip:
        return cls(f"{number} * {rows}", rows, None if extent % rows == 0 else kernel.size(extent))


class Tile:
    def __init__(self, kernel: Kernel, strip: Strip, span: Span, scalar: str) -> None:
        """`scalar` is the type of the products: "int", "float" or "half"."""
        self.kernel, self.strip, self.span, self.rows, self.scalar = kernel, strip, span, strip.rows, scalar
        self.dtype = INT if scalar == "int" else FLOAT
        self.sums = self._running = self._zeros(type_name(self.dtype), "sums")

    def operand(self, value: Value, zero_point: str = "", inside: str = "") -> str:
        """A loaded value in the products' type, less the zero point, and zero unless it is `inside` the image."""
        vector, text = vector_of(self.scalar, value.lanes), value.text
        if value.dtype == np.float16:
            text = f"as_{vector}({text})"
        elif type_name(value.dtype) != self.scalar:
            text = converted(text, self.scalar, value.lanes)
        text += f" - {zero_point}" * bool(zero_point)
        text = f"{inside} ? {text} : ({vector})0" if inside else text
        return text if text == value.text else self.kernel.declare(vector, text)

    def add(self, row: int, left: str, right: str) -> None:
        total, vector = f"{self._running}[{row}]", vector_of(self.scalar, self.span.lanes)
        if self.scalar == "int":
            self.kernel.line(f"{total} += {left} * {right};")
        else:
            self.kernel.line(f"{total} = mad(({vector}){left}, ({vector}){right}, {total});")

    @contextlib.contextmanager
    def stretch(self, *, apart: bool = False, scale: str = "") -> Iterator[None]:
        """Holds calls of `add`. They have sums of their own in it if it stands `apart`, as float16 always does.

        Those join the tile's sums times `scale`.
        """
        if self.scalar != "half" and not apart:
            yield
            return
        self._running = self._zeros(self.scalar, "stretch")
        yield
        for row in range(self.rows):
            part = converted(f"{self._running}[{row}]", "float", self.span.lanes)
            self.kernel.line(f"{self.sums}[{row}] += {part}{f' * {scale}' * bool(scale)};")
        self._running = self.sums

    def multiply(self, depth: Dimension, left: Callable[[int, str, int], str], right: Callable[[str], str]) -> None:
        """For k below depth, add `left(row, k, count)`, a vector along the depth, times `right(k)`."""

        def steps(start: int | str, end: int | str, count: int, *, apart: bool = False) -> None:
            with self.stretch(apart=apart), self.kernel.loop("k", end, start, count) as k:
                inputs = [left(row, k, count) for row in range(self.rows)]
                for offset in range(count):
                    factors = right(f"({k} + {offset})")
                    for row, vector in enumerate(inputs):
                        self.add(row, lane_of(vector, count, offset), factors)

        whole, size = depth - depth % DEPTH_STEP, self.kernel.size
        block = {"half": FLOAT16_STRETCH, "float": BLOCK_DEPTH}.get(self.scalar)
        if block and bounds(whole)[1] > block:
            with self.kernel.loop("start", size(whole), step=block) as start:
                steps(start, f"min({start} + {block}, {size(whole)})", DEPTH_STEP, apart=True)
        elif whole != 0:
            steps(0, size(whole), DEPTH_STEP)
        if whole != depth:
            steps(size(whole), size(depth), 1)

    def finish(self, output: View, expression: Expression, place: Callable[[str], Sequence[str]]) -> None:
        """Store the rows that exist. `place` gives a row's coordinates, but for the last."""
        kernel, span, (first, _, end) = self.kernel, self.span, self.strip
        with kernel.loop("row", self.rows) as row:
            position = kernel.declare("int", f"{first} + {row}", "position")
            with kernel.block(f"if ({position} < {end})" if end else ""):
                coordinates = [*place(position), span.first]
                sums = kernel.let(self.dtype, span.lanes, f"{self.sums}[{row}]")
                value = Renderer(kernel, coordinates, span, sums, passed=set(walk(expression)))(expression)
                kernel.store(output, coordinates, span, value)

    def positions(self) -> list[str]:
        """Of the rows. One past the end repeats the last."""
        first, rows, end = self.strip
        texts = (f"min({first} + {row}, {end} - 1)" if end else f"{first} + {row}" for row in range(rows))
        return [self.kernel.declare("int", text, "position") for text in texts]

    def _zeros(self, scalar: str, stem: str) -> str:
        vector, name = vector_of(scalar, self.span.lanes), self.kernel.name(stem)
        self.kernel.line(f"{vector} {name}[{self.rows}] = {{{', '.join([f'({vector})0'] * self.rows)}}};")
        return name
