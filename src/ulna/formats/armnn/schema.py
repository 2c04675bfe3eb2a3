"""The layout of the layer tables in an .armnn file, under the names of Arm NN's C++ interface.

The file numbers several enumerations differently from that interface, so members are known by name alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ulna.formats.armnn.flatbuffer import Table
from ulna.graph import require

Reader: TypeAlias = Callable[[Table, int], Any]
Fields: TypeAlias = dict[str, Reader]
"""A descriptor's fields in slot order."""


def _scalar(code: str, default: Any = 0) -> Reader:
    return lambda table, slot: table.scalar(slot, code, default)


def _vector(code: str) -> Reader:
    return lambda table, slot: tuple(table.array(slot, code).tolist())


def _choice(members: str, default: int = 0) -> Reader:
    names = members.split()

    def read(table: Table, slot: int) -> str:
        number = table.scalar(slot, "B", default)
        require(number < len(names), f"option {number} is none of {', '.join(names)}")
        return names[number]

    return read


def _pairs(table: Table, slot: int) -> tuple[tuple[int, int], ...]:
    flat = _UINTS(table, slot)
    require(len(flat) % 2 == 0, "a list of pairs has an odd length")
    return tuple(zip(flat[::2], flat[1::2], strict=True))


def _rows(table: Table, slot: int) -> tuple[tuple[int, ...], ...]:
    return tuple(_UINTS(row, 0) for row in table.tables(slot))


def _each(names: str, reader: Reader) -> Fields:
    return dict.fromkeys(names.split(), reader)


_UINT, _INT, _FLOAT, _FALSE, _TRUE = (
    _scalar("I"),
    _scalar("i"),
    _scalar("f", 0.0),
    _scalar("?", False),
    _scalar("?", True),
)
_UINTS, _INTS = _vector("I"), _vector("i")
_NHWC, _NCHW, _NDHWC = ({"DataLayout": _choice("NHWC NCHW NDHWC NCDHW", default)} for default in range(3))
_PADS = _each("PadLeft PadRight PadTop PadBottom", _UINT)
_PADS_3D = _PADS | _each("PadFront PadBack", _UINT)
_STRIDES, _STRIDES_3D = _each("StrideX StrideY", _UINT), _each("StrideX StrideY StrideZ", _UINT)
_BIAS = {"BiasEnabled": _FALSE}
_CONVOLUTION = _PADS | _STRIDES | _each("DilationX DilationY", _scalar("I", 1)) | _BIAS | _NCHW
_POOL_TYPE = {"PoolType": _choice("Max Average L2")}
_POOL_EDGES = {"OutputShapeRounding": _choice("Floor Ceiling"), "PaddingMethod": _choice("IgnoreValue Exclude")}
_SAMPLING = _each("AlignCorners HalfPixelCenters", _FALSE)
_ORIGINS = _each("ConcatAxis NumViews NumDimensions", _UINT) | {"ViewOrigins": _rows}
_LSTM_FLAGS = {"CifgEnabled": _TRUE} | _each("PeepholeEnabled ProjectionEnabled LayerNormEnabled", _FALSE)
_LSTM = {"ActivationFunc": _UINT} | _each("ClippingThresCell ClippingThresProj", _FLOAT) | _LSTM_FLAGS

DESCRIPTORS: dict[str, Fields] = {
    "Activation": {
        "Function": _choice(
            "Sigmoid TanH Linear ReLu BoundedReLu SoftReLu LeakyReLu Abs Sqrt Square Elu HardSwish Gelu"
        )
    }
    | _each("A B", _FLOAT),
    "ArgMinMax": {"Function": _choice("Min Max"), "Axis": _INT},
    "BatchMatMul": _each("TransposeX TransposeY AdjointX AdjointY", _FALSE)
    | _each("DataLayoutX DataLayoutY", _NCHW["DataLayout"]),
    "BatchNormalization": {"Eps": _FLOAT} | _NHWC,
    "BatchToSpaceNd": {"BlockShape": _UINTS, "Crops": _pairs} | _NHWC,
    "ChannelShuffle": _each("Axis NumGroups", _UINT),
    "Comparison": {"Operation": _choice("Equal Greater GreaterOrEqual Less LessOrEqual NotEqual")},
    "Concat": _ORIGINS,
    "Convolution2d": _CONVOLUTION,
    "Convolution3d": _PADS_3D | _STRIDES_3D | _each("DilationX DilationY DilationZ", _scalar("I", 1)) | _BIAS | _NDHWC,
    "DepthToSpace": {"BlockSize": _UINT} | _NHWC,
    "DepthwiseConvolution2d": _CONVOLUTION,
    "DetectionPostProcess": _each("MaxDetections MaxClassesPerDetection DetectionsPerClass", _UINT)
    | _each("NmsScoreThreshold NmsIouThreshold", _FLOAT)
    | {"NumClasses": _UINT, "UseRegularNms": _FALSE}
    | _each("ScaleX ScaleY ScaleW ScaleH", _FLOAT),
    "ElementwiseBinary": {"Operation": _choice("Add Div Maximum Minimum Mul Sub SqDiff Power FloorDiv")},
    "ElementwiseUnary": {"Operation": _choice("Abs Rsqrt Sqrt Exp Neg LogicalNot Log Sin Ceil")},
    "Fill": {"Value": _FLOAT},
    "FullyConnected": _BIAS | {"TransposeWeightMatrix": _FALSE},
    "Gather": {"Axis": _INT},
    "InstanceNormalization": _each("Gamma Beta Eps", _FLOAT) | _NHWC,
    "L2Normalization": _NCHW | {"Eps": _scalar("f", 1e-12)},
    "LogSoftmax": {"Beta": _scalar("f", 1.0), "Axis": _scalar("i", -1)},
    "LogicalBinary": {"Operation": _choice("LogicalAnd LogicalOr")},
    "Lstm": _LSTM,
    "Mean": {"Axis": _UINTS, "KeepDims": _FALSE},
    "Merger": _ORIGINS,
    "Normalization": {
        "NormChannelType": _choice("Across Within"),
        "NormMethodType": _choice("LocalBrightness LocalContrast"),
        "NormSize": _UINT,
    }
    | _each("Alpha Beta K", _FLOAT)
    | _NCHW,
    "Pad": {"PadList": _pairs, "PadValue": _FLOAT, "PaddingMode": _choice("Constant Reflect Symmetric")},
    "Permute": {"DimMappings": _UINTS},
    "Pooling2d": _POOL_TYPE | _PADS | _each("PoolWidth PoolHeight", _UINT) | _STRIDES | _POOL_EDGES | _NHWC,
    "Pooling3d": _POOL_TYPE
    | _PADS_3D
    | _each("PoolWidth PoolHeight PoolDepth", _UINT)
    | _STRIDES_3D
    | _POOL_EDGES
    | _NHWC,
    "QLstm": _LSTM_FLAGS
    | _each("CellClip ProjectionClip", _FLOAT)
    | {f"{gate}IntermediateScale": _FLOAT for gate in ("Input", "Forget", "Cell", "Output")}
    | {"HiddenStateZeroPoint": _INT, "HiddenStateScale": _FLOAT},
    "Reduce": {"KeepDims": _FALSE, "vAxis": _UINTS, "ReduceOperation": _choice("Sum Max Mean Min Prod")},
    "Reshape": {"TargetShape": _UINTS},
    "Resize": _each("TargetHeight TargetWidth", _UINT)
    | {"Method": _choice("NearestNeighbor Bilinear")}
    | _NHWC
    | _SAMPLING,
    "ResizeBilinear": _each("TargetWidth TargetHeight", _UINT) | _NHWC | _SAMPLING,
    "ScatterNd": {
        "Function": _choice("Update Add Sub Max Min"),
        "InputEnabled": _TRUE,
        "Axis": _INT,
        "AxisEnabled": _FALSE,
    },
    "Slice": _each("Begin Size", _UINTS),
    "Softmax": {"Beta": _FLOAT, "Axis": _scalar("i", -1)},
    "SpaceToBatchNd": {"BlockShape": _UINTS, "PadList": _pairs} | _NHWC,
    "SpaceToDepth": {"BlockSize": _UINT} | _NHWC,
    "Splitter": {"ViewOrigins": lambda table, slot: _rows(table.table(slot), 3), "ViewSizes": _rows},
    "Stack": {"Axis": _UINT},
    "StridedSlice": _each("Begin End Stride", _INTS)
    | _each("BeginMask EndMask ShrinkAxisMask EllipsisMask NewAxisMask", _INT),
    "Tile": {"Multiples": _UINTS},
    "Transpose": {"DimMappings": _UINTS},
    "TransposeConvolution2d": _PADS | _STRIDES | _BIAS | _NCHW,
    "UnidirectionalSequenceLstm": _LSTM | {"TimeMajor": _FALSE},
}
"""Slot 1 of the layers that have one."""


class Members(NamedTuple):
    """The constant tensors of a layer: in its own slots from `slot` on, or in a table that is in that slot."""

    slot: int
    names: list[str]
    nested: bool = False


_GATES = ("Input", "Forget", "Cell", "Output")
_BIASES = ["InputGateBias", "ForgetGateBias", "CellBias", "OutputGateBias"]
_INPUT, _RECURRENT = ([f"{source}To{gate}Weights" for gate in _GATES] for source in ("Input", "Recurrent"))
_NORMS = [f"{gate}LayerNormWeights" for gate in _GATES]
_PEEPHOLES = ["CellToInputWeights", "CellToForgetWeights", "CellToOutputWeights"]
_PROJECTION = ["ProjectionWeights", "ProjectionBias"]
_COMMON = [*_INPUT[1:], *_RECURRENT[1:], *_BIASES[1:], _INPUT[0], _RECURRENT[0]]
_LSTM_MEMBERS = Members(2, [*_COMMON, _PEEPHOLES[0], _BIASES[0], *_PROJECTION, *_PEEPHOLES[1:], *_NORMS], True)

MEMBERS = {
    "BatchNormalization": Members(2, ["Mean", "Variance", "Beta", "Gamma"]),
    "Constant": Members(1, ["Value"]),
    "DetectionPostProcess": Members(2, ["Anchors"]),
    "Lstm": _LSTM_MEMBERS,
    "QLstm": Members(2, [*_COMMON, _BIASES[0], *_PROJECTION, *_PEEPHOLES, *_NORMS], True),
    "QuantizedLstm": Members(1, [*_INPUT, *_RECURRENT, *_BIASES], True),
    "UnidirectionalSequenceLstm": _LSTM_MEMBERS,
} | dict.fromkeys(
    ("Convolution2d", "DepthwiseConvolution2d", "FullyConnected", "TransposeConvolution2d"),
    Members(2, ["Weights", "Bias"]),
)

_UNION = """
    Activation Addition BatchToSpaceNd BatchNormalization Constant Convolution2d DepthwiseConvolution2d FullyConnected
    Input Multiplication Output Permute Pooling2d Reshape Softmax SpaceToBatchNd Division Minimum Equal Maximum
    Normalization Pad Rsqrt Floor Greater ResizeBilinear Subtraction StridedSlice Gather Mean Merger L2Normalization
    Splitter DetectionPostProcess Lstm QuantizedLstm Quantize Dequantize Merge Switch Concat SpaceToDepth Prelu
    TransposeConvolution2d Resize Stack Abs ArgMinMax Slice DepthToSpace InstanceNormalization LogSoftmax Comparison
    StandIn ElementwiseUnary Transpose QLstm Fill Rank LogicalBinary Reduce Cast Shape UnidirectionalSequenceLstm
    ChannelShuffle Convolution3d Pooling3d GatherNd BatchMatMul ElementwiseBinary ReverseV2 Tile ScatterNd
"""
LAYER_TYPES = dict(enumerate(_UNION.split(), start=1))
"""By the tag of the union. A layer also stores a number for its type, in another order, which is not needed."""

DATA_TYPES = ("float16", "float32", "uint8", "int32", "bool", "int16", "uint8", "int16", "int8", "int8", "int64")
"""By the file's number. The unsigned 8-bit and the 16-bit types each have an old number and a new one."""

DATA_CODES = {1: "i1", 2: "i2", 3: "i4", 4: "i8"}
"""A constant's data is a vector of integers as wide as its elements, by the tag of that union."""
