"""The kernels of `Reduce` and `RaggedReduce`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ulna.backends.cpu.formulas import FUNCTIONS
from ulna.backends.cpu.ir import BOOL, INT32, Index, Value, Variable, is_real
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.nest import (
    Nest,
    Span,
    fitted,
    independent_of,
    lanes_for,
    loop_axes,
    loops_over,
    operation_count,
)
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.backends.cpu.kernels.strided import is_unit
from ulna.graph.dimensions import bounds, product
from ulna.graph.types import DType, code_range
from ulna.lowering.axes import Axis, loaded_views
from ulna.lowering.expression import Expression
from ulna.lowering.primitives import Combiner, RaggedReduce, Reduce

BLOCK_TERMS = 256
"""The most terms that a lane adds up in float32. Beyond that, the sums of such blocks are added in float64."""
Terms: TypeAlias = Callable[[dict[int, Index], Sequence[Axis], Span | None], Iterator[Value]]
"""Loops over a reduction's terms, given coordinates on its outer axes, its other axes, and a span of their first."""


def emit_reduce(kernel: Kernel, primitive: Reduce, *, by_rows: bool) -> Extent:
    output, operand = primitive.output, primitive.operand
    expressions = [operand, primitive.expression]
    kept = loop_axes(output.shape, 0, [output], expressions, by_rows)
    reduced = loop_axes(primitive.extents, output.rank, [], [operand], False)
    across = _vectorizes_across(operand, kept[-1], reduced[-1])
    nest = Nest(kernel, kept, 1 if across else lanes_for(kernel, kept[-1].extent, expressions))
    for outer in nest.outer_loops():
        for position in nest.inner_loop(outer):
            total = (_total_across if across else _total_beside)(position, primitive, reduced)
            position.store(output, Renderer(position, total)(primitive.expression))
    cost = product(primitive.extents) * operation_count(operand) + operation_count(primitive.expression) + 100 * across
    return nest.extent(product(output.shape) * cost, f"reduce by {primitive.combiner}")


def emit_ragged_reduce(kernel: Kernel, primitive: RaggedReduce, *, by_rows: bool) -> Extent:
    """Much of each term is usually arithmetic on coordinates, so as many lanes as there are registers for share it."""
    output, operand, combiner = primitive.output, primitive.operand, primitive.combiner
    kept = loop_axes(output.shape, 0, [output], [operand, primitive.length, primitive.expression], by_rows)
    is_even = primitive.length in independent_of(kept[-1].number, primitive.length)
    nest = Nest(kernel, kept, fitted(4 * kernel.recipes.lanes, kept[-1].extent) if is_even else 1)
    for outer in nest.outer_loops():
        for position in nest.inner_loop(outer):
            total = Variable(_identity(kernel, combiner, operand.dtype, position.lanes))
            length = Renderer(position)(primitive.length).cast(kernel.index_type)
            with kernel.loop(0, length, may_be_empty=True) as step:
                at = replace(position, coordinates={**position.coordinates, output.rank: step})
                total.value = _combine(combiner, total.value, Renderer(at)(operand))
            position.store(output, Renderer(position, total.value)(primitive.expression))
    return nest.extent(product(output.shape) * operation_count(operand), f"ragged reduce by {combiner}")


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


def _total_beside(position: Position, primitive: Reduce, reduced: Sequence[Axis]) -> Value:
    """Each lane reduces for an output of its own."""
    kernel = position.kernel

    def terms(outer: dict[int, Index], axes: Sequence[Axis], span: Span | None) -> Iterator[Value]:
        for inner in loops_over(kernel, axes, span):
            at = Position(kernel, {**position.coordinates, **outer, **inner}, position.lane_axis, position.lanes)
            yield Renderer(at)(primitive.operand)

    return _total(kernel, primitive, reduced, terms, position.lanes, step=1)


def _total_across(position: Position, primitive: Reduce, reduced: Sequence[Axis]) -> Value:
    """The lanes share one output's terms."""
    kernel, combiner, operand, last = position.kernel, primitive.combiner, primitive.operand, reduced[-1]
    lanes = 1 << (lanes_for(kernel, last.extent, [operand]).bit_length() - 1)
    identity, numbers = _identity(kernel, combiner, operand.dtype, lanes), kernel.lane_numbers(lanes, INT32)

    def terms(outer: dict[int, Index], axes: Sequence[Axis], span: Span | None) -> Iterator[Value]:
        for inner in loops_over(kernel, axes[:-1], span):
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
    for outer in loops_over(kernel, reduced[:cut], unrolled=False):
        for span in kernel.blocks(kernel.size(reduced[cut].extent), room):
            total.value += combined(outer, reduced[cut:], span).cast(np.float64)
    return total.value.cast(dtype)
