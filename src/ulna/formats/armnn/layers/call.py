"""What a mapping is given, and the conventions that many Arm NN layers share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import TypeAlias, TypeVar

import numpy as np

from ulna.formats.armnn.network import ArmnnLayer
from ulna.graph import Element, Value, constant, require
from ulna.graph.rewrite import apply
from ulna.graph.types import FLOAT32
from ulna.ops.elementwise import Convert, is_real
from ulna.ops.layouts import reinterpret, transpose
from ulna.ops.windows import Window
from ulna.registry import Registry

CHANNELS_FIRST = ("NCHW", "NCDHW")
_SIDES = (("Z", "Front", "Back"), ("Y", "Top", "Bottom"), ("X", "Left", "Right"))


@dataclass(frozen=True)
class Call:
    """One layer, with its inputs translated. The translator converts what a mapping gives to the declared types."""

    layer: ArmnnLayer
    inputs: Sequence[Value]
    resized: bool
    """Whether the network's inputs have other shapes than it was declared for."""

    @cached_property
    def options(self) -> SimpleNamespace:
        return SimpleNamespace(**self.layer.descriptor)

    @property
    def result(self) -> Element:
        return _counting(self.layer.outputs[0].element)

    @property
    def declared_shape(self) -> tuple[int, ...] | None:
        """The first output's, if all of it is given and still holds."""
        shape = self.layer.outputs[0].shape
        return None if self.resized or shape is None or None in shape else tuple(extent or 0 for extent in shape)

    def __getitem__(self, position: int) -> Value:
        require(position < len(self.inputs), f"input {position} is missing")
        return relabelled(self.inputs[position], _counting(self.inputs[position].element))

    @property
    def operands(self) -> list[Value]:
        return [self[position] for position in range(len(self.inputs))]

    def member(self, name: str, position: int | None = None) -> Value:
        """A constant that the layer holds. Newer networks pass some as the input at `position` instead."""
        if name in self.layer.members:
            element, array = self.layer.members[name]
            return constant(array, element.quantization)
        require(position is not None and position < len(self.inputs), f"it lacks its {name}")
        return self.inputs[position or 0]

    @property
    def image(self) -> Value:
        """The first input, with its channels last."""
        return self.channels_last(self[0])

    def channels_last(self, x: Value) -> Value:
        return transpose(x, (0, *range(2, x.rank), 1)) if self.options.DataLayout in CHANNELS_FIRST else x

    def in_layout(self, x: Value) -> Value:
        """The inverse of `channels_last`."""
        return transpose(x, (0, -1, *range(1, x.rank - 1))) if self.options.DataLayout in CHANNELS_FIRST else x

    def window(self, size: Sequence[int], strides: Sequence[int] = ()) -> Window:
        """With the descriptor's padding and dilations, and by default its strides."""
        given, sides = self.layer.descriptor, _SIDES[-len(size) :]
        return Window(
            tuple(size),
            tuple(strides or (given[f"Stride{axis}"] for axis, _, _ in sides)),
            tuple(given.get(f"Dilation{axis}", 1) for axis, _, _ in sides),
            tuple((given[f"Pad{before}"], given[f"Pad{after}"]) for _, before, after in sides),
        )


Mapper: TypeAlias = Callable[[Call], Value | Sequence[Value]]
MAPPINGS: Registry[str, Mapper] = Registry()
_Mapper = TypeVar("_Mapper", bound=Mapper)


def maps(*types: str) -> Callable[[_Mapper], _Mapper]:
    """Register the translation of layer types."""

    def register(function: _Mapper) -> _Mapper:
        MAPPINGS.add(function, *types)
        return function

    return register


def _counting(element: Element) -> Element:
    """Parsers copy scales onto indices and sizes. Only as a bias does an int32 stand for anything but itself."""
    return Element(element.dtype) if element.dtype == np.int32 else element


def relabelled(x: Value, element: Element) -> Value:
    """`reinterpret`, for a type that the network declares and that may not fit."""
    require(x.dtype == element.dtype, f"{x.dtype} cannot be taken for {element.dtype}")
    return reinterpret(x, element.quantization)


def requantized(x: Value, element: Element) -> Value:
    """The same numbers in another type."""
    if x.element == element or not (is_real(x.element) and is_real(element)):
        return relabelled(x, element)
    if x.element.quantization and element.quantization:
        x = apply(Convert(FLOAT32), x)
    return apply(Convert(element), x)
