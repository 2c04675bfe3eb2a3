"""The one mechanism: a function that builds a few layers becomes something to validate, configure and run."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna import builder
from ulna.builder.steps import element, step
from ulna.compiler.pipelines import placed
from ulna.errors import Error, InputError, ModelError
from ulna.graph import Graph, Quantization, require
from ulna.graph.types import DType
from ulna.loading import load
from ulna.options import checked_options, create_backends
from ulna.records import Array
from ulna.runtime import Model, Placement

_BACKENDS = ("cpu", "reference")


@dataclass(frozen=True, init=False)
class TensorInfo:
    """A tensor without its values. The shape is in NumPy's order, with the fastest axis last."""

    shape: tuple[int, ...]
    dtype: DType
    quantization: Quantization | None

    def __init__(
        self, shape: Sequence[int], dtype: DTypeLike = "float32", quantization: Quantization | None = None
    ) -> None:
        try:
            type = element(dtype, quantization).of_shape(map(operator.index, shape))
        except (TypeError, ValueError) as error:
            raise ModelError(f"{shape!r} and {dtype!r} are not a shape and a type: {error}") from error
        vars(self).update(shape=type.shape, dtype=type.dtype, quantization=quantization)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + (f" with {self.quantization}" if self.quantization else "")


@dataclass(frozen=True)
class Status:
    """True if the arguments are valid. Otherwise false, with the reason."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


class Configured:
    """A function that is compiled for its types and shapes. Many threads may call it at once."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    placement: tuple[Placement, ...]

    def __init__(self, model: Model, *, gives_tuple: bool) -> None:
        self._model, self._gives_tuple = model, gives_tuple
        self._names = [spec.name for spec in model.inputs]
        self.inputs, self.outputs = (tuple(map(_info, specs)) for specs in (model.inputs, model.outputs))
        self.placement = model.placement

    def __call__(self, *arrays: ArrayLike, out: Array | Sequence[Array] | None = None) -> Any:
        """Takes an array for each of `inputs`. Gives an array, or a tuple; `out` is likewise, and may be an input."""
        if len(arrays) != len(self._names):
            raise InputError(
                f"expected {len(self._names)} array(s), {self._names}, but got {len(arrays)}: "
                "each TensorInfo given to `configure` is an input, and each array a constant"
            )
        destinations = None
        if out is not None:
            listed: list[Any] = list(out) if isinstance(out, tuple | list) else [out]
            if len(listed) != len(self.outputs):
                raise InputError(f"`out` needs {len(self.outputs)} array(s), not {len(listed)}")
            destinations = {spec.name: array for spec, array in zip(self._model.outputs, listed, strict=True)}
            arrays = tuple([_apart_from(listed, array) for array in arrays])
        results = tuple(self._model.run(dict(zip(self._names, arrays, strict=True)), out=destinations).values())
        return results if self._gives_tuple else results[0]

    def __repr__(self) -> str:
        return f"<Configured: {', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}>"


class Function:
    """One operation. Among its arguments, a `TensorInfo` stands for an array that each run passes, and an array is a
    constant, which is prepared once. `output` says what the result must be, which also chooses its type.
    """

    def __init__(self, build: Callable[..., Any]) -> None:
        self._build = build
        self._signature = inspect.signature(build)
        self.__name__, self.__doc__, self.__signature__ = build.__name__, build.__doc__, self._signature

    def validate(
        self,
        *arguments: Any,
        output: TensorInfo | Sequence[TensorInfo] | None = None,
        backends: Sequence[str] = _BACKENDS,
        threads: int | None = None,
        **parameters: Any,
    ) -> Status:
        """Whether `configure` would take these arguments. It compiles nothing."""
        try:
            graph, _ = self._graph(arguments, parameters, output)
            placed(graph, create_backends(backends, checked_options(threads, "native", False)))
        except Error as error:
            return Status(str(error))
        return Status()

    def configure(
        self,
        *arguments: Any,
        output: TensorInfo | Sequence[TensorInfo] | None = None,
        backends: Sequence[str] = _BACKENDS,
        threads: int | None = None,
        **parameters: Any,
    ) -> Configured:
        """Compile, or raise a `ulna.Error` with the reason that `validate` gives."""
        graph, gives_tuple = self._graph(arguments, parameters, output)
        return Configured(load(graph, backends=backends, threads=threads), gives_tuple=gives_tuple)

    def __call__(self, *arguments: Any, out: Array | Sequence[Array] | None = None, **parameters: Any) -> Any:
        """Configure for the arrays among the positional arguments, and run once."""
        arrays: list[Array] = []

        def described(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return type(argument)(map(described, argument))
            if not isinstance(argument, np.ndarray):
                return argument
            arrays.append(argument)
            return TensorInfo(argument.shape, argument.dtype)

        return self.configure(*map(described, arguments), **parameters)(*arrays, out=out)

    def __repr__(self) -> str:
        return f"<Function {self.__name__}>"

    def _graph(self, arguments: Sequence[Any], parameters: dict[str, Any], output: Any) -> tuple[Graph, bool]:
        def build() -> tuple[Graph, bool]:
            implied = vars(output) if isinstance(output, TensorInfo) else {}
            chosen = {name: implied[name] for name in ("dtype", "quantization") if implied.get(name) is not None}
            bound = self._signature.bind_partial(*arguments, **parameters)
            for name in chosen.keys() & self._signature.parameters.keys():
                bound.arguments.setdefault(name, chosen[name])
            inputs: list[builder.Tensor] = []
            for name in self._signature.parameters:
                if name in bound.arguments:
                    bound.arguments[name] = _with_inputs(name, bound.arguments[name], inputs)
            built = self._build(*bound.args, **bound.kwargs)
            gives_tuple = not isinstance(built, builder.Tensor)
            results = {f"output {i}": part for i, part in enumerate(built)} if gives_tuple else {"output": built}
            _require_output([_info(result) for result in results.values()], output)
            return builder.graph(results, inputs), gives_tuple

        build.__name__ = self.__name__
        return step(build)()


def _info(tensor: Any) -> TensorInfo:
    return TensorInfo(tensor.shape, tensor.dtype, tensor.quantization)


def _with_inputs(name: str, argument: Any, inputs: list[builder.Tensor]) -> Any:
    """The argument with a new input of the graph for each `TensorInfo`."""
    if isinstance(argument, TensorInfo):
        inputs.append(builder.input(name, argument.shape, argument.dtype, argument.quantization))
        return inputs[-1]
    if isinstance(argument, list | tuple) and any(isinstance(member, TensorInfo) for member in argument):
        return [_with_inputs(f"{name}[{index}]", member, inputs) for index, member in enumerate(argument)]
    return argument


def _require_output(results: list[TensorInfo], output: Any) -> None:
    if output is not None:
        wanted = list(output) if isinstance(output, list | tuple) else [output]
        require(
            all(isinstance(info, TensorInfo) for info in wanted), f"the output must be a TensorInfo, not {output!r}"
        )
        require(
            results == wanted,
            f"the result is {', '.join(map(str, results))}, but the output is {', '.join(map(str, wanted))}",
        )


def _apart_from(destinations: Sequence[Any], array: ArrayLike) -> ArrayLike:
    """A model does not write over its inputs, but a function may."""
    overlaps = isinstance(array, np.ndarray) and any(
        isinstance(other, np.ndarray) and np.may_share_memory(array, other) for other in destinations
    )
    return np.array(array) if overlaps else array
