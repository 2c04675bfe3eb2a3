"""Building a network by hand: layers, their slots, and the `Add...Layer` methods, which come from a table."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from ulna.compat.pyarmnn.bound_model import BoundModel
from ulna.compat.pyarmnn.descriptors import CLASSES
from ulna.compat.pyarmnn.tensors import ConstTensor, TensorInfo, shaped

__all__ = ["IConnectableLayer", "IInputSlot", "INetwork", "IOutputSlot"]

_Item = TypeVar("_Item")
_guids = itertools.count(1)


class IInputSlot:
    def __init__(self, layer: IConnectableLayer) -> None:
        self.layer = layer
        self.source: IOutputSlot | None = None

    def GetConnection(self) -> IOutputSlot | None:
        return self.source


class IOutputSlot:
    def __init__(self, layer: IConnectableLayer, position: int) -> None:
        self.layer, self.position = layer, position
        self.info: TensorInfo | None = None
        self._readers: list[IInputSlot] = []

    def Connect(self, destination: IInputSlot) -> int:
        if not isinstance(destination, IInputSlot):
            raise TypeError(f"an output slot connects to an input slot, not to {type(destination).__name__}")
        if destination.source is not None:
            raise RuntimeError(f"that input slot of {destination.layer} is connected already")
        if destination.layer.network is not self.layer.network:
            raise RuntimeError(f"{self.layer} and {destination.layer} belong to different networks")
        destination.source = self
        self._readers.append(destination)
        return len(self._readers) - 1

    def Disconnect(self, slot: IInputSlot) -> None:
        if slot.source is self:
            slot.source = None
            self._readers.remove(slot)

    def SetTensorInfo(self, tensorInfo: TensorInfo) -> None:
        if not isinstance(tensorInfo, TensorInfo):
            raise TypeError(f"expected a TensorInfo, not {type(tensorInfo).__name__}")
        self.info = TensorInfo(tensorInfo)

    def GetTensorInfo(self) -> TensorInfo:
        return self.info or TensorInfo()

    def IsTensorInfoSet(self) -> bool:
        return self.info is not None

    def GetConnection(self, index: int) -> IInputSlot:
        return _item(self._readers, index, f"{self.layer} has no connection")

    def GetNumConnections(self) -> int:
        return len(self._readers)

    def CalculateIndexOnOwner(self) -> int:
        return self.position

    def GetOwningLayerGuid(self) -> int:
        return self.layer.GetGuid()

    def __iter__(self) -> Iterator[IInputSlot]:
        return iter(self._readers)

    def __getitem__(self, index: int) -> IInputSlot:
        if not 0 <= index < len(self):
            raise ValueError(f"{self.layer} has no connection {index}")
        return self._readers[index]

    __len__ = GetNumConnections


class IConnectableLayer:
    def __init__(
        self, network: INetwork, type: str, name: str, fields: dict[str, Any], members: dict[str, ConstTensor]
    ) -> None:
        self.network, self.type, self.name, self.fields, self.members = network, type, name, fields, members
        self._guid = next(_guids)
        input_count, output_count = _slot_counts(type, fields, members)
        self.inputs = [IInputSlot(self) for _ in range(input_count)]
        self.outputs = [IOutputSlot(self, position) for position in range(output_count)]

    def GetInputSlot(self, index: int) -> IInputSlot:
        return _item(self.inputs, index, f"{self} has no input slot")

    def GetOutputSlot(self, index: int) -> IOutputSlot:
        return _item(self.outputs, index, f"{self} has no output slot")

    def GetNumInputSlots(self) -> int:
        return len(self.inputs)

    def GetNumOutputSlots(self) -> int:
        return len(self.outputs)

    def GetName(self) -> str:
        return self.name

    def GetGuid(self) -> int:
        return self._guid

    def __repr__(self) -> str:
        return f"the {self.type} layer {self.name!r}"


def _item(items: list[_Item], index: int, problem: str) -> _Item:
    if not 0 <= index < len(items):
        raise RuntimeError(f"{problem} {index}")
    return items[index]


class INetwork:
    def __init__(self, parsed: BoundModel | None = None) -> None:
        self.parsed = parsed
        self.layers: list[IConnectableLayer] = []


class _Kind(NamedTuple):
    parameters: tuple[str, ...]
    """Those of its `Add` method before `name`."""
    inputs: int = 1
    outputs: int = 1


def _each(types: str, kind: _Kind) -> dict[str, _Kind]:
    return dict.fromkeys(types.split(), kind)


_DESCRIBED = ("descriptor",)
_KINDS = {
    "Input": _Kind(("id",), inputs=0),
    "Output": _Kind(("id",), outputs=0),
    "Constant": _Kind(("input",), inputs=0),
    "Switch": _Kind((), 2, 2),
    "BatchNormalization": _Kind((*_DESCRIBED, "mean", "variance", "beta", "gamma")),
    "DetectionPostProcess": _Kind((*_DESCRIBED, "anchors"), 2, 4),
    "Lstm": _Kind((*_DESCRIBED, "params"), 3, 4),
    "QuantizedLstm": _Kind(("params",), 3, 2),
    **_each("Cast Dequantize Floor Quantize Rank Shape", _Kind(())),
    **_each("Addition Division GatherNd Maximum Merge Minimum Multiplication Prelu Subtraction", _Kind((), 2)),
    **_each("Comparison Gather LogicalBinary", _Kind(_DESCRIBED, 2)),
    **_each(
        "Convolution2d Convolution3d DepthwiseConvolution2d FullyConnected TransposeConvolution2d",
        _Kind((*_DESCRIBED, "weights", "biases")),
    ),
    **_each(
        """Activation ArgMinMax BatchToSpaceNd ChannelShuffle Concat DepthToSpace ElementwiseUnary Fill
        InstanceNormalization L2Normalization LogSoftmax Mean Normalization Pad Permute Pooling2d Pooling3d Reduce
        Reshape Resize Slice Softmax SpaceToBatchNd SpaceToDepth Splitter Stack StandIn StridedSlice Transpose""",
        _Kind(_DESCRIBED),
    ),
}
_OPTIONAL = ("weights", "biases")
_MEMBER_NAMES = {"input": "Value", "biases": "Bias"}


def _slot_counts(type: str, fields: dict[str, Any], members: dict[str, ConstTensor]) -> tuple[int, int]:
    kind, views = _KINDS[type], len(fields.get("ViewOrigins", ()))
    if "weights" in kind.parameters and "Weights" not in members:
        return 2 + fields["BiasEnabled"], 1
    inputs = views if type == "Concat" else fields.get("NumInputs", kind.inputs)
    return inputs, views if type == "Splitter" else fields.get("NumOutputs", kind.outputs)


def _bound(type: str, positional: list[Any], keywords: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The arguments by parameter, and the name. Each method of PyArmNN has its own keyword for the descriptor."""
    parameters = _KINDS[type].parameters
    has_name = positional and (isinstance(positional[-1], str) or len(positional) > len(parameters))
    name = positional.pop() if has_name else keywords.pop("name", None)
    given = {"descriptor" if "desc" in key.lower() else key: value for key, value in keywords.items()}
    arguments = dict(zip(parameters, positional, strict=False)) | given
    if len(arguments) != len(positional) + len(keywords) or not (
        set(parameters) - set(_OPTIONAL) <= arguments.keys() <= set(parameters) and isinstance(name, str | None)
    ):
        raise TypeError(f"Add{type}Layer takes ({', '.join([*parameters, 'name'])})")
    return arguments, name or ""


def _checked(value: Any, kind: Any, parameter: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"the {parameter} must be a {kind.__name__}, not {value.__class__.__name__}")
    return value


def _adder(type: str) -> Callable[..., IConnectableLayer]:
    def add(self: INetwork, *positional: Any, **keywords: Any) -> IConnectableLayer:
        """The layer keeps a copy of its descriptor and its constants."""
        if self.parsed:
            raise RuntimeError("layers cannot be added to a network that was read from a file")
        arguments, name = _bound(type, list(positional), keywords)
        fields, tensors = {}, {}
        for parameter, value in arguments.items():
            if parameter == "id":
                fields = {"BindingId": operator.index(value)}
            elif parameter == "descriptor":
                fields = _checked(value, CLASSES[f"{type}Descriptor"], parameter).fields()
            elif parameter == "params":
                tensors = _checked(value, CLASSES[f"{type}InputParams"], parameter).fields()
            elif value is not None or parameter not in _OPTIONAL:
                tensors[_MEMBER_NAMES.get(parameter, parameter.capitalize())] = _checked(value, ConstTensor, parameter)
        if fields.get("BiasEnabled") and "Weights" in tensors and "Bias" not in tensors:
            raise RuntimeError(f"Add{type}Layer: m_BiasEnabled is set, but there are no biases")
        members = {key: ConstTensor(each.GetInfo(), shaped(each).copy()) for key, each in tensors.items() if each}
        self.layers.append(IConnectableLayer(self, type, name, fields, members))
        return self.layers[-1]

    return add


for _type in _KINDS:
    setattr(INetwork, f"Add{_type}Layer", _adder(_type))
