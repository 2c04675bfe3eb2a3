"""From a `Network` to a graph. Shapes are inferred, and those that the network declares must agree."""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ulna.errors import InputError, ModelError
from ulna.formats import Shapes
from ulna.formats.armnn.layers import MAPPINGS, Call, relabelled, requantized
from ulna.formats.armnn.network import ArmnnLayer, Network, Slot, TensorInfo
from ulna.formats.listing import Listing
from ulna.formats.translation import Layer, Translator
from ulna.graph import Graph, Source, TensorType, Value, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.rewrite import apply
from ulna.ops.control import Deferred
from ulna.ops.movement import Reshape


def translate(network: Network, shapes: Shapes, listing: Listing | None = None) -> Graph:
    """Inputs and outputs are named after their layers, and by binding id where those names do not tell them apart."""
    require(network.outputs, "the network has no Output layer")
    inputs: dict[Slot, Value] = {}
    resized = False
    for number, name in zip(network.inputs, _names(network, network.inputs), strict=True):
        layer = network.layers[number]
        require(len(layer.outputs) == 1, f"the input {name!r} must have one tensor")
        info = layer.outputs[0]
        if name in shapes:
            if info.shape is not None and len(info.shape) != len(shapes[name]):
                raise InputError(f"the input {name!r} of shape {list(info.shape)} cannot be {list(shapes[name])}")
            resized |= tuple(shapes[name]) != info.shape
            info = TensorInfo(info.element, tuple(map(int, shapes[name])))
        require(info.shape is not None, f"the input {name!r} has no shape: give it one with `shapes`")
        inputs[number, 0] = Value(info.as_type(name), name, number)

    ends = [network.layers[number] for number in network.outputs]
    require(all(len(layer.inputs) == 1 for layer in ends), "an Output layer must have one input")
    wanted = [layer.inputs[0] for layer in ends]
    layers = {number: network.layers[number] for number in _needed_in_order(network, wanted)}
    translator = NetworkTranslator(layers, inputs, wanted, resized)
    outputs = translator.translate(
        [step for step in translator.steps if step.source.operator != "Input"], wanted, listing
    )
    return Graph(list(inputs.values()), outputs, _names(network, network.outputs))


def resume(deferred: Deferred, inputs: Sequence[Value]) -> list[Value]:
    stored, input_slots, output_slots, resized = deferred.bookmark
    layers = {number: ArmnnLayer.restored(fields) for number, fields in stored}
    translator = NetworkTranslator(layers, dict(zip(input_slots, inputs, strict=False)), output_slots, resized)
    return translator.translate(translator.steps, output_slots, resumed=True)


def _names(network: Network, numbers: Sequence[int]) -> list[str]:
    layers = [network.layers[number] for number in numbers]
    counts = Counter(layer.name for layer in layers)
    return [
        layer.name
        if layer.name and counts[layer.name] == 1
        else f"{layer.name or layer.type.lower()}_{layer.descriptor['BindingId']}"
        for layer in layers
    ]


def _needed_in_order(network: Network, wanted: Sequence[Slot]) -> list[int]:
    """The layers that the wanted outputs depend on, each after those that it reads."""
    reads: dict[int, list[int]] = {}
    pending = list(wanted)
    while pending:
        number, position = pending.pop()
        require(
            number in network.layers and position < len(network.layers[number].outputs),
            f"a layer reads output {position} of layer {number}, which does not exist",
        )
        if number not in reads:
            reads[number] = [source for source, _ in network.layers[number].inputs]
            pending += network.layers[number].inputs
    try:
        order = list(graphlib.TopologicalSorter(dict(sorted(reads.items()))).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"the layers {error.args[1]} form a cycle") from error
    # The network's own order usually works, and keeps fewer tensors alive than a sort by depth does.
    return sorted(reads) if all(source < number for number in reads for source in reads[number]) else order


class NetworkTranslator(Translator[Slot]):
    format = "armnn"

    def __init__(
        self, layers: Mapping[int, ArmnnLayer], values: Mapping[Slot, Value], wanted: Sequence[Slot], resized: bool
    ) -> None:
        """`resized` says that the inputs have other shapes than the network was declared for."""
        super().__init__(values)
        self.layers, self.resized = layers, resized
        self.connected = {*wanted, *(slot for layer in layers.values() for slot in layer.inputs)}
        self.steps: list[Layer[Slot]] = [
            Layer(
                Source(layer.name, layer.type, number),
                layer.inputs,
                [(number, position) for position in range(len(layer.outputs))],
                layer,
            )
            for number, layer in layers.items()
        ]

    def stored(self, key: Slot) -> Value:
        raise ModelError(f"nothing computes output {key[1]} of layer {key[0]}")

    def refusal(self, layer: Layer[Slot]) -> str | None:
        if layer.source.operator == "StandIn":
            return "it stands for an operator that Arm NN's parser lacked: load the original model instead"
        if layer.source.operator in ("Merge", "Switch"):
            return "Arm NN declares this layer, but never gave it a meaning on any backend"
        return None if layer.source.operator in MAPPINGS else "Ulna does not have this layer"

    def declared_type(self, key: Slot) -> TensorType:
        return self.layers[key[0]].outputs[key[1]].as_type()

    def tensor_name(self, layer: Layer[Slot], position: int) -> str | None:
        return super().tensor_name(layer, position) if layer.outputs[position] in self.connected else None

    def bookmark(
        self, layers: Sequence[Layer[Slot]], inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> tuple[bytes, Any]:
        stored = tuple((layer.source.index, layer.content) for layer in layers)
        return b"", (stored, tuple(inputs), tuple(outputs), self.resized)

    def convert(self, layer: Layer[Slot], inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        own: ArmnnLayer = layer.content
        seen = [self._as_seen(value, info) for value, info in zip(inputs, own.overrides, strict=True) if value]
        results = MAPPINGS[own.type](Call(own, seen, self.resized))
        values = [results] if isinstance(results, Value) else results
        require(len(values) == len(own.outputs), f"it has {len(values)} output(s), not {len(own.outputs)}")
        outputs = [
            self._shaped(requantized(value, info.element), info) if slot in self.connected else None
            for slot, value, info in zip(layer.outputs, values, own.outputs, strict=True)
        ]
        for position, value in enumerate(outputs):
            if value and value.index is None:
                value.name, value.index = f"{own.name}:{position}" if position else own.name, layer.source.index
        return outputs

    def _as_seen(self, value: Value, info: TensorInfo | None) -> Value:
        if not info:
            return value
        value = relabelled(value, info.element)
        if info.shape is None or None in info.shape or info.shape == value.shape:
            return value
        return apply(Reshape(info.as_type().shape), value)

    def _shaped(self, value: Value, info: TensorInfo) -> Value:
        """Arm NN is loose about axes of extent 1: what NumPy calls a scalar, it mostly declares as [1]."""
        if info.shape is None or info.shape == value.shape:
            return value
        if self.resized or None in info.shape or not value.type.is_static:
            return apply(Reshape((1,)), value) if not value.rank and info.shape == (1,) else value
        declared = info.as_type().shape
        require(
            assume_equal(*(tuple(extent for extent in shape if extent != 1) for shape in (value.shape, declared))),
            f"it gives the shape {list(value.shape)}, but the network says {list(declared)}",
        )
        return apply(Reshape(declared), value)
