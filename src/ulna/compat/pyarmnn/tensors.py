"""Shapes, tensor descriptions, and the tensors that go in and out of a run."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ulna.compat.engine import raising
from ulna.compat.pyarmnn.enumerations import CONSTANTS
from ulna.formats.armnn.network import element
from ulna.graph import Element, Quantization
from ulna.graph.types import DType, code_range
from ulna.records import Array, as_dtype

__all__ = [
    "ConstTensor",
    "Tensor",
    "TensorInfo",
    "TensorShape",
    "dequantize",
    "from_output_tensor",
    "make_input_tensors",
    "make_output_tensors",
    "quantize",
    "workload_tensors_to_ndarray",
]

_QUANTIZED = {"QAsymmU8": "uint8", "QSymmS8": "int8", "QAsymmS8": "int8", "QSymmS16": "int16"}
_PLAIN = {"Float16": "float16", "Float32": "float32", "BFloat16": "bfloat16"}
_PLAIN |= {"Signed32": "int32", "Signed64": "int64", "Boolean": "bool"}
_DTYPES = {CONSTANTS[f"DataType_{name}"]: dtype for name, dtype in (_QUANTIZED | _PLAIN).items()}
DATA_TYPES = {dtype: number for number, dtype in _DTYPES.items()}
"""By NumPy's name. int8 is QAsymmS8."""


class TensorShape:
    def __init__(self, extents: Iterable[int] = ()) -> None:
        self._extents = list(map(_extent, extents))

    def GetNumDimensions(self) -> int:
        return len(self._extents)

    def GetNumElements(self) -> int:
        return math.prod(self._extents) if self._extents else 0

    def __len__(self) -> int:
        return len(self._extents)

    def __iter__(self) -> Iterator[int]:
        return iter(self._extents)

    def __getitem__(self, axis: int | slice) -> Any:
        return tuple(self._extents[axis]) if isinstance(axis, slice) else self._extents[self._checked(axis)]

    def __setitem__(self, axis: int, extent: int) -> None:
        self._extents[self._checked(axis)] = _extent(extent)

    def _checked(self, axis: int) -> int:
        if not -len(self) <= axis < len(self):
            raise ValueError(f"a shape of {len(self)} dimensions has no axis {axis}")
        return axis

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorShape | tuple | list) and self._extents == list(other)

    def __repr__(self) -> str:
        extents = ", ".join(map(str, self))
        return f"TensorShape{{Shape({extents}), NumDimensions: {len(self)}, NumElements: {self.GetNumElements()}}}"


def _extent(given: float) -> int:
    """PyArmNN takes a whole float, such as `height / 2`."""
    if given < 0 or given != int(given):
        raise ValueError(f"an extent cannot be {given}")
    return int(given)


class TensorInfo:
    def __init__(
        self,
        shape: Iterable[int] | TensorInfo | None = None,
        dataType: int = DATA_TYPES["float32"],
        quantizationScale: float = 0.0,
        quantizationOffset: int = 0,
        isConstant: bool = False,
    ) -> None:
        if isinstance(shape, TensorInfo):
            vars(self).update(copy.deepcopy(vars(shape)))
            return
        self.SetShape(() if shape is None else shape)
        self.SetDataType(dataType)
        self.SetQuantizationScale(1.0 if shape is None else quantizationScale)
        self.SetQuantizationOffset(quantizationOffset)
        self.SetQuantizationDim(None)
        self.SetConstant(isConstant)

    @classmethod
    def of(cls, stored: Element, shape: Sequence[int]) -> TensorInfo:
        """Arm NN gives a scalar the shape [1]."""
        if stored.dtype.name not in DATA_TYPES:
            raise RuntimeError(f"PyArmNN has no data type for {stored.dtype}: use ulna.load")
        info = cls(shape or (1,), DATA_TYPES[stored.dtype.name])
        if quantization := stored.quantization:
            info.SetQuantizationScales(quantization.scales)
            info.SetQuantizationOffset(quantization.zero_points[0])
            info.SetQuantizationDim(quantization.axis)
        return info

    @property
    def dtype(self) -> DType:
        return as_dtype(_DTYPES[self._type])

    @property
    def element(self) -> Element:
        return element(self.dtype.name, self._scales, self._offset, self._axis)

    def GetShape(self) -> TensorShape:
        return self._shape

    def SetShape(self, shape: Iterable[int]) -> None:
        self._shape = TensorShape(shape)

    def GetDataType(self) -> int:
        return self._type

    def SetDataType(self, type: int) -> None:
        if operator.index(type) not in _DTYPES:
            raise ValueError(f"there is no data type {type}")
        self._type = int(type)

    def GetQuantizationScale(self) -> float:
        return self._scales[0]

    def SetQuantizationScale(self, scale: float) -> None:
        self.SetQuantizationScales([scale])

    def GetQuantizationScales(self) -> list[float]:
        return list(self._scales)

    def SetQuantizationScales(self, scales: Sequence[float]) -> None:
        self._scales: list[float] = np.ravel(np.array(scales, np.float32)).tolist() or [0.0]

    def GetQuantizationOffset(self) -> int:
        return self._offset

    def SetQuantizationOffset(self, offset: int) -> None:
        self._offset = operator.index(offset)

    def GetQuantizationDim(self) -> int | None:
        return self._axis

    def SetQuantizationDim(self, axis: int | None) -> None:
        self._axis = axis

    def HasMultipleQuantizationScales(self) -> bool:
        return len(self._scales) > 1

    HasPerAxisQuantization = HasMultipleQuantizationScales

    def IsConstant(self) -> bool:
        return self._is_constant

    def SetConstant(self, IsConstant: bool = True) -> None:
        self._is_constant = bool(IsConstant)

    def IsQuantized(self) -> bool:
        return _DTYPES[self._type] in _QUANTIZED.values()

    def IsTypeSpaceMatch(self, other: TensorInfo) -> bool:
        same_codes = (self._scales, self._offset) == (other._scales, other._offset)
        return self._type == other._type and (same_codes or not self.IsQuantized())

    def GetNumDimensions(self) -> int:
        return len(self._shape)

    def GetNumElements(self) -> int:
        return self._shape.GetNumElements()

    def GetNumBytes(self) -> int:
        return self.GetNumElements() * self.dtype.itemsize

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(self) == vars(other)

    def __repr__(self) -> str:
        """Only versions that could make an info constant print whether it is."""
        return (
            f"TensorInfo{{DataType: {self._type}, IsQuantized: {self.IsQuantized():d}, "
            f"QuantizationScale: {self._scales[0]:f}, QuantizationOffset: {self._offset}, "
            f"{'IsConstant: 1, ' * self._is_constant}"
            f"NumDimensions: {self.GetNumDimensions()}, NumElements: {self.GetNumElements()}}}"
        )


class _BaseTensor:
    _info: TensorInfo
    _memory: Array

    def get_memory_area(self) -> Array:
        return self._memory

    def GetInfo(self) -> TensorInfo:
        return self._info

    def GetShape(self) -> TensorShape:
        return self._info.GetShape()

    def GetDataType(self) -> int:
        return self._info.GetDataType()

    def GetNumBytes(self) -> int:
        return self._info.GetNumBytes()

    def GetNumElements(self) -> int:
        return self._info.GetNumElements()

    def GetNumDimensions(self) -> int:
        return self._info.GetNumDimensions()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}{{DataType: {self.GetDataType()}, NumBytes: {self.GetNumBytes()}, "
            f"NumDimensions: {self.GetNumDimensions()}, NumElements: {self.GetNumElements()}}}"
        )


class Tensor(_BaseTensor):
    """Flat memory for an output. A copy shares it."""

    def __init__(self, info: TensorInfo | Tensor | None = None) -> None:
        if isinstance(info, Tensor):
            self._info, self._memory = TensorInfo(info._info), info._memory
        else:
            self._info = _copied(info)
            self._memory = np.zeros(self._info.GetNumElements(), self._info.dtype)


class ConstTensor(_BaseTensor):
    """An array with the info's type and number of elements, in any shape. It is not copied."""

    def __init__(self, info: TensorInfo | _BaseTensor | None = None, data: Array | None = None) -> None:
        if isinstance(info, _BaseTensor):
            data, info = info._memory, info._info
        self._info = _copied(info)
        data = np.zeros(0, self._info.dtype) if info is None else data
        if not isinstance(data, np.ndarray):
            raise TypeError(f"the data must be a NumPy array, not {type(data).__name__}")
        if data.dtype != self._info.dtype:
            raise TypeError(f"expected data of type {self._info.dtype}, but got {data.dtype}")
        if data.size != self.GetNumElements():
            raise ValueError(f"the shape {list(self.GetShape())} needs {self.GetNumElements()} values, not {data.size}")
        self._memory = data


def _copied(info: TensorInfo | None) -> TensorInfo:
    if not isinstance(info, TensorInfo | None):
        raise ValueError(f"expected a TensorInfo, not {type(info).__name__}")
    return TensorInfo(info)


def shaped(tensor: _BaseTensor) -> Array:
    return tensor.get_memory_area().reshape(tuple(tensor.GetShape()) or -1)


def make_input_tensors(
    inputs_binding_info: Sequence[tuple[int, TensorInfo]], input_data: Sequence[Array]
) -> list[tuple[int, ConstTensor]]:
    if len(inputs_binding_info) != len(input_data):
        raise ValueError(f"there are {len(inputs_binding_info)} bindings, but {len(input_data)} arrays")
    return [(id, ConstTensor(info, data)) for (id, info), data in zip(inputs_binding_info, input_data, strict=True)]


def make_output_tensors(outputs_binding_info: Sequence[tuple[int, TensorInfo]]) -> list[tuple[int, Tensor]]:
    return [(id, Tensor(info)) for id, info in outputs_binding_info]


def workload_tensors_to_ndarray(workload_tensors: Sequence[tuple[int, _BaseTensor]]) -> list[Array]:
    """Views, which the next run overwrites."""
    return [shaped(tensor) for _, tensor in workload_tensors]


def from_output_tensor(tensor: Tensor) -> tuple[Array, TensorInfo]:
    return tensor.get_memory_area(), tensor.GetInfo()


def quantize(value: Any, scale: float, offset: int, target_dtype: str) -> Any:
    """A number gives an int, and an array an array."""
    if isinstance(value, int | float | np.generic):
        return _quantized_number(float(value), scale, offset, target_dtype)
    if np.isnan(value).any():
        raise ValueError("NaN cannot be quantized")
    return Element(_code_type(target_dtype)).saturate(_element(scale, offset).encode(value))[()]


@functools.lru_cache(4096)
def _quantized_number(value: float, scale: float, offset: int, dtype: str) -> int:
    """Programs convert images one pixel at a time."""
    return int(quantize([value], scale, offset, dtype)[0])


def dequantize(value: Any, scale: float, offset: int, from_dtype: str) -> Any:
    """A number gives a float, and an array an array."""
    codes, (low, high) = np.asarray(value), code_range(_code_type(from_dtype))
    if not ((low <= codes) & (codes <= high)).all():
        raise ValueError(f"{value} is not within the range of {from_dtype}")
    real = _element(scale, offset).decode(codes)
    return real if real.ndim else real.item()


def _code_type(name: str) -> DType:
    if name not in ("uint8", "int8", "int16", "int32"):
        raise ValueError(f"the type must be uint8, int8, int16 or int32, not {name!r}")
    return np.dtype(name)


@functools.lru_cache(64)
def _element(scale: float, offset: int) -> Element:
    """Of the widest type, since PyArmNN lets an offset lie outside the range of the codes."""
    with raising(ValueError):
        return Element(np.dtype(np.int32), Quantization(scale, offset))
