"""Fourier transforms, as products with a table of sines and cosines, and the mel filter bank."""

from __future__ import annotations

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import terms
from ulna.formats.onnx.file import dtype_of
from ulna.formats.onnx.rows.call import Call, is_constant, row
from ulna.graph import Value, constant, require
from ulna.graph.dimensions import assume_at_least
from ulna.graph.rewrite import apply
from ulna.ops.indexing import Gather
from ulna.ops.layouts import normalized_axis, reshape, subscript
from ulna.ops.linear import Dense

_LONGEST_TRANSFORM = 4096
"""The table grows with the square of the length."""


def _transformed(x: Value, length: int, *, inverse: bool, one_sided: bool) -> Value:
    """Along the last axis but one. The last holds a real part, and perhaps an imaginary one."""
    require(length > 0 and int(x.shape[-1]) in (1, 2), f"cannot transform {x.type} with a length of {length}")
    require(not one_sided or x.shape[-1] == 1 + inverse, f"a one-sided transform cannot take {x.type}")
    if length > _LONGEST_TRANSFORM:
        raise UnsupportedError(f"transforms of more than {_LONGEST_TRANSFORM} points are not supported")
    half, real_result = length // 2 + 1, one_sided and inverse
    x = subscript(x, [..., slice(half if real_result else length), slice(None)])
    given, wanted = np.arange(int(x.shape[-2])), np.arange(half if one_sided and not inverse else length)
    waves = np.exp((2j if inverse else -2j) * np.pi * (np.outer(wanted, given) % length) / length)
    if inverse:
        waves *= np.where(one_sided & (given > 0) & (2 * given < length), 2, 1) / length
    factors = np.stack([waves, 1j * waves][: int(x.shape[-1])], -1)
    table = np.stack([factors.real] if real_result else [factors.real, factors.imag], 1)
    rows = terms.widened(reshape(x, (*x.shape[:-2], factors[0].size)))
    result = apply(Dense(), rows, constant(table.reshape(-1, factors[0].size).astype(rows.dtype)))
    return terms.cast(reshape(result, (*x.shape[:-2], *table.shape[:2])), x.dtype)


@row("DFT")
def fourier_transform(call: Call) -> Value:
    axis = normalized_axis(call.number(2, call.attribute("axis", -2)), call[0].rank)
    require(axis < call[0].rank - 1, "the last axis holds the parts of each number, and cannot be transformed")
    x, inverse, one_sided = terms.move_axis(call[0], axis, -2), call.flag("inverse"), call.flag("onesided")
    length = int(call.number(1, 2 * (x.shape[-2] - 1) if inverse and one_sided else x.shape[-2]))
    return terms.move_axis(_transformed(x, length, inverse=inverse, one_sided=one_sided), -2, axis)


@row("STFT")
def short_time_transform(call: Call) -> Value:
    signal, step, window = terms.widened(call[0]), call.dimension(1), call.optional(2)
    signal = reshape(signal, (*signal.shape, 1)) if signal.rank == 2 else signal  # PyTorch leaves out the last axis.
    require(
        signal.rank == 3 and assume_at_least(step, 1), f"cannot cut {signal.type} into frames that are {step} apart"
    )
    length = int(window.type.size if window else call.number(3, signal.shape[1]))
    require(not is_constant(call.optional(3)) or call.number(3, length) == length, "the window is not one frame long")
    starts = terms.multiply(terms.positions((signal.shape[1] - length) // step + 1), step)
    frames = apply(Gather(1), signal, terms.add(terms.along(starts, 0, 2), terms.positions(length)))
    frames = terms.multiply(frames, reshape(terms.widened(window), (length, 1))) if window else frames
    return terms.cast(_transformed(frames, length, inverse=False, one_sided=call.flag("onesided")), call[0].dtype)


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
