"""A model's variables as the state of its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats.axes import OpenAxes
from ulna.formats.listing import Listing
from ulna.formats.tflite.flow import RANDOM_STATE, Flow, Variable
from ulna.formats.tflite.subgraph import relabelled, require_addressable, run_flow
from ulna.graph import Dimension, Graph, State, Value, constant, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.evaluate import evaluate
from ulna.graph.rewrite import apply
from ulna.ops.control import Opaque
from ulna.ops.movement import Reshape


def with_state(
    flow: Flow,
    inputs: Mapping[int, Value],
    wanted: Sequence[int],
    batch: Dimension,
    listing: Listing | None,
    axes: OpenAxes,
) -> tuple[list[Value], list[State]]:
    """The wanted tensors of an entry point, and the variables that one run leaves to the next."""
    initial = _initial_values(flow, batch)
    # A variable that no layer writes is a constant, so that weights kept in one are packed like any others.
    carried = {
        name: Value(value.type, value.name)
        for name, value in initial.items()
        if value.data is not None and flow.last[name] != flow.first[name]
    }
    outputs, after = run_flow(flow, inputs, initial | carried, wanted, batch, listing, axes)
    uses = Graph([*axes.inputs, *carried.values()], [*outputs, *after.values()]).uses
    return outputs, [
        State(before, _fitted(name, after[name], before), initial[name].tensor.array, name == RANDOM_STATE)
        for name, before in carried.items()
        if uses[before]
    ]


def _initial_values(flow: Flow, batch: Dimension) -> dict[str, Value]:
    """The variables before the first run. CALL_ONCE has no input, so its subgraph is computed here.

    A value is constant unless it depends on a layer that cannot run.
    """
    values: dict[str, Value] = {}
    for part in (*flow.initializers, flow):
        for name, variable in part.variables.items():
            if name not in values:
                require(not variable.needs_value, f"the variable {name!r} is read before it has a value")
                values[name] = _cleared(variable, batch)
        if part is not flow:
            if RANDOM_STATE in part.variables:
                raise UnsupportedError("random numbers are not supported in the subgraph of a CALL_ONCE")
            values = run_flow(part, {}, values, [], 1)[1]
    return {name: _computed(values[name]) for name in flow.variables}


def _cleared(variable: Variable, batch: Dimension) -> Value:
    """LiteRT fills an int8 variable with its zero point, and any other with the stored value 0."""
    if variable.tensor.refusal:
        return constant(np.float32(0))
    type = variable.tensor.type
    if type.shape[:1] == (1,):
        type = type.with_shape((batch, *type.shape[1:]))
    require_addressable(type)
    fill = type.element.zero_point if type.dtype == np.int8 else 0
    return Value(type, variable.tensor.name, data=np.full(type.static_shape, fill, type.dtype))


def _computed(value: Value) -> Value:
    graph = Graph([], [value])
    if any(isinstance(node.operator, Opaque) for node in graph.nodes):
        return value
    return constant(evaluate(graph, [])[0], value.element.quantization, value.name)


def _fitted(name: str, after: Value, before: Value) -> Value:
    if after.dtype != before.dtype or not assume_equal(after.shape, before.shape):
        raise UnsupportedError(f"the variable {name!r} changes from {before.type} to {after.type} during a run")
    return relabelled(after if after.shape == before.shape else apply(Reshape(before.shape), after), before.type)
