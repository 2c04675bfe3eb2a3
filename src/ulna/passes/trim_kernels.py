"""Cut from a convolution's kernel the taps that only ever meet padding, as on an image smaller than the kernel."""

from __future__ import annotations

from dataclasses import replace

from ulna.graph import Graph, Node, Value
from ulna.graph.rewrite import apply, rewrite
from ulna.ops.layouts import slice_axes
from ulna.ops.linear import Convolution
from ulna.passes.matching import Uses


def trim_kernels(graph: Graph) -> Graph:
    return rewrite(graph, _trim) if any(map(_idle_taps, graph.nodes)) else graph


def _trim(node: Node, _: Uses) -> Value | None:
    layer = node.operator
    if not isinstance(layer, Convolution) or not (idle := _idle_taps(node)):
        return None
    size, padding = list(layer.window.size), list(layer.window.padding)
    for axis, (leading, trailing) in idle.items():
        (before, after), gap = padding[axis], layer.window.dilations[axis]
        size[axis] -= leading + trailing
        padding[axis] = before - leading * gap, after - trailing * gap
    weights = slice_axes(node.operands[1], {axis + 1: (first, size[axis], 1) for axis, (first, _) in idle.items()})
    window = replace(layer.window, size=tuple(size), padding=tuple(padding))
    return apply(replace(layer, window=window), node.inputs[0], weights, *node.inputs[2:])


def _idle_taps(node: Node) -> dict[int, tuple[int, int]]:
    """For each spatial axis that has any, how many there are at the kernel's start and at its end."""
    if not isinstance(node.operator, Convolution) or node.operands[1].data is None:
        return {}
    window, idle = node.operator.window, {}
    for axis, (extent, (before, after)) in enumerate(zip(node.operands[0].shape[1:-1], window.padding, strict=True)):
        if isinstance(extent, int) and isinstance(before, int) and isinstance(after, int):
            room = before + extent + after - window.spans[axis]
            travel = room - room % window.strides[axis]
            margins = before - travel, after - room
            leading, trailing = (max(margin, 0) // window.dilations[axis] for margin in margins)
            if room >= 0 and 0 < leading + trailing < window.size[axis]:
                idle[axis] = leading, trailing
    return idle
