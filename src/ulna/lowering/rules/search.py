"""Operators that list what they find. The length of the list is measured as the model runs."""

from __future__ import annotations

import numpy as np

from ulna.graph import Dimension, Node, Shape
from ulna.graph.dimensions import product
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, coordinate, literal, load, result, select, size
from ulna.lowering.procedures import Find, Scan, Scatter
from ulna.lowering.rules.ordering import comparable, largest_first, sort_keys
from ulna.lowering.views import View
from ulna.ops.detection import ListSelections
from ulna.ops.indexing import NonZero
from ulna.ops.unique import Unique

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def _find(context: Context, shape: Shape, condition: Expression, count: Dimension) -> View:
    """The row-major numbers of the places at which a condition holds. It defines the symbol `count`."""
    length = product(shape)
    marks = context.reshape(context.map(shape, condition), (length,))
    found = context.emit(Find(View.allocate(_INT32, (1 + length,)), result(_INT32), marks))
    context.measure(count, found.index(0, 0), most=length)
    return found.slice(0, 1, count)


def _unraveled(number: Expression, shape: Shape) -> list[Expression]:
    coordinates = []
    for extent in reversed(shape[1:]):
        outer = number / size(extent)
        coordinates.append(number - outer * size(extent))
        number = outer
    return [number, *reversed(coordinates)][: len(shape)]


def _side_by_side(context: Context, count: Dimension, columns: list[Expression]) -> View:
    """int64 [count, columns], with each column dense."""
    table = View.allocate(_INT64, (len(columns), count))
    for number, column in enumerate(columns):
        context.write(table.index(0, number), column.cast(_INT64))
    return table.transpose((1, 0))


def _taken(vector: View, index: Expression, count: Dimension) -> Expression:
    """vector[index], for each of `count` indices."""
    return load(vector.slice(0, 0, count, 0), (index, vector.shape[0], vector.strides[0]))


@lowers(NonZero)
def lower_non_zero(context: Context, node: Node, operator: NonZero) -> View:
    (x,) = node.operands
    found = _find(context, x.shape, context.real(x, x.shape).cast(bool), operator.count)
    return _side_by_side(context, operator.count, _unraveled(load(found), x.shape))


@lowers(ListSelections)
def lower_list_selections(context: Context, node: Node, operator: ListSelections) -> View:
    indices, counts = map(context.view, node.operands)
    found = load(
        _find(context, indices.shape, coordinate(2) < load(counts.expand(2, indices.shape[2])), operator.count)
    )
    boxes = _taken(context.reshape(indices, (product(indices.shape),)), found, operator.count)
    return _side_by_side(context, operator.count, [*_unraveled(found, indices.shape)[:2], boxes])


@lowers(Unique)
def lower_unique(context: Context, node: Node, operator: Unique) -> list[View]:
    """Sorting brings equal elements together in runs, each of which starts with its first occurrence."""
    (x,), count = node.operands, operator.count
    length = x.shape[operator.axis]
    decline_unless(x.type.size == length, "there is a kernel for distinct elements, but not for distinct slices")
    values = context.reshape(context.view(x), (length,))
    keys = context.map((length,), ~sort_keys(comparable(load(values), x.element, (length,))))
    order = largest_first(context, load(keys), (length,), length)
    ordered = context.map((length,), _taken(keys, load(order), length))
    is_first = coordinate(0).equals(0) | load(ordered).differs(_taken(ordered, coordinate(0) - 1, length))
    marks = context.map((length,), is_first)
    starts, runs = _find(context, marks.shape, load(marks), count), View.allocate(_INT32, marks.shape)
    context.emit(Scan(_as_column(runs), result(_INT32), load(_as_column(marks)).cast(_INT32), exclusive=False))

    following = coordinate(0) + 1
    ends = select(following < size(count), _taken(starts, following, count), size(length))
    firsts = context.map((count,), _taken(order, load(starts), count))
    lengths = context.map((count,), ends - load(starts))
    run = _taken(runs, load(_inverse(context, order)), length) - 1
    if not operator.ascending:
        arrival = largest_first(context, ~load(firsts), (count,), count)
        firsts, lengths = (context.map((count,), _taken(part, load(arrival), count)) for part in (firsts, lengths))
        run = _taken(_inverse(context, arrival), run, length)
    distinct = context.reshape(context.map((count,), _taken(values, load(firsts), count)), node.outputs[0].shape)
    numbers = zip((count, length, count), (load(firsts), run, load(lengths)), strict=True)
    return [distinct, *(context.map((extent,), number.cast(_INT64)) for extent, number in numbers)]


def _inverse(context: Context, permutation: View) -> View:
    inverse = context.map(permutation.shape, literal(0, _INT32))
    context.emit(Scatter(_as_column(inverse), coordinate(1), _as_column(permutation)))
    return inverse


def _as_column(vector: View) -> View:
    return vector.expand(0).expand(2)
