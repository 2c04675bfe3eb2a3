"""Cut what varies with the sizes off a transposed convolution's output afterwards.

The crop decides which taps meet each output, so a kernel needs it as a number.
"""

from __future__ import annotations

from dataclasses import replace

from ulna.graph import Graph, Node, Value
from ulna.graph.rewrite import apply, rewrite
from ulna.ops.layouts import slice_axes
from ulna.ops.linear import TransposedConvolution
from ulna.passes.matching import Uses, contains


def crop_afterwards(graph: Graph) -> Graph:
    return rewrite(graph, _uncrop) if contains(graph, TransposedConvolution) else graph


def _uncrop(node: Node, _: Uses) -> Value | None:
    if not isinstance(operator := node.operator, TransposedConvolution):
        return None
    padding = operator.window.padding
    crops = {axis: before for axis, (before, _) in enumerate(padding, 1) if not isinstance(before, int)}
    if not crops:
        return None
    kept = tuple((0 if axis in crops else before, after) for axis, (before, after) in enumerate(padding, 1))
    whole = apply(replace(operator, window=replace(operator.window, padding=kept)), *node.inputs)
    return slice_axes(whole, {axis: (crop, node.output.shape[axis], 1) for axis, crop in crops.items()})
