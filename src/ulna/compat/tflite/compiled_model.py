"""LiteRT's `CompiledModel` and its `TensorBuffer`, over the `Interpreter`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from ulna.compat.engine import BACKENDS, is_present
from ulna.compat.tflite.compiled_options import Environment, HardwareAccelerator, Options
from ulna.compat.tflite.delegates import Delegate
from ulna.compat.tflite.details import scalar_type
from ulna.compat.tflite.interpreter import Interpreter
from ulna.compat.tflite.tensors import Tensors
from ulna.formats.tflite import entry_point
from ulna.records import Array

_PLACEHOLDER = "<placeholder signature>"
"""LiteRT's key for the main subgraph of a file without signatures."""
_HOST_MEMORY = 1


class TensorBuffer:
    """As in LiteRT, it is read and written as bytes, from its start and whatever their type."""

    def __init__(self, array: Array) -> None:
        self._array: Array | None = array

    @classmethod
    def create_from_host_memory(cls, data_array: Array) -> TensorBuffer:
        """It shares the array's memory."""
        if not isinstance(data_array, np.ndarray) or not data_array.flags.c_contiguous:
            raise ValueError("data_array must be a C-contiguous NumPy array")
        return cls(data_array.reshape(-1))

    def write(self, data_array: Array) -> None:
        if not isinstance(data_array, np.ndarray):
            raise ValueError("data_array must be a NumPy array")
        self._head(data_array.size, data_array.dtype)[...] = data_array.reshape(-1)

    def read(self, num_elements: int, output_dtype: DTypeLike) -> Array:
        return self._head(num_elements, output_dtype).copy()

    def get_tensor_details(self) -> dict[str, Any]:
        return {"dtype": self._memory.dtype.name, "shape": list(self._memory.shape)}

    def destroy(self) -> None:
        self._array = None

    @property
    def _memory(self) -> Array:
        if self._array is None:
            raise ValueError("TensorBuffer has been destroyed")
        return self._array

    def _head(self, count: int, dtype: DTypeLike) -> Array:
        if not 0 <= (size := count * np.dtype(dtype).itemsize) <= self._memory.nbytes:
            raise RuntimeError(f"{size} bytes do not fit a tensor buffer of {self._memory.nbytes}")
        return self._memory.reshape(-1).view(np.uint8)[:size].view(dtype)


class CompiledModel:
    """A signature is compiled when it is first used, and again after an input is resized."""

    def __init__(self, source: Mapping[str, Any], accelerators: Any, environment: Any, options: Any) -> None:
        if options is not None and accelerators is not None:
            raise ValueError("Pass either options or hardware_accel, not both.")
        options = options or Options(HardwareAccelerator.CPU if accelerators is None else accelerators)
        threads = options.cpu_options.num_threads if options.cpu_options else 0
        try:
            self._interpreter = Interpreter(
                **source,
                experimental_delegates=_delegates(options.hardware_accelerators),
                num_threads=threads if threads > 0 else None,
            )
        except ValueError as error:
            raise RuntimeError(str(error)) from error
        self._signatures = self._interpreter._signatures or {_PLACEHOLDER: entry_point(self._interpreter._file, None)}
        self.environment = environment or Environment()

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike[str],
        hardware_accel: Any = None,
        environment: Any = None,
        options: Any = None,
    ) -> Self:
        return cls({"model_path": model_path}, hardware_accel, environment, options)

    @classmethod
    def from_buffer(
        cls, model_data: bytes, hardware_accel: Any = None, environment: Any = None, options: Any = None
    ) -> Self:
        return cls({"model_content": model_data}, hardware_accel, environment, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._signatures = {}
        vars(self).pop("_interpreter", None)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {key: {side: list(self._ends(key, side)) for side in ("inputs", "outputs")} for key in self._signatures}

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        return {"key": self._key(index), **self.get_signature_list()[self._key(index)]}

    def get_num_signatures(self) -> int:
        return len(self._signatures)

    def get_signature_index(self, key: str) -> int:
        return list(self._signatures).index(key) if key in self._signatures else -1

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Any]:
        return self._details(signature_key, "inputs")

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Any]:
        return self._details(signature_key, "outputs")

    def get_input_buffer_requirements(self, input_index: int, signature_index: int = 0) -> dict[str, Any]:
        return _requirements(self.create_input_buffers(signature_index)[input_index])

    def get_output_buffer_requirements(self, output_index: int, signature_index: int = 0) -> dict[str, Any]:
        return _requirements(self.create_output_buffers(signature_index)[output_index])

    def is_fully_accelerated(self) -> bool:
        """Whether no layer is left to NumPy."""
        models = (self._allocated(key).model for key in self._signatures)
        return all(entry.backend != BACKENDS["CpuRef"] for model in models if model for entry in model.placement)

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        return self._buffer(signature_key, "inputs", input_name)

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        return self._buffer(signature_key, "outputs", output_name)

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        key = self._key(signature_index)
        return [self._buffer(key, "inputs", name) for name in self._ends(key, "inputs")]

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        key = self._key(signature_index)
        return [self._buffer(key, "outputs", name) for name in self._ends(key, "outputs")]

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        key = self._key(signature_index)
        self.resize_input_tensor_by_name(key, list(self._ends(key, "inputs"))[input_index], dims, strict)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        if signature_key not in self._signatures or input_name not in self._ends(signature_key, "inputs"):
            raise ValueError(f"there is no input {input_name!r} in a signature {signature_key!r}")
        self._tensors(signature_key).resize(self._ends(signature_key, "inputs")[input_name], list(dims), strict)

    def run_by_index(
        self, signature_index: int, input_buffers: Sequence[TensorBuffer], output_buffers: Sequence[TensorBuffer]
    ) -> None:
        key = self._key(signature_index)
        inputs, outputs = self._ends(key, "inputs"), self._ends(key, "outputs")
        if (len(input_buffers), len(output_buffers)) != (len(inputs), len(outputs)):
            raise RuntimeError(f"the signature takes {len(inputs)} input buffer(s) and {len(outputs)} for outputs")
        self.run_by_name(
            key, dict(zip(inputs, input_buffers, strict=True)), dict(zip(outputs, output_buffers, strict=True))
        )

    def run_by_name(
        self, signature_key: str, input_map: Mapping[str, TensorBuffer], output_map: Mapping[str, TensorBuffer]
    ) -> None:
        tensors = self._allocated(signature_key)
        inputs, outputs = self._ends(signature_key, "inputs"), self._ends(signature_key, "outputs")
        if input_map.keys() != inputs.keys() or not output_map.keys() <= outputs.keys():
            raise RuntimeError(f"the signature has the inputs {list(inputs)} and the outputs {list(outputs)}")
        for name, buffer in input_map.items():
            target = tensors.memory(inputs[name])
            target[...] = buffer._head(target.size, target.dtype).reshape(target.shape)
        self._interpreter._invoke(tensors)
        for name, buffer in output_map.items():
            buffer.write(tensors.memory(outputs[name]))

    def _key(self, index: int) -> str:
        if not 0 <= index < len(self._signatures):
            raise RuntimeError(f"there is no signature {index}; the model has {len(self._signatures)}")
        return list(self._signatures)[index]

    def _tensors(self, key: str) -> Tensors:
        if key not in self._signatures:
            raise RuntimeError(f"there is no signature {key!r}; the model has {list(self._signatures)}")
        return self._interpreter._tensors(self._signatures[key].subgraph)

    def _allocated(self, key: str) -> Tensors:
        (tensors := self._tensors(key)).allocate()
        return tensors

    def _ends(self, key: str, side: str) -> dict[str, int]:
        """The indices of a signature's "inputs" or "outputs", by name."""
        return dict(getattr(self._signatures[key], side))

    def _details(self, key: str, side: str) -> dict[str, Any]:
        tensors = self._allocated(key) if side == "outputs" else self._tensors(key)
        return {
            name: {
                "name": tensors.stored(index).name,
                "index": index,
                "dtype": np.dtype(scalar_type(tensors.stored(index))).name,
                "shape": list(tensors.shape(index)),
            }
            for name, index in self._ends(key, side).items()
        }

    def _buffer(self, key: str, side: str, name: str) -> TensorBuffer:
        if not (details := self._details(key, side).get(name)):
            raise RuntimeError(f"{name!r} is not among the {side} of the signature {key!r}")
        return TensorBuffer(np.zeros(details["shape"], details["dtype"]))


def _requirements(buffer: TensorBuffer) -> dict[str, Any]:
    return {"buffer_size": buffer._memory.nbytes, "supported_types": [_HOST_MEMORY]}


def _delegates(accelerators: int) -> list[Delegate]:
    """An accelerator that the machine lacks is skipped, unless that leaves none."""
    if accelerators & HardwareAccelerator.GPU and is_present("GpuAcc"):
        return [Delegate("libarmnnDelegate.so", {"backends": "GpuAcc"})]
    if not accelerators & HardwareAccelerator.CPU:
        raise RuntimeError("Ulna has none of the accelerators that were asked for: add HardwareAccelerator.CPU")
    return []
