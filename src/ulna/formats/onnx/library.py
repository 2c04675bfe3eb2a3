"""What all the graphs and functions of one ONNX model share."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import onnx
from onnx import FunctionProto, ModelProto, NodeProto, OperatorSetIdProto
from onnx.defs import OpSchema

from ulna.formats.onnx import file, randomness
from ulna.formats.onnx.storage import Storage
from ulna.graph import Dimension


@dataclass(frozen=True)
class Library:
    """What gives a node its meaning: the version of each domain, the model's own functions, and its tensors."""

    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], FunctionProto]
    storage: Storage
    depth: int = 0
    """How many graphs and function calls lie around the node."""
    guesses: list[Dimension] | None = None
    """The extents that rows have taken to be 1, if they may guess."""

    @classmethod
    def of(cls, model: ModelProto, storage: Storage) -> Library:
        functions = {(function.domain, function.name, function.overload): function for function in model.functions}
        return cls(_versions(model.opset_import), functions, storage)

    def nested(self, imports: Iterable[OperatorSetIdProto] = ()) -> Library:
        return replace(self, opsets={**self.opsets, **_versions(imports)}, depth=self.depth + 1)

    def function(self, node: NodeProto) -> FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def captured_names(self, node: NodeProto) -> list[str]:
        return file.captured_names(node) + [randomness.STATE] * randomness.draws(node, self.function)

    def schema(self, node: NodeProto) -> OpSchema | None:
        return None if domain_of(node.domain) else schema_of(str(node.op_type), self.opsets.get("", 0))


@functools.lru_cache(1024)
def schema_of(name: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(name, min(max(opset, 0), onnx.defs.onnx_opset_version()))
    except onnx.defs.SchemaError:
        return None


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def operator_of(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else str(node.op_type)
