"""Selection by order."""

from __future__ import annotations

import numpy as np

from ulna.graph import Dimension, Element, Node, Shape
from ulna.graph.types import code_range, is_float
from ulna.lowering import quantized
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, coordinate, load, result, select
from ulna.lowering.primitives import Combiner
from ulna.lowering.procedures import LARGEST, Sort, ordered_bits, working_memory
from ulna.lowering.rules.reduction import reduce_axes, spread
from ulna.lowering.views import View
from ulna.ops.ordering import ArgExtreme, TopK


def comparable(stored: Expression, element: Element, shape: Shape) -> Expression:
    """In a type that kernels can compare, and in the same order."""
    if is_float(element.dtype):
        return quantized.decode(stored, element, shape)
    return stored.cast(np.uint8) if stored.dtype.kind == "b" else stored


@lowers(ArgExtreme)
def lower_arg_extreme(context: Context, node: Node, operator: ArgExtreme) -> View:
    """Finds the extreme, and then the first or last index that holds it."""
    (x,), axes = node.operands, [operator.axis]
    values = comparable(context.stored(x, x.shape), x.element, x.shape)
    extreme = reduce_axes(context, x.shape, axes, values, "maximum" if operator.largest else "minimum")
    found = values.equals(spread(extreme, x.shape))
    found = found | values.differs(values) if is_float(x.dtype) else found
    index = select(found, coordinate(x.rank - 1), 0 if operator.last else LARGEST)
    combiner: Combiner = "maximum" if operator.last else "minimum"
    return reduce_axes(context, x.shape, axes, index, combiner, lambda best: best.cast(operator.index_type))


@lowers(TopK)
def lower_top_k(context: Context, node: Node, operator: TopK) -> tuple[View, View]:
    (x,), axis, shape = node.operands, operator.axis, node.outputs[0].shape
    view, order = context.view(x), [*(other for other in range(x.rank) if other != axis), axis]
    rows = view.transpose(order)
    keys = sort_keys(comparable(load(rows), x.element, rows.shape), largest=operator.largest)
    index = load(largest_first(context, keys, rows.shape, operator.count).transpose(np.argsort(order).tolist()))
    values = load(view.slice(axis, 0, shape[axis], 0), (index, x.shape[axis], view.strides[axis]))
    return context.map(shape, values), context.map(shape, index.cast(operator.index_type))


def largest_first(context: Context, keys: Expression, shape: Shape, count: Dimension) -> View:
    """The int32 indices of the `count` largest keys along the last axis."""
    rows, index_type = shape[:-1], np.dtype(np.int32)
    output, heap = View.allocate(index_type, (*rows, count)), working_memory(np.int64, rows, count)
    return context.emit(Sort(output, result(index_type), keys, shape[-1], heap))


def sort_keys(values: Expression, *, largest: bool = True) -> Expression:
    """int32 or int64 that are larger the more extreme a value is. NaN is the most extreme."""
    dtype = np.dtype(np.int64 if values.dtype.itemsize == 8 else np.int32)
    lowest, highest = code_range(dtype)
    if values.dtype.kind != "f":
        keys = values.cast(dtype) ^ (lowest if values.dtype.kind == "u" else 0)
        return keys if largest else ~keys
    return select(values.differs(values), highest, ordered_bits((values if largest else -values).bitcast(dtype)))
