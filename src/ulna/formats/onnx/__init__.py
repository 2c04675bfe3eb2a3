"""The ONNX importer. It follows the standard, and ONNX Runtime where that leaves a choice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnx import ValueInfoProto

from ulna.errors import InputError, ModelError, UnsupportedError
from ulna.formats import Shapes
from ulna.formats.axes import OpenAxes, kept_apart
from ulna.formats.external import ExternalFiles
from ulna.formats.listing import Listing
from ulna.formats.onnx import file, randomness
from ulna.formats.onnx.about import data_files as data_files
from ulna.formats.onnx.about import optional_inputs as optional_inputs
from ulna.formats.onnx.about import read_metadata as read_metadata
from ulna.formats.onnx.calls import check_calls
from ulna.formats.onnx.library import Library
from ulna.formats.onnx.scope import Scope
from ulna.formats.onnx.storage import Storage
from ulna.graph import Dimension, Graph, Symbolic, TensorType, Value
from ulna.ops import random
from ulna.ops.control import Deferred


def read(
    data: memoryview, *, shapes: Shapes, signature: str | None, external: ExternalFiles, listing: Listing | None = None
) -> Graph:
    """An input that has an initializer is a constant, unless `shapes` names it."""
    if signature is not None:
        raise InputError(f"there is no signature {signature!r}: an ONNX model has none")
    model, storage = file.message(data), Storage(data, external)
    storage.check(model)
    check_calls(model)
    stored = file.stored_tensors(model.graph)
    types = {
        info.name: _input_type(info, shapes)
        for info in model.graph.input
        if info.name not in stored or info.name in shapes
    }
    for info in model.graph.output:
        if info.type.WhichOneof("value") not in (None, "tensor_type"):
            file.declared_element(info)
    inputs = {name: Value(type, name) for name, type in kept_apart(_with_shapes(types, shapes)).items()}
    names = [info.name for info in model.graph.output]
    library = Library.of(model, storage)
    states = [random.new_state()] if any(randomness.draws(node, library.function) for node in model.graph.node) else []
    values = inputs | {randomness.STATE: states[0].before} if states else inputs

    def translated(guesses: list[Dimension] | None) -> Graph:
        scope = Scope(replace(library, guesses=guesses), model.graph, values)
        scope.axes = OpenAxes(list(inputs.values()))
        outputs = scope.outputs(listing)
        return Graph(scope.axes.inputs, outputs, names, states)

    guesses: list[Dimension] = []
    try:
        return translated(guesses)
    except ModelError:
        if not guesses:
            raise
    return translated(None)  # Later layers have proved a guess wrong.


def resume(deferred: Deferred, inputs: Sequence[Value]) -> list[Value]:
    data = memoryview(deferred.excerpt)
    model = file.message(data)
    library = Library.of(model, Storage(data, ExternalFiles(None)))
    values = dict(zip((info.name for info in model.graph.input), inputs, strict=False))
    return Scope(library, model.graph, values, positions=deferred.bookmark).outputs(resumed=True)


def _with_shapes(types: Mapping[str, TensorType], shapes: Shapes) -> dict[str, TensorType]:
    """Open axes take the given extents. Those of other inputs follow their names, if the given ones agree."""
    lengths: dict[Dimension, set[Dimension]] = {}
    for name, type in types.items():
        for extent, length in zip(type.shape, shapes.get(name, ()), strict=False):
            lengths.setdefault(extent, set()).add(length)

    def fixed(extent: Dimension, given: Sequence[Dimension]) -> Dimension:
        choices = set(given) or lengths.get(extent, set())
        return next(iter(choices)) if isinstance(extent, Symbolic) and len(choices) == 1 else extent

    return {
        name: type.with_shape(fixed(n, shapes.get(name, ())[axis : axis + 1]) for axis, n in enumerate(type.shape))
        for name, type in types.items()
    }


def _input_type(info: ValueInfoProto, shapes: Shapes) -> TensorType:
    if type := file.declared_type(info):
        return type
    if info.name not in shapes:
        raise UnsupportedError(f"the file does not give the rank of the input {info.name!r}: pass it in `shapes`")
    return file.declared_element(info).of_shape(shapes[info.name])
