"""The TFLite importer. It follows LiteRT's reference kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ulna.errors import InputError, ModelError, UnsupportedError
from ulna.formats import Shapes
from ulna.formats.axes import OpenAxes, kept_apart
from ulna.formats.external import ExternalFiles
from ulna.formats.listing import Listing
from ulna.formats.tflite.file import File, Signature, StoredTensor
from ulna.formats.tflite.flow import Flow
from ulna.formats.tflite.metadata import read_metadata as read_metadata
from ulna.formats.tflite.state import with_state
from ulna.formats.tflite.subgraph import SubgraphTranslator
from ulna.graph import Dimension, Graph, Shape, Value, require
from ulna.graph.axis_names import default_of, hinted, with_default
from ulna.graph.rewrite import specialize
from ulna.graph.types import FLOAT32
from ulna.ops.control import Deferred, Opaque


def read(
    data: memoryview, *, shapes: Shapes, signature: str | None, external: ExternalFiles, listing: Listing | None = None
) -> Graph:
    """Without a signature, the model is the first subgraph, and its inputs and outputs have their tensors' names."""
    file = File(data, external)
    entry = entry_point(file, signature)
    defaults = {name: tuple(map(hinted, shape)) for name, shape in shapes.items()}
    if defaults != {name: tuple(shape) for name, shape in shapes.items()}:
        with contextlib.suppress(InputError, ModelError, UnsupportedError):
            if _takes_any_size(graph := _translated(file, entry, shapes, listing)):
                return graph
    return read_entry(file, entry, defaults, listing)


def _takes_any_size(graph: Graph) -> bool:
    """Raises `ModelError` if a constant of the file holds an open axis to its default."""
    if _is_incomplete(graph):
        return False
    defaults = {str(n): extent for x in graph.inputs for n in x.shape if (extent := default_of(n)) is not None}
    for doubled in (None, *defaults):
        specialize(graph, {name: extent * (1 + (name == doubled)) for name, extent in defaults.items()})
    return True


def _is_incomplete(graph: Graph) -> bool:
    return any(isinstance(node.operator, Opaque) or any(map(_is_incomplete, node.subgraphs)) for node in graph.nodes)


def read_entry(file: File, entry: Signature, shapes: Shapes, listing: Listing | None = None) -> Graph:
    """The entry need not be one of the file's own: its outputs may be any tensors of the subgraph."""
    try:
        return _translated(file, entry, shapes, listing)
    except ModelError as error:
        if not shapes:
            raise
        _translated(file, entry, {}, None)  # If this fails too, the file is to blame.
        raise InputError(f"the model does not take the shapes {dict(shapes)}: {error}") from error


def _translated(file: File, entry: Signature, shapes: Shapes, listing: Listing | None) -> Graph:
    flow = Flow(file.subgraph(entry.subgraph))
    tensors = {name: flow.subgraph.tensor(index) for name, index in entry.inputs}
    inputs = {tensor.index: _input(flow, name, tensor, shapes) for name, tensor in tensors.items()}
    require(len(inputs) == len(entry.inputs), "the model lists an input twice")
    wanted = [flow.current(flow.subgraph.tensor(index).index) for _, index in entry.outputs]
    axes = OpenAxes(list(inputs.values()))
    outputs, states = with_state(flow, inputs, wanted, _batch(tensors, shapes), listing, axes)
    return Graph(axes.inputs, outputs, [name for name, _ in entry.outputs], states)


def resume(deferred: Deferred, inputs: Sequence[Value]) -> list[Value]:
    subgraph, handles, batch, positions, input_keys, output_keys = deferred.bookmark
    flow = Flow(File(memoryview(deferred.excerpt)).subgraph(subgraph), dict(handles))
    translator = SubgraphTranslator(flow, dict(zip(input_keys, inputs, strict=True)), batch)
    layers = {layer.source.index: layer for layer in flow.layers}
    return translator.translate([layers[position] for position in positions], output_keys, resumed=True)


def open_shapes(data: memoryview, signature: str | None) -> dict[str, Shape]:
    file = File(data)
    entry = entry_point(file, signature)
    subgraph = file.subgraph(entry.subgraph)
    tensors = {name: subgraph.tensor(index) for name, index in entry.inputs}
    types = {
        name: tensor.type.with_shape(
            with_default(extent) if axis in tensor.open_axes else extent
            for axis, extent in enumerate(tensor.type.static_shape)
        )
        for name, tensor in tensors.items()
        if tensor.open_axes and not tensor.refusal
    }
    return {name: type.shape for name, type in kept_apart(types).items()}


def data_files(data: memoryview) -> list[str]:
    return File(data).data_files()


def entry_point(file: File, signature: str | None) -> Signature:
    if signature is not None:
        signatures = file.signatures()
        if signature not in signatures:
            others = f"its signatures are {', '.join(map(repr, signatures))}" if signatures else "it has none"
            raise InputError(f"the model has no signature {signature!r}; {others}")
        return signatures[signature]
    subgraph = file.subgraph(0)

    def named(indices: list[int]) -> list[tuple[str, int]]:
        """Names are optional in the file, and need not differ; a tensor's index then tells it apart."""
        owners: dict[str, int] = {}
        names = [subgraph.tensor(index).name for index in indices]
        return [
            (name if name and owners.setdefault(name, index) == index else f"{name or 'tensor'}_{index}", index)
            for name, index in zip(names, indices, strict=True)
        ]

    return Signature(0, named(subgraph.inputs), named(subgraph.outputs))


def _input(flow: Flow, name: str, tensor: StoredTensor, shapes: Shapes) -> Value:
    if tensor.refusal:
        if not any(tensor.index in layer.inputs for layer in flow.layers):
            raise UnsupportedError(f"the input {name!r}: {tensor.refusal}")
        return Value(FLOAT32.of_shape(()), name)  # The layers that read it are refused.
    return Value(tensor.type.with_shape(shapes.get(name, tensor.type.shape)), name, tensor.index)


def _batch(tensors: dict[str, StoredTensor], shapes: Shapes) -> Dimension:
    """How many items `shapes` gives to inputs that the file has for one."""
    single = [name for name, tensor in tensors.items() if not tensor.refusal and tensor.type.shape[:1] == (1,)]
    counts = list(dict.fromkeys(count for name in single for count in shapes.get(name, ())[:1] if count != 1))
    return counts[0] if len(counts) == 1 or any(map(default_of, counts[:1])) else 1
