"""The kernel of `MatrixProduct`: a register tile of rows by columns.

Nothing is packed, since both operands change with every run. A tile past the last row repeats that row, and
the last tile of columns overlaps the one before it, so there is no code for a remainder.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ulna.backends.cpu.ir import Index, Variable, smaller
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer, unravel
from ulna.graph import Dimension
from ulna.graph.dimensions import bounds, ceiling_divide, product
from ulna.lowering.matrix_product import BLOCK_DEPTH, MatrixProduct

NARROW_WIDTHS = (32, 4, 1)
"""The tiles for a symbolic number of columns that turns out to be less than a full one."""


def emit_matrix_product(kernel: Kernel, primitive: MatrixProduct, *, by_rows: bool) -> Extent:
    """The kernel's rows are the tiles of rows of all the matrices, or with `by_rows` the indices of axis 1."""
    *batch, rows, columns = primitive.output.shape
    height, width = _tile_height(rows), kernel.recipes.lanes * kernel.recipes.registers // 8
    width = min(width, columns) if isinstance(columns, int) else width
    grid = (*batch, ceiling_divide(rows, height))
    together = kernel.size(product(grid[2:]) if by_rows else 1)
    with kernel.loop(kernel.first_row * together, kernel.end_row * together) as number:
        *matrix, tile = unravel(kernel, number, grid)
        tile_rows = [tile * height + row for row in range(height)]
        if rows % height != 0:
            tile_rows[1:] = [smaller(row, kernel.size(rows - 1)) for row in tile_rows[1:]]
        for first, count in _column_tiles(kernel, columns, width):
            _tile(kernel, primitive, dict(enumerate(matrix)), tile_rows, first, count)
    products = product(primitive.output.shape) * (primitive.left.shape[-1] + 6)
    cycles = ceiling_divide(products, 2 * kernel.recipes.lanes)
    return Extent(grid[1] if by_rows else product(grid), cycles, f"matrix product {height}x{width}")


def _tile_height(rows: Dimension) -> int:
    """Each row takes a general register for its pointer, and at least four are needed to hide latency."""
    if not isinstance(rows, int):
        return 6
    return rows if rows <= 6 else min((6, 5, 4), key=lambda height: ceiling_divide(rows, height) * (height + 1))


def _column_tiles(kernel: Kernel, columns: Dimension, width: int) -> Iterator[tuple[Index, int]]:
    """Loops over the first column of each tile, with the tile's width."""
    extent = kernel.size(columns)
    if isinstance(extent, int):
        yield from ((stretch.start, width) for stretch in kernel.sweep(extent, width))
        return
    wider = None
    for count in (width, *(narrow for narrow in NARROW_WIDTHS if narrow < width)):
        fits = extent >= count
        with kernel.when(fits & (extent < wider) if wider else fits), kernel.loop(0, extent, count) as first:
            yield smaller(first, extent - count), count
        wider = count


def _tile(
    kernel: Kernel,
    primitive: MatrixProduct,
    matrix: Mapping[int, Index],
    rows: Sequence[Index],
    first: Index,
    width: int,
) -> None:
    left, right, row_axis, column_axis = primitive.left, primitive.right, len(matrix), len(matrix) + 1
    left_rows = [Position(kernel, {**matrix, row_axis: row}).address(left) for row in rows]
    right_columns = Position(kernel, {**matrix, column_axis: first}).address(right)
    depth = left.shape[-1]
    unrolled = 2 if depth % 2 == 0 else 1

    def products(first: Index, end: Index) -> list[Variable]:
        sums = [Variable(kernel.constant(0, np.float32, width)) for _ in rows]
        with kernel.loop(first, end, unrolled, may_be_empty=True) as start:
            for step in (start + offset for offset in range(unrolled)):
                factors = (right_columns + step * kernel.size(right.strides[row_axis])).load(width)
                along = step * kernel.size(left.strides[column_axis])
                for total, row_start in zip(sums, left_rows, strict=True):
                    total.value = (row_start + along).load().intrinsic("fmuladd", factors, total.value)
        return sums

    if bounds(depth)[1] <= BLOCK_DEPTH:
        sums = products(0, kernel.size(depth))
    else:
        sums = [Variable(kernel.constant(0, np.float32, width)) for _ in rows]
        for span in kernel.blocks(kernel.size(depth), BLOCK_DEPTH):
            for total, part in zip(sums, products(*span), strict=True):
                total.value += part.value
    for total, row in zip(sums, rows, strict=True):
        position = Position(kernel, {**matrix, row_axis: row, column_axis: first}, column_axis, width)
        position.store(primitive.output, Renderer(position, total.value)(primitive.expression))
