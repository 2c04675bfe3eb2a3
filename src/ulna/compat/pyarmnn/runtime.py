"""Optimizing, loading and running a network."""

from __future__ import annotations

import itertools
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ulna.compat.engine import ARMNN_NAMES, BACKENDS, Settings, is_present, raising
from ulna.compat.pyarmnn.bindings import bind_layers
from ulna.compat.pyarmnn.bound_model import Binding, BoundModel
from ulna.compat.pyarmnn.network import INetwork
from ulna.compat.pyarmnn.options import BackendId, CreationOptions, INetworkProperties, OptimizerOptions, settings_for
from ulna.compat.pyarmnn.profiler import IProfiler
from ulna.compat.pyarmnn.tensors import ConstTensor, Tensor, TensorInfo
from ulna.records import Array

__all__ = ["IDeviceSpec", "IOptimizedNetwork", "IRuntime", "Optimize"]


class IDeviceSpec:
    def GetSupportedBackends(self) -> tuple[BackendId, ...]:
        return tuple(map(BackendId, filter(is_present, BACKENDS)))

    def __repr__(self) -> str:
        return f"IDeviceSpec {{ supportedBackends: {list(self.GetSupportedBackends())}}}"


class IOptimizedNetwork:
    """A compiled model. As in Arm NN, `LoadNetwork` uses it up."""

    def __init__(self, bound: BoundModel, settings: Settings, debug: bool) -> None:
        self.bound, self.settings, self.debug = bound, settings, debug
        self.model = settings.load(bound.file or bound.graph, bound.shapes)
        self.is_loaded = False

    def require_unloaded(self) -> None:
        if self.is_loaded:
            raise RuntimeError("LoadNetwork has taken this optimized network: call Optimize again")

    def SerializeToDot(self, fileName: str | os.PathLike[str]) -> None:
        from ulna.compat.reports import write_dot

        self.require_unloaded()
        with raising(RuntimeError):
            write_dot(fileName, self.bound.graph, self.settings)


def Optimize(
    network: INetwork,
    backendPreferences: Sequence[BackendId | str],
    deviceSpec: IDeviceSpec,
    options: OptimizerOptions | None = None,
) -> tuple[IOptimizedNetwork, tuple[str, ...]]:
    """Also gives a warning for each layer that falls back."""
    if not isinstance(network, INetwork):
        raise TypeError(f"expected an INetwork, not {type(network).__name__}")
    options = options or OptimizerOptions()
    with raising(RuntimeError):
        settings = settings_for(backendPreferences, options)
        optimized = IOptimizedNetwork(network.parsed or bind_layers(network.layers), settings, options.m_Debug)
    return optimized, tuple(
        f"WARNING: Layer {entry.layer!r} of type {entry.operator} is not supported on requested backend "
        f"{ARMNN_NAMES[backend]} (reason: {reason}), falling back to the next backend."
        for entry in optimized.model.placement
        for backend, reason in entry.declined
    )


class _LoadedNetwork:
    def __init__(self, optimized: IOptimizedNetwork, is_profiled: bool) -> None:
        bound, self._model = optimized.bound, optimized.model
        self.inputs, self.outputs = ({each.id: each for each in side} for side in (bound.inputs, bound.outputs))
        self.profiler = IProfiler(self._model, is_profiled)
        self._shapes = {value.name: value.type.static_shape for value in bound.graph.inputs}
        self._forgets = bool(bound.graph.states) and not bound.keeps_state
        self._runner: Any = self._watched() if optimized.debug else self._model
        self._turn = threading.Lock()

    def _watched(self) -> Any:
        from ulna.compat.reports import debug_lines
        from ulna.insight import watch

        line = debug_lines()
        return watch(self._model, lambda output: print(line(output)))

    def run(self, inputs: Sequence[tuple[int, ConstTensor]], outputs: Sequence[tuple[int, Tensor]]) -> None:
        sources, targets = _memory(self.inputs, inputs, "input"), _memory(self.outputs, outputs, "output")
        if not all(isinstance(tensor, Tensor) for _, tensor in outputs):
            raise TypeError("an output goes to a Tensor, not to a ConstTensor")
        arrays = {name: array.reshape(self._shapes[name]) for name, array in sources}
        with self._turn, raising(RuntimeError):
            if self._forgets:
                self._runner.reset()
            is_timed = self.profiler.IsProfilingEnabled()
            results = self.profiler.timings.timed(self._runner.run, arrays) if is_timed else self._runner.run(arrays)
        for name, target in targets:
            if results[name].size != target.size:
                raise RuntimeError(f"the output {name!r} came out as {list(results[name].shape)}, unlike its binding")
            target[:] = results[name].reshape(-1)


def _binding(bindings: Mapping[int, Binding], id: int, side: str) -> Binding:
    if id not in bindings:
        raise RuntimeError(f"there is no {side} with the binding id {id}; the ids are {list(bindings)}")
    return bindings[id]


def _memory(bindings: Mapping[int, Binding], tensors: Sequence[tuple[int, Any]], side: str) -> list[tuple[str, Array]]:
    """Each tensor's name and array. Its type and its number of elements must be right; its shape need not."""
    found = []
    for id, tensor in tensors:
        if not isinstance(tensor, Tensor | ConstTensor):
            raise TypeError(f"an {side} is a pair of a binding id and a tensor, not {type(tensor).__name__}")
        (_, name, info), array = _binding(bindings, id, side), tensor.get_memory_area()
        if (array.dtype, array.size) != (info.dtype, info.GetNumElements()):
            raise RuntimeError(f"the {side} {name!r} is {info}, but its tensor is {tensor}")
        found.append((name, array))
    if missing := bindings.keys() - {id for id, _ in tensors}:
        raise RuntimeError(f"there is no tensor for the {side}s with the binding ids {sorted(missing)}")
    return found


class IRuntime:
    def __init__(self, options: CreationOptions | None = None) -> None:
        if options and options.m_ProfilingOptions.m_EnableProfiling:
            warnings.warn("Ulna has no external profiling: use GetProfiler", stacklevel=2)
        self._networks: dict[int, _LoadedNetwork] = {}
        self._ids = itertools.count()

    def GetDeviceSpec(self) -> IDeviceSpec:
        return IDeviceSpec()

    def LoadNetwork(
        self, network: IOptimizedNetwork, networkProperties: INetworkProperties | None = None
    ) -> tuple[int, str]:
        if not isinstance(network, IOptimizedNetwork):
            raise TypeError(f"expected the first result of Optimize, not {type(network).__name__}")
        network.require_unloaded()
        with raising(RuntimeError):
            loaded = _LoadedNetwork(network, bool(networkProperties and networkProperties.m_ProfilingEnabled))
        network.is_loaded, id = True, next(self._ids)
        self._networks[id] = loaded
        return id, ""

    def UnloadNetwork(self, networkId: int) -> None:
        self._network(networkId)
        del self._networks[networkId]

    def EnqueueWorkload(
        self,
        networkId: int,
        inputTensors: Sequence[tuple[int, ConstTensor]],
        outputTensors: Sequence[tuple[int, Tensor]],
    ) -> None:
        self._network(networkId).run(inputTensors, outputTensors)

    def GetInputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return TensorInfo(_binding(self._network(networkId).inputs, layerId, "input").info)

    def GetOutputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return TensorInfo(_binding(self._network(networkId).outputs, layerId, "output").info)

    def GetProfiler(self, networkId: int) -> IProfiler:
        return self._network(networkId).profiler

    def _network(self, id: int) -> _LoadedNetwork:
        if id not in self._networks:
            raise RuntimeError(f"no network with the id {id} is loaded")
        return self._networks[id]
