"""Recurrent layers: one product for the inputs of all steps, then a loop with one for the state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ulna.graph import Dimension, Node, Shape, Value
from ulna.graph.dimensions import product
from ulna.lowering import primitives, quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, coordinate, literal, load, result, select, size
from ulna.lowering.functions import clamp, multiply_add
from ulna.lowering.rules.dynamic_range import quantize_slices
from ulna.lowering.rules.unary import real_function
from ulna.lowering.views import View
from ulna.ops.recurrent import GRU, LSTM, NORMALIZATION_EPSILON, RNN, Operands, Recurrent
from ulna.ops.unary import Unary
from ulna.ops.windows import Window
from ulna.records import Array

Store: TypeAlias = Callable[[int, Expression], View]
"""Writes the next value of the state with that number, and says where it is."""
Step: TypeAlias = Callable[[View, Sequence[View], Store], object]
"""Emits one step, given its share of the input product, [batch, gates * units], and the states before it."""


def constant_operands(node: Node) -> Operands[Value]:
    given: Operands[Any] = Operands(*node.inputs)
    varying = ("x", "hidden", "cell", "lengths")
    parameters = [value for name, value in given._asdict().items() if value and name not in varying]
    decline_unless(all(value.data is not None for value in parameters), "the weights or biases are not constant")
    decline_unless(all(value.dtype != np.float64 for value in node.operands), "there is no float64 kernel")
    decline_unless(given.weights.type.size, "the weights are empty")
    return given


def multiply(
    context: Context,
    rows: View,
    weights: Array,
    bias: Array | None,
    zero_point: int = 0,
    finish: Callable[[Expression, Shape], Expression] = lambda sums, _: sums,
) -> View:
    """[..., depth] by constant weights [outputs, depth]: float32 by float32, or int8 by int16."""
    count, outputs = product(rows.shape[:-1]), len(weights)
    shape, dtype = (1, count, 1, outputs), np.float32 if weights.dtype.kind == "f" else np.int32
    expression = finish(result(dtype), shape)
    output, image = View.allocate(expression.dtype, shape), context.reshape(rows, (1, count, 1, rows.shape[-1]))
    offsets = np.zeros(outputs, dtype) if bias is None else bias.astype(dtype)
    window = Window.valid((1, 1))
    context.emit(primitives.Convolution(output, expression, image, weights[:, None, None], offsets, window, zero_point))
    return context.reshape(output, (*rows.shape[:-1], outputs))


def run_steps(
    context: Context, operator: Recurrent, inputs: View, initial: Sequence[View], lengths: Value | None, step: Step
) -> list[View]:
    """The hidden state after each step, then the last states.

    Each state has a row for every step, since a primitive may not read what it writes.
    """
    steps, batch = inputs.shape[:2]
    initial = [replace(state, shape=(batch, *state.shape[1:])) for state in initial]  # The batches are equal.
    histories = [View.allocate(state.dtype, (steps + 1, *state.shape)) for state in initial]
    for history, state in zip(histories, initial, strict=True):
        context.write(history.index(0, 0), load(state))

    def running(time: Expression, shape: Shape) -> Expression:
        assert lengths
        return time < load(context.view(lengths).expand(1).broadcast(shape)).cast(np.int64)

    with context.repeat(steps) as index:
        time: Dimension = steps - 1 - index if operator.reverse else index
        before = [history.index(0, index) for history in histories]

        def store(state: int, value: Expression) -> View:
            if lengths:
                value = select(running(size(time, np.int64), before[state].shape), value, load(before[state]))
            return context.write(histories[state].index(0, index + 1), value)

        step(inputs.index(0, time), before, store)
    sequence = histories[0].slice(0, steps, steps, -1) if operator.reverse else histories[0].slice(0, 1, steps)
    if lengths:
        inside = running(coordinate(0).cast(np.int64), sequence.shape)
        sequence = context.map(sequence.shape, select(inside, load(sequence), literal(0, sequence.dtype)))
    return [sequence, *(history.index(0, steps) for history in histories)]


def columns(sums: View, block: slice) -> Expression:
    return load(sums.slice(1, block.start, block.stop - block.start))


def along_row(per_row: View, shape: Shape) -> Expression:
    return load(per_row.expand(1, shape[1]))


@lowers(RNN, GRU, LSTM)
def lower_recurrent(context: Context, node: Node, operator: Recurrent) -> list[View]:
    given = constant_operands(node)
    x, *states = (_as_float32(context, value) for value in (given.x, *given.states))
    # The weights tell the last extents, which may be open in the types.
    x = replace(x, shape=(*x.shape[:-1], given.weights.shape[1]))
    widths = given.recurrent_weights.shape[1], given.weights.shape[0] // operator.gate_count
    states = [replace(state, shape=(state.shape[0], width)) for state, width in zip(states, widths, strict=False)]
    inputs = _affine(context, operator, x, given.weights, None if given.gains else given.bias)
    step = _STEPS[type(operator)](context, operator, given)
    views = run_steps(context, operator, inputs, states, given.lengths, step)
    views = [replace(view, shape=value.shape) for view, value in zip(views, node.outputs, strict=True)]
    return [
        view
        if value.dtype == np.float32
        else context.map(view.shape, quantized.encode(load(view), value.element, view.shape))
        for view, value in zip(views, node.outputs, strict=True)
    ]


def _as_float32(context: Context, value: Value) -> View:
    if value.dtype == np.float32:
        return context.view(value)
    return context.map(value.shape, context.real(value, value.shape))


def _affine(
    context: Context, operator: Recurrent, x: View, weights: Value, bias: Value | None, rows: slice = slice(None)
) -> View:
    if operator.dynamic_range:
        codes, scale, zero_point = quantize_slices(context, x, x.rank - 1, operator.dynamic_range)
        assert scale
        steps = load(codes).cast(np.float32)
        steps = steps - load(zero_point.broadcast(x.shape)).cast(np.float32) if zero_point else steps
        x = context.map(x.shape, steps * load(scale.broadcast(x.shape)))
    return multiply(context, x, weights.tensor.real()[rows], bias.tensor.real()[rows] if bias else None)


def _clip(x: Expression, bound: float | None) -> Expression:
    return x if bound is None else clamp(x, -bound, bound)


def _gate(operator: Recurrent, activation: Unary, sums: Expression) -> Expression:
    return real_function(activation, _clip(sums, operator.gate_clip))


def _rnn_step(context: Context, operator: RNN, given: Operands[Value]) -> Step:
    def step(forward: View, states: Sequence[View], store: Store) -> None:
        backward = _affine(context, operator, states[0], given.recurrent_weights, None)
        store(0, _gate(operator, operator.activation, load(forward) + load(backward)))

    return step


def _gru_step(context: Context, operator: GRU, given: Operands[Value]) -> Step:
    units = int(given.recurrent_weights.shape[1])
    update, reset, candidate = (slice(gate * units, (gate + 1) * units) for gate in range(3))

    def recall(state: View, rows: slice) -> View:
        return _affine(context, operator, state, given.recurrent_weights, given.recurrent_bias, rows)

    def step(forward: View, states: Sequence[View], store: Store) -> None:
        (hidden,) = states
        backward = recall(hidden, slice(None if operator.resets_product else 2 * units))
        updating, resetting = (
            _gate(operator, operator.gate_activation, columns(forward, block) + columns(backward, block))
            for block in (update, reset)
        )
        if operator.resets_product:
            recalled = resetting * columns(backward, candidate)
        else:
            recalled = load(recall(context.map(hidden.shape, resetting * load(hidden)), candidate))
        proposed = _gate(operator, operator.activation, columns(forward, candidate) + recalled)
        store(0, multiply_add(updating, load(hidden), (1 - updating) * proposed))

    return step


def _lstm_step(context: Context, operator: LSTM, given: Operands[Value]) -> Step:
    assert given.cell
    units = int(given.weights.shape[0]) // operator.gate_count
    shape = (given.x.shape[1], units)

    def parameter(value: Value, block: slice) -> Expression:
        return quantized.constant(value.tensor.real()[..., block], np.float32, shape)

    def step(forward: View, states: Sequence[View], store: Store) -> None:
        hidden, cell = states
        backward = _affine(context, operator, hidden, given.recurrent_weights, None)

        def gate(name: str, cell: View) -> Expression:
            block = operator.block(name, units)
            sums = columns(forward, block) + columns(backward, block)
            if given.peepholes and name != "c":
                peepholes = parameter(given.peepholes, operator.block(name, units, of_peepholes=True))
                sums = multiply_add(peepholes, load(cell), sums)
            if given.gains:
                sums = _normalize(context, context.map(shape, sums)) * parameter(given.gains, block)
                sums = sums + parameter(given.bias, block) if given.bias else sums
            return _gate(operator, operator.activation if name == "c" else operator.gate_activation, sums)

        admit, forget = input_and_forget_gates(operator, lambda name: gate(name, cell), 1)
        cell = store(1, _clip(multiply_add(forget, load(cell), admit * gate("c", cell)), operator.cell_clip))
        output = gate("o", cell) * real_function(operator.output_activation, load(cell))
        if given.projection:
            projected = _affine(context, operator, context.map(shape, output), given.projection, given.projection_bias)
            output = _clip(load(projected), operator.projection_clip)
        store(0, output)

    return step


def input_and_forget_gates(
    operator: LSTM, gate: Callable[[str], Expression], one: int
) -> tuple[Expression, Expression]:
    present = {name: gate(name) for name in "if" if name in operator.gates}
    admit, forget = (present[name] if name in present else one - present[other] for name, other in ("if", "fi"))
    return admit, forget


def _normalize(context: Context, sums: View) -> Expression:
    batch, units = sums.shape[:1], int(sums.shape[1])
    mean = context.reduce(batch, (units,), load(sums), "add", lambda total: total / units)
    distance = load(sums) - along_row(mean, sums.shape)

    def reciprocal_deviation(total: Expression) -> Expression:
        return 1 / call("square_root", total / units + NORMALIZATION_EPSILON)

    factor = context.reduce(batch, (units,), distance * distance, "add", reciprocal_deviation)
    return distance * along_row(factor, sums.shape)


_STEPS: dict[type[Recurrent], Callable[[Context, Any, Operands[Value]], Step]] = {
    RNN: _rnn_step,
    GRU: _gru_step,
    LSTM: _lstm_step,
}
