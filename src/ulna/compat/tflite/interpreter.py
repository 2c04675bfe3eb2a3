"""TFLite's `Interpreter` and its signature runners."""

from __future__ import annotations

import enum
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ulna.compat.engine import Settings, raising, read_file
from ulna.compat.tflite.delegates import Delegate
from ulna.compat.tflite.details import operator_details
from ulna.compat.tflite.tensors import Tensors
from ulna.formats.tflite.file import Signature
from ulna.formats.tflite.flow import Flow
from ulna.formats.tflite.parts import open_file
from ulna.records import Array


class OpResolverType(enum.Enum):
    """All give the results of `BUILTIN_REF`."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class _Loan:
    """The base of a view that `Interpreter.tensor` has handed out. It lives while any array made from that does."""

    def __init__(self, array: Array) -> None:
        self.array, self.__array_interface__ = array, array.__array_interface__


class Interpreter:
    """The options after `experimental_preserve_all_tensors` steer LiteRT's own machinery, and change no result."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        if bool(model_path) == bool(model_content):
            raise ValueError("give either `model_path` or `model_content`")
        if getattr(experimental_op_resolver_type, "name", None) not in OpResolverType.__members__:
            raise ValueError(f"there is no op resolver type {experimental_op_resolver_type!r}")
        self._settings = _settings(experimental_delegates or (), num_threads)
        self._keeps_all = experimental_preserve_all_tensors
        self._subgraphs: dict[int, Tensors] = {}
        self._loans: weakref.WeakSet[_Loan] = weakref.WeakSet()
        self._entered: dict[int, Flow] = {}
        with raising(ValueError):
            self._data = bytes(memoryview(model_content)) if model_content else read_file(model_path)
            self._file = open_file(self._data)
            self._signatures = self._file.signatures()
        self._main = self._tensors(0)
        for delegate in experimental_delegates or ():
            delegate.draw(self._data)

    def _tensors(self, index: int) -> Tensors:
        if index not in self._subgraphs:
            with raising(ValueError):
                subgraph = self._file.subgraph(index)
                self._subgraphs[index] = Tensors(self._data, subgraph, self._settings, self._keeps_all)
        return self._subgraphs[index]

    def allocate_tensors(self) -> None:
        self._require_no_views()
        self._main.allocate()

    def invoke(self) -> None:
        self._require_no_views()
        self._invoke(self._main)

    def _invoke(self, tensors: Tensors) -> None:
        if len(self._signatures) > 1 and tensors.subgraph.index not in self._entered:
            self._enter(tensors)
        tensors.invoke()

    def _enter(self, tensors: Tensors) -> None:
        """Each signature is a model with a state of its own, so none may depend on what another has written."""
        with raising(RuntimeError):
            flow = Flow(tensors.subgraph)
        for other in self._entered.values():
            for name in flow.variables.keys() & other.variables.keys():
                if any(each.first[name] != each.last[name] for each in (flow, other)):
                    raise RuntimeError(f"two signatures share the variable {name!r}, which Ulna does not support")
        self._entered[tensors.subgraph.index] = flow

    def _require_no_views(self) -> None:
        if self._loans:
            raise RuntimeError(
                "There is at least 1 reference to internal data: an array from tensor() is still held. "
                "Keep the function that tensor() returns, not its result"
            )

    def get_input_details(self) -> list[dict[str, Any]]:
        return list(map(self._main.details, self._main.subgraph.inputs))

    def get_output_details(self) -> list[dict[str, Any]]:
        return list(map(self._main.details, self._main.subgraph.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        tensors = self._tensors(subgraph_index)
        return list(map(tensors.details, range(tensors.subgraph.tensor_count)))

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> dict[str, Any]:
        return self._tensors(subgraph_index).details(tensor_index)

    def _get_ops_details(self) -> list[dict[str, Any]]:
        with raising(ValueError):
            return operator_details(self._main.subgraph)

    def num_subgraphs(self) -> int:
        return self._file.subgraph_count

    def resize_tensor_input(self, input_index: int, tensor_size: ArrayLike, strict: bool = False) -> None:
        self._require_no_views()
        shape = np.array(tensor_size, np.int32)
        if shape.ndim != 1:
            raise ValueError(f"a shape is a list of extents, not {tensor_size!r}")
        self._main.resize(input_index, shape.tolist(), strict)

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        self._main.write(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        return self._tensors(subgraph_index).memory(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        def view() -> Array:
            self._loans.add(loan := _Loan(self._main.memory(tensor_index)))
            return np.asarray(loan).view(loan.array.dtype)

        return view

    def reset_all_variables(self) -> None:
        if self._main.model:
            self._main.model.reset()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(dict(signature.inputs)), "outputs": sorted(dict(signature.outputs))}
            for key, signature in self._signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        if signature_key is None and len(self._signatures) == 1:
            (signature_key,) = self._signatures
        return SignatureRunner(self, signature_key)


class InterpreterWithCustomOps(Interpreter):
    def __init__(self, custom_op_registerers: Sequence[object] | None = None, **options: Any) -> None:
        if custom_op_registerers:
            raise ValueError("custom operators need LiteRT: use its Interpreter with ulna.compat.tflite.delegate")
        super().__init__(**options)


class SignatureRunner:
    def __init__(self, interpreter: Interpreter, signature_key: str | None) -> None:
        if signature_key is None or signature_key not in interpreter._signatures:
            raise ValueError(f"there is no signature {signature_key!r}; the model has {list(interpreter._signatures)}")
        signature: Signature = interpreter._signatures[signature_key]
        self._interpreter, self._tensors = interpreter, interpreter._tensors(signature.subgraph)
        self._inputs, self._outputs = dict(sorted(signature.inputs)), dict(sorted(signature.outputs))

    def __call__(self, /, **inputs: Array) -> dict[str, Array]:
        if inputs.keys() != self._inputs.keys():
            raise ValueError(f"the signature takes the inputs {list(self._inputs)}, not {list(inputs)}")
        for name, array in inputs.items():
            self._tensors.resize(self._inputs[name], np.shape(array))
        self._tensors.allocate()
        for name, array in inputs.items():
            self._tensors.write(self._inputs[name], array)
        self._interpreter._invoke(self._tensors)
        return {name: self._tensors.memory(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._tensors.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._tensors.details(index) for name, index in self._outputs.items()}


def _settings(delegates: Sequence[Delegate], threads: int | None) -> Settings:
    if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
        raise ValueError(f"num_threads must be a positive integer, not {threads!r}")
    if not all(isinstance(delegate, Delegate) for delegate in delegates):
        raise ValueError("this Interpreter takes only delegates from ulna.compat.tflite")
    if not delegates:
        return Settings(threads=threads)
    options = [delegate.options for delegate in delegates]
    chosen = [name for each in options for name in each.settings.backends]
    # What a delegate declines stays with TFLite, for which Ulna's default backends stand here.
    fallback = Settings().backends if all(each.allows_fallback for each in options) else ()
    first = options[0].settings
    return replace(first, backends=(*chosen, *fallback), threads=first.threads or threads)
