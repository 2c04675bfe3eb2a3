"""What an ONNX file says besides its graph: where its data is kept, and how its inputs are given."""

from __future__ import annotations

from collections.abc import Iterator

from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from ulna.errors import ModelError
from ulna.formats.metadata import ULTRALYTICS_PIXELS, Metadata
from ulna.formats.onnx.file import declared_element
from ulna.graph import TensorType


def read_metadata(data: memoryview) -> Metadata:
    properties = {str(entry.key): str(entry.value) for entry in _parsed(data).metadata_props}
    if properties.get("author") != "Ultralytics":
        return Metadata()
    return Metadata((ULTRALYTICS_PIXELS,), ultralytics=properties)


def data_files(data: memoryview) -> list[str]:
    """All that any tensor names, whether or not the graph uses it."""
    entries = (entry for tensor in _tensors(_parsed(data)) for entry in tensor.external_data)
    return sorted({str(entry.value) for entry in entries if entry.key == "location"})


def optional_inputs(data: memoryview) -> dict[str, TensorType]:
    """The inputs that have an initializer as their default, with its type."""
    graph = _parsed(data).graph
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    return {
        info.name: declared_element(info).of_shape(shapes[info.name]) for info in graph.input if info.name in shapes
    }


def _parsed(data: memoryview) -> ModelProto:
    try:
        return ModelProto.FromString(bytes(data))
    except DecodeError as error:
        raise ModelError(f"the ONNX file is damaged or cut short: {error}") from error


def _tensors(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for member in [value] if isinstance(value, Message) else value:
                yield from _tensors(member)
