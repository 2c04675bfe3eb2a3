"""What an ONNX file says of itself. It is cached, because importing `onnx` takes longer than a warm start."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulna.compat.engine import remembered
from ulna.errors import ModelError
from ulna.formats import identify
from ulna.formats.external import ExternalFiles

if TYPE_CHECKING:
    from onnx import ValueInfoProto

_UNVERSIONED = 2**63 - 1


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Description:
    def __init__(self, data: memoryview) -> None:
        inputs, outputs, overridable, metadata = remembered(data, "ONNX description", lambda: _describe(data))
        self.inputs, self.outputs, self.overridable = (
            [NodeArg(name, type, list(shape or ())) for name, type, shape in listed]
            for listed in (inputs, outputs, overridable)
        )
        self.unranked = [name for name, _, shape in inputs if shape is None]
        self.metadata = ModelMetadata(*metadata)


def type_name(dtype_name: str) -> str:
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype_name, dtype_name) })"


def self_contained(data: memoryview, path: Path | None) -> bytes:
    """The model with its external data inside it."""
    from ulna.formats.onnx.file import message
    from ulna.formats.onnx.storage import Storage

    return Storage(data, ExternalFiles(path)).embedded(message(data))


def _describe(data: memoryview) -> tuple[Any, ...]:
    from ulna.formats.onnx.file import message, stored_tensors

    if (format := identify(data)) != "onnx":
        raise ModelError(f"this is not an ONNX model; its format is {format}")
    model = message(data)
    graph, stored = model.graph, stored_tensors(model.graph)
    texts = (model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string)
    version = model.model_version if model.HasField("model_version") else _UNVERSIONED
    return (
        [_argument(info) for info in graph.input if info.name not in stored],
        [_argument(info) for info in graph.output],
        [_argument(info) for info in graph.input if info.name in stored and model.ir_version > 3],
        (*texts, version, {entry.key: entry.value for entry in model.metadata_props}),
    )


def _argument(info: ValueInfoProto) -> tuple[str, str, list[int | str | None] | None]:
    from onnx import TensorProto

    tensor = info.type.tensor_type
    names = {code: name.lower() for name, code in TensorProto.DataType.items()}
    shape = [
        extent.dim_value if extent.HasField("dim_value") and extent.dim_value >= 0 else extent.dim_param or None
        for extent in tensor.shape.dim
    ]
    return info.name, f"tensor({names.get(tensor.elem_type)})", shape if tensor.HasField("shape") else None
