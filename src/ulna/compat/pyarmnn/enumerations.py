"""Arm NN's enumerations, which PyArmNN flattens to plain integers such as `DataLayout_NHWC`."""

from __future__ import annotations


def _counting(members: str, start: int = 0) -> dict[int, str]:
    return dict(enumerate(members.split(), start))


ENUMERATIONS = {
    "ActivationFunction": _counting(
        "Sigmoid TanH Linear ReLu BoundedReLu SoftReLu LeakyReLu Abs Sqrt Square Elu HardSwish Gelu"
    ),
    "ArgMinMaxFunction": _counting("Min Max"),
    "ComparisonOperation": _counting("Equal Greater GreaterOrEqual Less LessOrEqual NotEqual"),
    "DataLayout": _counting("NCHW NHWC NDHWC NCDHW", 1),
    "DataType": _counting("Float16 Float32 QAsymmU8 Signed32 Boolean QSymmS16")
    | _counting("QSymmS8 QAsymmS8 BFloat16 Signed64", 7),
    "LogicalBinaryOperation": _counting("LogicalAnd LogicalOr"),
    "MemorySource": _counting("Undefined Malloc DmaBuf") | {4: "DmaBufProtected"},
    "NormalizationAlgorithmChannel": _counting("Across Within"),
    "NormalizationAlgorithmMethod": _counting("LocalBrightness LocalContrast"),
    "OutputShapeRounding": _counting("Floor Ceiling"),
    "PaddingMethod": _counting("IgnoreValue Exclude"),
    "PaddingMode": _counting("Constant Reflect Symmetric"),
    "PoolingAlgorithm": _counting("Max Average L2"),
    "ProfilingDetailsMethod": _counting("Undefined DetailsWithEvents DetailsOnly"),
    "ReduceOperation": _counting("Sum Max Mean Min Prod"),
    "ResizeMethod": _counting("Bilinear NearestNeighbor"),
    "ShapeInferenceMethod": _counting("ValidateOnly InferAndValidate"),
    "UnaryOperation": _counting("Abs Exp Sqrt Rsqrt Neg LogicalNot Log Sin Ceil"),
}
CONSTANTS = {f"{kind}_{name}": number for kind, members in ENUMERATIONS.items() for number, name in members.items()}
