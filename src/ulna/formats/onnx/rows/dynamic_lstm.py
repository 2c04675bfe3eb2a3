"""ONNX Runtime's LSTM with 8-bit weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.rows.recurrent import recurrent
from ulna.graph import Value, constant, require


@row("com.microsoft.DynamicQuantizeLSTM")
def quantized_lstm(call: Call) -> Sequence[Value]:
    """The standard's LSTM on the weights' real values. The inputs are not rounded to 8 bits."""
    node = onnx.NodeProto(op_type="LSTM", attribute=call.node.attribute, output=call.node.output)
    inputs = [call[0], _real_weights(call, 1, 8), _real_weights(call, 2, 10), *call.inputs[3:8]]
    return recurrent(replace(call, node=node, schema=onnx.defs.get_schema("LSTM", 7), inputs=inputs))


def _real_weights(call: Call, position: int, scale_position: int) -> Value:
    """[directions, gates * units, features], from codes that have those last two axes the other way round."""
    codes, scales, zero_points = map(call.array, (position, scale_position, scale_position + 1))
    require(codes.ndim == 3 and codes.dtype in (np.int8, np.uint8), f"the weights cannot be {call[position].type}")
    require(
        scales.shape == zero_points.shape and scales.shape in (codes.shape[:1], codes.shape[::2]),
        f"the scales and zero points do not fit the weights {call[position].type}",
    )
    scales, zero_points = (array.astype(np.float32).reshape(len(codes), -1, 1) for array in (scales, zero_points))
    return constant(np.ascontiguousarray((codes.swapaxes(1, 2) - zero_points) * scales))
