"""What a row is given, and the conventions that many ONNX operators share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import onnx
from onnx import GraphProto, NodeProto
from onnx.defs import OpSchema

from ulna.errors import UnsupportedError
from ulna.formats import sizes
from ulna.formats.onnx.file import NIBBLE_TYPES
from ulna.formats.onnx.library import Library
from ulna.formats.sizes import SizeTable
from ulna.formats.translation import Parameters
from ulna.graph import Graph, Value, require
from ulna.graph.dimensions import UndecidableError
from ulna.records import Array
from ulna.registry import Registry

T = TypeVar("T")
_REQUIRED: Any = object()
_READERS_OF_NIBBLES = ("DequantizeLinear", "GatherBlockQuantized", "Identity", "Reshape", "Transpose")
Branch: TypeAlias = tuple[list[Value], Callable[[Sequence[Value]], Graph]]
"""A branch's results, and a function that makes its graph from the tensors that are to be its outputs."""


class Surroundings(Protocol):
    """What a row may ask of the `Scope` that translates the graph around its node."""

    library: Library
    sizes: SizeTable
    unrounded: dict[Value, Value]

    def expand(self, call: Call) -> Sequence[Value | None]: ...

    def inline(self, graph: GraphProto, values: Mapping[str, Value], *, is_body: bool = False) -> list[Value]: ...

    def branch(self, graph: GraphProto, values: Mapping[str, Value], inputs: Sequence[Value]) -> Branch: ...

    def subgraph(self, inputs: Sequence[Value]) -> AbstractContextManager[Callable[[Sequence[Value]], Graph]]: ...


@dataclass(frozen=True)
class Call(Parameters):
    """One node of the file, with its inputs translated."""

    scope: Surroundings
    node: NodeProto
    schema: OpSchema | None
    """None for an operator that is not the standard's."""
    inputs: Sequence[Value | None]
    captured: Mapping[str, Value]
    """What the node's subgraphs read from outside."""
    unread: set[str]
    """The attributes that the row has not looked at. Any that stay are refused."""

    @property
    def name(self) -> str:
        return self.node.op_type

    @property
    def version(self) -> int:
        """The opset in which the operator took the form that this node has."""
        return self.schema.since_version if self.schema else 1

    @property
    def sizes(self) -> SizeTable:
        return self.scope.sizes

    def check_signature(self) -> None:
        for value in self.inputs:
            if (
                value
                and value.dtype.kind == "V"
                and value.dtype.name in NIBBLE_TYPES
                and self.name not in _READERS_OF_NIBBLES
            ):
                raise UnsupportedError(f"the type {value.dtype} is supported only for weights that are dequantized")
        if not (schema := self.schema):
            return
        require(schema.min_input <= len(self.inputs) <= schema.max_input, f"it cannot take {len(self.inputs)} input(s)")
        require(len(self.node.output) <= schema.max_output, f"it cannot give {len(self.node.output)} outputs")
        for attribute in self.node.attribute:
            expected: Any = schema.attributes[attribute.name].type
            require(
                attribute.type == int(expected), f"the attribute {attribute.name!r} must be {expected.name.lower()}"
            )

    def wants(self, position: int) -> bool:
        """Whether the node has this optional output."""
        return position < len(self.node.output) and bool(self.node.output[position])

    def known(self, value: Value) -> Array:
        """The content of a parameter. Within a node, a walk cannot pause for one to be computed."""
        return sizes.known(value, from_inputs=self.scope.library.depth > 0)

    def array(self, position: int) -> Array:
        return self.known(self[position])

    def number(self, position: int, default: Any = _REQUIRED) -> Any:
        """An input that is one number."""
        if not self.optional(position) and default is not _REQUIRED:
            return default
        array = self.array(position)
        require(array.size == 1, f"input {position} must be one number, not {self[position].type}")
        return array.item()

    def listed(self, name: str, position: int) -> list[int] | None:
        """Integers that are an attribute in older opsets and an optional input in newer ones."""
        return self.integers(position) if self.optional(position) else self.attribute(name, None)

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        """The node's value for an attribute, or else the standard's default, or else `default`."""
        self.unread.discard(name)
        found = next((attribute for attribute in self.node.attribute if attribute.name == name), None)
        if found is None and self.schema and (declared := self.schema.attributes.get(name)):
            found = declared.default_value if declared.default_value.name else None
        if found is None:
            require(default is not _REQUIRED, f"the attribute {name!r} is missing")
            return default
        return _text(onnx.helper.get_attribute_value(found))

    def choice(self, name: str, meanings: Mapping[Any, T], default: Any = _REQUIRED) -> T:
        value = self.attribute(name, default)
        if value not in meanings:
            raise UnsupportedError(f"the {name} {value!r} is not supported")
        return meanings[value]

    def flag(self, name: str, default: int = 0) -> bool:
        return self.choice(name, {0: False, 1: True}, default)

    def ignore(self, *names: str) -> None:
        """These attributes cannot change the result."""
        self.unread.difference_update(names)

    def expanded(self) -> Sequence[Value | None]:
        """The outputs by the standard's own function body."""
        return self.scope.expand(self)


def _text(value: Any) -> Any:
    if isinstance(value, list):
        return [_text(member) for member in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


Row: TypeAlias = Callable[[Call], Value | Sequence[Value | None]]
ROWS: Registry[str, Row] = Registry()
UNOFFICIAL: set[str] = set()
_Row = TypeVar("_Row", bound=Row)


def row(*names: str, unofficial: bool = False) -> Callable[[_Row], _Row]:
    """Register the translation of operators, by name. Outside the standard's domain, the domain comes first.

    An `unofficial` one is taken in the standard's domain even at an opset that does not have it.
    """
    UNOFFICIAL.update(names if unofficial else ())

    def register(function: _Row) -> _Row:
        ROWS.add(function, *names)
        return function

    return register


def is_constant(*values: Value | None) -> bool:
    """Whether all that are present can be read without waiting for a run, or tying the result to one."""
    try:
        return all((sizes.known(value) if value.producer else value.data) is not None for value in values if value)
    except UndecidableError:
        return False
