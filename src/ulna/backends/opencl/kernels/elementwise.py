"""The kernels of `Map`, the reductions and `Butterflies`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap

import numpy as np

from ulna.backends.opencl.kernels.kernel import LOCAL_BARRIER, MEMBER, MEMBERS, Kernel, Span, Value, type_name
from ulna.backends.opencl.kernels.render import Renderer, literal_text
from ulna.backends.opencl.tiling import Tiling
from ulna.graph.dimensions import bounds, product
from ulna.graph.types import DType, code_range, is_float
from ulna.lowering.axes import Axis, loaded_views, merged_axes
from ulna.lowering.butterflies import Butterflies
from ulna.lowering.expression import Expression, call, result, select, walk
from ulna.lowering.primitives import Combiner, Map, RaggedReduce, Reduce, with_views
from ulna.lowering.views import View

LONGEST_PLAIN_SUM = 1024
"""A work item adds up more float32 terms than this in blocks, or the sum would lose its digits."""


def with_fewest_axes(primitive: Map) -> Map:
    """With neighbouring axes merged where every view allows it: longer vectors, and fewer divisions."""
    if any(node.function == "coordinate" for node in walk(primitive.expression)):
        return primitive
    axes = merged_axes(starmap(Axis, enumerate(primitive.output.shape)), [primitive.output], [primitive.expression])

    def merged(view: View) -> View:
        return replace(view, shape=tuple(n for _, n in axes), strides=tuple(view.strides[axis] for axis, _ in axes))

    return Map(merged(primitive.output), with_views(primitive.expression, merged))


def emit_map(kernel: Kernel, primitive: Map, tiling: Tiling) -> None:
    coordinates, span = _place(kernel, primitive.output, tiling.lanes)
    kernel.store(primitive.output, coordinates, span, Renderer(kernel, coordinates, span)(primitive.expression))


def emit_reduce(kernel: Kernel, primitive: Reduce, tiling: Tiling) -> None:
    """Where there are few results, a group shares each: its items take turns, and combine in local memory."""
    kernel.team = tiling.rows if tiling.rows > 1 else None
    dtype, combiner, extents = primitive.operand.dtype, primitive.combiner, primitive.extents
    coordinates, span = _place(kernel, primitive.output, tiling.lanes)
    identity, terms = literal_text(_identity(combiner, dtype), dtype), product(extents)
    count, share = kernel.size(terms), terms // tiling.rows
    total = kernel.let(dtype, span.lanes, identity)

    def combine(total: Value, value: Value) -> None:
        other = result(dtype)
        combined = Renderer(kernel, coordinates, span, total, values={other: value})(_combined(combiner, other))
        kernel.line(f"{total.text} = {combined.text};")

    def take(total: Value, inner: Sequence[str]) -> None:
        combine(total, Renderer(kernel, [*coordinates, *inner], span)(primitive.operand))

    member, members = (MEMBER, MEMBERS) if kernel.team else ("0", "1")
    if combiner == "add" and dtype == np.float32 and bounds(share)[1] > LONGEST_PLAIN_SUM:
        # With as many blocks as terms in each, neither sum is long.
        length = f"{kernel.root(share)} * {tiling.rows}"
        with kernel.loop("start", count, step=length) as start:
            part = kernel.let(dtype, span.lanes, identity)
            with kernel.loop("k", f"min({start} + {length}, {count})", f"{start} + {member}", members) as flat:
                take(part, kernel.unravel(flat, extents))
            combine(total, part)
    elif terms != 0 and kernel.team:
        with kernel.loop("k", count, member, members) as flat:
            take(total, kernel.unravel(flat, extents))
    elif terms != 0:
        with contextlib.ExitStack() as loops:
            take(total, [loops.enter_context(kernel.loop("k", kernel.size(extent))) for extent in extents])
    if kernel.team:
        totals = kernel.local(type_name(dtype, span.lanes), kernel.team, "totals")
        kernel.line(f"{totals}[{member}] = {total.text};")
        kernel.line(LOCAL_BARRIER)
    with kernel.block(f"if ({member} == 0)") if kernel.team else contextlib.nullcontext():
        if kernel.team:
            with kernel.loop("member", members, start=1) as other:
                combine(total, kernel.let(dtype, span.lanes, f"{totals}[{other}]"))
        finished = Renderer(kernel, coordinates, span, total)(primitive.expression)
        kernel.store(primitive.output, coordinates, span, finished)


def emit_ragged_reduce(kernel: Kernel, primitive: RaggedReduce, tiling: Tiling) -> None:
    """Lanes share one loop, so there are several only where the length is the same along the last axis."""
    dtype, last = primitive.operand.dtype, primitive.output.rank - 1
    is_even = all(view.strides[last:] in ((), (0,)) for view in loaded_views(primitive.length)) and not any(
        node.function == "coordinate" and node.detail == last for node in walk(primitive.length)
    )
    coordinates, span = _place(kernel, primitive.output, tiling.lanes if is_even else 1)
    total = kernel.let(dtype, span.lanes, literal_text(_identity(primitive.combiner, dtype), dtype))
    with kernel.loop("k", Renderer(kernel, coordinates, span)(primitive.length).text) as step:
        other, term = result(dtype), Renderer(kernel, [*coordinates, step], span)(primitive.operand)
        render = Renderer(kernel, coordinates, span, total, values={other: term})
        kernel.line(f"{total.text} = {render(_combined(primitive.combiner, other)).text};")
    kernel.store(primitive.output, coordinates, span, Renderer(kernel, coordinates, span, total)(primitive.expression))


def emit_butterflies(kernel: Kernel, primitive: Butterflies, tiling: Tiling) -> None:
    results = [part for parts in primitive.results() for part in parts]
    coordinates, span = _place(kernel, results[0][0], tiling.lanes)
    render = Renderer(kernel, coordinates, span)
    for view, expression in results:
        kernel.store(view, coordinates, span, render(expression))


def _place(kernel: Kernel, output: View, lanes: int) -> tuple[list[str], Span]:
    *leading, extent = output.shape or (1,)
    coordinates, span = kernel.split(leading, extent, lanes, output.rank - 1)
    return [*coordinates, span.first][: output.rank], span


def _identity(combiner: Combiner, dtype: DType) -> float:
    if combiner in ("add", "multiply"):
        return int(combiner == "multiply")
    low, high = (-np.inf, np.inf) if is_float(dtype) else (0, 1) if dtype.kind == "b" else code_range(dtype)
    return high if combiner == "minimum" else low


def _combined(combiner: Combiner, other: Expression) -> Expression:
    total = result(other.dtype)
    if other.dtype.kind == "b":
        return total | other if combiner in ("add", "maximum") else total & other
    combined = call(combiner, other, total)
    keeps_nan = is_float(other.dtype) and combiner in ("minimum", "maximum")
    return select(other.differs(other), other, combined) if keeps_nan else combined
