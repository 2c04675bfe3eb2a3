"""Pooling."""

from __future__ import annotations

from collections.abc import Mapping

import tflite

from ulna.errors import ModelError
from ulna.formats.tflite.rows.call import Call, activated, padded, row
from ulna.graph import Value, require
from ulna.graph.rewrite import apply
from ulna.ops.movement import Reinterpret
from ulna.ops.pooling import Pool, Pooling
from ulna.ops.windows import Window

_KINDS = {"AVERAGE_POOL_2D": Pooling.AVERAGE, "MAX_POOL_2D": Pooling.MAXIMUM, "L2_POOL_2D": Pooling.ROOT_MEAN_SQUARE}
_CUSTOM_KINDS = {"AveragePool3D": Pooling.AVERAGE, "MaxPool3D": Pooling.MAXIMUM}


@row(*_KINDS)
def pool(call: Call) -> Value:
    options = call.options(tflite.Pool2DOptions)
    window = Window.valid((options.FilterHeight, options.FilterWidth), (options.StrideH, options.StrideW))
    pooled = apply(Pool(_KINDS[call.name], padded(window, call[0], options)), call[0])
    if pooled.element != call.result:  # The activation's bounds are in the output's scale.
        pooled = apply(Reinterpret(call.result.quantization), pooled)
    return activated(pooled, options)


@row(*_CUSTOM_KINDS)
def pool_3d(call: Call) -> Value:
    """The options are TensorFlow's attributes, with an entry for every axis."""
    x, options = call[0], call.custom_options()
    require(options.get("data_format", "NDHWC") == "NDHWC", "the data format must be NDHWC")
    require(options.get("padding") in ("SAME", "VALID"), "the padding is neither SAME nor VALID")
    window = Window.valid(_spatial(options, "ksize"), _spatial(options, "strides"))
    window = window.padded_to_same(x.shape[1:-1]) if options["padding"] == "SAME" else window
    return apply(Pool(_CUSTOM_KINDS[call.name], window), x)


def _spatial(options: Mapping[str, object], name: str) -> tuple[int, ...]:
    match options.get(name):
        case [1, int(depth), int(height), int(width), 1]:
            return depth, height, width
    raise ModelError(f"{name} must be five integers that begin and end with 1")
