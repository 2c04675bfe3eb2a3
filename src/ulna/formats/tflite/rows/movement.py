"""Operators that rearrange a tensor."""

from __future__ import annotations

import numpy as np
import tflite

from ulna.formats.tflite.rows.call import Call, axis_of, row
from ulna.graph import Value, require
from ulna.graph.rewrite import apply
from ulna.ops.movement import Pad, Reinterpret, Reshape, resolve_shape


@row("RESHAPE")
def reshape(call: Call) -> Value:
    operand = call.optional(1)
    if operand and operand.rank == 1 and operand.dtype == np.int32:
        shape = call.integers(1)
    else:
        shape = call.options(tflite.ReshapeOptions).NewShape
        shape = [] if shape == [0] else shape  # Old converters wrote a scalar so.
    return apply(Reshape(resolve_shape(tuple(shape), call[0].type)), call[0])


@row("SQUEEZE")
def squeeze(call: Call) -> Value:
    x = call[0]
    axes = {axis_of(x, axis) for axis in call.options(tflite.SqueezeOptions).SqueezeDims}
    axes = axes or {axis for axis, extent in enumerate(x.type.static_shape) if extent == 1}
    return apply(Reshape(tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)), x)


@row("PAD")
def pad(call: Call) -> Value:
    x, widths = call[0], call.integers(1)
    require(len(widths) == 2 * x.rank, f"{x.type} needs {2 * x.rank} widths of padding, not {len(widths)}")
    if x.element != call.result:  # LiteRT copies the codes, and fills with the output's zero point.
        x = apply(Reinterpret(call.result.quantization), x)
    return apply(Pad(tuple(zip(widths[::2], widths[1::2], strict=True))), x)
