"""Reading an ONNX file's messages: the model, its tensors and its declared types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from ulna import limits
from ulna.errors import ModelError, UnsupportedError
from ulna.formats.external import ExternalFiles
from ulna.graph import Dimension, Element, TensorType, require
from ulna.graph.dimensions import symbol
from ulna.graph.types import DType
from ulna.records import Array, as_dtype

_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64"} | {
    name.upper(): name
    for name in ("float16", "bfloat16", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}
NIBBLE_TYPES = ("int4", "uint4")
"""Only a stored tensor can have these, and only on its way to being dequantized."""
_TYPE_NAMES = {code: name for name, code in TensorProto.DataType.items()}


def parse(data: memoryview, external: ExternalFiles) -> ModelProto:
    """The model, with its external data read in."""
    try:
        model = ModelProto.FromString(bytes(data))
    except DecodeError as error:
        raise ModelError(f"the ONNX file is damaged or cut short: {error}") from error
    require(
        model.HasField("graph") and model.opset_import,
        "the ONNX file is damaged or cut short: it lacks a graph or an opset",
    )
    bodies = [node for function in model.functions for node in function.node]
    for tensor in (*_graph_tensors(model.graph), *_node_tensors(bodies)):
        if tensor.data_location == TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            location = entries.get("location", "")
            require(isinstance(location, str), "the name of an external file is not text")
            tensor.raw_data = _span(external.read(location), entries, tensor)
            tensor.data_location = TensorProto.DEFAULT
    return model


def _span(content: memoryview, entries: dict[str, str], tensor: TensorProto) -> bytes:
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", len(content) - offset))
    except ValueError as error:
        raise ModelError(f"the external data of {tensor.name!r} has a damaged offset or length") from error
    require(
        0 <= offset <= offset + length <= len(content),
        f"the file {entries.get('location')!r} is too short for the tensor {tensor.name!r}",
    )
    return bytes(content[offset : offset + length])


def _graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("sparse_tensor"):
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
            if attribute.HasField("g"):
                yield from _graph_tensors(attribute.g)


def dtype_of(code: int) -> DType:
    require(code and code in _TYPE_NAMES, f"there is no element type {code}")
    if _TYPE_NAMES[code] not in _DTYPES:
        raise UnsupportedError(f"the type {_TYPE_NAMES[code].lower()} is not supported")
    return as_dtype(_DTYPES[_TYPE_NAMES[code]])


def array_of(tensor: TensorProto | SparseTensorProto) -> Array:
    require(all(extent >= 0 for extent in tensor.dims), f"a tensor has the shape {list(tensor.dims)}")
    try:
        if isinstance(tensor, TensorProto):
            if tensor.data_type in (TensorProto.INT4, TensorProto.UINT4):
                return onnx.numpy_helper.to_array(tensor)
            dtype = dtype_of(tensor.data_type)
            array = onnx.numpy_helper.to_array(tensor)
            return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array.astype(dtype, copy=False)
        values, indices = array_of(tensor.values), array_of(tensor.indices)
        limits.check_tensor(tensor.dims, values.itemsize)
        dense = np.zeros(tensor.dims, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"a tensor of shape {list(tensor.dims)} is damaged: {error}") from error
    return dense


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
