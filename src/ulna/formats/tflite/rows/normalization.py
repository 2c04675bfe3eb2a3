"""Softmax and normalization, all along the last axis."""

from __future__ import annotations

import tflite

from ulna.formats.tflite.rows.call import Call, activated, row
from ulna.graph import Value
from ulna.graph.rewrite import apply
from ulna.ops.layouts import normalized_axis
from ulna.ops.normalization import L2Normalize, LocalResponseNormalize
from ulna.ops.softmax import LogSoftmax, Softmax


@row("SOFTMAX")
def softmax(call: Call) -> Value:
    beta = call.options(tflite.SoftmaxOptions).Beta
    return apply(Softmax(normalized_axis(-1, call[0].rank), beta, call.result), call[0])


@row("LOG_SOFTMAX")
def log_softmax(call: Call) -> Value:
    return apply(LogSoftmax(normalized_axis(-1, call[0].rank), result=call.result), call[0])


@row("L2_NORMALIZATION")
def l2_normalization(call: Call) -> Value:
    normalized = apply(L2Normalize(normalized_axis(-1, call[0].rank), result=call.result), call[0])
    return activated(normalized, call.options(tflite.L2NormOptions))


@row("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(call: Call) -> Value:
    """As LiteRT's default kernel has it. Its reference kernel leaves the last channel out of the window."""
    options = call.options(tflite.LocalResponseNormalizationOptions)
    reach = ((0, 0),) * normalized_axis(-1, call[0].rank) + ((options.Radius, options.Radius),)
    return apply(LocalResponseNormalize(reach, options.Bias, options.Alpha, options.Beta, call.result), call[0])
