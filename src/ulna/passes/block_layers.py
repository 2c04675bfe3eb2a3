"""Keep a matrix that is quantized in blocks packed, by merging it into the products and gathers that read it."""

from __future__ import annotations

from ulna.graph import Graph, Node, Value, constant
from ulna.graph.rewrite import apply, rewrite
from ulna.ops.blocks import BlockDense, BlockGather, BlockMatrix
from ulna.ops.elementwise import UNBOUNDED
from ulna.ops.indexing import Gather
from ulna.ops.layouts import transpose
from ulna.ops.linear import Dense, MatMul
from ulna.ops.movement import Transpose
from ulna.passes.matching import Uses, contains


def block_layers(graph: Graph) -> Graph:
    """Any other reader gets the matrix as a constant of floats."""
    return rewrite(rewrite(graph, _merge), _expand) if contains(graph, BlockMatrix) else graph


def _matrix(value: Value, *, transposed: bool) -> tuple[BlockMatrix, list[Value | None]] | None:
    """The operator and its three tensors, if the value is its matrix or, with `transposed`, the transpose."""
    while value.producer and value.operator == Transpose((1, 0)):
        value, transposed = value.producer.operands[0], not transposed
    if value.producer and isinstance(value.operator, BlockMatrix) and not transposed:
        return value.operator, [*value.producer.inputs, None][:3]
    return None


def _merge(node: Node, _: Uses) -> Value | None:
    operator = node.operator
    if isinstance(operator, Dense | MatMul) and operator.bounds == UNBOUNDED:
        x, weights, *bias = node.operands
        is_plain = all(value.element == weights.element for value in (x, *bias, node.output))
        if is_plain and (found := _matrix(weights, transposed=isinstance(operator, MatMul))):
            return apply(BlockDense(found[0].blocks), x, *found[1], *bias)
    elif isinstance(operator, Gather) and not operator.batch_rank:
        table, indices = node.operands
        if found := _matrix(table, transposed=operator.axis == 1):
            rows = apply(BlockGather(found[0].blocks, wraps_negative=operator.wraps_negative), indices, *found[1])
            return transpose(rows, (indices.rank, *range(indices.rank))) if operator.axis else rows
    return None


def _expand(node: Node, _: Uses) -> Value | None:
    if isinstance(node.operator, BlockMatrix) and all(value.data is not None for value in node.operands):
        return constant(node.evaluate([value.data if value else None for value in node.inputs])[0])
    return None
