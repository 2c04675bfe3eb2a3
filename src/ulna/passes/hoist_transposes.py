"""Move the transpose before a layer above the padding and scaling of its input, so that the layer can absorb them.

This is for a channels-first input: `sink_transposes` has nothing to bring down to it.
"""

from __future__ import annotations

from ulna.graph import Attribution, Graph, Node, Value
from ulna.graph.rewrite import apply
from ulna.ops.linear import Linear
from ulna.ops.movement import Pad, Transpose
from ulna.passes.affine import Affine
from ulna.passes.matching import Uses, is_private, simplify
from ulna.passes.sink_transposes import transposed

_LONGEST_RUN = 6


def hoist_transposes(graph: Graph) -> Graph:
    return simplify(graph, _hoist)


def _hoist(node: Node, uses: Uses) -> Value | None:
    transpose = node.operands[0].producer if isinstance(node.operator, Linear) else None
    if not (transpose and isinstance(transpose.operator, Transpose) and is_private(transpose.output, uses)):
        return None
    (x,), order = transpose.operands, transpose.operator.order
    run: list[tuple[Node, Value]] = []
    while x.producer and is_private(x, uses) and len(run) < _LONGEST_RUN:
        if not (isinstance(x.operator, Pad) or Affine.of_producer(x)):
            break
        step, x = x.producer, min(x.producer.operands, key=lambda operand: operand.data is not None)
        run.append((step, x))
    if not run or isinstance(x.operator, Linear):  # The layer before can absorb more.
        return None
    x = transposed(x, order)
    for step, operand in reversed(run):
        operator = step.operator
        if isinstance(operator, Pad):
            operator = Pad(tuple(operator.padding[axis] for axis in order), operator.value, operator.mode)
        x = Attribution(*step.sources).of(
            apply(operator, *(x if value is operand else transposed(value, order) for value in step.operands))
        )
    return apply(node.operator, x, *node.inputs[1:])
