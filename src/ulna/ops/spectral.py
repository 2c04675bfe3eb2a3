"""Fourier transforms, and the steps around them in an audio front end."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Dimension, Element, Operator, Shape, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least, maximum
from ulna.graph.types import is_float
from ulna.records import Array


@dataclass(frozen=True)
class RealFourierTransform(Operator):
    """The complex64 spectrum over the last axes, which are first cropped or padded with zeros to `lengths`.

    The last axis keeps only its frequencies that are not negative.
    """

    lengths: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(is_float(x.dtype), f"cannot transform {x}")
        require(0 < len(self.lengths) <= x.rank, f"cannot transform {len(self.lengths)} axes of {x}")
        require(min(self.lengths) > 0, "the lengths of a transform must be positive")
        *others, last = self.lengths
        return Element(np.dtype(np.complex64)).of_shape((*x.shape[: -len(self.lengths)], *others, last // 2 + 1))

    def evaluate(self, x: Tensor) -> Array:
        axes = range(-len(self.lengths), 0)
        return np.fft.rfftn(x.real().astype(np.float64), self.lengths, axes).astype(np.complex64)


@dataclass(frozen=True)
class FourierTransform(Operator):
    """The discrete Fourier transform along an axis, which is first cropped or padded with zeros.

    The last axis holds each number's real part, and perhaps its imaginary one. The result has both.
    """

    axis: int
    length: int
    inverse: bool = False
    """The inverse divides by the length."""
    one_sided: bool = False
    """Whether the signal has real parts alone, and the spectrum only its frequencies that are not negative."""

    @property
    def points_taken(self) -> int:
        return self.length // 2 + 1 if self.one_sided and self.inverse else self.length

    def infer(self, x: TensorType) -> TensorType:
        require(is_float(x.dtype) and 0 <= self.axis < x.rank - 1, f"cannot transform axis {self.axis} of {x}")
        require(self.length > 0, "the length of a transform must be positive")
        parts = int(x.shape[-1])
        require(parts in (1, 2), f"the last axis of {x} is not a real part and perhaps an imaginary one")
        require(not self.one_sided or parts == 1 + self.inverse, f"a one-sided transform cannot take {x}")
        points = self.length // 2 + 1 if self.one_sided and not self.inverse else self.length
        given = 1 if self.one_sided and self.inverse else 2
        return x.with_shape((*x.shape[: self.axis], points, *x.shape[self.axis + 1 : -1], given))

    def evaluate(self, x: Tensor) -> Array:
        parts = x.real().astype(np.float64)
        if not x.shape[self.axis]:  # NumPy leaves the inverse of no frequencies undefined.
            parts = np.pad(parts, [(0, int(axis == self.axis)) for axis in range(parts.ndim)])
        numbers = parts[..., 0] if x.shape[-1] == 1 else _joined(parts)
        if self.one_sided and self.inverse:
            return x.element.encode(np.fft.irfft(numbers, self.length, self.axis)[..., None])
        transform = np.fft.rfft if self.one_sided else np.fft.ifft if self.inverse else np.fft.fft
        spectrum = transform(numbers, self.length, self.axis)
        return x.element.encode(np.stack([spectrum.real, spectrum.imag], -1))


@dataclass(frozen=True)
class SlidingFrames(Operator):
    """Signals [batch, samples, parts] as the whole frames [batch, frames, length, parts] that start `step` apart."""

    length: int
    step: Dimension

    def infer(self, x: TensorType) -> TensorType:
        require(
            x.rank == 3 and self.length > 0 and assume_at_least(self.step, 1) and not x.element.quantization,
            f"cannot cut {x} into frames of {self.length} that are {self.step} apart",
        )
        frames = maximum((x.shape[1] - self.length) // self.step + 1, 0)
        return x.with_shape((x.shape[0], frames, self.length, x.shape[2]))

    def evaluate(self, x: Tensor) -> Array:
        starts = np.arange(0, x.shape[1] - self.length + 1, int(self.step))
        return x.array[:, starts[:, None] + np.arange(self.length)]


@dataclass(frozen=True)
class JoinParts(Operator):
    """float32 [..., 2] as complex64 [...]."""

    def infer(self, pairs: TensorType) -> TensorType:
        return Element(np.dtype(np.complex64)).of_shape(_numbers_shape(pairs))

    def evaluate(self, pairs: Tensor) -> Array:
        return _joined(pairs.array)


@dataclass(frozen=True)
class Magnitude(Operator):
    """The absolute values of complex numbers that are float32 [..., 2]."""

    def infer(self, pairs: TensorType) -> TensorType:
        return pairs.with_shape(_numbers_shape(pairs))

    def evaluate(self, pairs: Tensor) -> Array:
        return np.asarray(np.hypot(pairs.array[..., 0], pairs.array[..., 1]))


def _numbers_shape(pairs: TensorType) -> Shape:
    require(pairs.dtype == np.float32 and pairs.shape[-1:] == (2,), f"{pairs} is not real and imaginary parts")
    return pairs.shape[:-1]


def _joined(pairs: Array) -> Array:
    return np.array(pairs, order="C").view(np.result_type(pairs, np.complex64))[..., 0]
