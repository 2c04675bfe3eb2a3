"""Move a spatial padding with zeros into the convolution that reads it."""

from __future__ import annotations

from dataclasses import replace

from ulna.graph import Attribution, Graph, Node, Value
from ulna.graph.rewrite import apply
from ulna.ops.linear import Convolution
from ulna.ops.movement import Pad
from ulna.passes.matching import Uses, simplify


def fold_pads(graph: Graph) -> Graph:
    """Pooling is left alone: its own padding is no part of a window, whereas a Pad's values are."""
    return simplify(graph, _fold)


def _fold(node: Node, _: Uses) -> Value | None:
    convolution = node.operator
    if not isinstance(convolution, Convolution):
        return None
    producer = node.operands[0].producer
    if not (producer and isinstance(pad := producer.operator, Pad) and pad == Pad(pad.padding)):
        return None
    batch, *space, channels = pad.padding
    if batch != (0, 0) or channels != (0, 0):
        return None
    pairs = zip(space, convolution.window.padding, strict=True)
    window = replace(convolution.window, padding=tuple((a + c, b + d) for (a, b), (c, d) in pairs))
    return Attribution(*producer.sources, *node.sources).of(
        apply(replace(convolution, window=window), producer.inputs[0], *node.inputs[1:])
    )
