"""Carry complex numbers as pairs of floats, from a Fourier transform to whatever takes their parts.

Backends have no complex type. `JoinParts` sinks through each operator that only moves its numbers, and vanishes
where it meets a `ComplexPart`.
"""

from __future__ import annotations

from dataclasses import replace

from ulna.graph import Graph, Node, Operator, Value
from ulna.graph.rewrite import apply
from ulna.graph.types import FLOAT32
from ulna.ops.cast import Cast, ComplexPart, Component
from ulna.ops.indexing import Gather
from ulna.ops.layouts import expand_dims, subscript
from ulna.ops.movement import Broadcast, Concatenate, Reshape, Slice, Transpose
from ulna.ops.spectral import FourierTransform, JoinParts, Magnitude, RealFourierTransform
from ulna.passes.matching import Uses, simplify


def split_complex(graph: Graph) -> Graph:
    return simplify(graph, _split)


def _split(node: Node, _: Uses) -> Value | None:
    if isinstance(node.operator, RealFourierTransform):
        return apply(JoinParts(), _spectrum(node.operands[0], node.operator.lengths))
    joined = [value for value in node.operands if value.dtype.kind == "c"]
    if not joined or not all(isinstance(value.operator, JoinParts) for value in joined):
        return None
    operands = [x.producer.operands[0] if x.producer and x.dtype.kind == "c" else x for x in node.operands]
    if isinstance(node.operator, ComplexPart):
        if node.operator.component is Component.MAGNITUDE:
            return apply(Magnitude(), *operands)
        return subscript(operands[0], [..., int(node.operator.component is Component.IMAGINARY)])
    moving = _on_pairs(node.operator)
    return apply(JoinParts(), apply(moving, *operands)) if moving else None


def _spectrum(x: Value, lengths: tuple[int, ...]) -> Value:
    pairs = expand_dims(x if x.element == FLOAT32 else apply(Cast(FLOAT32), x), x.rank)
    for axis, length in zip(reversed(range(x.rank)), reversed(lengths), strict=False):
        is_last = axis == x.rank - 1
        if is_last or (length, x.shape[axis]) != (1, 1):
            pairs = apply(FourierTransform(axis, length, one_sided=is_last), pairs)
    return pairs


def _on_pairs(operator: Operator) -> Operator | None:
    """The same movement, with one more axis of 2 at the end."""
    match operator:
        case Reshape() | Broadcast():
            return replace(operator, shape=(*operator.shape, 2))
        case Transpose():
            return Transpose((*operator.order, len(operator.order)))
        case Slice():
            return Slice((*operator.starts, 0), (*operator.counts, 2), (*operator.steps, 1))
        case Concatenate() | Gather():
            return operator
    return None
