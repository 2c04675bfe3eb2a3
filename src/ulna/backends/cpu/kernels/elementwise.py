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
from ulna.backends.cpu.kernels.strided import is_short, is_unit, load_transposed, store_interleaved
from ulna.graph import Dimension, Shape
from ulna.graph.dimensions import bounds, ceiling_divide, product
from ulna.graph.types import DType, code_range
from ulna.lowering.axes import Axis, loaded_views, merged_axes
from ulna.lowering.expression import Access, Expression, rebuild, walk
from ulna.lowering.primitives import Combiner, Map, RaggedReduce, Reduce
from ulna.lowering.views import View

UNROLLED_TERMS = 9
"""A reduction of at most this many terms, such as a small pooling window, has no loop."""
TRANSPOSED_BLOCK = 64
"""A transposing map comes back to each line of its source, so it works on only this many at a time."""
COSTLIEST_TRANSPOSED = 64
"""A tile repeats the expression's code, and beyond this the arithmetic hides the loads anyway."""
BLOCK_TERMS = 256
"""The most terms that a lane adds up in float32. Beyond that, the sums of such blocks are added in float64."""


Span: TypeAlias = tuple[Index, Index]
Terms: TypeAlias = Callable[[dict[int, Index], Sequence[Axis], Span | None], Iterator[Value]]
"""Loops over a reduction's terms, given coordinates on its outer axes, its other axes, and a span of their first."""


def emit_map(kernel: Kernel, primitive: Map, *, by_rows: bool) -> Extent:
    """With `by_rows`, the kernel's rows are the indices of axis 1."""
    output, expression = primitive.output, primitive.expression
    if not output.rank:  # Such as the product of two scales, which each dynamically quantized layer has.
        expression = rebuild(expression, _as_argument)
    axes = _axes(output.shape, 0, [output], [expression], by_rows)
    nest = Nest(kernel, axes, _lanes(kernel, axes[-1].extent, [expression]))
    operations = product(output.shape) * _cost(expression)
    if _interleaves(primitive, axes[by_rows:]):
        nest = Nest(kernel, axes[:-1], fitted(kernel.recipes.lanes, axes[-2].extent))
        _emit_interleaving(nest, primitive, axes[-1])
        return nest.extent(operations, "interleaving map")
    if across := _contiguous_in_source(expression, axes):
        _emit_transposing(kernel, primitive, axes, across, by_rows=by_rows)
        return replace(nest.extent(operations, "transposing map"), grain=4 if across is axes[0] else 1)
    for outer in nest.outer_loops():
        invariants = Renderer(Position(kernel, outer))
        for node in _independent_of(nest.inner.number, expression):
            invariants(node)
        for position in nest.inner_loop(outer):
            position.store(output, Renderer(position, values=dict(invariants.values))(expression))
    return nest.extent(operations, "map")


def _as_argument(node: Expression) -> Expression:
    """A float as a load, so that maps which differ only in their numbers share a kernel."""
    if node.function != "literal" or node.dtype != np.float32:
        return node
    return Expression("load", node.dtype, (), Access(View.of_array(np.array(node.detail, node.dtype))))


def _interleaves(primitive: Map, axes: Sequence[Axis]) -> bool:
    """Whether the last axis is too short for a vector, as an image's colours are, and the one before it will do."""
    if len(axes) < 2 or axes[-1].extent not in (2, 3):
        return False
    (pixels, _), (channels, count) = axes[-2:]
    loads = [node for node in walk(primitive.expression) if node.function == "load"]
    are_plain = all(not node.arguments and is_short(node.detail.view.strides[pixels]) for node in loads)
    return are_plain and (primitive.output.strides[pixels], primitive.output.strides[channels]) == (count, 1)


def _emit_interleaving(nest: Nest, primitive: Map, channels: Axis) -> None:
    for outer in nest.outer_loops():
        for position in nest.inner_loop(outer):
            places = ({**position.coordinates, channels.number: channel} for channel in range(channels.extent))
            planes = (Renderer(replace(position, coordinates=place))(primitive.expression) for place in places)
            store_interleaved(position.address(primitive.output), [plane.splat(position.lanes) for plane in planes])


def _transposed_loads(expression: Expression, inner: Axis, across: Axis) -> list[Expression]:
    loads = (node for node in walk(expression) if node.function == "load" and not node.arguments)
    return [
        n
        for n in loads
        if n.detail.view.strides[across.number] == 1 and not is_unit(n.detail.view.strides[inner.number])
    ]


def _contiguous_in_source(expression: Expression, axes: Sequence[Axis]) -> Axis | None:
    """An outer axis along which a load is contiguous that is not so along the inner one, if tiles would pay."""
    *outer, inner = axes
    if bounds(inner.extent)[1] < 4 or _cost(expression) > COSTLIEST_TRANSPOSED:
        return None
    long = (axis for axis in outer if bounds(axis.extent)[1] >= 4)
    return next((axis for axis in long if _transposed_loads(expression, inner, axis)), None)


def _emit_transposing(kernel: Kernel, primitive: Map, axes: Sequence[Axis], across: Axis, *, by_rows: bool) -> None:
    """Tiles of a few indices of `across` by a vector of the inner axis."""
    inner, rows = axes[-1], (kernel.first_row, kernel.end_row)
    loads = _transposed_loads(primitive.expression, inner, across)
    is_narrow = all(node.dtype.itemsize < 4 for node in loads)
    lanes = fitted(8 if is_narrow else kernel.recipes.lanes, inner.extent)
    height = fitted(min(8 if is_narrow else 4, lanes), across.extent)

    def strips() -> Iterator[tuple[Index, int]]:
        if across is axes[0] and by_rows:  # A band's buffer holds no other rows.
            yield from ((rows[0] + some.start, some.width) for some in kernel.sweep(rows[1] - rows[0], height))
        else:
            span = rows if across is axes[0] else None
            yield from ((some.start, some.width) for some in kernel.sweep(kernel.size(across.extent), height, span))

    def tile(corner: dict[int, Index], count: int, lanes: int) -> None:
        position = Position(kernel, corner, inner.number, lanes)
        views = (node.detail.view for node in loads)
        lines = [load_transposed(position.address(view), position.lane_stride(view), lanes, count) for view in views]
        for offset, values in enumerate(zip(*lines, strict=True)):
            line = replace(position, coordinates=corner | {across.number: corner[across.number] + offset})
            renderer = Renderer(line, values=dict(zip(loads, values, strict=True)))
            line.store(primitive.output, renderer(primitive.expression))

    others = [axis for axis in axes[:-1] if axis is not across]
    length, is_long = kernel.size(inner.extent), bounds(inner.extent)[1] > 2 * TRANSPOSED_BLOCK
    for outer in _loops(kernel, others, None if across is axes[0] else rows, unrolled=False):
        for block in kernel.blocks(length, TRANSPOSED_BLOCK) if is_long else [None]:
            for first, count in strips():
                for stretch in kernel.sweep(length, lanes, block):
                    tile(outer | {across.number: first, inner.number: stretch.start}, count, stretch.width)


def emit_reduce(kernel: Kernel, primitive: Reduce, *, by_rows: bool) -> Extent:
    output, operand = primitive.output, primitive.operand
    expressions = [operand, primitive.expression]
    kept = _axes(output.shape, 0, [output], expressions, by_rows)
    reduced = _axes(primitive.extents, output.rank, [], [operand], False)
    across = _vectorizes_across(operand, kept[-1], reduced[-1])
    nest = Nest(kernel, kept, 1 if across else _lanes(kernel, kept[-1].extent, expressions))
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
    nest = Nest(kernel, kept, fitted(4 * kernel.recipes.lanes, kept[-1].extent) if is_even else 1)
    for outer in nest.outer_loops():
        for position in nest.inner_loop(outer):
            total = Variable(_identity(kernel, combiner, operand.dtype, position.lanes))
            length = Renderer(position)(primitive.length).cast(kernel.index_type)
            with kernel.loop(0, length, may_be_empty=True) as step:
                at = replace(position, coordinates={**position.coordinates, output.rank: step})
                total.value = _combine(combiner, total.value, Renderer(at)(operand))
            position.store(output, Renderer(position, total.value)(primitive.expression))
    return nest.extent(product(output.shape) * _cost(operand), f"ragged reduce by {combiner}")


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
    return fitted(kernel.recipes.lanes * vectors, extent)


def fitted(lanes: int, extent: Dimension) -> int:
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
    beside, across = (sum(not is_unit(pair[side]) for pair in strides) for side in range(2))
    return across < beside


def _identity(kernel: Kernel, combiner: Combiner, dtype: DType, lanes: int) -> Value:
    lowest, highest = (-math.inf, math.inf) if is_real(dtype) else (0, 1) if dtype == BOOL else code_range(dtype)
    return kernel.constant({"add": 0, "multiply": 1, "minimum": highest, "maximum": lowest}[combiner], dtype, lanes)


def _combine(combiner: Combiner, total: Value, term: Value) -> Value:
    combined = FUNCTIONS[combiner](term, total)
    if combiner in ("minimum", "maximum") and is_real(term.dtype):
        return term.equals(term).select(combined, term)
    return combined


def _loops(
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


def _total_beside(position: Position, primitive: Reduce, reduced: Sequence[Axis]) -> Value:
    """Each lane reduces for an output of its own."""
    kernel = position.kernel

    def terms(outer: dict[int, Index], axes: Sequence[Axis], span: Span | None) -> Iterator[Value]:
        for inner in _loops(kernel, axes, span):
            at = Position(kernel, {**position.coordinates, **outer, **inner}, position.lane_axis, position.lanes)
            yield Renderer(at)(primitive.operand)

    return _total(kernel, primitive, reduced, terms, position.lanes, step=1)


def _total_across(position: Position, primitive: Reduce, reduced: Sequence[Axis]) -> Value:
    """The lanes share one output's terms."""
    kernel, combiner, operand, last = position.kernel, primitive.combiner, primitive.operand, reduced[-1]
    lanes = 1 << (_lanes(kernel, last.extent, [operand]).bit_length() - 1)
    identity, numbers = _identity(kernel, combiner, operand.dtype, lanes), kernel.lane_numbers(lanes, INT32)

    def terms(outer: dict[int, Index], axes: Sequence[Axis], span: Span | None) -> Iterator[Value]:
        for inner in _loops(kernel, axes[:-1], span):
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
    for outer in _loops(kernel, reduced[:cut], unrolled=False):
        for span in kernel.blocks(kernel.size(reduced[cut].extent), room):
            total.value += combined(outer, reduced[cut:], span).cast(np.float64)
    return total.value.cast(dtype)
