"""Layers whose weights are quantized in blocks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.graph import Node, Value
from ulna.graph.dimensions import product
from ulna.lowering.block_product import BlockProduct, Panels, RoundRuns
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import coordinate, literal, load, result
from ulna.lowering.routine import Task
from ulna.lowering.rules.indexing import checked_positions
from ulna.lowering.views import View
from ulna.ops.blocks import BlockDense, BlockGather, Blocks

_LOOKED_BACK = 64
"""How many primitives may lie between two products that share a rounded input. It keeps lowering linear."""


def _panels(blocks: Blocks, tensors: Sequence[Value | None]) -> Panels:
    codes, scales, zero_points = (*tensors, None)[:3]
    assert codes and scales
    decline_unless(all(value.data is not None for value in tensors if value), "the packed weights are not constant")
    return Panels.of(blocks, codes.tensor.array, scales.tensor.array, zero_points.data if zero_points else None)


@lowers(BlockGather)
def lower_block_gather(context: Context, node: Node, operator: BlockGather) -> View:
    indices, codes, *_ = node.operands
    shape = node.output.shape
    rows = checked_positions(context, operator, context.view(indices), codes.shape[0]).expand(indices.rank, shape[-1])
    element = _panels(operator.blocks, node.inputs[1:]).element(load(rows), coordinate(indices.rank), shape)
    return context.map(shape, element.cast(node.output.dtype))


@lowers(BlockDense)
def lower_block_dense(context: Context, node: Node, operator: BlockDense) -> View:
    x, bias, blocks = node.operands[0], (*node.inputs, None, None)[4], operator.blocks
    panels, shape = _panels(blocks, node.inputs[1:4]), (product(x.shape[:-1]), node.output.shape[-1])
    rows = context.view(x)
    if x.dtype != np.float32 or rows.strides[-1] != 1:
        rows = context.map(x.shape, load(rows).cast(np.float32))
    rows = context.reshape(rows, (shape[0], blocks.depth))
    rows = context.pad(rows, ((0, 0), (0, -blocks.depth % blocks.run)), literal(0, np.float32))
    rounded = _rounded(context, rows, blocks) if operator.rounds_input else None
    total = result(np.float32) + context.stored(bias, shape).cast(np.float32) if bias else result(np.float32)
    output = context.emit(BlockProduct(View.allocate(x.dtype, shape), total.cast(x.dtype), *panels, rows, rounded))
    return context.reshape(output, node.output.shape)


def _rounded(context: Context, rows: View, blocks: Blocks) -> View:
    """Once for all the products that read the rows, such as those of the queries, the keys and the values."""
    shape, for_nibbles = (rows.shape[0], rows.shape[1] // blocks.run, blocks.run // 4 + 2), blocks.bits == 4
    for item in context.routine[-_LOOKED_BACK:]:
        done = item.primitive if isinstance(item, Task) else None
        if isinstance(done, RoundRuns) and (done.input, done.output.shape, done.for_nibbles) == (
            rows,
            shape,
            for_nibbles,
        ):
            return done.output
    return context.emit(RoundRuns(View.allocate(np.dtype(np.int32), shape), result(np.int32), rows, for_nibbles))
