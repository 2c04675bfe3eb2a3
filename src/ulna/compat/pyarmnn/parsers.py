"""The parsers. Each remembers the bindings of the last model that it has read."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ulna import formats
from ulna.compat.engine import raising, read_file
from ulna.compat.pyarmnn.bindings import bind_network
from ulna.compat.pyarmnn.bound_model import Binding, BoundModel
from ulna.compat.pyarmnn.network import INetwork
from ulna.compat.pyarmnn.options import TfLiteParserOptions
from ulna.compat.pyarmnn.tensors import TensorInfo
from ulna.compiler.sources import import_graph
from ulna.errors import InputError
from ulna.formats.armnn.file import read_network
from ulna.graph import require
from ulna.ops.control import Opaque
from ulna.options import checked_shapes

__all__ = ["ICaffeParser", "IDeserializer", "IOnnxParser", "ITfLiteParser", "ITfParser"]


class _Parser:
    _format: str
    _model: BoundModel | None = None
    _keeps_unsupported = False

    def _read(self, data: bytes, path: Path | None, shapes: Mapping[str, Sequence[int]]) -> BoundModel:
        raise NotImplementedError

    def _network(self, source: Any, shapes: Mapping[str, Sequence[int]] | None = None) -> INetwork:
        with raising(RuntimeError):
            path = None if isinstance(source, bytes | bytearray) else Path(os.fspath(source)).absolute()
            data = read_file(path) if path else bytes(source)
            found = formats.identify(memoryview(data))
            require(found == self._format, f"{type(self).__name__} reads the format {self._format}, not {found}")
            model = self._read(data, path, checked_shapes(shapes or {}))
        refused = [f"{node}: {node.operator.reason}" for node in model.graph.nodes if type(node.operator) is Opaque]
        if refused and not self._keeps_unsupported:
            raise RuntimeError("\n  ".join(["these layers are not supported:", *refused]))
        self._model = model
        return INetwork(model)

    def _bindings(self, subgraph: int, side: str) -> list[Binding]:
        if not self._model:
            raise RuntimeError("the parser has not read a model yet")
        if subgraph != 0:
            raise RuntimeError(f"there is no subgraph {subgraph}: the network is subgraph 0")
        return getattr(self._model, side)

    def _binding(self, subgraph: int, side: str, name: str) -> tuple[int, TensorInfo]:
        bindings = {binding.name: binding for binding in self._bindings(subgraph, side)}
        if name not in bindings:
            raise RuntimeError(f"{name!r} is not among the {side} {list(bindings)}")
        return bindings[name].id, TensorInfo(bindings[name].info)

    def GetSubgraphCount(self) -> int:
        """Programs take the last subgraph for the network, so the bodies of loops and branches are not counted."""
        return int(self._model is not None)

    def GetSubgraphInputTensorNames(self, subgraphId: int = 0) -> tuple[str, ...]:
        return tuple(binding.name for binding in self._bindings(subgraphId, "inputs"))

    def GetSubgraphOutputTensorNames(self, subgraphId: int = 0) -> tuple[str, ...]:
        return tuple(binding.name for binding in self._bindings(subgraphId, "outputs"))


class _NumberedParser(_Parser):
    def GetNetworkInputBindingInfo(self, subgraphId: int, name: str) -> tuple[int, TensorInfo]:
        return self._binding(subgraphId, "inputs", name)

    def GetNetworkOutputBindingInfo(self, subgraphId: int, name: str) -> tuple[int, TensorInfo]:
        return self._binding(subgraphId, "outputs", name)


class ITfLiteParser(_NumberedParser):
    _format = "tflite"

    def __init__(self, options: TfLiteParserOptions | None = None) -> None:
        self._keeps_unsupported = bool(options and options.m_StandInLayerForUnsupported)

    def CreateNetworkFromBinaryFile(self, graphFile: str | os.PathLike[str]) -> INetwork:
        return self._network(graphFile)

    def _read(self, data: bytes, path: Path | None, shapes: Mapping[str, Sequence[int]]) -> BoundModel:
        from ulna.formats.tflite.file import File

        graph, subgraph = import_graph(memoryview(data), path, {}, None), File(memoryview(data)).subgraph(0)
        input_ids, output_ids = ([index << 8 for index in side] for side in (subgraph.inputs, subgraph.outputs))
        declared = [None if tensor.refusal else tensor.type.shape for tensor in map(subgraph.tensor, subgraph.outputs)]
        # PyArmNN cannot reset an LSTM, so each run starts afresh. Resource variables exist only to last.
        keeps_state = any(layer.source.operator == "VAR_HANDLE" for layer in subgraph.layers)
        return BoundModel.of(graph, input_ids, output_ids, declared, file=data, keeps_state=keeps_state)


class IDeserializer(_NumberedParser):
    _format = "armnn"

    def CreateNetworkFromBinary(self, graphFile: str | os.PathLike[str] | bytes) -> INetwork:
        return self._network(graphFile)

    def _read(self, data: bytes, path: Path | None, shapes: Mapping[str, Sequence[int]]) -> BoundModel:
        return bind_network(read_network(memoryview(data)), file=data)


class IOnnxParser(_Parser):
    _format = "onnx"

    def CreateNetworkFromBinaryFile(
        self, graphFile: str | os.PathLike[str], inputShapes: Mapping[str, Sequence[int]] | None = None
    ) -> INetwork:
        """An open batch size is 1. Other open extents need `inputShapes`."""
        return self._network(graphFile, inputShapes)

    def _read(self, data: bytes, path: Path | None, shapes: Mapping[str, Sequence[int]]) -> BoundModel:
        from ulna.formats.onnx.file import declared_type, message

        graph = import_graph(memoryview(data), path, shapes, None)
        if unsized := [value for value in graph.inputs if not value.type.is_static]:
            if wider := [value for value in unsized if not all(isinstance(extent, int) for extent in value.shape[1:])]:
                raise InputError(f"pass the shapes of {wider} to CreateNetworkFromBinaryFile, as `inputShapes`")
            shapes = {**shapes, **{value.name: (1, *map(int, value.shape[1:])) for value in unsized}}
            graph = import_graph(memoryview(data), path, shapes, None)
        declared = []
        if not all(value.type.is_static for value in graph.outputs):
            infos = message(memoryview(data)).graph.output
            types = [declared_type(info) if info.HasField("type") else None for info in infos]
            declared = [type.shape if type and type.is_static else None for type in types]
        ids = range(len(graph.inputs)), range(len(graph.outputs))
        return BoundModel.of(graph, *ids, declared, file=path or data, shapes=shapes)

    def GetNetworkInputBindingInfo(self, name: str) -> tuple[int, TensorInfo]:
        return self._binding(0, "inputs", name)

    def GetNetworkOutputBindingInfo(self, name: str) -> tuple[int, TensorInfo]:
        return self._binding(0, "outputs", name)


def ITfParser() -> NoReturn:
    raise RuntimeError("Ulna reads no TensorFlow graphs, nor did later Arm NN: convert the model to TFLite")


def ICaffeParser() -> NoReturn:
    raise RuntimeError("Ulna reads no Caffe models, nor did later Arm NN: convert the model to ONNX")
