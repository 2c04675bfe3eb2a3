"""The loaded model, as a user holds it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from ulna import forking
from ulna.errors import Error, InputError, SizeError, out_of_memory
from ulna.records import Array, Record
from ulna.runtime import native  # noqa: F401  An artifact holds its records.
from ulna.runtime.destinations import check_destinations, deliver
from ulna.runtime.pipeline import Host, Pipeline, Placement, Runner
from ulna.runtime.specs import TensorSpec, conformed
from ulna.runtime.state import Memory, StateLayout
from ulna.runtime.variants import Variants

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_NO_SIZES: dict[str, int] = {}


@dataclass(eq=False, repr=False)
class CompiledModel(Record):
    """All that a `Model` is made from, but for the constants of its native code."""

    inputs: tuple[TensorSpec, ...]
    """The pipeline takes those that are not carried, and then the state."""
    outputs: tuple[TensorSpec, ...]
    state: StateLayout
    pipeline: Pipeline
    placement: tuple[Placement, ...]
    optional_inputs: tuple[str, ...] = ()
    """Constants that a run may give other values, at the cost of a compilation."""
    metadata: str | None = None
    """In a compiled file, its source's `Metadata` as JSON."""

    @property
    def plain_inputs(self) -> list[TensorSpec]:
        carried = {entry.spec.name for entry in self.state.carried}
        return [spec for spec in self.inputs if spec.name not in carried]


class Provenance(Protocol):
    """Where a model came from."""

    def reduce(self) -> tuple[Any, ...]:
        """How pickle gets the model again."""

    def refit(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[CompiledModel, Runner] | None:
        """The model, compiled for inputs of these shapes. None if there is no compiler."""


class Model:
    """A model that is ready to run. `ulna.load` and `ulna.load_compiled` make one.

    Many threads may run it at once. If it has state, they take turns.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    """In the file's order, duplicates kept."""
    placement: tuple[Placement, ...]

    def __init__(
        self, compiled: CompiledModel, host: Host, origin: Provenance | None = None, seed: int | None = None
    ) -> None:
        self.inputs, self.outputs, self.placement = compiled.inputs, compiled.outputs, compiled.placement
        self._origin, self._optional_inputs = origin, compiled.optional_inputs
        self._runner: Runner = compiled.pipeline.start(host)
        self._variants: Variants[tuple[CompiledModel, Runner]] = Variants()
        self._plain_inputs, self._output_names = compiled.plain_inputs, [spec.name for spec in self.outputs]
        self._memory = Memory(compiled.state, seed) if compiled.state.initial else None
        self._lock = forking.new_lock()
        # A native program checks extents itself, so for that an array needs only the right rank.
        checks_shapes = compiled.pipeline.argument_types is None
        self._quick = [(s.name, s.dtype, len(s.shape) if checks_shapes else -1, s.shape) for s in self._plain_inputs]
        is_lone = len(self.inputs) == len(self.outputs) == 1 and not self._memory
        self._lone = (*self._quick[0], self.outputs[0].name) if is_lone else None

    def run(
        self, inputs: Mapping[str, ArrayLike] | ArrayLike, *, out: Mapping[str, Array] | Array | None = None
    ) -> dict[str, Array]:
        """Run on arrays by name, or on a bare array if there is one input. The caller owns the results.

        `out` holds arrays by name to write some or all of the outputs into, or a bare array if there is one output.
        If the run fails, they are as they were.
        """
        try:
            if self._lone and out is None:  # The smallest models take a few microseconds, and the general way adds one.
                name, dtype, rank, shape, output_name = self._lone
                array = inputs.get(name) if type(inputs) is dict and len(inputs) == 1 else inputs
                if type(array) is np.ndarray and array.dtype is dtype and (array.ndim == rank or array.shape == shape):
                    try:
                        return {output_name: self._runner((array,), _NO_SIZES)[0]}
                    except SizeError:
                        pass
            arrays, others = self._checked(inputs)
            destinations = out is not None and check_destinations(out, self._output_names, [*arrays, *others.values()])
            if not self._memory:
                outputs = dict(zip(self._output_names, self._compute(arrays, others, []), strict=True))
                return deliver(outputs, destinations) if destinations else outputs
            with self._lock:
                results = self._compute(arrays, others, self._memory.recall(others))
                outputs = dict(zip(self._output_names, results, strict=False))
                outputs = deliver(outputs, destinations) if destinations else outputs
                self._memory.keep(results[len(self.outputs) :])
            return outputs
        except MemoryError as error:
            raise out_of_memory("run", error) from error

    def reset(self) -> None:
        """Clear the state and the carried inputs, which otherwise last between runs. Seeded random numbers restart."""
        with self._lock:
            if self._memory:
                self._memory.reset()

    def close(self) -> None:
        """Release the model's code and memory. Runs in progress finish first."""
        self._runner, self._variants, self._origin = _closed, Variants(), None
        self.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling loads the source again, for the processor there and with fresh state."""
        return provenance_of(self).reduce()

    def __repr__(self) -> str:
        return f"<Model: {', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}>"

    def _compute(self, arrays: list[Array], others: Mapping[str, Array], state: list[Array]) -> list[Array]:
        fed = {name: array for name, array in others.items() if name in self._optional_inputs} if others else {}
        try:
            if fed:
                return self._compute_variant(
                    arrays, fed, state, fed, f"the input {min(fed)!r} was compiled as a constant"
                )
            return self._runner(arrays + state, _NO_SIZES)
        except SizeError as error:
            named = {spec.name: conformed(spec, array) for spec, array in zip(self._plain_inputs, arrays, strict=True)}
            shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in named.items())
            try:
                return self._compute_variant(arrays, fed, state, named | fed, f"for {shapes}, {error}")
            except SizeError:
                raise InputError(f"{error} (the inputs are {shapes or 'all carried'})") from None

    def _compute_variant(
        self, arrays: list[Array], fed: Mapping[str, Array], state: list[Array], fixed: Mapping[str, Array], cause: str
    ) -> list[Array]:
        """With the model as it is for the shapes of the `fixed` inputs."""
        shapes = {name: array.shape for name, array in fixed.items()}

        def compile() -> tuple[tuple[CompiledModel, Runner], Sequence[int]]:
            if not (variant := self._origin and self._origin.refit(shapes)):
                raise SizeError(cause)
            if self._memory and not self._memory.fits(variant[0].state):
                raise InputError("inputs of these shapes do not fit the model's state; load it with them as `shapes`")
            return variant, ()

        compiled, runner = self._variants.get(tuple(shapes.items()), (), compile, cause)
        given = dict(zip((spec.name for spec in self._plain_inputs), arrays, strict=True)) | dict(fed)
        return runner([conformed(spec, given[spec.name]) for spec in compiled.plain_inputs] + state, _NO_SIZES)

    def _checked(self, inputs: Any) -> tuple[list[Array], dict[str, Array]]:
        """The inputs that every run needs, in order, and by name any carried or optional ones."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            if len(self._plain_inputs) != 1:
                raise InputError(f"pass the inputs as a dict by name: the model takes {self._expected()}")
            inputs = {self._plain_inputs[0].name: inputs}
        arrays: list[Array] = []
        for name, dtype, rank, shape in self._quick:
            array = inputs.get(name)
            if not (
                type(array) is np.ndarray and array.dtype is dtype and (array.ndim == rank or array.shape == shape)
            ):
                self._check_names(inputs)
                array = conformed(self._plain_inputs[len(arrays)], array)
            arrays.append(array)
        if len(inputs) == len(arrays):
            return arrays, {}
        self._check_names(inputs)
        others = {name: np.asarray(inputs[name]) for name in self._optional_inputs if name in inputs}
        carried = (entry.spec for entry in self._memory.layout.carried) if self._memory else ()
        return arrays, others | {
            spec.name: conformed(spec, inputs[spec.name]) for spec in carried if spec.name in inputs
        }

    def _check_names(self, inputs: Mapping[str, Any]) -> None:
        names = {*(spec.name for spec in self.inputs), *self._optional_inputs}
        problems = [f"there is no input {name!r}" for name in inputs if name not in names]
        problems += [f"the input {spec.name!r} is missing" for spec in self._plain_inputs if spec.name not in inputs]
        if problems:
            raise InputError(f"{'; '.join(problems)}. The model takes {self._expected()}")

    def _expected(self) -> str:
        return ", ".join(map(str, self.inputs)) or "no input"


def provenance_of(model: Model) -> Provenance:
    if not isinstance(model, Model):
        raise Error(f"expected a model from `ulna.load`, not {type(model).__name__}")
    if model._origin is None:
        raise Error("the model is closed")
    return model._origin


def named_inputs(model: Model, inputs: Any) -> dict[str, Array]:
    """What `run` makes of its inputs, or the error that it would raise."""
    arrays, others = model._checked(inputs)
    return {spec.name: conformed(spec, x) for spec, x in zip(model._plain_inputs, arrays, strict=True)} | others


def _closed(*_: object) -> list[Array]:
    raise Error("the model is closed")
