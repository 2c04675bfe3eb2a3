"""Translating some of a subgraph's layers, for a host that runs the others and owns the tensors between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from ulna.errors import Error
from ulna.formats import identify
from ulna.formats.tflite.file import File, Subgraph
from ulna.formats.tflite.flow import Flow
from ulna.formats.tflite.subgraph import SubgraphTranslator
from ulna.formats.translation import Layer
from ulna.graph import Graph, Value, require
from ulna.ops.control import Opaque


def open_file(data: bytes) -> File:
    format = identify(memoryview(data))
    require(format == "tflite", f"this is not a TFLite model; its format is {format}")
    return File(memoryview(data))


class Parts:
    """Tensors are named by their indices in the file, and layers by their positions."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.flow = Flow(subgraph)
        self.constants = {index for index in range(subgraph.tensor_count) if subgraph.tensor(index).content}
        """Also the weights that a layer only unpacks. Every part does that for itself, once."""
        self.constants -= set(subgraph.inputs)
        self._unpacking = []
        for layer in self.flow.layers:
            if layer.source.operator in ("DEQUANTIZE", "DENSIFY") and self.constants.issuperset(layer.inputs):
                self.constants.update(_keys(layer.outputs))
                self._unpacking.append(layer)

    def refusals(self, check: Callable[[Graph], None]) -> dict[int, str]:
        """Why each layer that cannot be in a part cannot. `check` raises an `Error` for a graph that will not run."""
        reasons = dict.fromkeys(range(len(self.flow.subgraph.layers)), "it handles resources or sizes that vary")
        values: dict[int, Value] = {}
        for layer in self.flow.layers:
            position = layer.source.index
            assert position is not None
            if position in self.flow.splices or self._touches_resources(layer):
                continue
            try:
                inputs = {key: self._operand(key, values.get(key)) for key in _keys(layer.inputs)}
                outputs = SubgraphTranslator(self.flow, inputs, 1).translate([layer], _keys(layer.outputs))
                graph = Graph([value for value in inputs.values() if value.data is None], outputs)
                for node in graph.nodes:
                    require(not isinstance(node.operator, Opaque), getattr(node.operator, "reason", ""))
                require(all(value.type.is_static for value in outputs), "the size of its result depends on data")
                values.update(zip(_keys(layer.outputs), outputs, strict=True))
                check(graph)
                del reasons[position]
            except Error as error:
                reasons[position] = str(error)
        return reasons

    def _touches_resources(self, layer: Layer[int]) -> bool:
        """A variable tensor is the host's memory like any other. A resource is out of reach."""
        variables = [self.flow.tensor(key) for key in _keys([*layer.inputs, *layer.outputs]) if key < 0]
        return bool(self.flow.effects[layer.source.index].variables) or not all(
            tensor.is_variable for tensor in variables
        )

    def _operand(self, key: int, computed: Value | None) -> Value:
        if computed:
            return computed if computed.data is not None else Value(computed.type)
        tensor = self.flow.tensor(key)
        return tensor.constant() if key in self.constants else Value(tensor.type)

    def translate(
        self, positions: Collection[int], shapes: Mapping[int, Sequence[int]], wanted: Sequence[int]
    ) -> Graph:
        """From the tensors that `shapes` lists, to the wanted ones and the variables that the layers change."""
        own = [layer for layer in self.flow.layers if layer.source.index in positions]
        reads = [key for layer in own for key in _keys(layer.inputs)]
        first = {self.flow.tensor(key).index: key for key in reversed(reads)}
        last = {self.flow.tensor(key).index: key for layer in own for key in _keys(layer.outputs) if key < 0}
        inputs = {
            first[index]: Value(self.flow.tensor(index).type.with_shape(shape), str(index), index)
            for index, shape in shapes.items()
        }
        needed = {*reads, *wanted}
        layers = [layer for layer in self._unpacking if self._leads_to(layer, needed)]
        layers += [layer for layer in own if layer not in self._unpacking]
        keys = {index: index for index in wanted} | last
        outputs = SubgraphTranslator(self.flow, inputs, 1).translate(layers, list(keys.values()))
        return Graph(list(inputs.values()), outputs, list(map(str, keys)))

    def _leads_to(self, layer: Layer[int], needed: Collection[int]) -> bool:
        readers = (other for other in self._unpacking if other.inputs == layer.outputs)
        return any(key in needed for key in layer.outputs) or any(self._leads_to(other, needed) for other in readers)


def _keys(keys: Sequence[int | None]) -> list[int]:
    return [key for key in keys if key is not None]
