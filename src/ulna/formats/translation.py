"""The walk over a file's layers that importers share, and what it does with those that it cannot translate.

An importer is written as if every parameter were constant and every size known. Where one is not,
`known` or a symbolic dimension raises `UndecidableError`; that layer and all that depend on it become one
`Deferred` node, and the walk resumes there at run time. A layer that raises `UnsupportedError` becomes an
`Opaque` node, so that one report can name them all.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.listing import Listing, filling
from ulna.graph import Attribution, Source, TensorType, Value, required
from ulna.graph.dimensions import UndecidableError, symbol
from ulna.graph.rewrite import apply_many
from ulna.graph.types import FLOAT32
from ulna.ops.control import Deferred, Opaque
from ulna.records import Array

Key = TypeVar("Key", bound=Hashable)
"""How a file names a tensor."""


@dataclass(eq=False, repr=False, kw_only=True)
class Probe(Value):
    """An input of resumed layers. If the importer looks at its array, the result holds for that array only."""

    array: Array
    consulted: bool = False


def known(value: Value) -> Array:
    """The content of a layer's input that is a parameter, such as axes or a shape."""
    if value.data is not None:
        return value.data
    if isinstance(value, Probe):
        value.consulted = True
        return value.array
    raise UndecidableError(f"{value.name or 'a parameter'} is not known until the model runs")


@dataclass(frozen=True)
class Layer(Generic[Key]):
    """One operator of a file. An absent optional input or output is None."""

    source: Source
    inputs: Sequence[Key | None]
    outputs: Sequence[Key | None]
    content: Any
    """The file's own record of it."""


class PositionalInputs:
    """What a row is given, in a format whose layers may leave inputs out."""

    inputs: Sequence[Value | None]

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def __getitem__(self, position: int) -> Value:
        return required(self.optional(position), f"input {position} is missing")

    @property
    def operands(self) -> list[Value]:
        """All inputs, none of which may be absent."""
        return [self[position] for position in range(len(self.inputs))]


class Translator(ABC, Generic[Key]):
    """Translates one graph of a file, starting from values for its inputs."""

    format: ClassVar[str]

    def __init__(self, values: Mapping[Key, Value]) -> None:
        self.values = dict(values)

    @abstractmethod
    def stored(self, key: Key) -> Value:
        """A tensor that no layer has written: a constant of the file, or else a `ModelError`."""

    @abstractmethod
    def refusal(self, layer: Layer[Key]) -> str | None:
        """Why the layer cannot be translated whatever its inputs are, if that is so."""

    @abstractmethod
    def convert(self, layer: Layer[Key], inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        """One value for each of the layer's outputs."""

    @abstractmethod
    def declared_type(self, key: Key) -> TensorType | None:
        """The type that the file claims for a tensor, if it does."""

    @abstractmethod
    def bookmark(
        self, layers: Sequence[Layer[Key]], inputs: Sequence[Key], outputs: Sequence[Key]
    ) -> tuple[bytes, Any]:
        """The `excerpt` and `bookmark` of a `Deferred`, from which the importer's `resume` goes on."""

    def expected_type(self, key: Key) -> TensorType:
        """The best guess for the output of a `Deferred`. Only a model's description of itself depends on it."""
        return _or_unknown(self.declared_type(key))

    def tensor_name(self, layer: Layer[Key], position: int) -> str | None:
        """What users call an output of a layer, or None if it is not a tensor of the file."""
        key, name = layer.outputs[position], layer.source.name
        return key if isinstance(key, str) else f"{name}:{position}" if position else name

    def value(self, key: Key) -> Value:
        if key not in self.values:
            self.values[key] = self.stored(key)
        return self.values[key]

    def translate(self, layers: Sequence[Layer[Key]], wanted: Sequence[Key], *, resumed: bool = False) -> list[Value]:
        """The values of the wanted tensors. A resumed walk must get past its first layer."""
        with filling(None) as listing:  # The walks that this one starts are of subgraphs.
            if listing is None:
                return self._walk(layers, wanted, resumed)
            return self._listed_walk(layers, wanted, listing)

    def _listed_walk(self, layers: Sequence[Layer[Key]], wanted: Sequence[Key], listing: Listing) -> list[Value]:
        """An importer may first walk a graph that initializes the model, so the last walk is the one that counts."""
        listing.layers, listing.tensors = [layer.source for layer in layers], {}
        tensors = {
            key: listing.add(name, layer.source, key, self.declared_type(key))
            for layer in layers
            for position, key in enumerate(layer.outputs)
            if key is not None and (name := self.tensor_name(layer, position)) is not None
        }
        extra = [key for key, tensor in tensors.items() if tensor.name in listing.wanted]
        values = self._walk(layers, [*wanted, *extra], False)
        for key, tensor in tensors.items():
            tensor.value = self.values.get(key)
        return values[: len(wanted)]

    def _walk(self, layers: Sequence[Layer[Key]], wanted: Sequence[Key], resumed: bool) -> list[Value]:
        waiting: list[Layer[Key]] = []
        late: set[Key | None] = set()
        stranded: list[Value] = []
        for layer in layers:
            reason, ready = self.refusal(layer), late.isdisjoint(layer.inputs)
            inputs = [None if key is None or key in late else self.value(key) for key in layer.inputs]
            outputs: Sequence[Value | None] | None = None
            attribution = Attribution(layer.source)
            try:
                outputs = attribution.of(self.convert(layer, inputs)) if ready and not reason else None
            except UndecidableError as error:
                reason = str(error) if resumed and layer is layers[0] else None
            except UnsupportedError as error:
                reason = str(error)
            except ModelError as error:
                raise ModelError(f"{layer.source}: {error}") from error
            if reason:
                types = [None if key is None else self.declared_type(key) for key in layer.outputs]
                outputs = apply_many(Opaque(reason, tuple(map(_or_unknown, types or [None]))), *inputs)
                attribution.of(outputs)
                if not (ready and types and all(types)):
                    stranded.append(outputs[0])
                    outputs = None
            if outputs is None:
                waiting.append(layer)
                late.update(key for key in layer.outputs if key is not None)
            else:
                pairs = zip(layer.outputs, outputs, strict=False)
                self.values.update((key, value) for key, value in pairs if key is not None and value)
        if results := list(dict.fromkeys(key for key in wanted if key in late)):
            reads = [key for layer in waiting for key in layer.inputs if key is not None and key not in late]
            self._defer(waiting, list(dict.fromkeys(reads)), results, stranded)
        return [self.value(key) for key in wanted]

    def _defer(self, layers: list[Layer[Key]], inputs: list[Key], outputs: list[Key], stranded: list[Value]) -> None:
        """`stranded` are outputs of opaque nodes among the layers; reading them keeps those in the report."""
        types = tuple(map(self.expected_type, outputs))
        types = tuple(type.with_shape(symbol() for _ in type.shape) for type in types)
        sources = tuple(layer.source for layer in layers)
        reason = "it is translated when the model runs"
        deferred = Deferred(reason, types, self.format, *self.bookmark(layers, inputs, outputs))
        values = Attribution(*sources).of(apply_many(deferred, *map(self.value, inputs), *stranded))
        self.values.update(zip(outputs, values, strict=True))


def _or_unknown(type: TensorType | None) -> TensorType:
    return type or FLOAT32.of_shape([symbol()])
