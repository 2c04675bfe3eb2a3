"""Tensor types. Quantization is part of the type, so a value always says what its codes mean."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ulna.errors import ModelError
from ulna.forking import cached_property
from ulna.graph.dimensions import Dimension, Shape, Symbolic, assume_at_least, assume_equal, product
from ulna.records import Array, Record, as_dtype

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

DType: TypeAlias = np.dtype[Any]


@functools.cache
def name_of(dtype: DType) -> str:
    """NumPy works the name out each time, and `require` builds its messages whether or not they are needed."""
    return str(dtype)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")


def code_range(dtype: DType) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return limits.min, limits.max


def round_half_away(values: Array) -> Array:
    """C's `round`. Adding a half and truncating would be wrong just below a tie."""
    whole = np.trunc(values)
    with np.errstate(invalid="ignore"):
        return whole + np.copysign(np.abs(values - whole) >= 0.5, values).astype(values.dtype)


@dataclass(frozen=True, init=False, repr=False)
class Quantization(Record):
    """real = scale * (code - zero point), with one pair for the tensor or one for each index of `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None

    def __init__(self, scales: ArrayLike, zero_points: ArrayLike = 0, axis: int | None = None) -> None:
        with np.errstate(all="ignore"):
            scale_array, zero_array = (
                np.ravel(scales).astype(np.float32),
                np.ravel(zero_points).astype(np.int64),
            )
        count = len(scale_array)
        if not count or not (np.isfinite(scale_array) & (scale_array > 0)).all():
            raise ModelError("a quantization scale must be positive and finite")
        if len(zero_array) not in (1, count):
            raise ModelError(f"{count} quantization scales have {len(zero_array)} zero points")
        if count > 1 and axis is None:
            raise ModelError(f"{count} quantization scales need an axis")
        object.__setattr__(self, "scales", tuple(scale_array.tolist()))
        object.__setattr__(self, "zero_points", tuple(np.broadcast_to(zero_array, count).tolist()))
        object.__setattr__(self, "axis", axis if count > 1 else None)

    @property
    def scale(self) -> float:
        """The scale of a tensor that has only one."""
        if self.axis is not None:
            raise ModelError("one scale for the whole tensor is needed, not one for each channel")
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        """The zero point of a tensor that has only one."""
        if len(set(self.zero_points)) > 1:
            raise ModelError("one zero point for the whole tensor is needed, not one for each channel")
        return self.zero_points[0]

    def __repr__(self) -> str:
        if self.axis is None:
            return f"Quantization({self.scale:.9g}, {self.zero_point})"
        return f"Quantization({len(self.scales)} scales on axis {self.axis})"


@dataclass(frozen=True)
class Element(Record):
    """How one number is stored: a tensor's type without its shape."""

    dtype: DType
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        if self.quantization:
            if self.dtype.kind not in "iu":
                raise ModelError(f"{self.dtype} cannot be quantized")
            low, high = code_range(self.dtype)
            if not low <= min(self.quantization.zero_points) <= max(self.quantization.zero_points) <= high:
                raise ModelError(f"a zero point lies outside the range of {self.dtype}")

    @property
    def scale(self) -> float:
        """The one scale; 1 where there is no quantization."""
        return self.quantization.scale if self.quantization else 1.0

    @property
    def zero_point(self) -> int:
        """The one zero point; 0 where there is no quantization."""
        return self.quantization.zero_point if self.quantization else 0

    def scales(self, rank: int) -> Array:
        """The float32 scales, shaped to broadcast against a tensor of that rank."""
        return self._along_axis(self.quantization.scales if self.quantization else 1, np.float32, rank)

    def zero_points(self, rank: int) -> Array:
        """The int64 zero points, shaped to broadcast against a tensor of that rank."""
        return self._along_axis(self.quantization.zero_points if self.quantization else 0, np.int64, rank)

    def _along_axis(self, values: ArrayLike, dtype: DTypeLike, rank: int) -> Array:
        axis = self.quantization.axis if self.quantization else None
        return np.array(values, dtype).reshape([-1 if index == axis else 1 for index in range(rank)])

    def decode(self, stored: Array) -> Array:
        """The numbers that stored values stand for. Quantized and 16-bit float types give float32."""
        if self.quantization:
            if self.dtype.itemsize <= 2:  # The steps are exact in float32, so this too rounds once, in less memory.
                real = stored.astype(np.float32)
                real -= self.zero_points(stored.ndim).astype(np.float32)
                with np.errstate(over="ignore"):
                    real *= self.scales(stored.ndim)
                return np.asarray(real)
            centered = stored.astype(np.int64) - self.zero_points(stored.ndim)
            return np.asarray(centered * self.scales(stored.ndim).astype(np.float64), np.float32)
        return stored.astype(np.float32) if is_float(self.dtype) and self.dtype.itemsize == 2 else stored

    def encode(self, real: ArrayLike, *, ties_to_even: bool = False) -> Array:
        """Store numbers. Quantizing divides in float32, rounds and saturates; NaN becomes the zero point."""
        with np.errstate(all="ignore"):
            if not self.quantization:
                return np.asarray(real).astype(self.dtype, copy=False)
            values = np.asarray(real, np.float32)
            steps = np.nan_to_num(values / self.scales(values.ndim))
            rounded = (np.rint(steps) if ties_to_even else round_half_away(steps)).astype(np.float64)
            return self.saturate(rounded + self.zero_points(values.ndim))

    def saturate(self, codes: Array) -> Array:
        return np.asarray(np.clip(codes, *code_range(self.dtype))).astype(self.dtype)

    def of_shape(self, shape: Iterable[Dimension]) -> TensorType:
        return TensorType(self, tuple(shape))

    def __str__(self) -> str:
        return f"{self.dtype} with {self.quantization}" if self.quantization else name_of(self.dtype)


FLOAT32 = Element(np.dtype(np.float32))


@dataclass(frozen=True)
class TensorType(Record):
    """All that is known of a tensor without its values."""

    element: Element
    shape: Shape

    def __post_init__(self) -> None:
        shape = tuple([extent if isinstance(extent, Symbolic) else int(extent) for extent in self.shape])
        object.__setattr__(self, "shape", shape)
        if not all(assume_at_least(extent, 0) for extent in shape if isinstance(extent, Symbolic) or extent < 0):
            raise ModelError(f"the shape {list(shape)} has a negative extent")
        if self.quantization and (axis := self.quantization.axis) is not None:
            count = len(self.quantization.scales)
            if not (0 <= axis < len(shape) and assume_equal(shape[axis], count)):
                raise ModelError(f"{count} quantization scales do not fit axis {axis} of {list(shape)}")

    @property
    def dtype(self) -> DType:
        return self.element.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.element.quantization

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dimension:
        return product(self.shape)

    @cached_property
    def is_static(self) -> bool:
        return not any(isinstance(extent, Symbolic) for extent in self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        """Raises `UndecidableError` if an extent is symbolic."""
        return tuple(map(int, self.shape))

    @property
    def static_bytes(self) -> int:
        return math.prod(self.static_shape) * self.dtype.itemsize

    def with_shape(self, shape: Iterable[Dimension]) -> TensorType:
        return TensorType(self.element, tuple(shape))

    def __str__(self) -> str:
        return f"{name_of(self.dtype)}{list(self.shape)}"
