"""The content of an ONNX model's tensors. Weights are views of the files that hold them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from ulna import limits
from ulna.errors import ModelError
from ulna.formats.external import ExternalFiles
from ulna.formats.onnx.file import dtype_of
from ulna.formats.onnx.wire import OWN_FILE
from ulna.graph import require
from ulna.records import Array


@dataclass(frozen=True)
class Storage:
    """Where the tensors that `file.message` leaves out of a model are: in its own file, or in others."""

    data: memoryview
    external: ExternalFiles

    def check(self, model: ModelProto) -> None:
        """Open every file that the model names, even for a tensor that is not used, or only in a later run."""
        for tensor in _outlying(model):
            self._content(tensor)

    def embedded(self, model: ModelProto) -> bytes:
        """The model as one file. Its message gains the content of every tensor."""
        for tensor in _outlying(model):
            self._fill(tensor)
        return model.SerializeToString()

    def array(self, tensor: TensorProto | SparseTensorProto) -> Array:
        """It may be read-only, and need not be aligned."""
        require(min(tensor.dims, default=0) >= 0, f"a tensor has the shape {list(tensor.dims)}")
        try:
            return self._dense(tensor) if isinstance(tensor, TensorProto) else self._scattered(tensor)
        except (ValueError, TypeError, IndexError) as error:
            raise ModelError(f"a tensor of shape {list(tensor.dims)} is damaged: {error}") from error

    def _dense(self, tensor: TensorProto) -> Array:
        is_outlying = tensor.data_location == TensorProto.EXTERNAL
        if tensor.data_type in (TensorProto.INT4, TensorProto.UINT4):
            whole = TensorProto()
            whole.CopyFrom(tensor)
            return onnx.numpy_helper.to_array(self._fill(whole) if is_outlying else whole)
        dtype = dtype_of(tensor.data_type)
        if is_outlying or tensor.HasField("raw_data"):
            array = np.frombuffer(self._content(tensor) if is_outlying else tensor.raw_data, dtype).reshape(tensor.dims)
        else:
            array = onnx.numpy_helper.to_array(tensor).astype(dtype, copy=False)
        return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array

    def _scattered(self, tensor: SparseTensorProto) -> Array:
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        limits.check_tensor(tensor.dims, values.itemsize)
        dense = np.zeros(tensor.dims, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense

    def _fill(self, tensor: TensorProto) -> TensorProto:
        tensor.raw_data = bytes(self._content(tensor))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        return tensor

    def _content(self, tensor: TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        require(isinstance(location, str), "the name of an external file is not text")
        content = self.data if location == OWN_FILE else self.external.read(location)
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", len(content) - offset))
        except ValueError as error:
            raise ModelError(f"the external data of {tensor.name!r} has a damaged offset or length") from error
        require(
            0 <= offset <= offset + length <= len(content),
            f"the file {location!r} is too short for the tensor {tensor.name!r}",
        )
        return content[offset : offset + length]


def external_locations(model: ModelProto) -> list[str]:
    """The files that the model's tensors name."""
    entries = (entry for tensor in _outlying(model) for entry in tensor.external_data)
    return sorted({str(entry.value) for entry in entries if entry.key == "location"} - {OWN_FILE})


def _outlying(model: ModelProto) -> list[TensorProto]:
    tensors = list(_graph_tensors(model.graph))
    for training in model.training_info:
        tensors += [*_graph_tensors(training.initialization), *_graph_tensors(training.algorithm)]
    for function in model.functions:
        tensors += _node_tensors(function.node)
        tensors += [default.t for default in function.attribute_proto]
    return [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]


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
            yield from attribute.tensors
