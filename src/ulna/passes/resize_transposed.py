"""Move a transpose that follows a resize in front of it, where it moves less data or meets its inverse."""

from __future__ import annotations

from dataclasses import replace

from ulna.graph import Attribution, Graph, Node, Value
from ulna.graph.dimensions import bounds
from ulna.graph.rewrite import apply, rewrite
from ulna.ops.movement import Transpose
from ulna.ops.resize import Resize
from ulna.passes.matching import Uses, contains, is_private
from ulna.passes.sink_transposes import transposed


def resize_transposed(graph: Graph) -> Graph:
    return rewrite(graph, _swap) if contains(graph, Resize) else graph


def _swap(node: Node, uses: Uses) -> Value | None:
    resize = node.operands[0].producer if isinstance(node.operator, Transpose) else None
    if not (resize and isinstance(resize.operator, Resize) and is_private(resize.output, uses)):
        return None
    assert isinstance(node.operator, Transpose)
    (x,), order = resize.operands, node.operator.order
    axes = tuple(map(order.index, resize.operator.axes))
    moved = transposed(x, order)
    enlarges = bounds(resize.output.type.size - 2 * x.type.size)[0] >= 0
    if list(axes) != sorted(axes) or (isinstance(moved.operator, Transpose) and not enlarges):
        return None
    return Attribution(*resize.sources).of(apply(replace(resize.operator, axes=axes), moved))
