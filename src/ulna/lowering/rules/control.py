"""Branches and loops. Their subgraphs are lowered in place, so they run in the same program as all else."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.graph import Dimension, Graph, Node, Shape, Symbolic, Value
from ulna.graph.dimensions import LARGEST_SIZE, minimum, product, symbol
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import load, size
from ulna.lowering.functions import clamp
from ulna.lowering.routine import Branch, Extend, Leave, Repeat
from ulna.lowering.views import Buffer, Role, View
from ulna.ops.control import If, While
from ulna.ops.extents import Extents
from ulna.ops.loops import For

ENDLESS = 2**55
"""As a loop's count."""


@lowers(If)
def lower_if(context: Context, node: Node, operator: If) -> list[View]:
    condition, *operands = map(context.view, node.operands)
    results = [View.allocate(value.dtype, value.shape) for value in node.outputs]
    chosen, new, arms = _truth(context, condition), _undefined(context, [view.shape for view in results]), []
    for graph in (operator.then, operator.otherwise):
        with context.block() as arm:
            views = _inline(context, graph, operands)
            _match(context, [(result.shape, view.shape) for result, view in zip(results, views, strict=True)])
            for result, view in zip(results, views, strict=True):
                context.write(result, load(_with_shape(view, result.shape)))
        arms.append(arm)
    context.routine.append(Branch(chosen, *arms))
    context.defined |= new
    return results


@lowers(While)
def lower_while(context: Context, node: Node, operator: While) -> list[View]:
    carried = _Carried(context, operator.body.inputs, list(map(context.view, node.operands)))
    with context.block() as body:
        (condition,) = _inline(context, operator.condition, carried.current)
        context.routine.append(Leave(_truth(context, condition)))
        carried.advance(_inline(context, operator.body, carried.current))
    context.routine.append(Repeat(str(symbol()), ENDLESS, body, carried.pairs))
    return carried.current


@lowers(For)
def lower_for(context: Context, node: Node, operator: For) -> list[View]:
    limit, *operands = map(context.view, node.operands)
    count, index, trips = 1 + operator.carried, symbol(), symbol()
    most = _count(context, node.operands[0], limit)
    carried = _Carried(context, operator.body.inputs[1 : 1 + count], operands[:count])
    stacks = [View.allocate(value.dtype, value.shape, Role.KEPT) for value in node.outputs[operator.carried :]]
    counted = _undefined(context, [stack.shape[:1] for stack in stacks]) | ({str(trips)} if stacks else set())
    learned = _undefined(context, [stack.shape[1:] for stack in stacks]) - counted
    for name in sorted(counted | learned):
        context.assign(name, 0, most if name in counted else None)

    # Exporters mostly pass on a condition that is true, which then costs nothing.
    first, following = node.operands[1], operator.body.outputs[0]
    is_unconditional = _is_true(first) and (following is operator.body.inputs[1] or _is_true(following))
    with context.block() as body:
        context.defined.add(str(index))
        if not is_unconditional:
            context.routine.append(Leave(_truth(context, carried.current[0])))
        turn = context.map((), size(index, np.int64))
        results = _inline(context, operator.body, [turn, *carried.current, *operands[count:]])
        for name in sorted(counted):
            context.assign(name, index + 1)
        for stack, item in zip(stacks, results[count:], strict=True):
            _collect(context, stack, item, index, learned)
        carried.advance(results[:count])
    context.routine.append(Repeat(str(index), most, body, carried.pairs))
    for stack in stacks:
        context.require_equal(stack.shape[0], trips, "it ran another number of times than its shapes say")
    finals = [(value.shape, view.shape) for value, view in zip(node.outputs, carried.current[1:], strict=False)]
    _match(context, finals)
    return [*(_with_shape(view, shape) for view, (shape, _) in zip(carried.current[1:], finals, strict=True)), *stacks]


class _Carried:
    """The tensors that one turn of a loop hands to the next. Their own symbols follow their shapes."""

    def __init__(self, context: Context, declared: Sequence[Value], first: Sequence[View]) -> None:
        self._context, self._own = context, _undefined(context, [value.shape for value in declared])
        self.current = [View.allocate(value.dtype, value.shape, Role.KEPT) for value in declared]
        self.pairs: list[tuple[Buffer, Buffer]] = []
        _match(context, [(value.shape, view.shape) for value, view in zip(declared, first, strict=True)])
        for current, view in zip(self.current, first, strict=True):
            if view.shape != current.shape:  # In the shape that it has, so that its producer can write it directly.
                current = View.dense(current.buffer, view.shape)
            context.write(current, load(view))

    def advance(self, results: Sequence[View]) -> None:
        context, sizes = self._context, {}
        for current, view in zip(self.current, results, strict=True):
            if view == current:
                continue
            following = context.write(View.allocate(view.dtype, view.shape, Role.KEPT), load(view))
            self.pairs.append((current.buffer, following.buffer))
            for declared, actual in zip(current.shape, view.shape, strict=True):
                if _name(declared) in self._own and _name(declared) not in sizes:
                    sizes[_name(declared)] = actual
        # All change at once, so each new value is taken before any is assigned.
        taken = {name: context.assign(str(symbol()), value) for name, value in sizes.items()}
        for current, view in zip(self.current, results, strict=True):
            for declared, actual in zip(current.shape, view.shape, strict=True):
                context.require_equal(
                    taken.get(_name(declared), declared), actual, "a carried tensor changes its shape"
                )
        for name, value in taken.items():
            context.assign(name, value)


def _collect(context: Context, stack: View, item: View, index: Symbolic, learned: set[str]) -> None:
    for declared, actual in zip(stack.shape[1:], item.shape, strict=True):
        weight = minimum(index, 1) if _name(declared) in learned else 1  # The first turn has nothing to agree with.
        context.require_equal(declared * weight, actual * weight, "a collected tensor changes its shape between turns")
        if _name(declared) in learned:
            context.assign(_name(declared), actual)
    context.routine.append(Extend(stack.buffer))
    context.write(View.dense(stack.buffer, item.shape, index * product(item.shape)), load(item))


def _inline(context: Context, graph: Graph, operands: Sequence[View]) -> list[View]:
    """A subgraph's results. An input that it does not use may have any shape."""
    sources, pairs = context.sources, list(zip(graph.inputs, operands, strict=True))
    _match(context, [(value.shape, view.shape) for value, view in pairs if graph.uses[value]])
    _match(context, [(value.shape, view.shape) for value, view in pairs if not graph.uses[value]], checked=False)
    context.views |= {value: _with_shape(view, value.shape) for value, view in pairs}
    for node in graph.nodes:
        context.lower(node)
    context.sources = sources
    return list(map(context.view, graph.outputs))


def _match(context: Context, shapes: Sequence[tuple[Shape, Shape]], *, checked: bool = True) -> None:
    """Of each declared extent and the actual one: a new symbol takes its value, and all else must equal it."""
    extents = [pair for declared, actual in shapes for pair in zip(declared, actual, strict=True)]
    for declared, actual in extents:
        if (name := _name(declared)) and name not in context.defined:
            context.assign(name, actual)
    for declared, actual in extents if checked else ():
        context.require_equal(declared, actual)


def _with_shape(view: View, shape: Shape) -> View:
    """With other formulas for the same extents."""
    if view.shape == shape:
        return view
    return (
        View.dense(view.buffer, shape, view.offset)
        if view.is_dense
        else View(view.buffer, shape, view.strides, view.offset)
    )


def _name(extent: Dimension) -> str:
    return (extent.name or "") if isinstance(extent, Symbolic) else ""


def _undefined(context: Context, shapes: Sequence[Shape]) -> set[str]:
    return {name for shape in shapes for extent in shape if (name := _name(extent))} - context.defined


def _truth(context: Context, condition: View) -> Dimension:
    context.require_equal(product(condition.shape), 1)
    return context.measure(symbol(), condition, 1)


def _count(context: Context, limit: Value, view: View) -> Dimension:
    if limit.data is not None:
        return min(max(limit.data.item(), 0), ENDLESS)
    if isinstance(limit.operator, Extents):
        return limit.operator.entries[0]
    # A limit beyond any size means that the condition alone ends the loop.
    count = context.measure(symbol(), context.map((), clamp(load(view), 0, LARGEST_SIZE)), LARGEST_SIZE)
    return count + count // LARGEST_SIZE * (ENDLESS - LARGEST_SIZE)


def _is_true(condition: Value) -> bool:
    return condition.data is not None and bool(condition.data.all())
