"""The loaded model, as a user holds it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ulna import forking
from ulna.backends import Backend
from ulna.errors import Error, InputError, out_of_memory
from ulna.graph import Element, Quantization, TensorType
from ulna.graph.axis_names import hinted
from ulna.graph.types import is_float
from ulna.records import Array, Record
from ulna.runtime.destinations import check_destinations, deliver
from ulna.runtime.origin import Origin, unpickle
from ulna.runtime.pipeline import Pipeline, Placement, Runner


@dataclass(frozen=True)
class TensorSpec(Record):
    """An input or output of a model. An extent that varies is a string: its name, or its formula."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    quantization: Quantization | None = None
    open_axes: tuple[int, ...] = ()
    """Axes of an input whose extent in `shape` is only the file's default, as a -1 in a TFLite shape signature.

    A run may give any other. The outputs' shapes are for the default.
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


@dataclass(frozen=True, eq=False)
class CompiledModel(Record):
    """All that a `Model` is made from, and one entry of the cache."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    initial_state: tuple[Array, ...]
    pipeline: Pipeline
    original: Array | None = None
    """The model's file, if an input has open axes."""
    reads_other_files: bool = False
    entropy: tuple[int, ...] = ()
    """The positions of the states that begin with random bits: see `State.is_entropy`."""


Resize: TypeAlias = Callable[[dict[str, tuple[int, ...]]], CompiledModel]
_RESIZES_KEPT = 16


class Model:
    """A model that is ready to run. `ulna.load` makes one.

    Many threads may run it at once. If it has recurrent state, they take turns.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    """In the file's order, duplicates kept."""
    placement: tuple[Placement, ...]

    def __init__(
        self,
        compiled: CompiledModel,
        backends: Sequence[Backend],
        resize: Resize | None = None,
        origin: Origin | None = None,
        seed: int | None = None,
    ) -> None:
        self._origin = origin
        self.inputs, self.outputs = compiled.inputs, compiled.outputs
        self.placement = compiled.pipeline.placement
        self._runner: Runner = compiled.pipeline.start(backends)
        self._resized_runner = resize and _resized_runners(compiled, backends, resize)
        self._output_names = [spec.name for spec in self.outputs]
        self._initial_state, self._entropy, self._seed = compiled.initial_state, compiled.entropy, seed
        self._state = self._fresh_state()
        self._state_lock = forking.new_lock()
        self._lone: tuple[str, np.dtype[Any], tuple[int | str, ...], str] | None = None
        if len(self.inputs) == len(self.outputs) == 1 and not self._initial_state:
            self._lone = self.inputs[0].name, self.inputs[0].dtype, self.inputs[0].shape, self.outputs[0].name

    def run(
        self, inputs: Mapping[str, ArrayLike] | ArrayLike, *, out: Mapping[str, Array] | Array | None = None
    ) -> dict[str, Array]:
        """Run on arrays by name, or on a bare array if there is one input. The caller owns the results.

        `out` holds arrays by name to write some or all of the outputs into, or a bare array if there is one output.
        If the run fails, they are as they were.
        """
        try:
            if out is not None:
                return self._run_into(inputs, out)
            if self._lone:  # The smallest models take a few microseconds, to which the general checks add one.
                name, dtype, shape, output_name = self._lone
                array = inputs.get(name) if type(inputs) is dict and len(inputs) == 1 else inputs
                if type(array) is np.ndarray and array.dtype is dtype and array.shape == shape:
                    return {output_name: self._runner([array], _NO_SIZES)[0]}
            arrays, runner = self._checked(inputs)
            if not self._initial_state:
                return dict(zip(self._output_names, runner(arrays, _NO_SIZES)))  # noqa: B905
            with self._state_lock:
                results = runner(arrays + self._state, _NO_SIZES)
                self._state = results[len(self.outputs) :]
            return dict(zip(self._output_names, results, strict=False))
        except MemoryError as error:
            raise out_of_memory("run", error) from error

    def _run_into(self, inputs: Any, out: Any) -> dict[str, Array]:
        arrays, runner = self._checked(inputs)
        destinations = check_destinations(out, self._output_names, arrays)
        if not self._initial_state:
            return deliver(dict(zip(self._output_names, runner(arrays, _NO_SIZES), strict=True)), destinations)
        with self._state_lock:
            results = runner(arrays + self._state, _NO_SIZES)
            outputs = deliver(dict(zip(self._output_names, results, strict=False)), destinations)
            self._state = results[len(self.outputs) :]
        return outputs

    def reset(self) -> None:
        """Clear recurrent state, which otherwise lasts between runs. Seeded random numbers start again."""
        with self._state_lock:
            self._state = self._fresh_state()

    def _fresh_state(self) -> list[Array]:
        state = list(self._initial_state)
        for position in self._entropy:
            state[position] = state[position].copy()
            state[position].flat[0] = np.random.default_rng(self._seed).integers(2**63)
        return state

    def close(self) -> None:
        """Release the model's code and memory. Runs in progress finish first."""
        self._runner, self._resized_runner, self._origin = _closed, None, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling loads the source again, for the processor there and with fresh state."""
        origin = origin_of(self)
        return unpickle, (origin.portable_source(), origin.options)

    def __repr__(self) -> str:
        return f"<Model: {', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}>"

    def _checked(self, inputs: Any) -> tuple[list[Array], Runner]:
        specs, resized_runner = self.inputs, None
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            if len(specs) != 1:
                raise InputError(f"pass the inputs as a dict by name: the model takes {self._expected()}")
            inputs = {specs[0].name: inputs}
        arrays: list[Array] = []
        for spec in specs:
            array = inputs.get(spec.name)
            if type(array) is not np.ndarray or array.dtype != spec.dtype or array.shape != spec.shape:
                self._check_names(inputs)
                array = _conformed(spec, array)
                if spec.open_axes and array.shape != spec.shape:
                    resized_runner = self._resized_runner
            arrays.append(array)
        if len(inputs) != len(specs):
            self._check_names(inputs)
        return arrays, resized_runner(tuple([array.shape for array in arrays])) if resized_runner else self._runner

    def _check_names(self, inputs: Mapping[str, Any]) -> None:
        names = [spec.name for spec in self.inputs]
        problems = [f"there is no input {name!r}" for name in inputs if name not in names]
        problems += [f"the input {name!r} is missing" for name in names if name not in inputs]
        if problems:
            raise InputError(f"{'; '.join(problems)}. The model takes {self._expected()}")

    def _expected(self) -> str:
        return ", ".join(map(str, self.inputs)) or "no input"


_NO_SIZES: dict[str, int] = {}


def origin_of(model: Model) -> Origin:
    if not isinstance(model, Model):
        raise Error(f"expected a model from `ulna.load`, not {type(model).__name__}")
    if model._origin is None:
        raise Error("the model is closed")
    return model._origin


def named_inputs(model: Model, inputs: Any) -> dict[str, Array]:
    """What `run` makes of its inputs, or the error that it would raise."""
    return {spec.name: array for spec, array in zip(model.inputs, model._checked(inputs)[0], strict=True)}


def _closed(*_: object) -> list[Array]:
    raise Error("the model is closed")


def _resized_runners(
    default: CompiledModel, backends: Sequence[Backend], resize: Resize
) -> Callable[[tuple[tuple[int, ...], ...]], Runner]:
    names, state_shapes = [spec.name for spec in default.inputs], [array.shape for array in default.initial_state]

    @functools.lru_cache(_RESIZES_KEPT)
    def runner(shapes: tuple[tuple[int, ...], ...]) -> Runner:
        compiled = resize(dict(zip(names, shapes, strict=True)))
        if [array.shape for array in compiled.initial_state] != state_shapes:
            raise InputError("inputs of these shapes do not fit the model's state; load it with them as `shapes`")
        return compiled.pipeline.start(backends)

    return runner


def _conformed(spec: TensorSpec, given: Any) -> Array:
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
