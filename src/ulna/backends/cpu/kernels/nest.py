"""The loops over a primitive's output, with vectors along one axis."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from ulna.backends.cpu.ir import BOOL, Index
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.render import Position
from ulna.graph import Dimension, Shape
from ulna.graph.dimensions import ceiling_divide, product
from ulna.lowering.axes import Axis, merged_axes
from ulna.lowering.expression import Expression, walk
from ulna.lowering.views import View

UNROLLED_TERMS = 9
"""A reduction of at most this many terms, such as a small pooling window, has no loop."""
Span: TypeAlias = tuple[Index, Index]


class Nest:
    """The loops over a primitive's output. The kernel's range of rows applies to the outermost."""

    def __init__(self, kernel: Kernel, axes: list[Axis], lanes: int) -> None:
        self.kernel, self.lanes = kernel, lanes
        *self.outer, self.inner = axes

    def outer_loops(self) -> Iterator[dict[int, Index]]:
        kernel = self.kernel
        with contextlib.ExitStack() as loops:
            spans: list[tuple[Index, Index]] = [(kernel.first_row, kernel.end_row)]
            spans += [(0, kernel.size(axis.extent)) for axis in self.outer[1:]]
            pairs = zip(self.outer, spans, strict=False)
            yield {axis.number: loops.enter_context(kernel.loop(*span)) for axis, span in pairs}

    def inner_loop(self, outer: dict[int, Index]) -> Iterator[Position]:
        kernel, axis = self.kernel, self.inner.number
        if self.inner.extent == 1:
            yield Position(kernel, outer)
            return
        span = None if self.outer else (kernel.first_row, kernel.end_row)
        for stretch in kernel.sweep(kernel.size(self.inner.extent), self.lanes, span):
            yield Position(kernel, outer | {axis: stretch.start}, axis, stretch.width)

    def extent(self, operations: Dimension, description: str) -> Extent:
        cycles = ceiling_divide(operations, 2 * self.kernel.recipes.lanes)
        if self.outer:
            return Extent(self.outer[0].extent, cycles, description)
        return Extent(self.inner.extent, cycles, description, grain=self.lanes)


def loop_axes(
    shape: Shape, first: int, views: list[View], expressions: Sequence[Expression], by_rows: bool
) -> list[Axis]:
    """The fewest loops that cover the axes from `first` on, outermost first. There is always an inner one."""
    axes, apart = [Axis(first + number, extent) for number, extent in enumerate(shape)], [1] * by_rows
    if views:  # Stores should be contiguous, however the output's view is transposed.
        axes.sort(key=lambda axis: views[0].strides[axis.number] == 1 and axis.number not in apart)
    merged = merged_axes(axes, views, expressions, apart)
    return merged if len(merged) > by_rows else [*merged, Axis(-1, 1)]


def lanes_for(kernel: Kernel, extent: Dimension, expressions: Sequence[Expression]) -> int:
    """Two vectors of int32 at a time, or one where that would only spill, and never more than the extent."""
    nodes = list(walk(*expressions))
    widths = [node.dtype.itemsize for node in nodes if node.dtype != BOOL] or [1]
    vectors = 4 if max(widths) == 1 else 1 if min(widths) >= 4 and len(nodes) > 16 else 2
    return fitted(kernel.recipes.lanes * vectors, extent)


def fitted(lanes: int, extent: Dimension) -> int:
    if not isinstance(extent, int) or extent >= lanes:
        return lanes
    return 1 << (extent.bit_length() - 1) if extent >= 4 else max(extent, 1)


def operation_count(expression: Expression) -> int:
    return (
        sum(
            8 if node.function == "load" and node.arguments else node.function != "literal" for node in walk(expression)
        )
        + 1
    )


def independent_of(axis: int, root: Expression) -> list[Expression]:
    """The nodes that can be computed before the loop over an axis."""
    varying: set[Expression] = set()
    for node in walk(root):
        moves = node.function == "load" and axis >= 0 and node.detail.view.strides[axis] != 0
        if moves or (node.function == "coordinate" and node.detail == axis) or not varying.isdisjoint(node.arguments):
            varying.add(node)
    return [node for node in walk(root) if node not in varying]


def loops_over(
    kernel: Kernel, axes: Sequence[Axis], span: Span | None = None, *, unrolled: bool = True
) -> Iterator[dict[int, Index]]:
    """The first axis runs over `span`, if there is one."""
    axes = [axis for axis in axes if axis.extent != 1 or (span and axis is axes[0])]
    terms = product([axis.extent for axis in axes])
    if unrolled and not span and isinstance(terms, int) and 0 < terms <= UNROLLED_TERMS:
        for indices in itertools.product(*(range(axis.extent) for axis in axes)):
            yield {axis.number: index for axis, index in zip(axes, indices, strict=True)}
        return
    spans = [span if span and axis is axes[0] else (0, kernel.size(axis.extent)) for axis in axes]
    with contextlib.ExitStack() as loops:
        pairs = zip(axes, spans, strict=True)
        yield {axis.number: loops.enter_context(kernel.loop(*ends, may_be_empty=True)) for axis, ends in pairs}
