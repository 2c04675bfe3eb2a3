"""Fourier transforms, and the mel filter bank."""

from __future__ import annotations

import numpy as np

from ulna.formats import terms
from ulna.formats.onnx.file import dtype_of
from ulna.formats.onnx.rows.call import Call, is_constant, row
from ulna.graph import Value, constant, require
from ulna.graph.rewrite import apply
from ulna.ops.layouts import normalized_axis, reshape
from ulna.ops.spectral import FourierTransform, SlidingFrames


@row("DFT")
def fourier_transform(call: Call) -> Value:
    x, inverse, one_sided = call[0], call.flag("inverse"), call.flag("onesided")
    axis = normalized_axis(call.number(2, call.attribute("axis", -2)), x.rank)
    require(axis < x.rank - 1, "the last axis holds the parts of each number, and cannot be transformed")
    length = int(call.number(1, 2 * (x.shape[axis] - 1) if inverse and one_sided else x.shape[axis]))
    return apply(FourierTransform(axis, length, inverse, one_sided), x)


@row("STFT")
def short_time_transform(call: Call) -> Value:
    signal, step, window = terms.widened(call[0]), call.dimension(1), call.optional(2)
    signal = reshape(signal, (*signal.shape, 1)) if signal.rank == 2 else signal  # PyTorch leaves out the last axis.
    require(signal.rank == 3, f"{signal.type} is not a batch of signals")
    length = int(window.type.size if window else call.number(3, signal.shape[1]))
    require(not is_constant(call.optional(3)) or call.number(3, length) == length, "the window is not one frame long")
    frames = apply(SlidingFrames(length, step), signal)
    frames = terms.multiply(frames, reshape(terms.widened(window), (length, 1))) if window else frames
    return terms.cast(apply(FourierTransform(2, length, one_sided=call.flag("onesided")), frames), call[0].dtype)


@row("MelWeightMatrix")
def mel_filters(call: Call) -> Value:
    count, length, rate, low, high = map(call.number, range(5))
    require(min(count, length, rate) > 0 and 0 <= low <= high <= rate / 2, "the filters do not fit the spectrum")
    first, last = 2595 * np.log10(1 + np.array([low, high]) / 700)
    hertz = 700 * (10 ** (np.linspace(first, last, count + 2, endpoint=False) / 2595) - 1)
    edges, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, center, right = edges[:-2], edges[1:-1], edges[2:]
    rising, falling = (bins - left) / np.maximum(center - left, 1), (right - bins) / np.maximum(right - center, 1)
    weights = np.where(bins == center, 1, np.maximum(np.where(bins < center, rising, falling), 0))
    return constant(weights.astype(dtype_of(call.attribute("output_datatype"))))
