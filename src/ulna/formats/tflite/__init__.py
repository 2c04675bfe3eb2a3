"""The TFLite importer. It follows LiteRT's reference kernels."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ulna.errors import UnsupportedError
from ulna.formats import Shapes
from ulna.formats.tflite.file import File
from ulna.formats.tflite.subgraph import SubgraphTranslator
from ulna.graph import Graph, Value
from ulna.ops.control import Deferred


def read(data: memoryview, *, shapes: Shapes, signature: str | None, folder: Path | None) -> Graph:
    if signature is not None:
        raise UnsupportedError("signatures are not supported")
    file = File(data)
    subgraph = file.subgraph(0)
    inputs = {}
    for index in subgraph.inputs:
        tensor = subgraph.tensor(index)
        type = tensor.type.with_shape(shapes.get(tensor.name, tensor.type.shape))
        inputs[index] = Value(type, tensor.name, index)
    translator = SubgraphTranslator(file, subgraph, inputs)
    outputs = translator.translate(subgraph.layers, subgraph.outputs)
    return Graph(list(inputs.values()), outputs, [subgraph.tensor(index).name for index in subgraph.outputs])


def resume(deferred: Deferred, inputs: Sequence[Value]) -> list[Value]:
    file = File(memoryview(deferred.excerpt))
    subgraph_index, layers, input_keys, output_keys = deferred.bookmark
    subgraph = file.subgraph(subgraph_index)
    translator = SubgraphTranslator(file, subgraph, dict(zip(input_keys, inputs, strict=True)))
    return translator.translate([subgraph.layers[index] for index in layers], output_keys, resumed=True)
