"""Where a rewrite may change how floats round.

Reordering float arithmetic moves a result by a few units in the last place. That is harmless until something
takes a step at a threshold: 49 * (1 / 49) has another floor than 49 / 49, and another code once it is quantized.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.graph import Graph, Node, Value
from ulna.graph.rewrite import Rule, rewrite
from ulna.graph.types import is_float
from ulna.ops.dynamic_range import DynamicQuantize
from ulna.ops.elementwise import Arithmetic, Binary, Convert
from ulna.ops.linear import SumOfProducts
from ulna.ops.ordering import ArgExtreme, TopK
from ulna.ops.unary import Function, Unary
from ulna.passes.matching import Uses

_STEPS = (
    *(Function.FLOOR, Function.CEIL, Function.ROUND, Function.SIGN),
    *(Arithmetic.FLOOR_DIVIDE, Arithmetic.MODULO, Arithmetic.REMAINDER),
)


def rewrite_inexactly(graph: Graph, rule: Rule) -> Graph:
    """`rewrite`, with the rule shown only those nodes that give one float32 tensor whose last bits do not matter."""
    exact, originals = exact_values(graph), iter(graph.nodes)

    def may_change(node: Node) -> bool:
        output, *others = node.outputs
        return not others and output.dtype == np.float32 and output not in exact

    def guarded(node: Node, uses: Uses) -> Value | Sequence[Value] | None:
        return rule(node, uses) if may_change(next(originals)) else None

    applies = any(may_change(node) and rule(node, graph.uses) for node in graph.nodes)
    return rewrite(graph, guarded) if applies else graph


def exact_values(graph: Graph) -> set[Value]:
    """All that leads to codes, which must never move. For other steps, only back to a sum of products."""
    exact: set[Value] = set()
    before_codes: set[Value] = set()
    for node in reversed(graph.nodes):
        floats, steps = [value for value in node.operands if is_float(value.dtype)], _takes_steps(node)
        if (steps and node.outputs[0].element.quantization) or not before_codes.isdisjoint(node.outputs):
            before_codes.update(floats)
        elif steps or not (exact.isdisjoint(node.outputs) or isinstance(node.operator, SumOfProducts)):
            exact.update(floats)
    return exact | before_codes


def _takes_steps(node: Node) -> bool:
    match node.operator:
        case Convert(ties_to_even=True) | DynamicQuantize():  # ONNX promises no more than the nearest codes.
            return False
        case ArgExtreme() | TopK():  # They compare results with each other, not with a threshold.
            return False
        case Unary(function=function) | Binary(function=function) if function in _STEPS:
            return True
    return not any(is_float(value.dtype) for value in node.outputs)
