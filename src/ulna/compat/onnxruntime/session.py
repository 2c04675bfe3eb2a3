"""ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import copy
import functools
import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulna import archive, formats
from ulna.compat.engine import Settings, raising
from ulna.compat.onnxruntime.description import Description, ModelMetadata, NodeArg, self_contained, type_name
from ulna.compat.onnxruntime.errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile
from ulna.compat.onnxruntime.options import RunOptions, SessionOptions
from ulna.compat.onnxruntime.values import IOBinding, OrtValue
from ulna.compiler.sources import read_source
from ulna.errors import Error, InputError
from ulna.records import Array
from ulna.runtime import Model

PROVIDER = "CPUExecutionProvider"
_SHAPES_KEPT = 16


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"a model is loaded from a path or bytes, not from {type(path_or_bytes).__name__}")
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self.set_providers(providers, provider_options)
        self._options = options = sess_options or SessionOptions()
        self._sizes = dict(options._sizes)
        self._settings = Settings(threads=max(options.intra_op_num_threads, 0) or None)
        self._started, self._events = time.time_ns(), [] if options.enable_profiling else None  # type: ignore[var-annotated]
        with raising(NoSuchFile):
            data, path = read_source(path_or_bytes)
        self._source, self._file = path.absolute() if path else bytes(data), path and path.absolute()
        with raising(InvalidProtobuf):
            self._description = Description(data)
        self._inputs = [self._with_sizes(argument) for argument in self._description.inputs]
        self._outputs = [self._with_sizes(argument) for argument in self._description.outputs]
        self._output_names = [argument.name for argument in self._outputs]
        self._model_for = functools.lru_cache(_SHAPES_KEPT)(self._load)
        self._model = None
        with raising(Fail):
            if not self._description.unranked:
                self._model = self._model_for(())
                self._complete_outputs(self._model)
            if options.optimized_model_filepath:
                self._save(Path(options.optimized_model_filepath), data)
        self._record("session_initialization", self._started)

    def _load(self, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Model:
        return self._settings.load(self._source, dict(shapes))

    def _with_sizes(self, argument: NodeArg) -> NodeArg:
        shape = [self._sizes.get(extent, extent) if isinstance(extent, str) else extent for extent in argument.shape]
        return NodeArg(argument.name, argument.type, shape)

    def _complete_outputs(self, model: Model) -> None:
        """Inference fills in what the file leaves open."""
        names = {extent for argument in self._description.inputs for extent in argument.shape}
        for argument, spec in zip(self._outputs, model.outputs, strict=True):
            declared = argument.shape or [None] * len(spec.shape)
            if len(declared) == len(spec.shape):
                argument.shape = [
                    inferred if isinstance(inferred, int) or (own is None and inferred in names) else own
                    for own, inferred in zip(declared, spec.shape, strict=True)
                ]
                argument.shape = self._with_sizes(argument).shape
            argument.type = type_name(spec.dtype.name)

    def _save(self, path: Path, data: memoryview) -> None:
        """Programs load this file next time. Ulna's own optimizations are in its cache, so it is a plain copy."""
        if path.suffix == ".ort":
            raise Fail(f"{path}: Ulna cannot write ONNX Runtime's own format")
        try:
            with archive.replacing(archive.checked_destination(path, formats.files_of(self._file))) as file:
                file.write(self_contained(data, self._file))
        except OSError as error:
            raise Fail(f"cannot write {path}: {error.strerror}") from error

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        started = time.time_ns()
        if run_options and run_options.terminate:
            raise Fail("Exiting due to terminate flag being set to true.")
        feed = {name: value.numpy() if type(value) is OrtValue else value for name, value in input_feed.items()}
        try:
            results = self._results(feed)
        except InputError as error:
            raise self._input_error(feed, error) from error
        except Error as error:
            raise Fail(str(error)) from error
        try:
            outputs = [results[name] for name in output_names or self._output_names]
        except KeyError as error:
            raise InvalidArgument(f"there is no output {error}; the outputs are {self._output_names}") from None
        if self._events is not None:
            self._record("model_run", started)
        return outputs

    def _results(self, feed: dict[str, Any]) -> dict[str, Array]:
        if self._model and not self._sizes:
            return self._model.run(feed)
        for name, size in self._named_sizes(feed):
            if self._sizes.get(name, size) != size:
                raise InputError(f"the session's options fix {name} at {self._sizes[name]}, but it is {size}")
        if missing := [name for name in self._description.unranked if name not in feed]:
            raise InputError(f"the inputs {missing} are missing")
        shapes = tuple((name, np.shape(feed[name])) for name in self._description.unranked)
        return self._model_for(shapes).run(feed)

    def _named_sizes(self, feed: Mapping[str, Any]) -> set[tuple[str, int]]:
        return {
            (extent, size)
            for argument in self._description.inputs
            for extent, size in zip(argument.shape, getattr(feed.get(argument.name), "shape", ()), strict=False)
            if isinstance(extent, str)
        }

    def _input_error(self, feed: Mapping[str, Any], error: InputError) -> Exception:
        if missing := [argument.name for argument in self._inputs if argument.name not in feed]:
            return ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")
        return InvalidArgument(str(error))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs, and calls `callback` with the outputs, `user_data`, and an error's message or ""."""
        feed = dict(input_feed)
        if any(argument.name not in feed for argument in self._inputs):
            raise self._input_error(feed, InputError("an input is missing"))

        def work() -> None:
            try:
                outputs, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:  # The caller may be waiting, so it must hear of any failure.
                outputs, problem = [], str(error) or repr(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work, name="ulna run_async").start()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, OrtValue], run_options: Any = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding.outputs:
            raise RuntimeError("no output is bound")
        iobinding.results = []
        arrays = self.run(list(iobinding.outputs), iobinding.inputs, run_options)
        for target, array in zip(iobinding.outputs.values(), arrays, strict=True):
            if target:
                target.update_inplace(array)
            iobinding.results.append(target or OrtValue(array))

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The first run that gives one compiles the model again, with that as an input."""
        return list(self._description.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: object = None) -> None:
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
                warnings.warn(f"Specified provider {name!r} is not available, so {PROVIDER} is used", stacklevel=2)

    def enable_fallback(self) -> None:
        """There is one provider."""

    disable_fallback = enable_fallback

    def _record(self, name: str, started: int) -> None:
        if self._events is not None:
            times = {"ts": (started - self._started) // 1000, "dur": (time.time_ns() - started) // 1000}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append({"cat": "Session", "name": name, "ph": "X", **times, **place, "args": {}})

    def get_profiling_start_time_ns(self) -> int:
        return self._started

    def end_profiling(self) -> str:
        """Write a Chrome trace, and give its file's name."""
        if self._events is None:
            return ""
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self._started / 1e9))
        path = f"{self._options.profile_file_prefix}_{stamp}_{self._started // 10**6 % 1000:03}.json"
        Path(path).write_text(json.dumps(self._events, indent=1))
        self._events = None
        return path
