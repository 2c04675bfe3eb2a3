"""Running a graph by its operators' NumPy meanings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ulna.errors import InputError
from ulna.graph.nodes import Graph, Value
from ulna.records import Array


def evaluate(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """The graph's results. They may share memory with its arguments, its constants and each other."""
    arrays: dict[Value, Array] = dict(zip(graph.arguments, arguments, strict=True))
    remaining = Counter(graph.uses)

    def read(value: Value) -> Array:
        if value.data is not None:
            return value.data
        remaining[value] -= 1
        return arrays[value] if remaining[value] else arrays.pop(value)

    for node in graph.nodes:
        try:
            results = node.evaluate([read(value) if value else None for value in node.inputs])
        except InputError as error:
            raise InputError(f"{node}: {error}") from error
        for value, array in zip(node.outputs, results, strict=True):
            assert array.dtype == value.dtype and (array.shape == value.shape or not value.type.is_static), (
                f"{node.operator} gave {array.dtype}{list(array.shape)} after inferring {value.type}"
            )
            arrays[value] = array
    return [read(value) for value in graph.results]
