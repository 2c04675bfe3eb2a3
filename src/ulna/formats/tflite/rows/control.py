"""Branches, loops, calls and resource variables. `Flow` has already turned handles into the variables' values."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.errors import UnsupportedError
from ulna.formats.tflite.flow import Flow
from ulna.formats.tflite.rows.call import Call, row
from ulna.graph import Graph, TensorType, Value, require
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply_many
from ulna.ops.control import While, conditional


@row("READ_VARIABLE")
def read_variable(call: Call) -> Value:
    return call[0]


@row("ASSIGN_VARIABLE")
def assign_variable(call: Call) -> list[Value]:
    call.write(0, call[1])
    return []


@row("STABLEHLO_COMPOSITE")
def composite(call: Call) -> Sequence[Value]:
    """Its decomposition defines it, and is written out in its place. Its name and attributes only describe that."""
    (callee,) = call.effects.callees
    return _own_outputs(call, _results(call, callee, call.operands))


@row("IF")
def branch(call: Call) -> Sequence[Value]:
    condition, arguments = call[0], call.operands[1:]
    then, otherwise = (_graph(call, callee, [value.type for value in arguments]) for callee in call.effects.callees)
    return _own_outputs(call, conditional(condition, then, otherwise, arguments))


@row("WHILE")
def loop(call: Call) -> Sequence[Value]:
    """An extent that the body changes becomes a symbol, and the body is translated again until none does."""
    arguments = call.operands
    test_flow, body_flow = call.effects.callees
    if test_flow.first != test_flow.last:
        raise UnsupportedError("a loop's condition must not change a variable")
    types = [value.type for value in arguments]
    opened: set[tuple[int, int]] = set()
    while True:
        body = _graph(call, body_flow, types)
        require(len(body.outputs) == len(types), f"its body takes {len(types)} values but gives {len(body.outputs)}")
        if any(type.rank != value.rank for type, value in zip(types, body.outputs, strict=True)):
            raise UnsupportedError("a loop's body must keep the rank of every value")
        changing = {
            (position, axis)
            for position, (type, value) in enumerate(zip(types, body.outputs, strict=True))
            for axis in range(type.rank)
            if type.shape[axis] != value.shape[axis]
        }
        if changing <= opened:
            break
        opened |= changing
        types = [
            type.with_shape(symbol() if (position, axis) in opened else n for axis, n in enumerate(type.shape))
            for position, type in enumerate(types)
        ]
    test = _graph(call, test_flow, types)
    test = Graph(test.inputs, test.outputs[: len(test_flow.outputs)])
    return _own_outputs(call, apply_many(While(test, body), *arguments))


def _graph(call: Call, callee: Flow, types: Sequence[TensorType]) -> Graph:
    inputs = [Value(type) for type in types]
    return Graph(inputs, _results(call, callee, inputs))


def _results(call: Call, callee: Flow, arguments: Sequence[Value]) -> list[Value]:
    """From a subgraph's inputs and the layer's variables, to its outputs and those variables."""
    names, count = call.effects.variables, len(callee.inputs)
    variables = dict(zip(names, arguments[count:], strict=True))
    outputs, after = call.translator.inner(callee, arguments[:count], variables)
    return [*outputs, *(after[name] for name in names)]


def _own_outputs(call: Call, results: Sequence[Value]) -> Sequence[Value]:
    count = len(call.effects.variables)
    for offset in range(-count, 0):
        call.write(len(call.inputs) + offset, results[offset])
    return results[: len(results) - count]
