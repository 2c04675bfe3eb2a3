"""The walk over a file's layers that importers share, and what it does with those that it cannot translate.

A parameter that is data becomes a size: see `sizes`. Where a layer needs a rank or an axis that is not known, it
raises `UndecidableError`; that layer and all that depend on it become one `Deferred` node, and the walk resumes there
at run time. A layer that raises `UnsupportedError` becomes an `Opaque` node, so that one report can name them all.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.axes import OpenAxes
from ulna.formats.listing import Listing
from ulna.formats.sizes import Entry, SizeTable
from ulna.formats.sizes import Probe as Probe
from ulna.formats.sizes import known as known
from ulna.graph import Attribution, Dimension, Source, TensorType, Value, require, required
from ulna.graph.dimensions import UndecidableError, symbol
from ulna.graph.rewrite import apply_many
from ulna.graph.types import FLOAT32
from ulna.ops.control import Deferred, Opaque
from ulna.records import Array

Key = TypeVar("Key", bound=Hashable)
"""How a file names a tensor."""
_Output = TypeVar("_Output", Value, "Value | None")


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


class Parameters(PositionalInputs):
    """Inputs that are parameters of the layer, in a format where any of them may be computed."""

    @property
    def sizes(self) -> SizeTable:
        raise NotImplementedError

    def known(self, value: Value) -> Array:
        return known(value)

    def integers(self, position: int) -> list[int]:
        """A parameter that must be known now, such as axes, flattened."""
        require(self[position].dtype.kind in "iu", f"input {position} must hold integers")
        return self.known(self[position]).ravel().tolist()

    def entries(self, position: int) -> list[Entry]:
        """A parameter of integers that may be formulas or data, flattened."""
        require(self[position].dtype.kind in "iu", f"input {position} must hold integers")
        return self.sizes.entries(self[position])

    def dimensions(self, position: int) -> list[Dimension]:
        """A parameter of sizes, flattened. One that is data fails the run if it is negative."""
        return [self.sizes.measured(entry) for entry in self.entries(position)]

    def dimension(self, position: int) -> Dimension:
        require(self[position].type.size == 1, f"input {position} must be one integer")
        return self.dimensions(position)[0]


class Translator(ABC, Generic[Key]):
    """Translates one graph of a file, starting from values for its inputs."""

    format: ClassVar[str]

    def __init__(self, values: Mapping[Key, Value], sizes: SizeTable | None = None) -> None:
        self.values = dict(values)
        self._given = [key for key, value in values.items() if value.data is None]
        self.sizes = sizes or SizeTable(values.values())
        self.axes = OpenAxes()
        """Set this to let the walk change the inputs' types, where layers show that their axes are equally long."""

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

    def inner_refusal(self, layer: Layer[Key]) -> str | None:
        """A `refusal` within the layer's subgraphs. It is asked of layers that are put off, which must not hide one."""
        return None

    def is_tensor(self, value: Value) -> bool:
        """False for a value that exists only at import, which no node may read."""
        return True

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

    def translate(
        self, layers: Sequence[Layer[Key]], wanted: Sequence[Key], listing: Listing | None = None, resumed: bool = False
    ) -> list[Value]:
        """The values of the wanted tensors. A resumed walk must get past its first layer."""
        tensors = {}
        if listing:
            listing.layers, listing.tensors = [layer.source for layer in layers], {}
            tensors = {
                key: listing.add(name, layer.source, key, self.declared_type(key))
                for layer in layers
                for position, key in enumerate(layer.outputs)
                if key is not None and (name := self.tensor_name(layer, position)) is not None
            }
        extra = [key for key, tensor in tensors.items() if listing and tensor.name in listing.wanted]
        values = self._walk(layers, [*wanted, *extra], resumed)
        for key, tensor in tensors.items():
            tensor.value = self.values.get(key)
            if tensor.value and not self.is_tensor(tensor.value) and listing:
                del listing.tensors[tensor.name]
        outputs, others = values[: len(wanted)], filter(self.is_tensor, values[len(wanted) :])
        return self._anchored([*outputs, *others])[: len(wanted)] if all(map(self.is_tensor, outputs)) else outputs

    def _anchored(self, values: Sequence[Value]) -> list[Value]:
        return self.sizes.anchored(values, [self.values[key] for key in self._given], self.axes.changed)

    def converted(self, layer: Layer[Key], *sources: Source) -> None:
        """Translate a layer whose inputs have values, and attribute its nodes to the sources."""
        inputs = [None if key is None else self.value(key) for key in layer.inputs]
        attribution, measured = Attribution(*sources), len(self.sizes.measurers)
        outputs = self.convert(layer, inputs)
        self.sizes.note(filter(None, outputs))
        if self.sizes.measurers:
            outputs = [value and self.sizes.shortened(value) for value in outputs]
        attribution.of([*outputs, *list(self.sizes.measurers.values())[measured:]])
        self.values.update(
            (k, value) for k, value in zip(layer.outputs, outputs, strict=False) if k is not None and value
        )

    def folded(self, inputs: Sequence[Value | None], outputs: Sequence[_Output]) -> Sequence[_Output]:
        """The outputs of a layer, as formulas or constants if it is shape arithmetic."""
        formulas = self.sizes.formulas
        return (
            [value and formulas.folded(value) for value in outputs]
            if any(map(formulas.is_symbolic, inputs))
            else outputs
        )

    def in_order(self, layers: Sequence[Layer[Key]], step: Callable[[Layer[Key]], None]) -> None:
        """Take a step for each layer, and again for those whose inputs change as axes come to share a symbol."""

        def observed_step(layer: Layer[Key]) -> None:
            step(layer)
            self.axes.observe(self.values[key] for key in layer.outputs if key in self.values)

        for count, layer in enumerate(layers, 1):
            observed_step(layer)
            while twins := self.axes.merge():
                changed = {key: twins[value] for key, value in self.values.items() if value in twins}
                self.values |= changed
                stale: set[Key | None] = set(changed)
                for earlier in layers[:count]:
                    if not stale.isdisjoint(earlier.inputs):
                        observed_step(earlier)
                        stale.update(key for key in earlier.outputs if key is not None)

    def _walk(self, layers: Sequence[Layer[Key]], wanted: Sequence[Key], resumed: bool) -> list[Value]:
        waiting: dict[int, _Wait] = {}
        late: set[Key | None] = set()
        must_pass = resumed

        def step(layer: Layer[Key]) -> None:
            nonlocal must_pass
            waiting.pop(id(layer), None)
            late.difference_update(layer.outputs)
            if wait := self._attempt(layer, late, must_pass):
                waiting[id(layer)] = wait
                late.update(key for key in layer.outputs if key is not None)
            # Layers that make no tensor may come before the one for which the walk was put off.
            must_pass &= not any(self.is_tensor(self.values[key]) for key in layer.outputs if key in self.values)

        self.in_order(layers, step)
        if results := list(dict.fromkeys(key for key in wanted if key in late)):
            first, reads = next(layer for layer in layers if id(layer) in waiting), set[Key | None]()
            for layer in reversed(layers):  # What is no tensor cannot be handed over, so it is made again.
                outputs = (self.values.get(key) for key in layer.outputs if key is not None and key in reads)
                if id(layer) not in waiting and not all(map(self.is_tensor, filter(None, outputs))):
                    waiting[id(layer)] = waiting[id(first)]
                    late.update(key for key in layer.outputs if key is not None)
                reads.update(layer.inputs if id(layer) in waiting else ())
            put_off = [layer for layer in layers if id(layer) in waiting]
            keys = [key for layer in put_off for key in layer.inputs if key is not None and key not in late]
            reason = f"{first.source} needs a run to be translated: {waiting[id(first)].cause}"
            refused = dict.fromkeys(wait.refused for wait in waiting.values() if wait.refused)
            self._defer(put_off, list(dict.fromkeys(keys)), results, reason, list(refused))
        return [self.value(key) for key in wanted]

    def _attempt(self, layer: Layer[Key], late: set[Key | None], must_pass: bool) -> _Wait | None:
        """Give the layer's outputs their values, or say why they must wait. `late` are the tensors that wait."""
        refusal, ready, cause = self.refusal(layer), late.isdisjoint(layer.inputs), "an input has no type yet"
        inputs = [None if key is None or key in late else self.value(key) for key in layer.inputs]
        if ready and not refusal:
            reads_inputs = self.sizes.reads_inputs
            self.sizes.reads_inputs |= must_pass
            try:
                self.converted(layer, layer.source)
                return None
            except UndecidableError as error:
                refusal, cause = str(error) if must_pass else None, str(error)
            except UnsupportedError as error:
                refusal = str(error)
            except ModelError as error:
                raise ModelError(f"{layer.source}: {error}") from error
            finally:
                self.sizes.reads_inputs = reads_inputs
        if not (refusal := refusal or self.inner_refusal(layer)):
            return _Wait(cause)
        types = [None if key is None else self.declared_type(key) for key in layer.outputs]
        opaque = Opaque(refusal, tuple(map(_or_unknown, types or [None])))
        outputs = Attribution(layer.source).of(apply_many(opaque, *filter(self.is_tensor, filter(None, inputs))))
        if not (ready and types and all(types)):
            return _Wait(refusal, outputs[0])
        self.values.update((key, value) for key, value in zip(layer.outputs, outputs, strict=True) if key is not None)
        return None

    def _defer(
        self, layers: list[Layer[Key]], inputs: list[Key], outputs: list[Key], reason: str, refused: list[Value]
    ) -> None:
        types = tuple(map(self.expected_type, outputs))
        types = tuple(type.with_shape(symbol() for _ in type.shape) for type in types)
        deferred = Deferred(reason, types, self.format, *self.bookmark(layers, inputs, outputs))
        operands = [*self._anchored(list(map(self.value, inputs))), *refused]
        values = Attribution(*(layer.source for layer in layers)).of(apply_many(deferred, *operands))
        self.values.update(zip(outputs, values, strict=True))


@dataclass(frozen=True)
class _Wait:
    """Why a layer is put off."""

    cause: str
    refused: Value | None = None
    """An output of its opaque node, if it cannot run at all. Reading that keeps it in the report."""


def _or_unknown(type: TensorType | None) -> TensorType:
    return type or FLOAT32.of_shape([symbol()])
