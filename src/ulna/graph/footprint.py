"""Holding a whole graph to the limits, before anything is compiled or allocated for it."""

from __future__ import annotations

import math
from collections import Counter

from ulna import limits
from ulna.graph.nodes import Graph, Value


def check_limits(graph: Graph) -> None:
    """An extent that is not known yet counts as one, and is checked again when it is."""
    limits.check_calls(graph, lambda part: (len(part.nodes), [g for node in part.nodes for g in node.subgraphs]))
    limits.TENSOR_BYTES.check(_peak_bytes(graph), "the model's tensors take {} bytes at once")


def _peak_bytes(graph: Graph) -> int:
    """The arguments and constants, and the most that the other values take at one time."""
    leaves = {*graph.arguments, *(value for value in graph.uses if value.data is not None)}
    for value in leaves:
        limits.check_tensor(value.shape, value.dtype.itemsize)
    peak = alive = sum(map(_bytes, leaves))
    remaining = Counter(graph.uses)
    for node in graph.nodes:
        alive += sum(map(_bytes, node.outputs))
        peak = max(peak, alive + max(map(_peak_bytes, node.subgraphs), default=0))
        remaining.subtract(node.operands)
        finished = {value for value in (*node.operands, *node.outputs) if not remaining[value]}
        alive -= sum(map(_bytes, finished - leaves))
    return peak


def _bytes(value: Value) -> int:
    return math.prod([extent for extent in value.shape if isinstance(extent, int)]) * value.dtype.itemsize
