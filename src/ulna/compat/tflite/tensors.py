"""One subgraph as TFLite presents it: numbered tensors that are resized, allocated, written, run and read."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.compat.engine import Settings, raising
from ulna.compat.tflite.details import scalar_type, stored_shape, tensor_details
from ulna.errors import Error
from ulna.formats.tflite import read_entry
from ulna.formats.tflite.file import Signature, StoredTensor, Subgraph
from ulna.formats.tflite.flow import Flow
from ulna.records import Array
from ulna.runtime import Model


class Tensors:
    """Only the inputs and outputs have memory, unless `keeps_all` makes every layer's result an output."""

    def __init__(self, data: bytes, subgraph: Subgraph, settings: Settings, keeps_all: bool) -> None:
        self.data, self.subgraph, self.settings, self.keeps_all = data, subgraph, settings, keeps_all
        self.model: Model | None = None
        self.arrays: dict[int, Array] = {}
        self.resized: dict[int, tuple[int, ...]] = {}
        self.inputs = {f"{subgraph.tensor(index).name}#{index}": index for index in subgraph.inputs}

    def stored(self, index: int) -> StoredTensor:
        with raising(ValueError):
            return self.subgraph.tensor(operator.index(index))

    def shape(self, index: int) -> tuple[int, ...]:
        if index in self.resized:
            return self.resized[index]
        return self.arrays[index].shape if index in self.arrays else stored_shape(self.stored(index))

    def details(self, index: int) -> dict[str, Any]:
        with raising(ValueError):
            return tensor_details(self.stored(index), self.shape(index))

    def resize(self, index: int, shape: Sequence[int], strict: bool = False) -> None:
        if index not in self.subgraph.inputs:
            raise RuntimeError(f"tensor {index} is not an input, so it cannot be resized")
        old, new = self.shape(index), tuple(shape)
        changed = {axis for axis, (before, after) in enumerate(zip(old, new, strict=False)) if before != after}
        if min(new, default=0) < 0:
            raise RuntimeError(f"the shape {list(new)} has a negative extent")
        if strict and (len(old) != len(new) or not changed <= set(self.stored(index).open_axes)):
            raise RuntimeError(f"cannot resize {list(old)} to {list(new)}: `strict` lets only axes marked -1 change")
        if new != old:
            self.resized[index], self.model = new, None

    def allocate(self) -> None:
        if self.model:
            return
        with raising(RuntimeError):
            outputs = list(self.subgraph.outputs)
            if self.keeps_all:
                written = [key for layer in Flow(self.subgraph).layers for key in layer.outputs if key is not None]
                outputs += [key for key in written if key >= 0 and not self.subgraph.tensor(key).refusal]
            named = [(str(index), index) for index in dict.fromkeys(outputs)]
            entry = Signature(self.subgraph.index, list(self.inputs.items()), named)
            shapes = {
                name: self.shape(index)
                for name, index in self.inputs.items()
                if self.shape(index) != stored_shape(self.stored(index))
            }
            model = self.settings.load_part(
                self.data, (entry, shapes), lambda: read_entry(self.subgraph.file, entry, shapes)
            )
        for (_, index), spec in zip([*entry.inputs, *named], [*model.inputs, *model.outputs], strict=True):
            shape = [extent for extent in spec.shape if isinstance(extent, int)]
            self.arrays[index] = np.zeros(shape if len(shape) == len(spec.shape) else self.shape(index), spec.dtype)
        self.model = model

    def memory(self, index: int) -> Array:
        """The array that a run reads or has written; for a constant, a read-only one."""
        if self.model and index in self.arrays:
            return self.arrays[index]
        tensor = self.stored(index)
        with raising(ValueError):
            if tensor.content:
                array = tensor.constant().tensor.array.view()
                array.flags.writeable = False
                return array
        if not self.model:
            raise ValueError(f"tensor {index} has no memory yet: call allocate_tensors() first")
        raise ValueError(f"tensor {index} is not kept: that needs experimental_preserve_all_tensors=True")

    def write(self, index: int, value: Any) -> None:
        target, array = self.memory(index), np.asarray(value)
        if (array.dtype, array.shape) != (target.dtype, target.shape):
            tensor = self.stored(index)
            raise ValueError(
                f"Cannot set tensor {index} ({tensor.name!r}): expected "
                f"{np.dtype(scalar_type(tensor))}{list(target.shape)}, but got {array.dtype}{list(array.shape)}"
            )
        if not target.flags.writeable:
            raise ValueError(f"Cannot set tensor {index}: it is a constant of the model")
        target[...] = array

    def invoke(self) -> None:
        if not self.model:
            raise RuntimeError("the model is not ready: call allocate_tensors() first")
        arrays = self.arrays
        try:  # A context manager would take a good part of the smallest models' time.
            results = self.model.run({name: arrays[index] for name, index in self.inputs.items()})
        except Error as error:
            raise RuntimeError(str(error)) from error
        for name, array in results.items():
            arrays[int(name)] = array
