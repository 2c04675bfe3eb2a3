"""Sizes as data, and bits as another type."""

from __future__ import annotations

import numpy as np

from ulna.graph import Node
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import load, size
from ulna.lowering.routine import Branch
from ulna.lowering.views import Role, View
from ulna.ops.bits import BitCast
from ulna.ops.extents import After, Extents, Guess, Measure
from ulna.ops.stores import Append


@lowers(Extents)
def lower_extents(context: Context, node: Node, operator: Extents) -> View:
    output = View.allocate(operator.dtype, (len(operator.entries),))
    for position, entry in enumerate(operator.entries):
        context.write(output.slice(0, position, 1), size(entry, np.int64).cast(operator.dtype))
    return context.reshape(output, operator.shape)


@lowers(Measure)
def lower_measure(context: Context, node: Node, operator: Measure) -> View:
    context.measure(operator.size, context.view(node.operands[0]))
    return View.allocate(node.output.dtype, node.output.shape)


@lowers(Append)
def lower_append(context: Context, node: Node, operator: Append) -> list[View]:
    (store, filled, new), axis = map(context.view, node.operands), operator.axis
    grown, length = View.allocate(store.dtype, node.outputs[0].shape), filled.shape[0]
    with context.block() as copying:
        context.write(grown.slice(axis, 0, length), load(store.slice(axis, 0, length)))
    if store.buffer.role is Role.INPUT and store.is_whole and node.outputs[0] in context.results:
        grown.buffer.reuses = store.buffer
        if operator.capacity != store.shape[axis]:
            context.routine.append(Branch(operator.capacity - store.shape[axis], copying))
    else:
        context.routine += copying
    context.write(grown.region([length if other == axis else 0 for other in range(new.rank)], new.shape), load(new))
    return [grown, View.allocate(filled.dtype, node.outputs[1].shape)]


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
