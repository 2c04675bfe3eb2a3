"""Fourier transforms. A complex number is (real, imaginary) along a last axis of 2, as ACL's two channels are."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from ulna.builder import Tensor
from ulna.builder.steps import integers, one_of
from ulna.builder.tensor import Operand, value_of
from ulna.graph import require
from ulna.graph.rewrite import apply
from ulna.graph.types import is_float
from ulna.ops.layouts import normalized_axis
from ulna.ops.spectral import FourierTransform

_IS_INVERSE = {"forward": False, "inverse": True}


def fft1d(x: Operand, axis: int = -1, *, direction: str = "forward", real: bool = False) -> Tensor:
    """The "forward" or "inverse" transform, of any length. The inverse divides by the length.

    x is [..., 2], or [..., 1] for real numbers, and `axis` counts the axes before that one. The result is [..., 2], or
    with `real` only its real parts, [..., 1].
    """
    return _transform(x, [operator.index(axis)], direction, real)


def fft2d(x: Operand, axes: Sequence[int] = (-1, -2), *, direction: str = "forward", real: bool = False) -> Tensor:
    """`fft1d` along two axes."""
    require(len(listed := integers(axes)) == 2, f"expected two axes, not {axes!r}")
    return _transform(x, listed, direction, real)


def _transform(x: Operand, axes: Sequence[int], direction: str, real: bool) -> Tensor:
    given, inverse = value_of(x), one_of(_IS_INVERSE, direction)
    require(
        is_float(given.dtype) and given.rank > 1 and given.shape[-1] in (1, 2),
        f"expected floats with a last axis of 2, or of 1 for real numbers, not {given.type}",
    )
    require(not real or given.shape[-1] == 2, "the input and the output cannot both be real")
    axes = [normalized_axis(axis, given.rank - 1) for axis in axes]
    require(len(set(axes)) == len(axes), "the axes must differ")
    value = value_of(Tensor(given).astype("float32")) if given.dtype.itemsize == 2 else given
    for axis in axes:
        value = apply(FourierTransform(axis, int(value.shape[axis]), inverse), value)
    return Tensor(value)[..., : 1 if real else 2].astype(given.dtype)
