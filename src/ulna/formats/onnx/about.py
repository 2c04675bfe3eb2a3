"""What an ONNX file says besides its graph: where its data is kept, and how its inputs are given."""

from __future__ import annotations

from ulna.formats.onnx.file import declared_element, message
from ulna.formats.onnx.storage import external_locations
from ulna.graph import TensorType
from ulna.graph.metadata import ULTRALYTICS_PIXELS, Metadata


def read_metadata(data: memoryview) -> Metadata:
    properties = {str(entry.key): str(entry.value) for entry in message(data).metadata_props}
    if properties.get("author") != "Ultralytics":
        return Metadata()
    return Metadata((ULTRALYTICS_PIXELS,), ultralytics=properties)


def data_files(data: memoryview) -> list[str]:
    """All that any tensor names, whether or not the graph uses it."""
    return external_locations(message(data))


def optional_inputs(data: memoryview) -> dict[str, TensorType]:
    """The inputs that have an initializer as their default, with its type."""
    graph = message(data).graph
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    return {
        info.name: declared_element(info).of_shape(shapes[info.name]) for info in graph.input if info.name in shapes
    }
