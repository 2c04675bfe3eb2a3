"""Reading an ONNX file's messages: the model, and the types and names that it declares."""

from __future__ import annotations

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.onnx.wire import without_weights
from ulna.graph import Dimension, Element, TensorType, require
from ulna.graph.dimensions import symbol
from ulna.graph.types import DType
from ulna.records import as_dtype

_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64"} | {
    name.upper(): name
    for name in ("float16", "bfloat16", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}
NIBBLE_TYPES = ("int4", "uint4")
"""Only a stored tensor can have these, and only on its way to being dequantized."""
_TYPE_NAMES = {code: name for name, code in TensorProto.DataType.items()}


def message(data: memoryview) -> ModelProto:
    """The model without its weights, which a `Storage` reads."""
    try:
        model = ModelProto.FromString(without_weights(data))
    except DecodeError as error:
        raise ModelError(f"the ONNX file is damaged or cut short: {error}") from error
    require(
        model.HasField("graph") and model.opset_import,
        "the ONNX file is damaged or cut short: it lacks a graph or an opset",
    )
    return model


def dtype_of(code: int) -> DType:
    require(code and code in _TYPE_NAMES, f"there is no element type {code}")
    if _TYPE_NAMES[code] not in _DTYPES:
        raise UnsupportedError(f"the type {_TYPE_NAMES[code].lower()} is not supported")
    return as_dtype(_DTYPES[_TYPE_NAMES[code]])


def declared_element(info: ValueInfoProto) -> Element:
    kind = info.type.WhichOneof("value")
    require(kind, f"{info.name!r} has no type")
    try:
        if kind != "tensor_type":
            raise UnsupportedError(f"{str(kind).removesuffix('_type').replace('_', ' ')} types are not supported")
        return Element(dtype_of(info.type.tensor_type.elem_type))
    except UnsupportedError as error:
        raise UnsupportedError(f"{info.name!r}: {error}") from error


def declared_type(info: ValueInfoProto) -> TensorType | None:
    """None if the file leaves the rank open. An axis with no name of its own is named after the tensor."""
    element = declared_element(info)
    if not info.type.tensor_type.HasField("shape"):
        return None
    shape: list[Dimension] = []
    for axis, extent in enumerate(info.type.tensor_type.shape.dim):
        if extent.HasField("dim_value") and extent.dim_value >= 0:
            shape.append(extent.dim_value)
        else:
            named = extent.dim_param not in ("", "?", "*", "-1", "None")
            shape.append(symbol(str(extent.dim_param) if named else f"{info.name}_axis{axis}"))
    return element.of_shape(shape)


def captured_names(node: NodeProto) -> list[str]:
    """What the node's subgraphs read from the graphs around them."""
    names: list[str] = []
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {"", *(info.name for info in graph.input), *stored_tensors(graph)}
        own.update(name for inner in graph.node for name in inner.output)
        names += [name for inner in graph.node for name in (*inner.input, *captured_names(inner)) if name not in own]
        names += [info.name for info in graph.output if info.name not in own]
    return list(dict.fromkeys(names))


def stored_tensors(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**sparse, **{tensor.name: tensor for tensor in graph.initializer}}
