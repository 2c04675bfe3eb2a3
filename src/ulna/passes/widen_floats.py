"""Compute in float32 what a model states in 16-bit floats, and round only where a 16-bit tensor is needed.

Kernels compute in float32 anyway. This spares the conversions between layers, and lets the other passes, which know
only float32, do their work. Results move toward the exact ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulna.graph import Element, Graph, Node, Value, constant
from ulna.graph.rewrite import apply, rewrite
from ulna.graph.types import FLOAT32, is_float
from ulna.ops.blocks import BlockDense
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Binary, Clamp, Convert
from ulna.ops.indexing import Gather
from ulna.ops.linear import SumOfProducts
from ulna.ops.logic import Select
from ulna.ops.movement import Broadcast, Concatenate, Pad, Reshape, Slice, Transpose
from ulna.ops.normalization import L2Normalize, LocalResponseNormalize, Normalize
from ulna.ops.pooling import Pool
from ulna.ops.reduction import Reduce
from ulna.ops.resize import Resize
from ulna.ops.softmax import LogSoftmax, Softmax
from ulna.ops.unary import Unary
from ulna.passes.inexact import exact_values
from ulna.passes.matching import LARGEST_COPY, Uses, scalar
from ulna.records import transform

_COMPUTING = (
    *(Unary, Binary, Clamp, SumOfProducts, BlockDense, Pool, Reduce, Resize),
    *(Normalize, L2Normalize, LocalResponseNormalize, Softmax, LogSoftmax),
)
_MOVING = (Reshape, Transpose, Slice, Concatenate, Pad, Broadcast, Gather, Select)
"""These are widened only if all that they move is, so that a cache or a table is not converted whole."""
_NAMED_NUMBERS = {
    float(np.float16(number)): number
    for number in (math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 1 / 6)
}
"""The constants of GELU and hard-swish get their digits back, so that those are recognized."""


def widen_floats(graph: Graph) -> Graph:
    if not any(_is_narrow(value.element) for node in graph.nodes for value in node.outputs):
        return graph
    exact, originals = exact_values(graph), iter(graph.nodes)
    unrounded: dict[Value, Value] = {}
    converted: dict[Value, Value] = {}

    def wide(x: Value) -> Value:
        if x in unrounded:
            return unrounded[x]
        if number := _NAMED_NUMBERS.get(scalar(x) or 0):
            return constant(np.full(x.type.static_shape, number, np.float32))
        if x.producer and isinstance(x.operator, Cast) and x.producer.operands[0].element == FLOAT32:
            return x.producer.operands[0]
        if x not in converted:
            converted[x] = apply(Cast(FLOAT32), x)
        return converted[x]

    def widen(node: Node, _: Uses) -> Value | Sequence[Value] | None:
        if not exact.isdisjoint(next(originals).outputs):
            return None
        operator, narrow = node.operator, [x for x in node.operands if _is_narrow(x.element)]
        if isinstance(operator, Cast | Convert):
            if not narrow or node.output.element != FLOAT32:
                return None
            (x,) = narrow
            is_meant_to_round = isinstance(x.operator, Cast) and x not in unrounded
            return None if is_meant_to_round else wide(x)
        computed = [x in unrounded for x in narrow if x.data is None or x.data.nbytes > LARGEST_COPY]
        if not (isinstance(operator, _COMPUTING) or (isinstance(operator, _MOVING) and computed and all(computed))):
            return None
        if not narrow or not (_is_narrow(node.output.element) or node.output.element == FLOAT32):
            return None
        inputs = [wide(x) if x in narrow and not _stays(node, at, x) else x for at, x in enumerate(node.inputs)]
        result = apply(transform(operator, Element, lambda own: FLOAT32 if _is_narrow(own) else own), *inputs)
        if result.element == node.output.element:
            return result
        rounded = apply(Cast(node.output.element), result)
        unrounded[rounded] = result
        return rounded

    return rewrite(graph, widen)


def _is_narrow(element: Element) -> bool:
    return element.dtype.itemsize == 2 and is_float(element.dtype)


def _stays(node: Node, position: int, x: Value) -> bool:
    """Weights are converted when they are packed."""
    if isinstance(node.operator, BlockDense):
        return position > 0
    return position == 1 and x.data is not None and isinstance(node.operator, SumOfProducts)
