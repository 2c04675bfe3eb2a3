"""Store a large table of embeddings once, and as narrow as the file has it.

Such a table becomes a `BlockMatrix`, whose one layout serves both a gather and a product.
"""

from __future__ import annotations

import numpy as np

from ulna.graph import Graph, Node, Value, constant
from ulna.graph.rewrite import apply, rewrite
from ulna.graph.types import FLOAT32
from ulna.ops.blocks import BlockMatrix, Blocks, block_matrix
from ulna.ops.elementwise import Convert
from ulna.ops.indexing import Gather
from ulna.ops.linear import Dense
from ulna.ops.movement import channel_axis
from ulna.passes.matching import Uses

_LEAST_ELEMENTS = 1 << 16


def pack_embeddings(graph: Graph) -> Graph:
    tables = dict.fromkeys(node.operands[0] for node in graph.nodes if _looks_up_rows(node))
    weights = [node.operands[1] for node in graph.nodes if isinstance(node.operator, Dense)]
    tied = {own: table for table in tables for own in weights if _are_equal(own, table)}
    if not tied and not any(map(_codes, tables)):
        return graph
    tied |= {table: table for table in tied.values()}
    matrices: dict[Value, Value] = {}

    def pack(node: Node, _: Uses) -> Value | None:
        if not (_looks_up_rows(node) or isinstance(node.operator, Dense)):
            return None
        inputs, position = list(node.inputs), int(isinstance(node.operator, Dense))
        table = node.operands[position]
        source = tied.get(table) or (None if position else _codes(table))
        if not source:
            return None
        if source not in matrices:
            matrices[source] = _as_block_matrix(source)
        inputs[position] = matrices[source]
        return apply(node.operator, *inputs)

    return rewrite(graph, pack)


def _looks_up_rows(node: Node) -> bool:
    if not isinstance(node.operator, Gather) or node.operator.axis:
        return False
    table = node.operands[0].type
    return table.element == FLOAT32 and table.rank == 2 and table.is_static and int(table.size) >= _LEAST_ELEMENTS


def _are_equal(weights: Value, table: Value) -> bool:
    """Exporters often store a tied matrix twice, the second time transposed."""
    if weights.data is None or table.data is None or weights.type != table.type or table.data.shape[1] % 8:
        return False
    step = -(-_LEAST_ELEMENTS // table.data.shape[1])
    starts = range(0, len(table.data), step)
    return weights is table or all(np.array_equal(weights.data[n : n + step], table.data[n : n + step]) for n in starts)


def _codes(table: Value) -> Value | None:
    """The constant bytes that the table is dequantized from, if each row has one scale."""
    if not (table.producer and isinstance(table.operator, Convert)):
        return None
    (codes,) = table.producer.operands
    is_bytes = codes.data is not None and codes.quantization and codes.dtype.itemsize == 1
    return codes if is_bytes and channel_axis(codes.element) in (None, 0) else None


def _as_block_matrix(table: Value) -> Value:
    array = table.tensor.array
    rows, depth = array.shape
    if table.quantization:
        return block_matrix(Blocks.by_rows(depth, 8), array, table.element.scales(2), table.element.zero_points(2))
    words = np.ascontiguousarray(array).view(np.uint8)[:, None]
    return apply(BlockMatrix(Blocks(depth, depth, 32)), constant(words), constant(np.ones((rows, 1), np.float32)))
