"""The kernels of `Map` and `Reduce`: a loop nest over the output, with vectors along one axis."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ulna.backends.cpu.formulas import FUNCTIONS
from ulna.backends.cpu.ir import BOOL, INT32, Index, Value, Variable, is_real
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.graph import Dimension, Shape
from ulna.graph.dimensions import bounds, ceiling_divide, product
from ulna.graph.types import DType, code_range
from ulna.lowering.axes import Axis, loaded_views, merged_axes
from ulna.lowering.expression import Expression, walk
from ulna.lowering.primitives import Combiner, Map, RaggedReduce, Reduce
from ulna.lowering.views import View

UNROLLED_TERMS = 9
"""A reduction of at most this many terms, such as a small pooling window, has no loop."""
BLOCK_TERMS = 256
"""The most terms that a lane adds up in float32. Beyond that, the sums of such blocks are added in float64."""


Span: TypeAlias = tuple[Index, Index]
Terms: TypeAlias = Callable[[dict[int, Index], Sequence[Axis], Span | None], Iterator[Value]]
"""Loops over a reduction's terms, given coordinates on its outer axes, its other axes, and a span of their first."""


def emit_map(kernel: Kernel, primitive: Map, *, by_rows: bool) -> Extent:
    """With `by_rows`, the kernel's rows are the indices of axis 1."""
    output, expression = primitive.output, primitive.expression
    axes = _axes(output.shape, 0, [output], [expression], by_rows)
    nest = _Nest(kernel, axes, _lanes(kernel, axes[-1].extent, [expression]))
    for outer in nest.outer_loops():
        invariants = Renderer(Position(kernel, outer))
        for node in _independent_of(nest.inner.number, expression):
            invariants(node)
        for position in nest.inner_loop(outer):
            position.store(output, Renderer(position, values=dict(invariants.values))(expression))
    return nest.extent(product(output.shape) * _cost(expression), "map")


def emit_reduce(kernel: Kernel, primitive: Reduce, *, by_rows: bool) -> Extent:
    output, operand = primitive.output, primitive.operand
    expressions = [operand, primitive.expression]
    kept = _axes(output.shape, 0, [output], expressions, by_rows)
    reduced = _axes(primitive.extents, output.rank, [], [operand], False)
    across = _vectorizes_across(operand, kept[-1], reduced[-1])
    nest = _Nest(kernel, kept, 1 if across else _lanes(kernel, kept[-1].extent, expressions))
    for outer in nest.outer_loops():
        for position in nest.inner_loop(outer):
            total = (_total_across if across else _total_beside)(position, primitive, reduced)
            position.store(output, Renderer(position, total)(primitive.expression))
    cost = product(primitive.extents) * _cost(operand) + _cost(primitive.expression) + 100 * across
    return nest.extent(product(output.shape) * cost, f"reduce by {primitive.combiner}")


def emit_ragged_reduce(kernel: Kernel, primitive: RaggedReduce, *, by_rows: bool) -> Extent:
    """Much of each term is usually arithmetic on coordinates, so as many lanes as there are registers for share it."""
    output, operand, combiner = primitive.output, primitive.operand, primitive.combiner
    kept = _axes(output.shape, 0, [output], [operand, primitive.length, primitive.expression], by_rows)
    is_even = primitive.length in _independent_of(kept[-1].number, primitive.length)
    nest = _Nest(kernel, kept, _fitted(4 * kernel.recipes.lanes, kept[-1].extent) if is_even else 1)
    for outer in nest.outer_loops():
        for position in nest.inner_loop(outer):
            total = Variable(_identity(kernel, combiner, operand.dtype, position.lanes))
            length = Renderer(position)(primitive.length).cast(kernel.index_type)
            with kernel.loop(0, length, may_be_empty=True) as step:
                at = replace(position, coordinates={**position.coordinates, output.rank: step})
                total.value = _combine(combiner, total.value, Renderer(at)(operand))
            position.store(output, Renderer(position, total.value)(primitive.expression))
    return nest.extent(product(output.shape) * _cost(operand), f"ragged reduce by {combiner}")


class _Nest:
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


def _axes(shape: Shape, first: int, views: list[View], expressions: Sequence[Expression], by_rows: bool) -> list[Axis]:
    """The fewest loops that cover the axes from `first` on, outermost first. There is always an inner one."""
    axes, apart = [Axis(first + number, extent) for number, extent in enumerate(shape)], [1] * by_rows
    if views:  # Stores should be contiguous, however the output's view is transposed.
        axes.sort(key=lambda axis: views[0].strides[axis.number] == 1 and axis.number not in apart)
    merged = merged_axes(axes, views, expressions, apart)
    return merged if len(merged) > by_rows else [*merged, Axis(-1, 1)]


def _lanes(kernel: Kernel, extent: Dimension, expressions: Sequence[Expression]) -> int:
    """Two vectors of int32 at a time, or one where that would only spill, and never more than the extent."""
    nodes = list(walk(*expressions))
    widths = [node.dtype.itemsize for node in nodes if node.dtype != BOOL] or [1]
    vectors = 4 if max(widths) == 1 else 1 if min(widths) >= 4 and len(nodes) > 16 else 2
    return _fitted(kernel.recipes.lanes * vectors, extent)


def _fitted(lanes: int, extent: Dimension) -> int:
    if not isinstance(extent, int) or extent >= lanes:
        return lanes
    return 1 << (extent.bit_length() - 1) if extent >= 4 else max(extent, 1)


def _cost(expression: Expression) -> int:
    return (
        sum(
            8 if node.function == "load" and node.arguments else node.function != "literal" for node in walk(expression)
        )
        + 1
    )


def _independent_of(axis: int, root: Expression) -> list[Expression]:
    """The nodes that can be computed before the loop over an axis."""
    varying: set[Expression] = set()
    for node in walk(root):
        moves = node.function == "load" and axis >= 0 and node.detail.view.strides[axis] != 0
        if moves or (node.function == "coordinate" and node.detail == axis) or not varying.isdisjoint(node.arguments):
            varying.add(node)
    return [node for node in walk(root) if node not in varying]


def _vectorizes_across(operand: Expression, kept: Axis, reduced: Axis) -> bool:
    """Whether vectors should run along the reduced axis, and be folded at the end, or along the output."""
    if reduced.extent == 1 or kept.extent == 1:
        return reduced.extent != 1
    strides = [(view.strides[kept.number], view.strides[reduced.number]) for view in loaded_views(operand)]
    beside, across = (sum(pair[side] not in (0, 1) for pair in strides) for side in range(2))
    return across < beside


def _identity(kernel: Kernel, combiner: Combiner, dtype: DType, lanes: int) -> Value:
    lowest, highest = (-math.inf, math.inf) if is_real(dtype) else (0, 1) if dtype == BOOL else code_range(dtype)
    return kernel.constant({"add": 0, "multiply": 1, "minimum": highest, "maximum": lowest}[combiner], dtype, lanes)


def _combine(combiner: Combiner, total: Value, term: Value) -> Value:
    combined = FUNCTIONS[combiner](term, total)
    if combiner in ("minimum", "maximum") and is_real(term.dtype):
        return term.equals(term).select(combined, term)
    return combined


def _reduced_loops(
    kernel: Kernel, axes: Sequence[Axis], span: Span | None = None, *, unrolled: bool = True
) -> Iterator[dict[int, Index]]:
    """The first axis runs over `span`, if there is one."""
    axes = [axis for axis in axes if axis.extent != 1]
    terms = product([axis.extent for axis in axes])
    if unrolled and not span and isinstance(terms, int) and 0 < terms <= UNROLLED_TERMS:
        for indices in itertools.product(*(range(axis.extent) for axis in axes)):
            yield {axis.number: index for axis, index in zip(axes, indices, strict=True)}
        return
    spans = [span if span and axis is axes[0] else (0, kernel.size(axis.extent)) for axis in axes]
    with contextlib.ExitStack() as loops:
        pairs = zip(axes, spans, strict=True)
        yield {axis.number: loops.enter_context(kernel.loop(*ends, may_be_empty=True)) for axis, ends in pairs}


def _total_beside(position: Position, primitive: Reduce, reduced: Sequence[Axis]) -> Value:
    """Each lane reduces for an output of its own."""
    kernel = position.kernel

    def terms(outer: dict[int, Index], axes: Sequence[Axis], span: Span | None) -> Iterator[Value]:
        for inner in _reduced_loops(kernel, axes, span):
            at = Position(kernel, {**position.coordinates, **outer, **inner}, position.lane_axis, position.lanes)
            yield Renderer(at)(primitive.operand)

    return _total(kernel, primitive, reduced, terms, position.lanes, step=1)


def _total_across(position: Position, primitive: Reduce, reduced: Sequence[Axis]) -> Value:
    """The lanes share one output's terms."""
    kernel, combiner, operand, last = position.kernel, primitive.combiner, primitive.operand, reduced[-1]
    lanes = 1 << (_lanes(kernel, last.extent, [operand]).bit_length() - 1)
    identity, numbers = _identity(kernel, combiner, operand.dtype, lanes), kernel.lane_numbers(lanes, INT32)

    def terms(outer: dict[int, Index], axes: Sequence[Axis], span: Span | None) -> Iterator[Value]:
        for inner in _reduced_loops(kernel, axes[:-1], span):
            for stretch in kernel.sweep(kernel.size(last.extent), lanes, span if len(axes) == 1 else None):
                coordinates = {**position.coordinates, **outer, **inner, last.number: stretch.start}
                term = Renderer(Position(kernel, coordinates, last.number, stretch.width))(operand)
                if combiner in ("add", "multiply") and stretch.width < lanes:
                    term = numbers.equals(0).select(term, identity)
                elif combiner in ("add", "multiply") and stretch.first_new is not None and last.extent % lanes != 0:
                    repeated = kernel.index(stretch.first_new - stretch.start).cast(INT32)
                    term = (numbers >= repeated).select(term, identity)
                yield term

    folded = _total(kernel, primitive, reduced, terms, lanes, step=lanes)
    while (half := folded.lanes // 2) > 0:
        folded = _combine(combiner, folded.shuffle(range(half)), folded.shuffle(range(half, 2 * half)))
    return folded


def _total(kernel: Kernel, primitive: Reduce, reduced: Sequence[Axis], terms: Terms, lanes: int, step: int) -> Value:
    """Combines each lane's terms. One vector of them covers `step` indices of the last axis."""
    combiner, dtype = primitive.combiner, primitive.operand.dtype

    def combined(outer: dict[int, Index], axes: Sequence[Axis], span: Span | None) -> Value:
        total = Variable(_identity(kernel, combiner, dtype, lanes))
        for term in terms(outer, axes, span):
            total.value = _combine(combiner, total.value, term)
        return total.value

    # A block is the inner axes that fit whole, and `room` indices of the next one.
    cut, room = len(reduced) - 1, BLOCK_TERMS * step
    while cut >= 0 and (most := bounds(reduced[cut].extent)[1]) <= room:
        cut, room = cut - 1, room // max(-(-int(most) // step) * step if cut == len(reduced) - 1 else int(most), 1)
    if cut < 0 or combiner != "add" or dtype != np.float32:
        return combined({}, reduced, None)
    total = Variable(kernel.constant(0, np.float64, lanes))
    for outer in _reduced_loops(kernel, reduced[:cut], unrolled=False):
        for span in kernel.blocks(kernel.size(reduced[cut].extent), room):
            total.value += combined(outer, reduced[cut:], span).cast(np.float64)
    return total.value.cast(dtype)
