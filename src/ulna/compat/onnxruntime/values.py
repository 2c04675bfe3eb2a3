"""`OrtValue` and `IOBinding`, for memory of the CPU."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.compat.onnxruntime.description import type_name
from ulna.records import Array


class OrtValue:
    """It shares the memory of the array that it is made from."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, array: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._array.astype(dtype or self._array.dtype, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype.name)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor

    def update_inplace(self, array: Array) -> None:
        if (array.dtype, array.shape) != (self._array.dtype, self._array.shape):
            raise RuntimeError(f"{array.dtype}{list(array.shape)} does not fit {self._array.dtype}{self.shape()}")
        self._array[...] = array


class IOBinding:
    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, OrtValue] = {}
        self.outputs: dict[str, OrtValue | None] = {}
        """None asks for new memory in each run."""
        self.results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = OrtValue.ortvalue_from_numpy(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _require_cpu(device_type)
        self.inputs[name] = _at_address(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        self.outputs[name] = None if buffer_ptr is None else _at_address(buffer_ptr, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        return list(self.results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self.results]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self.results.clear()

    def synchronize_inputs(self) -> None:
        """Runs are synchronous."""

    synchronize_outputs = synchronize_inputs


def _require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise RuntimeError(f"Ulna has no memory on the device {device_type!r}")


def _dtype(element_type: Any) -> np.dtype[Any]:
    """From NumPy's type, or ONNX's number for it."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    from ulna.formats.onnx.file import dtype_of

    return dtype_of(element_type)


def _at_address(address: int, element_type: Any, shape: Sequence[int] | None) -> OrtValue:
    if element_type is None or shape is None or not address:
        raise ValueError("a buffer needs an address, an `element_type` and a `shape`")
    dtype = _dtype(element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(shape))
