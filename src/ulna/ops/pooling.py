"""Pooling over windows of [batch, *space, channels]."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass

import numpy as np

from ulna.graph import Operator, Tensor, TensorType, require
from ulna.graph.types import code_range, is_float
from ulna.ops.windows import Window
from ulna.records import Array, Choice


class Pooling(Choice):
    MAXIMUM = enum.auto()
    AVERAGE = enum.auto()


@dataclass(frozen=True)
class Pool(Operator):
    """Padding takes no part in a window. An integer average is that of the raw codes, ties away from zero."""

    kind: Pooling
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        require(is_float(x.dtype) or (x.dtype.kind in "iu" and x.dtype.itemsize <= 2), f"cannot pool {x}")
        require(x.rank == len(self.window.size) + 2, f"cannot pool {x} over {len(self.window.size)} axes")
        require(not x.quantization or x.quantization.axis is None, "cannot pool with a scale for each channel")
        return x.with_shape((x.shape[0], *self.window.output_space(x.shape[1:-1]), x.shape[-1]))

    def evaluate(self, x: Tensor) -> Array:
        floating = is_float(x.array.dtype)
        values = x.real() if floating else x.array.astype(np.int64)
        if self.kind is Pooling.MAXIMUM:
            lowest = -np.inf if floating else code_range(x.array.dtype)[0]
            patches = (patch for _, patch in self.window.taps(values, lowest))
            return functools.reduce(np.maximum, patches).astype(x.array.dtype)
        inside = np.ones((1, *x.shape[1:-1], 1), values.dtype)
        sums, counts = (np.asarray(sum(patch for _, patch in self.window.taps(a, 0))) for a in (values, inside))
        counts = np.maximum(counts, 1)
        average = sums / counts if floating else np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
        return average.astype(x.array.dtype)
