"""The dicts by which TFLite describes tensors and operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.formats.tflite.file import StoredTensor, Subgraph, reading
from ulna.records import Array, as_dtype

_STAND_INS = {"string": "bytes", "resource": "object", "variant": "object", "int2": "int8", "int4": "int8"}
_STAND_INS |= dict.fromkeys(("uint4", "float8_e4m3fn", "float8_e5m2"), "uint8")


def scalar_type(tensor: StoredTensor) -> type[np.generic]:
    with reading():
        return as_dtype(_STAND_INS.get(tensor.type_name, tensor.type_name)).type


def stored_shape(tensor: StoredTensor) -> tuple[int, ...]:
    return tuple(_vector(tensor.table, "Shape").tolist())


def tensor_details(tensor: StoredTensor, shape: Sequence[int]) -> dict[str, Any]:
    with reading():
        quantization = tensor.table.Quantization()
        scales, zero_points = _vector(quantization, "Scale", np.float32), _vector(quantization, "ZeroPoint")
        axis = quantization.QuantizedDimension() if len(scales) else 0
    zero_points = np.resize(zero_points, len(scales))
    signature = _vector(tensor.table, "ShapeSignature")
    return {
        "name": tensor.name,
        "index": tensor.index,
        "shape": np.array(shape, np.int32),
        "shape_signature": signature if len(signature) else np.array(shape, np.int32),
        "dtype": scalar_type(tensor),
        "quantization": (scales.item(), zero_points.item()) if len(scales) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": axis,
            "block_size": 0,
        },
        "sparsity_parameters": {},
    }


def operator_details(subgraph: Subgraph) -> list[dict[str, Any]]:
    def indices(keys: Sequence[int | None]) -> Array:
        return np.array([-1 if key is None else key for key in keys], np.int32)

    def types(keys: Sequence[int | None]) -> list[type[np.generic]]:
        return [scalar_type(subgraph.tensor(key)) for key in keys if key is not None]

    return [
        {
            "index": layer.source.index,
            "op_name": layer.source.operator,
            "inputs": indices(layer.inputs),
            "outputs": indices(layer.outputs),
            "operand_types": types(layer.inputs),
            "result_types": types(layer.outputs),
        }
        for layer in subgraph.layers
    ]


def _vector(table: Any, name: str, dtype: type = np.int32) -> Array:
    with reading():
        absent = table is None or getattr(table, f"{name}IsNone")()
        return np.array([] if absent else getattr(table, f"{name}AsNumpy")()).astype(dtype)
