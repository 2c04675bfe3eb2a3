"""The kernels of `Scan`, `Scatter` and `Find`, and the loops that all procedures share."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from ulna.backends.cpu.ir import INT32, Index, Value, Variable, smaller
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer, limited, unravel
from ulna.graph import Dimension, Shape
from ulna.graph.dimensions import ceiling_divide, product
from ulna.lowering.procedures import Find, Scan, Scatter, rows_in_a_part

MARKS_AT_ONCE = 32


def emit_scan(kernel: Kernel, primitive: Scan) -> Extent:
    """Each lane has a sum of its own, which for floats is a float64."""
    output, (rows, length, width) = primitive.output, primitive.output.shape
    wide = np.dtype(np.float64) if output.dtype.kind == "f" else output.dtype
    with kernel.loop(kernel.first_row, kernel.end_row) as row:
        for stretch in kernel.sweep(kernel.size(width), _at_most(2 * kernel.recipes.lanes, width)):
            total = Variable(kernel.constant(0, wide, stretch.width))
            with kernel.loop(0, kernel.size(length)) as step:
                position = Position(kernel, {0: row, 1: step, 2: stretch.start}, 2, stretch.width)
                before = total.value
                total.value = after = before + Renderer(position)(primitive.operand).cast(wide)
                position.store(output, (before if primitive.exclusive else after).cast(output.dtype))
    return Extent(rows, 4 * rows * length * ceiling_divide(width, kernel.recipes.lanes), "running sums")


def emit_scatter(kernel: Kernel, primitive: Scatter) -> Extent:
    """Where a whole line of updates has one position, it is merged a vector at a time."""
    output, positions = primitive.output, primitive.positions
    rows, count, width = positions.shape
    lanes = _at_most(2 * kernel.recipes.lanes, width) if (positions.strides[2], output.strides[2]) == (0, 1) else 1
    whole = width // lanes * lanes
    rest = width % lanes if isinstance(width, int) else 1
    with (
        kernel.loop(kernel.first_row, kernel.end_row) as row,
        kernel.loop(0, kernel.size(count), may_be_empty=True) as step,
    ):
        for first, end, at_once in ((0, whole, lanes), (whole, width, rest)):  # No update may be merged twice.
            if first == end:
                continue
            with kernel.loop(kernel.size(first), kernel.size(end), at_once, may_be_empty=True) as column:
                source = Position(kernel, {0: row, 1: step, 2: column}, 2, at_once)
                index = limited(source.address(positions).load(), kernel.size(output.shape[1]))
                target = Position(kernel, {0: row, 1: index.cast(kernel.index_type), 2: column}, 2, at_once)
                standing = target.address(output).load(at_once)
                target.store(output, Renderer(source, standing)(primitive.expression))
    return Extent(rows, 2 * rows * count * ceiling_divide(width, lanes), "scatter")


def emit_find(kernel: Kernel, primitive: Find) -> Extent:
    (length,), found, count = primitive.marks.shape, kernel.start_of(primitive.output), Variable(kernel.index(0))
    for index in marked(kernel, 0, length, lambda at, lanes: (kernel.start_of(primitive.marks) + at).load(lanes)):
        count.value += 1
        (found + count.value).store(index.cast(INT32))
    found.store(count.value.cast(INT32))
    return Extent(1, length + 1, "find")


def marked(kernel: Kernel, first: Dimension, end: Dimension, marks: Callable[[Index, int], Value]) -> Iterator[Value]:
    """Loops over the indices of a span at which `marks(start, lanes)` is true, in order. A vector of none is cheap."""
    extent, span = kernel.size(end), (kernel.size(first), kernel.size(end))
    lanes = MARKS_AT_ONCE if not isinstance(end, int) else next(n for n in (MARKS_AT_ONCE, 8, 1) if n <= max(end, 1))
    with kernel.when(kernel.index(span[0]) < extent):
        for stretch in kernel.sweep(extent, lanes, span):
            mask = marks(stretch.start, stretch.width).splat(stretch.width)
            if stretch.width == 1:
                with kernel.when(mask):
                    yield kernel.index(stretch.start)
                continue
            assert stretch.first_new is not None
            bits = kernel.value(f"bitcast {mask} to i{lanes}", np.dtype(f"u{lanes // 8}")).cast(np.uint32)
            left = Variable(bits >> kernel.index(stretch.first_new - stretch.start).cast(np.uint32))
            with kernel.forever() as leave:
                leave((bits := left.value).equals(0))
                left.value = bits & (bits - 1)
                yield bits.intrinsic("cttz", "i1 true").cast(kernel.index_type) + stretch.first_new


def each_row(kernel: Kernel, rows: Shape) -> Iterator[dict[int, Index]]:
    """For a kernel whose own rows are the parts of these: a loop over their coordinates."""
    each = kernel.size(rows_in_a_part(rows))
    with kernel.loop(kernel.first_row * each, smaller(kernel.end_row * each, kernel.size(product(rows)))) as row:
        yield dict(enumerate(unravel(kernel, row, rows)))


def _at_most(lanes: int, extent: Dimension) -> int:
    return min(lanes, extent) if isinstance(extent, int) else lanes
