"""Translating the layers of one TFLite subgraph.

As in LiteRT, only the stored shapes of inputs and constants count: all others are inferred.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats.axes import OpenAxes
from ulna.formats.listing import Listing
from ulna.formats.tflite.flow import Flow
from ulna.formats.tflite.rows import ROWS, Call
from ulna.formats.tflite.rows.slicing import splice
from ulna.formats.translation import Layer, Translator
from ulna.graph import Dimension, TensorType, Value, constant, require
from ulna.graph.dimensions import LARGEST_SIZE
from ulna.ops.layouts import reinterpret


class SubgraphTranslator(Translator[int]):
    """`batch` is the number of items that a model made for one item is given."""

    format = "tflite"

    def __init__(self, flow: Flow, values: Mapping[int, Value], batch: Dimension) -> None:
        super().__init__(values)
        self.flow, self.batch = flow, batch

    def stored(self, key: int) -> Value:
        tensor = self.flow.tensor(key)
        # Every layer that reads a tensor without a type is refused, so any value will do for it.
        return constant(np.float32(0)) if tensor.refusal else tensor.packed() or tensor.constant()

    def refusal(self, layer: Layer[int]) -> str | None:
        if layer.source.operator not in ROWS:
            return "Ulna does not have this operator"
        tensors = (self.flow.tensor(key) for key in (*layer.inputs, *layer.outputs) if key is not None)
        return next((tensor.refusal for tensor in tensors if tensor.refusal), layer.content.refusal)

    def declared_type(self, key: int) -> TensorType | None:
        tensor = self.flow.tensor(key)
        return None if tensor.refusal else tensor.type

    def tensor_name(self, layer: Layer[int], position: int) -> str | None:
        key = layer.outputs[position]
        return None if key is None or key < 0 else self.flow.tensor(key).name

    def bookmark(
        self, layers: Sequence[Layer[int]], inputs: Sequence[int], outputs: Sequence[int]
    ) -> tuple[bytes, Any]:
        subgraph, positions = self.flow.subgraph, tuple(layer.source.index for layer in layers)
        place = (subgraph.index, tuple(self.flow.given_handles.items()), self.batch)
        return bytes(subgraph.file.data), (*place, positions, tuple(inputs), tuple(outputs))

    def convert(self, layer: Layer[int], inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        written = self.flow.effects[layer.source.index].written
        own = layer.outputs[: len(layer.outputs) - len(written)]
        keys = [key for key in own if key is not None]
        call = Call(self, layer, inputs, [self.flow.tensor(key).type for key in keys])
        results = splice(call) if layer.source.index in self.flow.splices else ROWS[layer.source.operator](call)
        values = self.folded(inputs, [results] if isinstance(results, Value) else results)
        require(len(values) == len(keys) == len(own), f"it has {len(values)} output(s), not {len(keys)}")
        outputs = [self._as_declared(value, key) for value, key in zip(values, keys, strict=True)]
        return [*outputs, *(call.written.get(position, inputs[position]) for position in written)]

    def inner(
        self, callee: Flow, arguments: Sequence[Value], variables: Mapping[str, Value]
    ) -> tuple[list[Value], dict[str, Value]]:
        """The outputs of a subgraph that a layer runs, and the variables as it leaves them."""
        inputs = {
            key: relabelled(value, callee.tensor(key).type) for key, value in zip(callee.inputs, arguments, strict=True)
        }
        return run_flow(callee, inputs, variables, callee.outputs, self.batch)

    def _as_declared(self, value: Value, key: int) -> Value:
        tensor = self.flow.tensor(key)
        value = relabelled(value, tensor.type)
        require_addressable(value.type)
        if value.index is None:
            value.name, value.index = tensor.name, tensor.index
        return value


def require_addressable(type: TensorType) -> None:
    """LiteRT counts elements in 32 bits, so a larger tensor means a damaged file."""
    extents = [extent for extent in type.shape if isinstance(extent, int) and extent]
    require(math.prod(extents) <= LARGEST_SIZE, f"a tensor of {type} is too large")


def relabelled(value: Value, declared: TensorType) -> Value:
    """LiteRT moves codes without looking at scales, so the declared quantization is the one that counts."""
    require(value.dtype == declared.dtype, f"it gives {value.dtype}, but the file says {declared.dtype}")
    return reinterpret(value, declared.quantization)


def run_flow(
    flow: Flow,
    inputs: Mapping[int, Value],
    variables: Mapping[str, Value],
    wanted: Sequence[int],
    batch: Dimension,
    listing: Listing | None = None,
    axes: OpenAxes | None = None,
) -> tuple[list[Value], dict[str, Value]]:
    """The wanted tensors of a subgraph, and the variables as it leaves them."""
    values = {**inputs, **{key: variables[name] for name, key in flow.first.items()}}
    computed = {key for layer in flow.layers for key in layer.outputs}
    for key in wanted:
        if key not in computed and (refusal := flow.tensor(key).refusal):
            raise UnsupportedError(f"the output {flow.tensor(key).name!r}: {refusal}")
    translator = SubgraphTranslator(flow, values, batch)
    translator.axes = axes or translator.axes
    results = translator.translate(flow.layers, [*wanted, *flow.last.values()], listing)
    return results[: len(wanted)], {**variables, **dict(zip(flow.last, results[len(wanted) :], strict=True))}
