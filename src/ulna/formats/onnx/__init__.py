"""The ONNX importer. It follows the standard, and ONNX Runtime where that leaves a choice."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import ValueInfoProto

from ulna.errors import InputError, UnsupportedError
from ulna.formats import Shapes
from ulna.formats.external import ExternalFiles
from ulna.formats.onnx import file, randomness
from ulna.formats.onnx.about import data_files as data_files
from ulna.formats.onnx.about import read_metadata as read_metadata
from ulna.formats.onnx.calls import check_calls
from ulna.formats.onnx.scope import Library, Scope
from ulna.graph import Graph, Symbolic, TensorType, Value
from ulna.graph.dimensions import substitute
from ulna.ops import random
from ulna.ops.control import Deferred


def read(data: memoryview, *, shapes: Shapes, signature: str | None, external: ExternalFiles) -> Graph:
    if signature is not None:
        raise InputError(f"there is no signature {signature!r}: an ONNX model has none")
    model = file.parse(data, external)
    check_calls(model)
    stored = file.stored_tensors(model.graph)
    types = {info.name: _input_type(info, shapes) for info in model.graph.input if info.name not in stored}
    for info in model.graph.output:
        if info.type.WhichOneof("value") not in (None, "tensor_type"):
            file.declared_element(info)
    sizes = {
        extent.name: size
        for name, type in types.items()
        for extent, size in zip(type.shape, shapes.get(name, ()), strict=False)
        if isinstance(extent, Symbolic) and extent.name
    }
    inputs = {
        name: Value(type.with_shape(substitute(extent, sizes) for extent in type.shape), name)
        for name, type in types.items()
    }
    names = [info.name for info in model.graph.output]
    library = Library.of(model)
    states = [random.new_state()] if any(randomness.draws(node, library.function) for node in model.graph.node) else []
    values = inputs | {randomness.STATE: states[0].before} if states else inputs
    return Graph(list(inputs.values()), Scope(library, model.graph, values).outputs(), names, states)


def resume(deferred: Deferred, inputs: Sequence[Value]) -> list[Value]:
    model = file.parse(memoryview(deferred.excerpt), ExternalFiles(None))
    values = dict(zip((info.name for info in model.graph.input), inputs, strict=False))
    return Scope(Library.of(model), model.graph, values, positions=deferred.bookmark).outputs(resumed=True)


def _input_type(info: ValueInfoProto, shapes: Shapes) -> TensorType:
    if type := file.declared_type(info):
        return type
    if info.name not in shapes:
        raise UnsupportedError(f"the file does not give the rank of the input {info.name!r}: pass it in `shapes`")
    return file.declared_element(info).of_shape(shapes[info.name])
