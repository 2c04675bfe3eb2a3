"""Selection by order, as maxima and minima."""

from __future__ import annotations

import numpy as np

from ulna.graph import Element, Node, Shape
from ulna.graph.types import is_float
from ulna.lowering import quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, coordinate, literal, load, select
from ulna.lowering.primitives import Combiner
from ulna.lowering.rules.reduction import reduce_axes, spread
from ulna.lowering.views import View
from ulna.ops.ordering import ArgExtreme, TopK

_MOST_PASSES = 512
"""TopK reads its input once for each result. Beyond this many, sorting on the next backend is faster."""
_LARGEST = 2**31 - 1


def _comparable(stored: Expression, element: Element, shape: Shape) -> Expression:
    """In a type that kernels can compare, and in the same order."""
    if is_float(element.dtype):
        return quantized.decode(stored, element, shape)
    return stored.cast(np.uint8) if stored.dtype.kind == "b" else stored


@lowers(ArgExtreme)
def lower_arg_extreme(context: Context, node: Node, operator: ArgExtreme) -> View:
    """Finds the extreme, and then the first or last index that holds it."""
    (x,), axes = node.operands, [operator.axis]
    values = _comparable(context.stored(x, x.shape), x.element, x.shape)
    extreme = reduce_axes(context, x.shape, axes, values, "maximum" if operator.largest else "minimum")
    found = values.equals(spread(extreme, x.shape))
    found = found | values.differs(values) if is_float(x.dtype) else found
    index = select(found, coordinate(x.rank - 1), 0 if operator.last else _LARGEST)
    combiner: Combiner = "maximum" if operator.last else "minimum"
    return reduce_axes(context, x.shape, axes, index, combiner, lambda best: best.cast(operator.index_type))


@lowers(TopK)
def lower_top_k(context: Context, node: Node, operator: TopK) -> tuple[View, View]:
    """Each element gets a distinct key from its rank and index. A pass finds the largest key below the last one."""
    (x,), axis, count, shape = node.operands, operator.axis, operator.count, node.outputs[0].shape
    decline_unless(x.dtype.itemsize <= 4, f"there is no kernel for the top elements of {x.dtype}")
    decline_unless(not isinstance(count, int) or count <= _MOST_PASSES, f"the top {count} are found faster by sorting")
    ranks = _ranks(_comparable(context.stored(x, x.shape), x.element, x.shape), operator.largest)
    keys = load(context.map(x.shape, ranks.cast(np.int64) << 32 | (_LARGEST - coordinate(axis)).cast(np.int64)))
    found = View.allocate(keys.dtype, (*shape[:axis], count + 1, *shape[axis + 1 :]))
    context.write(found.slice(axis, 0, 1), literal(2**63 - 1, np.int64))
    with context.repeat(count) as step:
        remaining = select(keys < spread(found.slice(axis, step, 1), x.shape), keys, -(2**63))
        context.write(found.slice(axis, step + 1, 1), load(reduce_axes(context, x.shape, [axis], remaining, "maximum")))
    index, view = _LARGEST - load(found.slice(axis, 1, count)).cast(np.int32), context.view(x)
    values = load(view.slice(axis, 0, 1).broadcast(shape), (index, x.shape[axis], view.strides[axis]))
    return context.map(shape, values), context.map(shape, index.cast(operator.index_type))


def _ranks(values: Expression, largest: bool) -> Expression:
    """int32 that are larger the more extreme a value is."""
    if values.dtype.kind != "f":
        ranks = values.cast(np.int32) ^ (-(2**31) if values.dtype == np.uint32 else 0)
        return ranks if largest else ~ranks
    bits = (values if largest else -values).bitcast(np.int32)
    return select(values.differs(values), _LARGEST, select(bits < 0, -(bits & _LARGEST), bits))
