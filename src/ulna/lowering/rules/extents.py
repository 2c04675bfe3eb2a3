"""Sizes as data, and bits as another type."""

from __future__ import annotations

import numpy as np

from ulna.graph import Node
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import size
from ulna.lowering.views import View
from ulna.ops.bits import BitCast
from ulna.ops.extents import After, Extents, Guess


@lowers(Extents)
def lower_extents(context: Context, node: Node, operator: Extents) -> View:
    output = View.allocate(operator.dtype, (len(operator.entries),))
    for position, entry in enumerate(operator.entries):
        context.write(output.slice(0, position, 1), size(entry, np.int64).cast(operator.dtype))
    return context.reshape(output, operator.shape)


@lowers(After, Guess)
def lower_after(context: Context, node: Node, operator: After | Guess) -> View:
    return context.view(node.operands[0])


@lowers(BitCast)
def lower_bit_cast(context: Context, node: Node, operator: BitCast) -> View:
    (x,), dtype = node.operands, operator.dtype
    stored = context.stored(x, x.shape)
    if "b" in (x.dtype.kind, dtype.kind):
        return context.map(x.shape, stored.cast(dtype))
    return context.map(x.shape, stored.bitcast(dtype))
