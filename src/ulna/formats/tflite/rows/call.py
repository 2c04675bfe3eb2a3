"""What a row is given, and the conventions that many TFLite operators share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol, TypeAlias, TypeVar

import tflite

from ulna.errors import UnsupportedError
from ulna.formats.sizes import SizeTable
from ulna.formats.tflite.file import StoredTensor, enumeration
from ulna.formats.tflite.flow import Effects, Flow
from ulna.formats.translation import Layer, Parameters
from ulna.graph import Dimension, Element, TensorType, Value, require, required
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Clamp
from ulna.ops.windows import Window
from ulna.registry import Registry

CLAMPS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_ACTIVATIONS = enumeration(tflite.ActivationFunctionType)


class Surroundings(Protocol):
    """What a row may ask of the translator of the subgraph around its layer."""

    flow: Flow
    sizes: SizeTable
    batch: Dimension

    def inner(
        self, callee: Flow, arguments: Sequence[Value], variables: Mapping[str, Value]
    ) -> tuple[list[Value], dict[str, Value]]: ...


@dataclass(frozen=True)
class Call(Parameters):
    """One operator of the file, with its inputs translated."""

    translator: Surroundings
    layer: Layer[int]
    inputs: Sequence[Value | None]
    declared: Sequence[TensorType]
    """The outputs as the file has them. Their elements count; their shapes may be stale."""
    written: dict[int, Value] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.layer.source.operator

    @property
    def sizes(self) -> SizeTable:
        return self.translator.sizes

    @property
    def result(self) -> Element:
        require(self.declared, "it has no output")
        return self.declared[0].element

    def stored(self, position: int) -> StoredTensor:
        """The file's record of an input that is present."""
        key = required(self.layer.inputs[position], f"input {position} is missing")
        return self.translator.flow.tensor(key)

    def integer(self, position: int) -> int:
        numbers = self.integers(position)
        require(len(numbers) == 1, f"input {position} must be one integer")
        return numbers[0]

    def options(self, schema_table: Any) -> SimpleNamespace:
        return self.layer.content.options(schema_table)

    def custom_options(self) -> dict[str, Any]:
        """A custom operator's options, where they are a FlexBuffers map. Their types are the file's choice."""
        return self.layer.content.custom_options()

    @property
    def custom_bytes(self) -> bytes:
        return self.layer.content.custom_bytes

    @property
    def intermediates(self) -> list[Element]:
        """The types that the file gives to values inside the operator."""
        return [tensor.type.element for tensor in self.layer.content.intermediates]

    @property
    def effects(self) -> Effects:
        return self.translator.flow.effects[self.layer.source.index]

    def write(self, position: int, value: Value) -> None:
        """Give a new value to the input that is a variable, for later layers and the next run."""
        require(position in self.effects.written, f"input {position} must be a variable")
        self.written[position] = value


Row: TypeAlias = Callable[[Call], Value | Sequence[Value]]
ROWS: Registry[str, Row] = Registry()
_Row = TypeVar("_Row", bound=Row)


def row(*names: str) -> Callable[[_Row], _Row]:
    """Register the translation of builtin operators, or custom ones, by name."""

    def register(function: _Row) -> _Row:
        ROWS.add(function, *names)
        return function

    return register


def activated(value: Value, options: SimpleNamespace) -> Value:
    """Apply an operator's fused activation."""
    name = _ACTIVATIONS.get(options.FusedActivationFunction, "unknown")
    if name != "NONE" and name not in CLAMPS:
        raise UnsupportedError(f"the fused activation {name} is not supported")
    return value if name == "NONE" else apply(Clamp(CLAMPS[name]), value)


def padded(window: Window, x: Value, options: SimpleNamespace) -> Window:
    """The window with the operator's SAME or VALID padding."""
    require(
        options.Padding in (tflite.Padding.SAME, tflite.Padding.VALID),
        "the padding is neither SAME nor VALID",
    )
    return window.padded_to_same(x.shape[1:-1]) if options.Padding == tflite.Padding.SAME else window
