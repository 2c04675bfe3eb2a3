"""If, Loop and Scan.

A subgraph normally stays one, closed over what it reads from outside. That needs its types to be known before it
runs. Where they are not, because a rank or an axis depends on the run, the node is resolved once its inputs are
known: an If is replaced by the branch that is taken, and a loop is unrolled.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import GraphProto

from ulna.errors import InputError, ModelError, UnsupportedError
from ulna.formats import sizes, terms
from ulna.formats.onnx import randomness
from ulna.formats.onnx.rows.call import Branch, Call, is_constant, row
from ulna.formats.onnx.sequence_loops import Step, with_sequences
from ulna.formats.onnx.sequences import TensorList, reconciled, refilled, tensors_in
from ulna.graph import Dimension, Shape, Symbolic, Value, constant, placeholder, require
from ulna.graph.dimensions import UndecidableError, assume_equal, maximum, symbol
from ulna.graph.rewrite import apply, apply_many
from ulna.ops import layouts
from ulna.ops.cast import Cast
from ulna.ops.checks import Checked
from ulna.ops.control import conditional
from ulna.ops.extents import Extents, Guess
from ulna.ops.indexing import Gather
from ulna.ops.logic import Compare, Relation
from ulna.ops.loops import For
from ulna.ops.movement import Reshape

_LONGEST_UNROLLING = 1024
_TRUE = np.array(True)


class _Closure:
    """Stand-ins for what a subgraph reads from outside. Constants and sizes are seen through, so that they fold."""

    def __init__(self, call: Call, outside: Mapping[str, Value]) -> None:
        tensors = tensors_in(outside.values())
        formulas = [value for value in tensors if isinstance(value.operator, Extents)]
        measured = sorted(sizes.symbols_of(formulas) & call.sizes.measurers.keys())
        opaque = [value for value in tensors if not (isinstance(value.operator, Extents) or is_constant(value))]
        self.operands = list(dict.fromkeys([*opaque, *(call.sizes.measurers[name] for name in measured)]))
        self.inputs = [placeholder(value.type, value.name) for value in self.operands]
        inner = dict(zip(self.operands, self.inputs, strict=True))
        self.values = dict(zip(outside, refilled(outside.values(), (inner.get(x, x) for x in tensors)), strict=True))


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
    require(condition.dtype == bool and assume_equal(condition.type.size, 1), f"{condition.type} is not one bool")
    if not is_constant(condition):
        closure, translated, faults = _Closure(call, call.captured), {}, []
        for graph, truth in zip(branches, (True, False), strict=True):
            try:
                translated[truth] = call.scope.branch(graph, _visible(graph, [], closure.values), closure.inputs)
            except (ModelError, UndecidableError) as error:
                faults.append(error)
        if not faults:
            with contextlib.suppress(UndecidableError):
                return _either(call, translated[True], translated[False], closure.operands)
            if guessed := _if_an_extent_is_one(call, branches[0]):
                return guessed
        elif not any(isinstance(fault, UndecidableError) for fault in faults):
            if not translated or call.scope.library.guesses:
                raise faults[0]
            (truth,) = translated
            return _only_branch(call, branches[not truth], truth, faults[0])
        call.known(condition)
    return _body(call, branches[not _truth(condition)], [], call.captured)


def _either(call: Call, then: Branch, otherwise: Branch, operands: Sequence[Value]) -> Sequence[Value]:
    (one, close_then), (other, close_otherwise) = then, otherwise
    require(len(one) == len(other), "the branches differ in their number of outputs")
    pairs = [reconciled(*pair, call.sizes.knows) for pair in zip(one, other, strict=True)]
    one, other = (tensors_in(pair[side] for pair in pairs) for side in range(2))
    if [value.rank for value in one] != [value.rank for value in other]:
        raise UndecidableError("the branches differ in rank")
    outputs = conditional(call[0], close_then(one), close_otherwise(other), operands)
    return refilled((pair[0] for pair in pairs), outputs)


def _only_branch(call: Call, graph: GraphProto, truth: bool, fault: Exception) -> Sequence[Value]:
    """The other branch was meant for inputs of other types, so a run that would take it fails."""
    outputs = _body(call, graph, [], call.captured)
    holds = terms.equal(layouts.reshape(call[0], ()), truth)
    check = Checked(f"the branch that these inputs take cannot run: {fault}")
    return refilled(outputs, (apply(check, y, terms.broadcast_to(holds, y.shape)) for y in tensors_in(outputs)))


def _if_an_extent_is_one(call: Call, then: GraphProto) -> Sequence[Value] | None:
    """PyTorch writes `squeeze(axis)` of an open axis as a branch. Nearly always the extent is 1, so that is assumed."""
    node = call[0].producer
    while node and isinstance(node.operator, Cast | Reshape):
        node = node.operands[0].producer
    if not (node and isinstance(node.operator, Compare) and node.operator.relation is Relation.EQUAL):
        return None
    guesses = call.scope.library.guesses
    match [entry for value in node.operands for entry in call.sizes.formulas.entries(value)]:
        case [Symbolic() as extent, 1] if guesses is not None and extent.symbols <= call.sizes.of_inputs:
            guesses.append(extent)
            outputs = _body(call, then, [], call.captured)
            return refilled(outputs, (apply(Guess(extent, 1), y) for y in tensors_in(outputs)))
    return None


def _loop(
    call: Call, limit: Value, state: Sequence[Value], outside: Mapping[str, Value], step: Step, trips: Dimension | None
) -> Sequence[Value]:
    """`state` is the condition and the carried values. `trips` is the number of iterations, if that is certain."""
    try:
        return with_sequences(functools.partial(_for, call, limit, outside, trips), state, step, call.sizes.knows)
    except UndecidableError:
        if not call.sizes.reads_inputs and not is_constant(limit, state[0]):
            raise  # It names the cause.
        return _unrolled(call.known(limit).item(), state, outside, step)


def _for(
    call: Call, limit: Value, outside: Mapping[str, Value], trips: Dimension | None, state: Sequence[Value], step: Step
) -> Sequence[Value]:
    closure, types = _Closure(call, outside), [value.type for value in state]
    while True:
        counter, carried = placeholder(limit.type), list(map(placeholder, types))
        with call.scope.subgraph([counter, *carried, *closure.inputs]) as close:
            results = step(counter, carried, closure.values)
            require(not any(isinstance(value, TensorList) for value in results), "its body gives a sequence")
            body = close(results)
        require(len(results) >= len(state), f"its body must have at least {len(state)} outputs")
        loosened = [
            type.with_shape(_loosened(first.shape, type.shape, after.shape))
            for first, type, after in zip(state, types, results, strict=False)
        ]
        if loosened == types:
            break
        types = loosened
    if trips is None:
        endless = _is_true(state[0]) and (results[0] is carried[0] or _is_true(results[0]))
        (count,) = call.sizes.formulas.entries(limit)
        trips = maximum(count, 0) if endless and isinstance(count, int | Symbolic) and call.optional(0) else symbol()

    def seen_from_outside(shape: Shape) -> Shape:
        return tuple(extent if call.sizes.knows(extent) else symbol() for extent in shape)

    shapes = [seen_from_outside(type.shape) for type in types[1:]]
    shapes += [(trips, *seen_from_outside(value.shape)) for value in results[len(state) :]]
    return apply_many(For(body, len(state) - 1, tuple(shapes)), limit, *state, *closure.operands)


def _is_true(condition: Value) -> bool:
    return condition.data is not None and bool(condition.data.all())


def _loosened(first: Shape, assumed: Shape, after: Shape) -> Shape:
    """A symbol of its own for each extent that an iteration changes."""
    if len(after) != len(first):
        raise UndecidableError("a carried tensor changes its rank")
    return tuple(symbol() if a == b != c else b for a, b, c in zip(first, assumed, after, strict=True))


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
