"""A model's inputs and outputs as users see them, and making arrays fit those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ulna.errors import InputError
from ulna.graph import Element, Quantization, TensorType
from ulna.graph.axis_names import hinted
from ulna.graph.types import is_float
from ulna.records import Array, Record

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@dataclass(frozen=True)
class TensorSpec(Record):
    """An input or output of a model. An extent that varies is a string: its name, or its formula."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    quantization: Quantization | None = None
    open_axes: tuple[int, ...] = ()
    """Axes of an input whose extent in `shape` is only the file's default, as a -1 in a TFLite shape signature.

    A run may have any other. The outputs' shapes are for the default.
    """

    def quantize(self, real: ArrayLike) -> Array:
        """Real numbers in this tensor's stored type, rounded and saturated if it is quantized."""
        return Element(self.dtype, self.quantization).encode(real)

    def dequantize(self, stored: ArrayLike) -> Array:
        """The real numbers that stored values stand for."""
        return Element(self.dtype, self.quantization).decode(np.asarray(stored))

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}[{', '.join(map(str, self.shape))}]"


def describe(name: str, type: TensorType) -> TensorSpec:
    shape = tuple(extent if isinstance(extent, int) else str(extent) for extent in map(hinted, type.shape))
    return TensorSpec(name, type.dtype, shape, type.quantization)


def conformed(spec: TensorSpec, given: Any) -> Array:
    """An array for spec, or an error. Python numbers have no type of their own, and take the input's."""
    try:
        array = np.asarray(given)
    except (ValueError, TypeError) as error:
        raise InputError(f"expected the input {spec}, but got no array: {error}") from error
    if isinstance(given, list | tuple | int | float) and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            typed = array.astype(spec.dtype)
        array = typed if is_float(spec.dtype) or np.array_equal(typed, array) else array
    fits = array.ndim == len(spec.shape) and all(
        axis in spec.open_axes or isinstance(extent, str) or size == extent
        for axis, (extent, size) in enumerate(zip(spec.shape, array.shape, strict=True))
    )
    if array.dtype != spec.dtype or not fits:
        problem = f"expected the input {spec}, but got {array.dtype}{list(array.shape)}"
        if spec.quantization and is_float(array.dtype):
            problem += "; the input's TensorSpec.quantize converts real values"
        raise InputError(problem)
    return array
