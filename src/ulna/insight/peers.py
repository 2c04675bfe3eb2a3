"""Every tensor of a model, as another engine computes it. Nothing else in Ulna imports those engines."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ulna import formats
from ulna.compiler.sources import read_source
from ulna.errors import Error
from ulna.formats.listing import NamedTensor
from ulna.graph import Graph
from ulna.loading import Origin
from ulna.records import Array

PEERS = {
    "litert": ("tflite", "ai-edge-litert"),
    "litert-optimized": ("tflite", "ai-edge-litert"),
    "onnxruntime": ("onnx", "onnxruntime"),
}
"""The format that each reads, and the package that it comes in."""


def run_peer(
    peer: str, origin: Origin, inputs: Mapping[str, Array], tensors: Sequence[NamedTensor], outputs: Sequence[str]
) -> dict[str, Array]:
    """The named tensors and the model's outputs."""
    source, (format, package) = origin.source, PEERS[peer]
    if isinstance(source, Graph) or formats.identify((content := read_source(source))[0]) != format:
        raise Error(f"{peer} reads only .{format} files, which this model is not")
    data, path = content
    with _failures_of(peer, package):
        if format == "tflite":
            return _litert(bytes(data), origin.options["signature"], inputs, tensors, peer == "litert")
        return _onnx_runtime(bytes(data), path and path.parent, inputs, [*(t.name for t in tensors), *outputs])


@contextlib.contextmanager
def _failures_of(peer: str, package: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise Error(f"comparing against {peer} needs its package: pip install {package}") from error
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base.
        raise Error(f"{peer} cannot run this model: {error}") from error


def _litert(
    data: bytes, signature: str | None, inputs: Mapping[str, Array], tensors: Sequence[NamedTensor], exact: bool
) -> dict[str, Array]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    from ulna.formats.tflite import entry_point
    from ulna.formats.tflite.file import File

    # A delegate such as XNNPACK keeps its tensors to itself.
    kernels = OpResolverType.BUILTIN_REF if exact else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(
        model_content=data, experimental_op_resolver_type=kernels, experimental_preserve_all_tensors=True
    )
    entry = entry_point(File(memoryview(data)), signature)
    if signature is not None:
        interpreter.get_signature_runner(signature)(**inputs)
    else:
        stored = {detail["index"]: tuple(detail["shape"]) for detail in interpreter.get_input_details()}
        for name, index in entry.inputs:
            if inputs[name].shape != stored[index]:
                interpreter.resize_tensor_input(index, inputs[name].shape)
        interpreter.allocate_tensors()
        for name, index in entry.inputs:
            interpreter.set_tensor(index, inputs[name])
        interpreter.invoke()
    indices: dict[str, Any] = {tensor.name: tensor.key for tensor in tensors} | dict(entry.outputs)
    return {name: interpreter.get_tensor(index, entry.subgraph) for name, index in indices.items()}


def _onnx_runtime(
    data: bytes, folder: os.PathLike[str] | None, inputs: Mapping[str, Array], names: Sequence[str]
) -> dict[str, Array]:
    import onnx
    import onnxruntime

    model = onnx.ModelProto.FromString(data)
    if folder is not None:
        onnx.load_external_data_for_model(model, os.fspath(folder))
    present = {info.name for info in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in present)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    results = session.run(None, {name: np.array(array, order="C") for name, array in inputs.items()})
    return {info.name: result for info, result in zip(model.graph.output, results, strict=True)}
