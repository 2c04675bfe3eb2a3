"""The loaded model, as a user holds it."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ulna.backends import Backend
from ulna.errors import Error, InputError
from ulna.graph import Element, Quantization, TensorType
from ulna.graph.types import is_float
from ulna.records import Array, Record
from ulna.runtime.pipeline import Pipeline, Placement, Runner


@dataclass(frozen=True)
class TensorSpec(Record):
    """An input or output of a model. An extent that varies is a string: its name, or its formula."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    quantization: Quantization | None = None

    def quantize(self, real: ArrayLike) -> Array:
        """Real numbers in this tensor's stored type, rounded and saturated if it is quantized."""
        return Element(self.dtype, self.quantization).encode(real)

    def dequantize(self, stored: ArrayLike) -> Array:
        """The real numbers that stored values stand for."""
        return Element(self.dtype, self.quantization).decode(np.asarray(stored))

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}[{', '.join(map(str, self.shape))}]"


def describe(name: str, type: TensorType) -> TensorSpec:
    shape = tuple(extent if isinstance(extent, int) else str(extent) for extent in type.shape)
    return TensorSpec(name, type.dtype, shape, type.quantization)


@dataclass(frozen=True, eq=False)
class CompiledModel(Record):
    """All that a `Model` is made from, and one entry of the cache."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    initial_state: tuple[Array, ...]
    pipeline: Pipeline


class Model:
    """A model that is ready to run. `ulna.load` makes one.

    Many threads may run it at once. If it has recurrent state, they take turns.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    """In the file's order, duplicates kept."""
    placement: tuple[Placement, ...]

    def __init__(self, compiled: CompiledModel, backends: Sequence[Backend]) -> None:
        self.inputs, self.outputs = compiled.inputs, compiled.outputs
        self.placement = compiled.pipeline.placement
        self._runner: Runner = compiled.pipeline.start(backends)
        self._output_names = [spec.name for spec in self.outputs]
        self._initial_state = self._state = list(compiled.initial_state)
        self._state_lock = threading.Lock()

    def run(self, inputs: Mapping[str, ArrayLike] | ArrayLike) -> dict[str, Array]:
        """Run on arrays by name, or on a bare array if there is one input. The caller owns the results."""
        arrays = self._checked(inputs)
        if not self._initial_state:
            return dict(zip(self._output_names, self._runner(arrays, _NO_SIZES)))  # noqa: B905
        with self._state_lock:
            results = self._runner(arrays + self._state, _NO_SIZES)
            self._state = results[len(self.outputs) :]
        return dict(zip(self._output_names, results, strict=False))

    def reset(self) -> None:
        """Clear recurrent state, which otherwise lasts between runs."""
        with self._state_lock:
            self._state = self._initial_state

    def close(self) -> None:
        """Release the model's code and memory. Runs in progress finish first."""
        self._runner = _closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model: {', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}>"

    def _checked(self, inputs: Any) -> list[Array]:
        specs = self.inputs
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            if len(specs) != 1:
                raise InputError(f"pass the inputs as a dict by name: the model takes {self._expected()}")
            inputs = {specs[0].name: inputs}
        arrays: list[Array] = []
        sizes: dict[str, int] = {}
        for spec in specs:
            array = inputs.get(spec.name)
            if type(array) is not np.ndarray or array.dtype != spec.dtype or array.shape != spec.shape:
                self._check_names(inputs)
                array = _conformed(spec, array, sizes)
            arrays.append(array)
        if len(inputs) != len(specs):
            self._check_names(inputs)
        return arrays

    def _check_names(self, inputs: Mapping[str, Any]) -> None:
        names = [spec.name for spec in self.inputs]
        problems = [f"there is no input {name!r}" for name in inputs if name not in names]
        problems += [f"the input {name!r} is missing" for name in names if name not in inputs]
        if problems:
            raise InputError(f"{'; '.join(problems)}. The model takes {self._expected()}")

    def _expected(self) -> str:
        return ", ".join(map(str, self.inputs)) or "no input"


_NO_SIZES: dict[str, int] = {}


def _closed(*_: object) -> list[Array]:
    raise Error("the model is closed")


def _conformed(spec: TensorSpec, given: Any, sizes: dict[str, int]) -> Array:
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
        size == (sizes.setdefault(extent, size) if isinstance(extent, str) else extent)
        for extent, size in zip(spec.shape, array.shape, strict=True)
    )
    if array.dtype != spec.dtype or not fits:
        problem = f"expected the input {spec}, but got {array.dtype}{list(array.shape)}"
        if bound := [f"{name} = {size}" for name, size in sizes.items() if name in spec.shape and not fits]:
            problem += f", where {', '.join(bound)}"
        if spec.quantization and is_float(array.dtype):
            problem += "; the input's TensorSpec.quantize converts real values"
        raise InputError(problem)
    return array
