"""Binding the inputs and outputs of a network: one from a file, or layers that were added by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.compat.pyarmnn.bound_model import BoundModel
from ulna.compat.pyarmnn.network import IConnectableLayer, IOutputSlot
from ulna.compat.pyarmnn.tensors import shaped
from ulna.formats.armnn import network as plain
from ulna.formats.armnn import translate
from ulna.formats.armnn.file import modern_depthwise_weights
from ulna.graph import Element, require
from ulna.guard import guarded
from ulna.records import Array


@guarded("read")
def bind_network(network: plain.Network, **rest: Any) -> BoundModel:
    ids = []
    for side, numbers in (("Input", network.inputs), ("Output", network.outputs)):
        ids.append([network.layers[number].descriptor["BindingId"] for number in numbers])
        require(len(set(ids[-1])) == len(numbers), f"two {side} layers have the same binding id: {ids[-1]}")
    graph = translate(network, {})
    slots = [network.layers[number].inputs[0] for number in network.outputs]
    declared = [network.layers[number].outputs[position].shape for number, position in slots]
    return BoundModel.of(graph, ids[0], ids[1], declared, **rest)


def bind_layers(layers: Sequence[IConnectableLayer]) -> BoundModel:
    numbers = {layer: number for number, layer in enumerate(layers)}
    described = {}
    for layer, number in numbers.items():
        sources = [_source(layer, position) for position in range(len(layer.inputs))]
        inputs = tuple((numbers[source.layer], source.position) for source in sources)
        outputs = tuple(map(_declared, layer.outputs))
        described[number] = plain.ArmnnLayer(
            layer.type, layer.name, _fields(layer), _members(layer), inputs, (None,) * len(inputs), outputs
        )
    ends = ([numbers[layer] for layer in layers if layer.type == side] for side in ("Input", "Output"))
    return bind_network(plain.Network(described, *ends))


def _source(layer: IConnectableLayer, position: int) -> IOutputSlot:
    source = layer.inputs[position].source
    require(source is not None, f"input slot {position} of {layer} is not connected")
    assert source is not None
    return source


def _fields(layer: IConnectableLayer) -> dict[str, Any]:
    """A convolution's strides were 0 by default in 20.08, which could not run, and 1 later."""
    unset = [name for name in ("StrideX", "StrideY") if "Convolution" in layer.type and not layer.fields[name]]
    return layer.fields | dict.fromkeys(unset, 1)


def _members(layer: IConnectableLayer) -> dict[str, tuple[Element, Array]]:
    members = {name: (tensor.GetInfo().element, shaped(tensor)) for name, tensor in layer.members.items()}
    if layer.type == "DepthwiseConvolution2d" and "Weights" in members and _has_old_layout(layer):
        members["Weights"] = modern_depthwise_weights(*members["Weights"])
    return members


def _has_old_layout(layer: IConnectableLayer) -> bool:
    """Depthwise weights were [M, C, H, W], then [1, H, W, C * M] from the version that also marked constants."""
    weights, image = layer.members["Weights"].GetInfo(), _source(layer, 0).GetTensorInfo().GetShape()
    if len(shape := weights.GetShape()) == len(image) == 4:
        axis, result = 1 if layer.fields["DataLayout"] == "NCHW" else 3, layer.outputs[0].GetTensorInfo().GetShape()
        fits_old = shape[1] == image[axis] and (len(result) != 4 or result[axis] == shape[0] * shape[1])
        fits_new = (
            shape[0] == 1 and not shape[3] % max(image[axis], 1) and (len(result) != 4 or result[axis] == shape[3])
        )
        if fits_old != fits_new:
            return fits_old
    return not weights.IsConstant()


_RESULT_TYPES = {"Comparison": "bool", "Rank": "int32", "Shape": "int32"}
_RESULT_TYPES |= dict.fromkeys(("Dequantize", "DetectionPostProcess", "Fill"), "float32")
_NEEDING_INFO = ("Input", "Cast", "Quantize", "StandIn")
_MOVING = """BatchToSpaceNd ChannelShuffle DepthToSpace Gather GatherNd Pad Permute Reshape Slice SpaceToBatchNd
    SpaceToDepth Splitter StridedSlice Transpose""".split()  # noqa: SIM905


def _declared(slot: IOutputSlot) -> plain.TensorInfo:
    """Where the program has set no info, the shape is inferred, and so is a type that leaves no choice."""
    if slot.info:
        return plain.TensorInfo(slot.info.element, tuple(slot.info.GetShape()) or None)
    passed: list[IConnectableLayer] = []
    while not (element := slot.info.element if slot.info else _own_element(slot.layer)):
        require(slot.layer not in passed, f"{slot.layer} is part of a cycle")
        require(slot.layer.inputs and slot.layer.type not in _NEEDING_INFO, f"{slot.layer} needs SetTensorInfo")
        passed.append(slot.layer)
        slot = _source(slot.layer, 0)
    for layer in passed if element.quantization else ():
        require(layer.type in _MOVING, f"{layer} needs SetTensorInfo, to give its result a scale and an offset")
    return plain.TensorInfo(element, None)


def _own_element(layer: IConnectableLayer) -> Element | None:
    if layer.type == "Constant":
        return layer.members["Value"].GetInfo().element
    if layer.type == "ArgMinMax":
        return Element(np.dtype(np.int64 if layer.fields["Output_Type"] == "Signed64" else np.int32))
    return Element(np.dtype(_RESULT_TYPES[layer.type])) if layer.type in _RESULT_TYPES else None
