"""The kernel of `MatrixProduct`: a register tile of rows by vectors of columns.

Nothing is packed, since both operands change with every run. A tile past the last row repeats that row, and
the last vector of columns overlaps the one before it, so there is no code for a remainder. A right operand that
is contiguous along the depth is transposed in registers.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.ir import Index, Value, Variable, smaller
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer, unravel
from ulna.backends.cpu.kernels.strided import load_transposed
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.graph import Dimension
from ulna.graph.dimensions import bounds, ceiling_divide, product
from ulna.lowering.matrix_product import BLOCK_DEPTH, MatrixProduct

MOST_ROWS = 6
"""Each takes a general register for its pointer."""
BUSY_SUMS = 8
"""With fewer sums than this, a step waits for the multipliers' latency."""
TRANSPOSED_STEPS = 4
"""Of the depth, at once."""


class Tile(NamedTuple):
    height: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def emit_matrix_product(kernel: Kernel, primitive: MatrixProduct, *, by_rows: bool) -> Extent:
    """The kernel's rows are the tiles of rows of all the matrices, or with `by_rows` the indices of axis 1.

    Its panels are the tiles of a known number of columns.
    """
    *batch, rows, columns = primitive.output.shape
    tile = _choose_tile(kernel.recipes, primitive, rows)
    grid = (*batch, ceiling_divide(rows, tile.height))
    together = kernel.size(product(grid[2:]) if by_rows else 1)
    with kernel.loop(kernel.first_row * together, kernel.end_row * together) as number:
        *matrix, strip = unravel(kernel, number, grid)
        tile_rows = [strip * tile.height + row for row in range(tile.height)]
        if rows % tile.height != 0:
            tile_rows[1:] = [smaller(row, kernel.size(rows - 1)) for row in tile_rows[1:]]
        count, ways = kernel.size(rows), list[tuple[Value | None, Tile]]([(None, tile)])
        if isinstance(count, Value):  # As in each step of a decoder, it may turn out to be one.
            ways = [(count > 1, tile), (count.equals(1), _choose_tile(kernel.recipes, primitive, 1))]
        for condition, own in ways:
            with kernel.when(condition) if condition else contextlib.nullcontext():
                for starts, lanes in _column_tiles(kernel, columns, own, tile.width):
                    _multiply(kernel, primitive, dict(enumerate(matrix)), tile_rows[: own.height], starts, lanes)
    products = product(primitive.output.shape) * (primitive.left.shape[-1] + 6)
    return Extent(
        grid[1] if by_rows else product(grid),
        ceiling_divide(products, 2 * kernel.recipes.lanes),
        f"matrix product {tile.height}x{tile.width}",
        panels=-(-columns // tile.width) if isinstance(columns, int) else 1,
    )


def _choose_tile(recipes: Recipes, primitive: MatrixProduct, rows: Dimension) -> Tile:
    """The one that fits the registers and covers the output in the fewest cycles. An open extent counts as large."""
    rows, columns = (n if isinstance(n, int) else 60 * 64 for n in (rows, primitive.output.shape[-1]))
    lanes = min(recipes.lanes, 1 << (columns.bit_length() - 1))
    needed = -(-columns // lanes)

    def fits(tile: Tile) -> bool:
        if primitive.is_transposed:
            return tile.vectors <= 4 and tile.height * tile.vectors + 2 * TRANSPOSED_STEPS <= recipes.registers
        held = (tile.height + 1) * tile.vectors + 2  # With only one register for the left operand, LLVM spills.
        return tile.height == 1 or (tile.vectors <= 4 and held <= recipes.registers)

    def cost(tile: Tile) -> float:
        loads = tile.height + tile.vectors * (4 if primitive.is_transposed else 1)
        step = max(tile.height * tile.vectors, BUSY_SUMS, loads) + loads / 4
        return -(-rows // tile.height) * -(-needed // tile.vectors) * step

    shapes = itertools.product(range(min(rows, MOST_ROWS), 0, -1), range(1, min(needed, BUSY_SUMS) + 1))
    return min(filter(fits, (Tile(*shape, lanes) for shape in shapes)), key=cost)


def _column_tiles(kernel: Kernel, columns: Dimension, tile: Tile, panel: int) -> Iterator[tuple[list[Index], int]]:
    """Loops over tiles: the first column of each vector, and the lanes of a vector."""
    lanes, width, extent = tile.lanes, tile.width, kernel.size(columns)
    if isinstance(extent, int):
        start, end = (kernel.first_panel * panel, kernel.end_panel * panel) if extent > panel else (0, extent)
        with kernel.loop(start, smaller(end, extent), width) as first:
            first = smaller(first, max(extent - width, 0)) if extent % width or width != panel else first
            yield [first + min(offset, extent - lanes) for offset in range(0, width, lanes)], lanes
        return
    done: Index = 0
    if tile.vectors > 2:
        with kernel.loop(0, done := extent // width * width, width, may_be_empty=True) as first:
            yield [first + offset for offset in range(0, width, lanes)], lanes
    # The rest goes by pairs of the widest vectors that the matrix can fill.
    widths = [n for n in (16, 8, 4, 1) if n <= lanes]
    for wider, narrow in itertools.pairwise([0, *widths]):
        offsets = range(0, min(tile.vectors, 2) * narrow, narrow)
        with (
            kernel.when((extent >= narrow) & (extent < wider) if wider else extent >= narrow),
            kernel.loop(0 if wider else done, extent, len(offsets) * narrow, may_be_empty=True) as first,
        ):
            yield [smaller(first + offset, extent - narrow) for offset in offsets], narrow


def _multiply(
    kernel: Kernel,
    primitive: MatrixProduct,
    matrix: Mapping[int, Index],
    rows: Sequence[Index],
    columns: Sequence[Index],
    lanes: int,
) -> None:
    left, right, row_axis, column_axis = primitive.left, primitive.right, len(matrix), len(matrix) + 1
    left_rows = [Position(kernel, {**matrix, row_axis: row}).address(left) for row in rows]
    right_columns = [Position(kernel, {**matrix, column_axis: first}).address(right) for first in columns]
    depth, (down, across) = left.shape[-1], map(kernel.size, right.strides[-2:])

    def zeros() -> list[list[Variable]]:
        return [[Variable(kernel.constant(0, np.float32, lanes)) for _ in columns] for _ in rows]

    def add_steps(sums: list[list[Variable]], first: Index, count: int) -> None:
        """As many steps of the depth as one load of the right operand gives."""
        factors = [load_transposed(start + first * down, across, lanes, count) for start in right_columns]
        order = itertools.product(range(count), range(len(rows)), range(len(columns)))
        inputs: dict[tuple[int, int], Value] = {}
        for step, row, vector in sorted(order, key=lambda at: at[2]) if count > 1 else order:
            if (step, row) not in inputs or count > 1:  # A transposed block leaves no registers to keep them in.
                element = left_rows[row] + (first + step) * kernel.size(left.strides[column_axis])
                inputs[step, row] = element.load(once=count > 1).splat(lanes)
            total = sums[row][vector]
            total.value = inputs[step, row].intrinsic("fmuladd", factors[vector][step], total.value)

    def products(first: Index, end: Index) -> list[list[Variable]]:
        sums, at_once = zeros(), TRANSPOSED_STEPS if primitive.is_transposed and lanes >= TRANSPOSED_STEPS else 1
        turn = 2 if at_once == 1 and depth % 2 == 0 else at_once
        whole = end if depth % turn == 0 else end & -turn
        with kernel.loop(first, whole, turn, may_be_empty=True) as step:
            for offset in range(0, turn, at_once):
                add_steps(sums, step + offset, at_once)
        if depth % turn != 0:
            with kernel.loop(whole, end, may_be_empty=True) as step:
                add_steps(sums, step, 1)
        return sums

    if bounds(depth)[1] <= BLOCK_DEPTH:
        sums = products(0, kernel.size(depth))
    else:
        sums = zeros()
        for span in kernel.blocks(kernel.size(depth), BLOCK_DEPTH):
            for total, part in zip(itertools.chain(*sums), itertools.chain(*products(*span)), strict=True):
                total.value += part.value
    for total, (row, first) in zip(itertools.chain(*sums), itertools.product(rows, columns), strict=True):
        position = Position(kernel, {**matrix, row_axis: row, column_axis: first}, column_axis, lanes)
        position.store(primitive.output, Renderer(position, total.value)(primitive.expression))
