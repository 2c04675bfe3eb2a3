"""Rounding a layer's weights to int8 so that its output moves least.

Each weight's rounding error is made up for by the weights still to be rounded, as far as their inputs are correlated
with its own (the method of GPTQ). What error remains in the output's mean is taken out of the bias.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Node, Quantization, Value
from ulna.ops.linear import Convolution, TransposedConvolution
from ulna.records import Array

LARGEST_CODE = 127
"""Without -128, two products of bytes fit 16 bits, which some processors' kernels need."""
_LARGEST_BIAS = 2**29
_LARGEST_BLOCK = 300
"""Correlations are kept within blocks of this many inputs, which makes time and memory linear in the weights."""
_POSITIONS = 256
"""Of each sample."""
_DAMPING = 0.02
"""Of the mean variance, added to each. It keeps the rounding from leaning on what the samples happen to lack."""


@dataclass(frozen=True)
class RoundedWeights:
    codes: Array
    scales: Array
    """For each output channel, as is the bias."""
    bias: Array


class Moments:
    """The mean and covariance of what a layer's weights meet, as [groups, blocks, channels of a block * taps]."""

    def __init__(self, layer: Node) -> None:
        self.layer = layer
        _, *window, depth = layer.operands[1].tensor.shape
        operator, self._taps = layer.operator, math.prod(window)
        groups = operator.groups if isinstance(operator, Convolution | TransposedConvolution) else 1
        channels = max(n for n in range(1, max(_LARGEST_BLOCK // self._taps, 1) + 1) if depth % n == 0)
        width = channels * self._taps if self._taps <= _LARGEST_BLOCK else 1
        self._shape = (groups, depth * self._taps // width, width)
        self._count, self._random = 0, np.random.default_rng(0)
        self._sums, self._products = np.zeros(self._shape), np.zeros((*self._shape, width), np.float32)
        self._origin: Array | None = None
        """Near the mean, so that float32 products keep the covariance."""

    def add(self, x: Array) -> None:
        if not x.size:
            return
        patches = np.moveaxis(self._patches(x).reshape(-1, *self._shape), 0, -1)
        if self._origin is None:
            self._origin = patches.mean(-1)
        patches = np.ascontiguousarray(patches - self._origin[..., None])
        self._count += patches.shape[-1]
        self._sums += patches.sum(-1)
        if not isinstance(self.layer.operator, TransposedConvolution):  # There, the taps meet in different outputs.
            self._products += patches @ patches.swapaxes(-1, -2)

    def _patches(self, x: Array) -> Array:
        """[positions, channels, taps]."""
        operator = self.layer.operator
        if not isinstance(operator, Convolution):
            rows = x.reshape(-1, x.shape[-1])
            rows = rows[self._chosen(len(rows)), :, None]
            if isinstance(operator, TransposedConvolution):  # Each tap reaches only some of the outputs.
                return rows.repeat(self._taps, -1) / math.prod(operator.window.strides)
            return rows
        window = operator.window
        if not all(isinstance(side, int) for pair in window.padding for side in pair):
            window = window.padded_to_same(x.shape[1:-1])
        taps = [patch for _, patch in window.taps(x, 0)]
        places = np.unravel_index(self._chosen(taps[0][..., 0].size), taps[0].shape[:-1])
        return np.stack([patch[places] for patch in taps], -1)

    def _chosen(self, count: int) -> Array:
        most = max(_POSITIONS, _POSITIONS * 64 // math.prod(self._shape))  # Narrow layers can afford more.
        return self._random.choice(count, min(most, count), replace=False)

    def rounded(self, gains: Array, input_step: float) -> RoundedWeights:
        """For an input whose channels are multiplied by `gains`, as those given to `add` were."""
        _, stored, *rest = self.layer.operands
        real = stored.tensor.real()
        (groups, blocks, width), outputs = self._shape, len(real)
        bias = rest[0].tensor.real() if rest else np.zeros(outputs, np.float32)
        by_group = real.reshape(groups, outputs // groups, self._taps, -1)
        by_group = by_group / np.broadcast_to(gains, groups * real.shape[-1]).reshape(groups, 1, 1, -1)
        # A channel of tiny weights takes coarser steps, so that its bias still fits the sums.
        scales = np.abs(by_group).reshape(outputs, -1).max(1) / LARGEST_CODE
        scales = np.maximum(scales, np.maximum(np.abs(bias) / (input_step * _LARGEST_BIAS), 2.0**-60))
        steps = by_group / scales.reshape(groups, -1, 1, 1)
        steps = steps.swapaxes(2, 3).reshape(groups, -1, blocks, width).transpose(0, 2, 3, 1)

        offset = self._sums / max(self._count, 1)
        codes = _compensated(steps, self._products / max(self._count, 1) - offset[..., None] * offset[..., None, :])
        mean = offset if self._origin is None else offset + self._origin
        drift = ((codes - steps) * mean[..., None]).sum((1, 2)).ravel() * scales
        codes = codes.transpose(0, 3, 1, 2).reshape(outputs, -1, self._taps).swapaxes(1, 2).reshape(real.shape)
        return RoundedWeights(codes.astype(np.int8, order="C"), scales, (bias - drift).astype(np.float32))


def _compensated(steps: Array, covariance: Array) -> Array:
    """Whole numbers for [..., inputs, outputs], given the covariance of [..., inputs, inputs].

    With covariance = L L', the output's squared error is that of L' (steps - codes). The last input appears alone in
    the last term of that, so the inputs are rounded from last to first, each to cancel what its term has gathered.
    """
    variances = np.diagonal(covariance, axis1=-2, axis2=-1).mean(-1)[..., None, None]
    lower = np.linalg.cholesky(
        np.where(variances > 0, covariance, 0) / np.where(variances > 0, variances, 1)
        + _DAMPING * np.eye(steps.shape[-2])
    )
    shares = (lower / np.diagonal(lower, axis1=-2, axis2=-1)[..., None, :]).swapaxes(-1, -2).astype(np.float32, "C")
    steps = steps.astype(np.float32, "C")
    codes, errors = np.empty_like(steps), np.empty_like(steps)
    for index in reversed(range(steps.shape[-2])):
        carried = (shares[..., index, None, index + 1 :] @ errors[..., index + 1 :, :])[..., 0, :]
        codes[..., index, :] = np.rint(steps[..., index, :] + carried).clip(-LARGEST_CODE, LARGEST_CODE)
        errors[..., index, :] = steps[..., index, :] - codes[..., index, :]
    return codes


def to_nearest(weights: Value, dtype: type[np.signedinteger]) -> Value:
    """Constant weights as the nearest codes, with a scale for each index of the first axis."""
    real = weights.tensor.real()
    scales = np.maximum(np.abs(real).reshape(len(real), -1).max(1) / np.iinfo(dtype).max, 2.0**-100)
    element = Element(np.dtype(dtype), Quantization(scales, 0, 0))
    return Value(element.of_shape(real.shape), weights.name, data=element.encode(real, ties_to_even=True))
