"""Move transposes toward the outputs, so that those which undo each other meet and vanish.

Each operator on the way is restated for the layout that its input is stored in. A channels-first model, whose
importer wraps every spatial layer in two transposes, so ends with one at each of its ends at most.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import mul
from typing import TypeAlias, TypeVar

from ulna.graph import Attribution, Graph, Node, Operator, Shape, Value
from ulna.graph.rewrite import apply
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Binary, Clamp, Convert
from ulna.ops.logic import Compare, Select
from ulna.ops.movement import Concatenate, Pad, Reinterpret, Reshape, Slice, Transpose
from ulna.ops.normalization import L2Normalize, Normalize
from ulna.ops.ordering import ArgExtreme
from ulna.ops.reduction import Reduce, Reduction
from ulna.ops.resize import Resize
from ulna.ops.softmax import LogSoftmax, Softmax
from ulna.ops.unary import Unary
from ulna.passes.matching import Uses, has_one_scale, simplify

Order: TypeAlias = tuple[int, ...]
_Item = TypeVar("_Item")


def sink_transposes(graph: Graph) -> Graph:
    return simplify(graph, _sink)


def _sink(node: Node, _: Uses) -> Value | None:
    if isinstance(node.operator, Transpose):
        (x,), order = node.operands, node.operator.order
        return transposed(x, order) if isinstance(x.operator, Transpose) or list(order) == sorted(order) else None
    if len(node.outputs) != 1 or not (leading := _leading_transpose(node)) or not has_one_scale(node):
        return None
    if _extends_a_cache(node):
        return None
    leader, order = leading
    if isinstance(node.operator, Reshape):
        if not (found := _reshape_first(leader.output.shape, order, node.output.shape)):
            return None
        shape, order = found
        result = apply(Reshape(shape), leader.operands[0])
    elif operator := _restated(node.operator, order, node.operands[0]):
        result = apply(operator, *(x and transposed(x, _inverse(order)) for x in node.inputs))
    else:
        return None
    return Attribution(*leader.sources).of(transposed(result, order))


def _extends_a_cache(node: Node) -> bool:
    """Whether the node appends to an input along an open axis. In another layout, all of it would be copied twice."""
    first = node.operands[0]
    is_input = not first.producer and first.data is None
    return isinstance(node.operator, Concatenate) and is_input and not isinstance(first.shape[node.operator.axis], int)


def _leading_transpose(node: Node) -> tuple[Node, Order] | None:
    """A transpose, with its order, that at least half of the node's largest computed operands come through."""
    computed = [x for x in node.operands if x.data is None]
    if not any(isinstance(x.operator, Transpose) for x in computed):
        return None
    if not isinstance(node.operator, Concatenate):
        fewest = min(x.shape.count(1) - x.rank for x in computed)
        computed = [x for x in computed if x.shape.count(1) - x.rank == fewest]
    rank = max(x.rank for x in node.operands)
    candidates = [
        (x.producer, x.operator.order)
        for x in computed
        if x.producer and isinstance(x.operator, Transpose) and x.rank == rank
    ]
    votes = Counter(order for _, order in candidates)
    return next(((leader, order) for leader, order in candidates if 2 * votes[order] >= len(computed)), None)


def _restated(operator: Operator, order: Order, x: Value) -> Operator | None:
    """The operator for operands that have not been transposed by `order`, if there is one."""

    def stored(items: Sequence[_Item]) -> tuple[_Item, ...]:
        return tuple(items[axis] for axis in _inverse(order))

    match operator:
        case Unary() | Binary() | Clamp() | Convert() | Cast() | Reinterpret() | Compare() | Select():
            return operator
        case Concatenate() | Softmax() | LogSoftmax() | L2Normalize() | ArgExtreme():
            return replace(operator, axis=order[operator.axis])
        case Reduce(kind=Reduction.PRODUCT):  # A quantized product rounds after each factor, so their order counts.
            return None
        case Reduce() | Normalize():
            return replace(operator, axes=tuple(sorted(order[axis] for axis in operator.axes)))
        case Pad():
            return replace(operator, padding=stored(operator.padding))
        case Slice():
            return Slice(stored(operator.starts), stored(operator.counts), stored(operator.steps))
        case Resize() if x.dtype.kind == "f":
            axes = tuple(order[axis] for axis in operator.axes)
            # Kernels copy whole vectors of the last axis, unless that is resized too.
            return replace(operator, axes=axes) if list(axes) == sorted(axes) and x.rank - 1 not in axes else None
    return None


def _reshape_first(shape: Shape, order: Order, target: Shape) -> tuple[Shape, Order] | None:
    """A reshape and a transpose that do what transposing by `order` to `shape`, then reshaping to `target`, does.

    There are such if the axes that are merged were neighbours before the transpose.
    """
    if 0 in shape:
        return None
    old, new = ([axis for axis, extent in enumerate(extents) if extent != 1] for extents in (shape, target))
    places = {axis: place for place, axis in enumerate(sorted(old, key=order.__getitem__))}
    ends = {size: end for end, size in enumerate(itertools.accumulate((target[axis] for axis in new), mul), 1)}
    groups: dict[int, list[int]] = {}
    run, start = [], 0
    for axis, size in zip(old, itertools.accumulate((shape[axis] for axis in old), mul), strict=True):
        run.append(places[axis])
        if size in ends:
            if run != list(range(run[0], run[0] + len(run))):
                return None
            groups[run[0]], run, start = new[start : ends[size]], [], ends[size]
    if run or start < len(new):
        return None
    stored = [axis for axis in range(len(target)) if axis not in new]
    stored += [axis for place in sorted(groups) for axis in groups[place]]
    return tuple(target[axis] for axis in stored), _inverse(stored)


def transposed(x: Value, order: Order) -> Value:
    """With no transpose of a transpose. An x of lower rank first gains leading axes, as in broadcasting."""
    if x.rank < len(order):
        x = apply(Reshape((1,) * (len(order) - x.rank) + x.shape), x)
    if x.producer and isinstance(inner := x.operator, Transpose):
        x, order = x.producer.operands[0], tuple(inner.order[axis] for axis in order)
    return x if list(order) == sorted(order) else apply(Transpose(order), x)


def _inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
