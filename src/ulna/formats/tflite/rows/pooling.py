"""Pooling."""

from __future__ import annotations

import tflite

from ulna.formats.tflite.rows.call import Call, activated, padded, row
from ulna.graph import Value
from ulna.graph.rewrite import apply
from ulna.ops.movement import Reinterpret
from ulna.ops.pooling import Pool, Pooling
from ulna.ops.windows import Window

_KINDS = {"AVERAGE_POOL_2D": Pooling.AVERAGE, "MAX_POOL_2D": Pooling.MAXIMUM}


@row(*_KINDS)
def pool(call: Call) -> Value:
    options = call.options(tflite.Pool2DOptions)
    window = Window.valid((options.FilterHeight, options.FilterWidth), (options.StrideH, options.StrideW))
    pooled = apply(Pool(_KINDS[call.name], padded(window, call[0], options)), call[0])
    if pooled.element != call.result:  # The activation's bounds are in the output's scale.
        pooled = apply(Reinterpret(call.result.quantization), pooled)
    return activated(pooled, options)
