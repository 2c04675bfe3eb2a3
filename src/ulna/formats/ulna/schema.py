"""What a .ulna file may hold, and reading it without trust.

A checksum shows only that a file is as its writer left it. Operators take their attributes' types for granted,
and put them in generated code, so every field is checked against its annotation before it is used.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ulna import archive
from ulna.errors import ModelError
from ulna.graph import Graph, Operator, Source, Symbolic, TensorType, require
from ulna.graph.dimensions import substitute
from ulna.ops.control import Opaque
from ulna.records import Array, Choice, Record, as_dtype


@dataclass(frozen=True)
class Original(Record):
    """A file of another format, and the choices to import it with."""

    data: bytes
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    signature: str | None


_ALIASES = {"Symbolic": Symbolic, "Dimension": int | Symbolic, "Shape": tuple[int | Symbolic, ...]}
"""These are defined as strings, which annotations in other modules could not be resolved with."""

_GRAPH_FIELDS = {
    "leaves": tuple[tuple[TensorType, np.ndarray | None], ...],
    "names": tuple[tuple[str, int | None], ...],
    "nodes": tuple[tuple[Operator, tuple[int | None, ...], tuple[Source, ...]], ...],
    "inputs": tuple[int, ...],
    "outputs": tuple[int, ...],
    "output_names": tuple[str, ...],
    "states": tuple[tuple[int, int, np.ndarray], ...],
    "entropy": tuple[int, ...],
}


@functools.cache
def storable_classes() -> dict[str, type[Record]]:
    """The graph's own records, the operators and their attributes, by their stored names."""
    return {
        name: kind
        for name, kind in Record.classes.items()
        if (kind is Original or kind.__module__.startswith(("ulna.graph.", "ulna.ops.")))
        and (dataclasses.is_dataclass(kind) or issubclass(kind, Choice))
        and not issubclass(kind, Opaque)
    }


@functools.cache
def field_types(name: str) -> dict[str, Any]:
    """The annotation of each stored field of a class."""
    kind = storable_classes()[name]
    if kind is Graph:
        return _GRAPH_FIELDS
    if issubclass(kind, Choice):
        return {"name": str}
    hints = typing.get_type_hints(kind, localns=_ALIASES)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}  # type: ignore[arg-type]


def restore(data: Any, arrays: Sequence[Array]) -> Graph | Original:
    """Like `records.decode`, for data that anyone may have written."""
    try:
        model: Graph | Original = _decode(data, arrays)
        require(isinstance(model, Graph | Original), "it holds no model")
        if isinstance(model, Graph):
            _check_symbols(model)
    except ModelError as error:
        raise ModelError(f"the .ulna file is not valid: {error}") from error
    except Exception as error:  # Constructors and `infer` meet values here that no importer would give them.
        raise ModelError(f"the .ulna file is not valid: {type(error).__name__}: {error}") from error
    return model


def _decode(data: Any, arrays: Sequence[Array]) -> Any:
    if isinstance(data, list | tuple):
        return tuple([_decode(member, arrays) for member in data])
    if not isinstance(data, dict):
        return data
    fields = {name: _decode(value, arrays) for name, value in data.items() if name != "@"}
    match data["@"]:
        case "float":
            return float(fields["value"])
        case "dtype":
            require(fields["name"] in (*archive.TYPE_NAMES, "complex128"), f"there is no type {fields['name']!r}")
            return as_dtype(fields["name"])
        case "bytes":
            return fields["array"].tobytes()
        case "array":
            return arrays[fields["index"]]
    return _record(data["@"], fields)


def _record(name: str, fields: dict[str, Any]) -> Any:
    require(name in storable_classes(), f"it holds a {name!r}, which only a newer Ulna could have written")
    annotations = field_types(name)
    for field, value in fields.items():
        require(field in annotations, f"{name} has a field {field!r}, which only a newer Ulna could have written")
        require(_conforms(value, annotations[field]), f"the field {field} of {name} is of the wrong type")
    record = storable_classes()[name].from_stored_fields(fields)
    if isinstance(record, Graph):
        _check_graph(record)
    # Formulas are compared in their canonical form, which arithmetic restores.
    return substitute(record, {}) if isinstance(record, Symbolic) else record


def _conforms(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if hasattr(origin, "__value__"):  # An alias, as NumPy's array type is.
        return _conforms(value, origin.__value__)
    if origin in (typing.Union, types.UnionType):
        return any(_conforms(value, argument) for argument in arguments)
    if origin is Literal:
        return value in arguments
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        members = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return len(value) == len(members) and all(map(_conforms, value, members))
    if isinstance(value, int):
        is_number = not isinstance(value, bool) and -(2**63) <= value < 2**64
        return value in (0, 1) if origin is bool else origin in (int, float) and is_number
    return isinstance(value, origin)


def _check_graph(graph: Graph) -> None:
    arguments = graph.arguments
    require(len(graph.output_names) == len(graph.outputs), "each output needs one name")
    require(
        len(set(arguments)) == len(arguments) and all(not v.producer and v.data is None for v in arguments),
        "an input is also a constant, a result or another input",
    )
    for state in graph.states:
        initial = (state.initial.dtype, state.initial.shape)
        require(
            initial == (state.before.dtype, state.before.shape) == (state.after.dtype, state.after.shape),
            "a state changes its type",
        )
        require(not state.is_entropy or (initial[0] == np.int64 and state.initial.size), "a seed is not an int64")


def _check_symbols(graph: Graph) -> None:
    """A run learns a size from a tensor that has it as an extent, so every symbol must be one somewhere."""
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    extents = [extent for value in values for extent in value.shape if isinstance(extent, Symbolic)]
    used = frozenset().union(*(extent.symbols for extent in extents), *(node.symbols for node in graph.nodes))
    unknown = used - {extent.name for extent in extents}
    require(not unknown, f"nothing gives the size {min(unknown, default='')} a value")
