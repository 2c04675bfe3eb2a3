"""Layers' descriptors. Most are only fields, so their classes are made from a table of the defaults."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from ulna.compat.pyarmnn.enumerations import CONSTANTS, ENUMERATIONS
from ulna.compat.pyarmnn.tensors import ConstTensor, TensorShape
from ulna.formats.armnn.schema import MEMBERS

__all__ = ["CreateDescriptorForConcatenation", "PermutationVector"]


class PermutationVector(TensorShape):
    def __init__(self, dimMappings: Iterable[int] = ()) -> None:
        super().__init__(dimMappings)
        if sorted(self) != list(range(len(self))):
            raise RuntimeError(f"{list(self)} is not a permutation")

    def GetSize(self) -> int:
        return len(self)

    def IsInverse(self, other: PermutationVector) -> bool:
        return len(self) == len(other) and all(other[target] == axis for axis, target in enumerate(self))

    def __repr__(self) -> str:
        return f"PermutationVector({tuple(self)})"


class Descriptor:
    """Positional arguments follow the order of `defaults`. A default that is a str is an enumeration's member."""

    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, *values: Any) -> None:
        if len(values) > len(self.defaults):
            raise TypeError(f"{type(self).__name__} takes at most {len(self.defaults)} arguments")
        initial = {name: CONSTANTS[d] if isinstance(d, str) else d for name, d in self.defaults.items()}
        for name, value in (initial | dict(zip(initial, values, strict=False))).items():
            setattr(self, f"m_{name}", value)

    def __setattr__(self, field: str, value: Any) -> None:
        if not field.startswith("m_") or field[2:] not in self.defaults:
            fields = ", ".join(f"m_{name}" for name in self.defaults)
            raise AttributeError(f"{type(self).__name__} has no field {field}; it has {fields}")
        super().__setattr__(field, _converted(field, value, self.defaults[field[2:]]))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def fields(self) -> dict[str, Any]:
        """As `ArmnnLayer.descriptor` has them."""
        fields = {}
        for name, default in self.defaults.items():
            value = _converted(name, getattr(self, f"m_{name}"), default)  # A list may have been changed in place.
            if isinstance(default, str):
                value = _members(default)[value]
            fields[name] = tuple(value) if isinstance(value, list | TensorShape) else value
        return fields


def _members(constant: str) -> dict[int, str]:
    return ENUMERATIONS[constant.partition("_")[0]]


def _converted(field: str, value: Any, default: Any) -> Any:
    match default:
        case None if not isinstance(value, ConstTensor | None):
            raise TypeError(f"{field} takes a ConstTensor, not {type(value).__name__}")
        case None:
            return value
        case str() if operator.index(value) not in _members(default):
            raise ValueError(f"{field} takes a {default.partition('_')[0]}, and there is none numbered {value}")
        case bool():
            return bool(value)
        case float():
            return np.float32(float(value)).item()
        case TensorShape():
            return type(default)(value)
        case list() if field.endswith(("PadList", "Crops")):
            return [(operator.index(before), operator.index(after)) for before, after in value]
        case list():
            return list(map(operator.index, value))
    return operator.index(value)


def _each(names: str, default: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), default)


_NCHW, _NHWC, _NDHWC, _NCDHW = ({"DataLayout": f"DataLayout_{name}"} for name in ("NCHW", "NHWC", "NDHWC", "NCDHW"))
_WINDOW = _each("PadLeft PadRight PadTop PadBottom StrideX StrideY", 0)
_DEPTH = _each("PadFront PadBack StrideZ", 0)
_CONVOLUTION = _WINDOW | _each("DilationX DilationY", 1) | {"BiasEnabled": False} | _NCHW
_POOLING = _WINDOW | _each("PoolWidth PoolHeight", 0) | {"PoolType": "PoolingAlgorithm_Max"}
_POOLING |= {"OutputShapeRounding": "OutputShapeRounding_Floor", "PaddingMethod": "PaddingMethod_Exclude"}

_DEFAULTS: dict[str, dict[str, Any]] = {
    "Activation": {"Function": "ActivationFunction_Sigmoid", "A": 0.0, "B": 0.0},
    "ArgMinMax": {"Function": "ArgMinMaxFunction_Min", "Axis": -1, "Output_Type": "DataType_Signed32"},
    "BatchNormalization": {"Eps": 1e-4} | _NCHW,
    "BatchToSpaceNd": {"BlockShape": [1, 1], "Crops": [(0, 0), (0, 0)]} | _NCHW,
    "ChannelShuffle": _each("NumGroups Axis", 0),
    "Comparison": {"Operation": "ComparisonOperation_Equal"},
    "Convolution2d": _CONVOLUTION,
    "Convolution3d": _CONVOLUTION | _DEPTH | _each("StrideX StrideY StrideZ DilationZ", 1) | _NDHWC,
    "DepthToSpace": {"BlockSize": 1} | _NHWC,
    "DepthwiseConvolution2d": _CONVOLUTION,
    "DetectionPostProcess": _each("MaxDetections NumClasses", 0)
    | _each("MaxClassesPerDetection DetectionsPerClass", 1)
    | _each("NmsScoreThreshold NmsIouThreshold ScaleX ScaleY ScaleW ScaleH", 0.0)
    | {"UseRegularNms": False},
    "ElementwiseUnary": {"Operation": "UnaryOperation_Abs"},
    "FakeQuantization": {"Min": -6.0, "Max": 6.0},
    "Fill": {"Value": 0.0},
    "FullyConnected": _each("BiasEnabled TransposeWeightMatrix", False) | {"ConstantWeights": True},
    "Gather": {"Axis": 0},
    "InstanceNormalization": {"Gamma": 1.0, "Beta": 0.0, "Eps": 1e-12} | _NCHW,
    "L2Normalization": {"Eps": 1e-12} | _NCHW,
    "LogicalBinary": {"Operation": "LogicalBinaryOperation_LogicalAnd"},
    "Lstm": {"ActivationFunc": 1, "CifgEnabled": True}
    | _each("ClippingThresCell ClippingThresProj", 0.0)
    | _each("PeepholeEnabled ProjectionEnabled LayerNormEnabled", False),
    "Mean": {"Axis": [], "KeepDims": False},
    "Normalization": {
        "NormChannelType": "NormalizationAlgorithmChannel_Across",
        "NormMethodType": "NormalizationAlgorithmMethod_LocalBrightness",
        "NormSize": 0,
    }
    | _each("Alpha Beta K", 0.0)
    | _NCHW,
    "Pad": {"PadList": [], "PadValue": 0.0, "PaddingMode": "PaddingMode_Constant"},
    "Permute": {"DimMappings": PermutationVector()},
    "Pooling2d": _POOLING | _NCHW,
    "Pooling3d": _POOLING | _DEPTH | {"PoolDepth": 0} | _NCDHW,
    "Reduce": {"KeepDims": False, "vAxis": [], "ReduceOperation": "ReduceOperation_Sum"},
    "Reshape": {"TargetShape": TensorShape()},
    "Resize": _each("TargetWidth TargetHeight", 0)
    | {"Method": "ResizeMethod_NearestNeighbor"}
    | _each("AlignCorners HalfPixelCenters", False)
    | _NCHW,
    "Slice": _each("Begin Size", []),
    "Softmax": {"Beta": 1.0, "Axis": -1},
    "SpaceToBatchNd": {"BlockShape": [1, 1], "PadList": [(0, 0), (0, 0)]} | _NCHW,
    "SpaceToDepth": {"BlockSize": 1} | _NHWC,
    "Stack": {"Axis": 0, "NumInputs": 0, "InputShape": TensorShape()},
    "StandIn": _each("NumInputs NumOutputs", 0),
    "Transpose": {"DimMappings": PermutationVector()},
    "TransposeConvolution2d": _WINDOW | _each("BiasEnabled OutputShapeEnabled", False) | {"OutputShape": []} | _NCHW,
}


class StridedSliceDescriptor(Descriptor):
    defaults = _each("Begin End Stride", []) | _NCHW
    defaults |= _each("BeginMask EndMask ShrinkAxisMask EllipsisMask NewAxisMask", 0)

    def GetStartForAxis(self, inputShape: TensorShape, axis: int) -> int:
        return self._range(inputShape, axis)[0]

    def GetStopForAxis(self, inputShape: TensorShape, axis: int, startForAxis: int) -> int:
        return startForAxis + 1 if self.fields()["ShrinkAxisMask"] >> axis & 1 else self._range(inputShape, axis)[1]

    def _range(self, shape: TensorShape, axis: int) -> tuple[int, int, int]:
        fields = self.fields()
        begin, end = (None if fields[f"{side}Mask"] >> axis & 1 else fields[side][axis] for side in ("Begin", "End"))
        return slice(begin, end, fields["Stride"][axis]).indices(shape[axis])


class _Views:
    def __init__(self, numViews: int = 0, numDimensions: int = 4) -> None:
        self._origins, self._rank = [[0] * numDimensions for _ in range(numViews)], numDimensions

    def GetNumViews(self) -> int:
        return len(self._origins)

    def GetNumDimensions(self) -> int:
        return self._rank if self._origins else 0

    def GetViewOrigin(self, idx: int) -> list[int]:
        return list(self._view(self._origins, idx))

    def SetViewOriginCoord(self, view: int, coord: int, value: int) -> None:
        self._view(self._origins, view, coord)[coord] = operator.index(value)

    def _view(self, table: list[list[int]], view: int, axis: int = 0) -> list[int]:
        if not (0 <= view < len(table) and 0 <= axis < self._rank):
            raise RuntimeError(f"there is no axis {axis} of view {view}: there are {len(table)} of rank {self._rank}")
        return table[view]

    def fields(self) -> dict[str, Any]:
        return {"ViewOrigins": tuple(map(tuple, self._origins))}


class ConcatDescriptor(_Views):
    _axis = 1

    def GetConcatAxis(self) -> int:
        return self._axis

    def SetConcatAxis(self, concatAxis: int) -> None:
        self._axis = concatAxis


class SplitterDescriptor(_Views):
    def __init__(self, numViews: int = 0, numDimensions: int = 4) -> None:
        super().__init__(numViews, numDimensions)
        self._sizes = copy.deepcopy(self._origins)

    def GetViewSizes(self, idx: int) -> list[int]:
        return list(self._view(self._sizes, idx))

    def SetViewSize(self, view: int, coord: int, value: int) -> None:
        self._view(self._sizes, view, coord)[coord] = operator.index(value)

    def GetOrigins(self) -> ConcatDescriptor:
        origins = ConcatDescriptor(0, self._rank)
        origins._origins = copy.deepcopy(self._origins)
        return origins

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"ViewSizes": tuple(map(tuple, self._sizes))}


def CreateDescriptorForConcatenation(shapes: Sequence[Sequence[int]], concatenationDimension: int) -> ConcatDescriptor:
    axis, listed = concatenationDimension, [list(shape) for shape in shapes]
    others = {(*shape[:axis], *shape[axis + 1 :]) for shape in listed}
    if len(others) != 1 or not all(0 <= axis < len(shape) for shape in listed):
        raise RuntimeError(f"the shapes {listed} cannot be joined along axis {axis}")
    descriptor = ConcatDescriptor(len(listed), len(listed[0]))
    descriptor.SetConcatAxis(axis)
    for view in range(len(listed)):
        descriptor.SetViewOriginCoord(view, axis, sum(shape[axis] for shape in listed[:view]))
    return descriptor


def _class(name: str, defaults: dict[str, Any]) -> type:
    return type(name, (Descriptor,), {"defaults": defaults})


_TABULATED = [_class(f"{layer}Descriptor", defaults) for layer, defaults in _DEFAULTS.items()]
_TABULATED += [
    _class(f"{layer}InputParams", dict.fromkeys(MEMBERS[layer].names)) for layer in ("Lstm", "QuantizedLstm")
]
CLASSES = {each.__name__: each for each in (*_TABULATED, StridedSliceDescriptor, ConcatDescriptor, SplitterDescriptor)}
"""Every descriptor and set of parameters, by its public name."""
CLASSES["LogSoftmaxDescriptor"] = CLASSES["SoftmaxDescriptor"]
