"""Reading an .armnn file into a `Network`, with the conventions of old files brought up to date."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.armnn import schema
from ulna.formats.armnn.flatbuffer import DAMAGED, Table
from ulna.formats.armnn.network import ArmnnLayer, Network, TensorInfo, element
from ulna.graph import Element, Quantization, Source, require
from ulna.graph.dimensions import LARGEST_SIZE
from ulna.records import Array

_UNSPECIFIED, _SPECIFIED, _SCALAR = range(3)
_LARGEST_RANK = 8

_RETIRED: dict[str, tuple[str, dict[str, Any]]] = {
    "Abs": ("ElementwiseUnary", {"Operation": "Abs"}),
    "Rsqrt": ("ElementwiseUnary", {"Operation": "Rsqrt"}),
    "Equal": ("Comparison", {"Operation": "Equal"}),
    "Greater": ("Comparison", {"Operation": "Greater"}),
    "Merger": ("Concat", {}),
    "ResizeBilinear": ("Resize", {"Method": "Bilinear"}),
}
"""Tables that only old files have, and the layers that took their place."""


def read_network(data: memoryview) -> Network:
    root = Table.root(data)
    versions = root.optional(3)
    binding_scheme, weights_scheme, inputs_scheme = (versions.scalar(slot, "I") if versions else 0 for slot in range(3))
    if max(binding_scheme, weights_scheme, inputs_scheme) > 1:
        raise UnsupportedError("the .armnn file is damaged, or follows a convention that is newer than Ulna")
    layers: dict[int, ArmnnLayer] = {}
    for entry in root.tables(0):
        number, layer = _layer(entry, old_depthwise=weights_scheme == 0)
        require(number not in layers, f"{DAMAGED}: two layers have the number {number}")
        layers[number] = layer

    def bound(slot: int, type: str) -> list[int]:
        """Old files list layers by number, and new ones by binding id."""
        own = [(number, layer) for number, layer in layers.items() if layer.type == type]
        numbers = {layer.descriptor["BindingId"] if binding_scheme else number: number for number, layer in own}
        listed = root.array(slot, "i").tolist()
        require(sorted(listed) == sorted(numbers) and len(own) == len(listed), f"{DAMAGED}: an {type} layer is lost")
        return [numbers[key] for key in listed]

    return Network(layers, bound(1, "Input"), bound(2, "Output"))


def _layer(entry: Table, old_depthwise: bool) -> tuple[int, ArmnnLayer]:
    tag, table = entry.scalar(0, "B"), entry.table(1)
    type = schema.LAYER_TYPES.get(tag, f"layer type {tag}")
    base, descriptor = table.table(0), {}
    if type in ("Input", "Output"):
        base, descriptor = base.table(0), {"BindingId": base.scalar(1, "i")}
    number, name = base.scalar(0, "I"), base.text(1)
    try:
        if fields := schema.DESCRIPTORS.get(type):
            # Files from before Gather had an axis have no descriptor for it.
            stored = table.optional(1) if type == "Gather" else table.table(1)
            descriptor = {key: read(stored, slot) if stored else 0 for slot, (key, read) in enumerate(fields.items())}
        members = _members(table, type, old_depthwise)
        slots = _in_order(base.tables(3))
        inputs = tuple(slot.structure(1, "II") for slot in slots)
        overrides = tuple(_info(slot.table(3)) if slot.scalar(2, "?") else None for slot in slots)
        outputs = tuple(_info(slot.table(1)) for slot in _in_order(base.tables(4)))
    except ModelError as error:
        raise ModelError(f"{Source(name, type, number)}: {error}") from error
    type, settled = _RETIRED.get(type, (type, {}))
    return number, ArmnnLayer(type, name, descriptor | settled, members, inputs, overrides, outputs)


def _in_order(slots: list[Table]) -> list[Table]:
    slots = sorted(slots, key=lambda slot: slot.scalar(0, "I"))
    require([slot.scalar(0, "I") for slot in slots] == list(range(len(slots))), "its slots are misnumbered")
    return slots


def _members(table: Table, type: str, old_depthwise: bool) -> dict[str, tuple[Element, Array]]:
    if not (layout := schema.MEMBERS.get(type)):
        return {}
    holder, first = (table.table(layout.slot), 0) if layout.nested else (table, layout.slot)
    stored = {name: holder.optional(slot) for slot, name in enumerate(layout.names, first)}
    members = {name: _constant(tensor) for name, tensor in stored.items() if tensor}
    if old_depthwise and type == "DepthwiseConvolution2d" and "Weights" in members:
        members["Weights"] = modern_depthwise_weights(*members["Weights"])
    return members


def modern_depthwise_weights(element: Element, weights: Array) -> tuple[Element, Array]:
    """From [M, I, H, W], as Arm NN had them up to 21.05. Their scales were by output channel even then."""
    require(weights.ndim == 4, f"depthwise weights have 4 axes, not {weights.ndim}")
    multiplier, channels, height, width = weights.shape
    if (old := element.quantization) and old.axis is not None:
        element = Element(element.dtype, Quantization(old.scales, old.zero_points, 3))
    return element, weights.transpose(2, 3, 1, 0).reshape(1, height, width, channels * multiplier)


def _info(table: Table) -> TensorInfo:
    number, dimensionality = table.scalar(1, "B"), table.scalar(6, "I", _SPECIFIED)
    require(number < len(schema.DATA_TYPES), f"there is no data type {number}")
    extents, specified = table.array(0, "I").tolist(), table.array(7, "B").tolist()
    require(
        dimensionality <= _SCALAR and len(extents) <= _LARGEST_RANK and len(specified) in (0, len(extents)),
        "a tensor's shape is damaged",
    )
    require(math.prod(filter(None, extents)) <= LARGEST_SIZE, f"a tensor of shape {extents} is too large")
    shape = tuple(extent if not specified or specified[axis] else None for axis, extent in enumerate(extents))
    scales = table.array(4, "f").tolist()
    axis = 0 if len(extents) == 1 else table.scalar(5, "I")
    offset = 0 if scales else table.scalar(3, "i")
    stored = element(schema.DATA_TYPES[number], scales or [table.scalar(2, "f", 1.0)], offset, axis)
    return TensorInfo(stored, {_UNSPECIFIED: None, _SPECIFIED: shape, _SCALAR: ()}[dimensionality])


def _constant(table: Table) -> tuple[Element, Array]:
    element, shape = _info(table.table(0))
    require(shape is not None and None not in shape, "a constant has no shape")
    extents = [extent or 0 for extent in shape or ()]
    code = schema.DATA_CODES.get(table.scalar(1, "B"))
    require(code, "a constant has no data")
    data = table.table(2).array(0, code or "").view(np.uint8)
    size = math.prod(extents) * element.dtype.itemsize
    require(len(data) == size, f"a constant of {element.dtype}{extents} has {len(data)} bytes, not {size}")
    array = data != 0 if element.dtype == bool else np.require(data.view(element.dtype), requirements="A")
    return element, array.reshape(extents)
