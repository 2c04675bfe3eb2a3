"""If, Loop and Scan.

A subgraph normally stays one, closed over what it reads from outside. That needs its types to be known before it
runs. Where they are not, because a parameter or a rank depends on the run, the node is resolved once its inputs
are known: an If is replaced by the branch that is taken, and a loop is unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from onnx import GraphProto

from ulna.errors import InputError, ModelError, UnsupportedError
from ulna.formats import sizes, terms
from ulna.formats.onnx import randomness
from ulna.formats.onnx.rows.call import Call, is_constant, row
from ulna.graph import Dimension, Shape, Symbolic, Value, constant, placeholder, require
from ulna.graph.dimensions import UndecidableError, maximum, symbol
from ulna.graph.rewrite import apply, apply_many
from ulna.ops import layouts
from ulna.ops.control import conditional
from ulna.ops.extents import Extents
from ulna.ops.indexing import Gather
from ulna.ops.loops import For

_LONGEST_UNROLLING = 1024
_TRUE = np.array(True)
Step: TypeAlias = Callable[[Value, Sequence[Value], Mapping[str, Value]], list[Value]]
"""From the iteration's number, the condition and the carried tensors, and those of the surroundings by name, to the
next condition, the next carried tensors, and those to collect."""


class _Closure:
    """Stand-ins for what a subgraph reads from outside. Constants and sizes are seen through, so that they fold."""

    def __init__(self, call: Call, outside: Mapping[str, Value]) -> None:
        formulas = [value for value in outside.values() if isinstance(value.operator, Extents)]
        measured = sorted(sizes.symbols_of(formulas) & call.sizes.measurers.keys())
        opaque = [
            value for value in outside.values() if not (isinstance(value.operator, Extents) or is_constant(value))
        ]
        self.operands = list(dict.fromkeys([*opaque, *(call.sizes.measurers[name] for name in measured)]))
        self.inputs = [placeholder(value.type, value.name) for value in self.operands]
        inner = dict(zip(self.operands, self.inputs, strict=True))
        self.values = {name: inner.get(value, value) for name, value in outside.items()}


def _body(call: Call, graph: GraphProto, arguments: Sequence[Value], outside: Mapping[str, Value]) -> list[Value]:
    return call.scope.inline(graph, _visible(graph, arguments, outside), is_body=True)


def _visible(graph: GraphProto, arguments: Sequence[Value], outside: Mapping[str, Value]) -> dict[str, Value]:
    require(len(arguments) == len(graph.input), f"its subgraph must have {len(arguments)} input(s)")
    own = dict(zip((info.name for info in graph.input), arguments, strict=True))
    stored = {tensor.name for tensor in graph.initializer}
    return {name: value for name, value in outside.items() if name not in stored} | own


def _truth(condition: Value) -> bool:
    require(condition.dtype == bool and condition.type.size == 1, f"a condition must be one bool, not {condition.type}")
    return bool(sizes.known(condition, from_inputs=True).item())


@row("If")
def branch(call: Call) -> Sequence[Value]:
    condition, branches = call[0], [call.attribute("then_branch"), call.attribute("else_branch")]
    if not is_constant(condition):
        closure, graphs, faults = _Closure(call, call.captured), [], []
        for graph in branches:
            try:
                graphs.append(call.scope.branch(graph, _visible(graph, [], closure.values), closure.inputs))
            except (ModelError, UndecidableError) as error:  # A branch may be meant for other sizes than these.
                faults.append(error)
        if len(faults) == 2 and not any(isinstance(fault, UndecidableError) for fault in faults):
            raise faults[0]
        if not faults and len({tuple(value.rank for value in graph.outputs) for graph in graphs}) == 1:
            return conditional(condition, graphs[0], graphs[1], closure.operands)
        call.known(condition)
    return _body(call, branches[not _truth(condition)], [], call.captured)


def _loop(
    call: Call, limit: Value, state: Sequence[Value], outside: Mapping[str, Value], step: Step, trips: Dimension | None
) -> Sequence[Value]:
    """`state` is the condition and the carried tensors. `trips` is the number of iterations, if that is certain."""
    try:
        closure, types = _Closure(call, outside), [value.type for value in state]
        while True:
            counter, carried = placeholder(limit.type), list(map(placeholder, types))
            with call.scope.subgraph([counter, *carried, *closure.inputs]) as close:
                body = close(step(counter, carried, closure.values))
            require(len(body.outputs) >= len(state), f"its body must have at least {len(state)} outputs")
            loosened = [
                type.with_shape(_loosened(first.shape, type.shape, after.shape))
                for first, type, after in zip(state, types, body.outputs, strict=False)
            ]
            if loosened == types:
                break
            types = loosened
    except UndecidableError:
        return _unrolled(call.known(limit).item(), state, outside, step)
    if trips is None:
        endless = _is_true(state[0]) and (body.outputs[0] is carried[0] or _is_true(body.outputs[0]))
        (count,) = call.sizes.formulas.entries(limit)
        trips = maximum(count, 0) if endless and isinstance(count, int | Symbolic) and call.optional(0) else symbol()
    shapes = [type.shape for type in types[1:]]
    shapes += [(trips, *_seen_from_outside(value, closure.operands)) for value in body.outputs[len(state) :]]
    return apply_many(For(body, len(state) - 1, tuple(shapes)), limit, *state, *closure.operands)


def _is_true(condition: Value) -> bool:
    return condition.data is not None and bool(condition.data.all())


def _loosened(first: Shape, assumed: Shape, after: Shape) -> Shape:
    """A symbol of its own for each extent that an iteration changes."""
    if len(after) != len(first):
        raise UndecidableError("a carried tensor changes its rank")
    return tuple(symbol() if a == b != c else b for a, b, c in zip(first, assumed, after, strict=True))


def _seen_from_outside(value: Value, operands: Sequence[Value]) -> Shape:
    outer = sizes.symbols_of(operands)
    return tuple(n if isinstance(n, int) or n.symbols <= outer else symbol() for n in value.shape)


def _unrolled(limit: int, state: Sequence[Value], outside: Mapping[str, Value], step: Step) -> Sequence[Value]:
    collected: list[list[Value]] = []
    for iteration in range(limit):
        if not _truth(state[0]):
            break
        if iteration == _LONGEST_UNROLLING:
            raise UnsupportedError(f"a loop whose shapes depend on its data may run only {iteration} times")
        results = step(constant(np.int64(iteration)), state, outside)
        require(len(results) >= len(state), f"its body must have at least {len(state)} outputs")
        state, collected = results[: len(state)], [*collected, results[len(state) :]]
    if collected:
        return [*state[1:], *(layouts.stack(parts, 0) for parts in zip(*collected, strict=True))]
    try:
        samples = step(constant(np.int64(0)), state, outside)[len(state) :]
    except InputError as error:
        raise UnsupportedError(f"the types of a loop that does not run are not known: {error}") from error
    return [*state[1:], *(terms.filled((0, *value.shape), 0, value.dtype) for value in samples)]


def _scalar(value: Value) -> Value:
    if isinstance(value.operator, Extents) and value.type.size == 1:
        return sizes.of(value.operator.entries[0], value.dtype)
    return layouts.reshape(value, ()) if value.rank else value


@row("Loop")
def loop(call: Call) -> Sequence[Value]:
    body, conditioned = call.attribute("body"), call.optional(1)

    def step(counter: Value, state: Sequence[Value], outside: Mapping[str, Value]) -> list[Value]:
        condition, *others = _body(call, body, [counter, *state], randomness.split(outside, counter))
        return [_scalar(condition), *others]

    limit = _scalar(call.optional(0) or constant(np.int64(np.iinfo(np.int64).max)))
    state = [_scalar(conditioned or constant(_TRUE)), *(call[position] for position in range(2, len(call.inputs)))]
    return _loop(call, limit, state, call.captured, step, None)


@row("Scan")
def scan(call: Call) -> Sequence[Value]:
    if call.version >= 9:
        return _scan(call, call.operands)
    if call.optional(0):
        raise UnsupportedError("the sequence lengths of opset 8 are not supported")
    batch = zip(*(layouts.unstack(call[position], 0) for position in range(1, len(call.inputs))), strict=True)
    return [layouts.stack(parts, 0) for parts in zip(*(_scan(call, item) for item in batch), strict=True)]


def _scan(call: Call, inputs: Sequence[Value]) -> list[Value]:
    body, count = call.attribute("body"), call.attribute("num_scan_inputs")
    require(0 < count <= len(inputs), f"it cannot scan {count} of {len(inputs)} inputs")
    carried = len(inputs) - count

    def arranged(values: Sequence[Value], side: str, turn: Callable[[Value, int, int], Value]) -> list[Value]:
        directions = "directions" if call.version < 9 and side == "input" else f"scan_{side}_directions"
        axes, backward = (call.attribute(name, [0] * len(values)) for name in (f"scan_{side}_axes", directions))
        require(len(axes) == len(backward) == len(values), f"it needs an axis and a direction for each scan {side}")
        require({*backward} <= {0, 1}, "a direction is neither 0 nor 1")
        return list(map(turn, values, axes, backward))

    def entering(x: Value, axis: int, backward: int) -> Value:
        return terms.move_axis(layouts.reverse(x, [axis]) if backward else x, axis, 0)

    def leaving(x: Value, axis: int, backward: int) -> Value:
        return terms.move_axis(layouts.reverse(x, [0]) if backward else x, 0, axis)

    sequences = arranged(inputs[carried:], "input", entering)
    trips = sequences[0].shape[0]
    # The reshape fails unless all are equally long. The names cannot meet those of the file.
    named = {f"\0{index}": layouts.reshape(x, (trips, *x.shape[1:])) for index, x in enumerate(sequences)}

    def step(counter: Value, state: Sequence[Value], outside: Mapping[str, Value]) -> list[Value]:
        items = [apply(Gather(), outside[name], counter) for name in named]
        return [state[0], *_body(call, body, [*state[1:], *items], randomness.split(outside, counter))]

    results = _loop(
        call, sizes.of(trips), [constant(_TRUE), *inputs[:carried]], {**call.captured, **named}, step, trips
    )
    return [*results[:carried], *arranged(results[carried:], "output", leaving)]
