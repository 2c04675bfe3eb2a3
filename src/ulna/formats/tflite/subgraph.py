"""Translating the layers of one TFLite subgraph.

As in LiteRT, only the stored shapes of inputs and constants count: all others are inferred.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ulna.errors import UnsupportedError
from ulna.formats.tflite.file import File, Subgraph
from ulna.formats.tflite.rows import ROWS, Call
from ulna.formats.translation import Layer, Translator
from ulna.graph import TensorType, Value, require
from ulna.graph.rewrite import apply
from ulna.ops.movement import Reinterpret


class SubgraphTranslator(Translator[int]):
    format = "tflite"

    def __init__(self, file: File, subgraph: Subgraph, values: Mapping[int, Value]) -> None:
        super().__init__(values)
        self.file, self.subgraph = file, subgraph

    def stored(self, key: int) -> Value:
        return self.subgraph.constant(key)

    def refusal(self, layer: Layer[int]) -> str | None:
        return None if layer.source.operator in ROWS else "Ulna does not have this operator"

    def declared_type(self, key: int) -> TensorType | None:
        try:
            return self.subgraph.tensor(key).type
        except UnsupportedError:
            return None

    def bookmark(
        self, layers: Sequence[Layer[int]], inputs: Sequence[int], outputs: Sequence[int]
    ) -> tuple[bytes, Any]:
        positions = tuple(layer.source.index for layer in layers)
        return bytes(self.file.data), (self.subgraph.index, positions, tuple(inputs), tuple(outputs))

    def convert(self, layer: Layer[int], inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        keys = [key for key in layer.outputs if key is not None]
        results = ROWS[layer.source.operator](Call(self, layer, inputs, [self.subgraph.tensor(k).type for k in keys]))
        values = [results] if isinstance(results, Value) else results
        require(len(values) == len(keys) == len(layer.outputs), f"it has {len(values)} output(s), not {len(keys)}")
        return [self._as_declared(value, key) for value, key in zip(values, keys, strict=True)]

    def _as_declared(self, value: Value, key: int) -> Value:
        """LiteRT moves codes without looking at scales, so the declared quantization is the one that counts."""
        tensor = self.subgraph.tensor(key)
        require(value.dtype == tensor.type.dtype, f"it gives {value.dtype}, but the file says {tensor.type.dtype}")
        if value.element != tensor.type.element:
            value = apply(Reinterpret(tensor.type.quantization), value)
        if value.index is None:
            value.name, value.index = tensor.name, key
        return value
