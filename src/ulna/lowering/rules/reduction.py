"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.graph import Node, Shape
from ulna.graph.dimensions import product
from ulna.lowering import quantized
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, load, size
from ulna.lowering.views import View
from ulna.ops.reduction import Reduce, mean_fixed_point


def with_axes_last(view: View, axes: Sequence[int]) -> tuple[View, Shape, Shape]:
    """The view as a `Reduce` iterates over it, the extents that are kept, and those that are reduced."""
    moved = view.transpose([axis for axis in range(view.rank) if axis not in axes] + list(axes))
    split = view.rank - len(axes)
    return moved, moved.shape[:split], moved.shape[split:]


@lowers(Reduce)
def lower_reduce(context: Context, node: Node, operator: Reduce) -> View:
    (x,), element = node.operands, node.output.element
    view, kept, extents = with_axes_last(context.view(x), operator.axes)
    count = product(extents)

    def mean(total: Expression) -> Expression:
        if not element.quantization:
            return (total / size(count, total.dtype)).cast(element.dtype)
        factor = mean_fixed_point(x.element.scale / element.scale, int(count))
        steps = quantized.multiply_twice_rounded(total - int(count) * x.element.zero_point, *factor, kept)
        return quantized.from_steps(steps, element)

    operand = load(view).cast(np.int32) if element.quantization else quantized.decode(load(view), x.element, view.shape)
    return context.reshape(context.reduce(kept, extents, operand, "add", mean), node.output.shape)
