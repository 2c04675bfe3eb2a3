"""Reductions and softmax."""

from __future__ import annotations

import tflite

from ulna.formats.tflite.rows.call import Call, axis_of, row
from ulna.graph import Value
from ulna.graph.rewrite import apply
from ulna.ops.movement import Reshape
from ulna.ops.reduction import Reduce, Reduction
from ulna.ops.softmax import Softmax


@row("MEAN")
def reduce(call: Call) -> Value:
    x = call[0]
    axes = tuple(sorted({axis_of(x, axis) for axis in call.integers(1)}))
    reduced = apply(Reduce(Reduction.MEAN, axes, call.result), x)
    if call.options(tflite.ReducerOptions).KeepDims:
        return reduced
    return apply(Reshape(tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)), reduced)


@row("SOFTMAX")
def softmax(call: Call) -> Value:
    return apply(Softmax(call[0].rank - 1, call.options(tflite.SoftmaxOptions).Beta, call.result), call[0])
