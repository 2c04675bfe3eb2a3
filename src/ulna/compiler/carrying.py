"""`carry`: turning pairs of an input and an output into state.

Where the output is the input with something joined on, as a decoder's cache is, the state is a store with room to
spare, which doubles when it is full. A run then writes only what is new.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ulna.errors import InputError
from ulna.graph import Attribution, Dimension, Element, Graph, Node, State, Symbolic, Value, placeholder
from ulna.graph.dimensions import assume_equal, maximum, minimum, symbol
from ulna.graph.rewrite import apply, apply_many, copy_nodes
from ulna.ops.movement import Concatenate, Slice
from ulna.ops.stores import Append
from ulna.runtime.specs import describe
from ulna.runtime.state import Carried


def with_carried(
    graph: Graph, carry: Mapping[str, str], most: Mapping[str, int] | None = None
) -> tuple[Graph, tuple[Carried, ...]]:
    """The graph without those inputs and outputs. With `most` for each symbol, stores have a fixed capacity."""
    if not carry:
        return graph, ()
    pairs = _pairs(graph, carry)
    copies: dict[Value | None, Value] = {}
    stores: dict[Node, tuple[Value, Value]] = {}
    capacities: dict[tuple[Dimension, Dimension], Dimension] = {}
    for before, after in pairs.items():
        if (axis := _appended_axis(before, after)) is not None and after.producer and after.producer not in stores:
            length = before.shape[axis]
            # Stores that fill in step share a capacity, and with it all the arithmetic on their strides.
            capacity = capacities.setdefault((length, after.shape[axis]), most[str(length)] if most else symbol())
            store = placeholder(before.type.with_shape((*before.shape[:axis], capacity, *before.shape[axis + 1 :])))
            stores[after.producer] = store, placeholder(Element(np.dtype(np.int64)).of_shape((length, 0)))
            copies[before] = Attribution(*after.producer.sources).of(_leading(store, before))

    grown: dict[Node, tuple[Value, ...]] = {}
    for node in graph.nodes:
        if node not in stores:
            copy_nodes([node], copies)
            continue
        assert isinstance(node.operator, Concatenate)
        axis, new, attribution = node.operator.axis, node.operands[1], Attribution(*node.sources)
        capacity, length = stores[node][0].shape[axis], node.output.shape[axis]
        if not most:
            capacity = maximum(capacity, 2 * length * minimum(maximum(length - capacity, 0), 1))
        grown[node] = apply_many(Append(axis, capacity), *stores[node], copies.get(new, new))
        copies[node.output] = attribution.of(_leading(grown[node][0], node.output))
        attribution.of(grown[node])

    states = [State(s.before, copies.get(s.after, s.after), s.initial, s.is_entropy) for s in graph.states]
    carried = []
    for before, after in pairs.items():
        maker, spec = after.producer, describe(before.name, before.type)
        is_store = maker in stores and before in copies
        carried.append(Carried(spec, len(states), _appended_axis(before, after) if is_store else None))
        ends = (
            zip(stores[maker], grown[maker], strict=True)
            if maker and is_store
            else [(before, copies.get(after, after))]
        )
        states += [State(start, end, _zeros(start)) for start, end in ends]
    kept = [
        (name, value)
        for name, value in zip(graph.output_names, graph.outputs, strict=True)
        if name not in carry.values()
    ]
    inputs = [value for value in graph.inputs if value not in pairs]
    outputs = [copies.get(value, value) for _, value in kept]
    return Graph(inputs, outputs, [name for name, _ in kept], states), tuple(carried)


def _pairs(graph: Graph, carry: Mapping[str, str]) -> dict[Value, Value]:
    inputs, outputs = (
        {value.name: value for value in graph.inputs},
        dict(zip(graph.output_names, graph.outputs, strict=True)),
    )
    for name, source in carry.items():
        if name not in inputs:
            raise InputError(f"there is no input {name!r} to carry; the inputs are {list(inputs)}")
        if source not in outputs:
            raise InputError(f"there is no output {source!r} to carry; the outputs are {list(outputs)}")
        before, after = inputs[name], outputs[source]
        fixed = (pair for pair in zip(before.shape, after.shape, strict=False) if isinstance(pair[0], int))
        if (before.element, before.rank) != (after.element, after.rank) or not all(assume_equal(*p) for p in fixed):
            given, taken = describe(source, after.type), describe(name, before.type)
            raise InputError(f"the output {given} cannot feed the input {taken}")
    return {inputs[name]: outputs[source] for name, source in carry.items()}


def _appended_axis(before: Value, after: Value) -> int | None:
    if not (after.producer and isinstance(after.operator, Concatenate)):
        return None
    axis, (first, *others) = after.operator.axis, after.producer.operands
    length = before.shape[axis]
    is_append = first is before and len(others) == 1 and others[0].element == before.element == after.element
    return axis if is_append and isinstance(length, Symbolic) and length.name and not before.quantization else None


def _leading(store: Value, like: Value) -> Value:
    return apply(Slice((0,) * store.rank, like.shape, (1,) * store.rank), store)


def _zeros(value: Value) -> np.ndarray:
    """With no extent along an open axis."""
    shape = [extent if isinstance(extent, int) else 0 for extent in value.shape]
    return np.broadcast_to(value.element.encode(np.zeros((1,) * value.rank)), shape)
