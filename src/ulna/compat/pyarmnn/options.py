"""Backends' names, and the option objects that programs set. A misspelt field is an `AttributeError`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ulna.compat.engine import Settings, ignore_precision_hint, present_backends, tuning_level

__all__ = [
    "BackendId",
    "BackendOption",
    "BackendOptions",
    "CreationOptions",
    "ExternalProfilingOptions",
    "INetworkProperties",
    "OptimizerOptions",
    "TfLiteParserOptions",
]

_NEEDLESS = ("SaveCachedNetwork", "CachedNetworkFilePath", "CachedFileDescriptor", "MLGOTuningFilePath")
"""Backend options for what Ulna does unasked."""


@dataclass(frozen=True, repr=False)
class BackendId:
    id: str

    def Get(self) -> str:
        return self.id

    def IsCpuRef(self) -> bool:
        return self.id == "CpuRef"

    __repr__ = Get


@dataclass(frozen=True)
class BackendOption:
    name: str
    value: bool | int | float | str

    def GetName(self) -> str:
        return self.name

    def GetValue(self) -> bool | int | float | str:
        return self.value


class BackendOptions:
    def __init__(self, backend: BackendId | BackendOptions) -> None:
        self._backend: BackendId = backend._backend if isinstance(backend, BackendOptions) else backend
        self._options: list[BackendOption] = list(backend) if isinstance(backend, BackendOptions) else []

    def AddOption(self, option: BackendOption) -> None:
        self._options.append(option)

    def GetBackendId(self) -> BackendId:
        return self._backend

    def GetOptionCount(self) -> int:
        return len(self._options)

    def GetOption(self, idx: int) -> BackendOption:
        if not 0 <= idx < len(self._options):
            raise ValueError(f"there is no option {idx} among {len(self._options)}")
        return self._options[idx]

    def __iter__(self) -> Iterator[BackendOption]:
        return iter(self._options)

    __len__, __getitem__ = GetOptionCount, GetOption


@dataclass(slots=True)
class TfLiteParserOptions:
    m_StandInLayerForUnsupported: bool = False
    m_InferAndValidate: bool = False
    m_AllowExpandedDims: bool = False


@dataclass(slots=True)
class ExternalProfilingOptions:
    m_EnableProfiling: bool = False
    m_TimelineEnabled: bool = False
    m_OutgoingCaptureFile: str = ""
    m_IncomingCaptureFile: str = ""
    m_FileOnly: bool = False
    m_CapturePeriod: int = 10000
    m_FileFormat: str = "binary"


@dataclass(slots=True)
class CreationOptions:
    m_DynamicBackendsPath: str = ""
    m_EnableGpuProfiling: bool = False
    m_GpuAccTunedParameters: object = None
    m_ProfilingOptions: ExternalProfilingOptions = field(default_factory=ExternalProfilingOptions)


class OptimizerOptions:
    __slots__ = (
        "m_Debug",
        "m_ImportEnabled",
        "m_ModelOptions",
        "m_ReduceFp32ToBf16",
        "m_ReduceFp32ToFp16",
        "m_shapeInferenceMethod",
    )

    def __init__(
        self,
        reduceFp32ToFp16: bool = False,
        debug: bool = False,
        reduceFp32ToBf16: bool = False,
        shapeInferenceMethod: int = 0,
        importEnabled: Any = False,
        modelOptions: Sequence[BackendOptions] = (),
    ) -> None:
        """An older form has `importEnabled` fourth, and then `modelOptions`."""
        if isinstance(shapeInferenceMethod, bool):
            shapeInferenceMethod, importEnabled, modelOptions = 0, shapeInferenceMethod, importEnabled or modelOptions
        if reduceFp32ToFp16 and reduceFp32ToBf16:
            raise RuntimeError("float16 and bfloat16 cannot both be enabled")
        self.m_ReduceFp32ToFp16, self.m_ReduceFp32ToBf16, self.m_Debug = reduceFp32ToFp16, reduceFp32ToBf16, debug
        self.m_shapeInferenceMethod, self.m_ImportEnabled = shapeInferenceMethod, importEnabled
        self.m_ModelOptions = tuple(modelOptions)


class INetworkProperties:
    __slots__ = (
        "m_AsyncEnabled",
        "m_ExportEnabled",
        "m_ImportEnabled",
        "m_InputSource",
        "m_OutputNetworkDetailsMethod",
        "m_OutputSource",
        "m_ProfilingEnabled",
    )

    def __init__(
        self,
        asyncEnabled: bool = False,
        inputSource: int = 0,
        outputSource: int | None = None,
        profilingEnabled: bool = False,
        detailsMethod: int = 0,
        *,
        importEnabled: bool = False,
        exportEnabled: bool = False,
    ) -> None:
        """The form of 20.08 has two arguments: whether to import inputs, and whether to export outputs."""
        if outputSource is None:
            asyncEnabled, inputSource, outputSource = False, asyncEnabled or importEnabled, inputSource or exportEnabled
        self.m_AsyncEnabled, self.m_InputSource, self.m_OutputSource = asyncEnabled, int(inputSource), int(outputSource)
        self.m_ImportEnabled, self.m_ExportEnabled = bool(inputSource), bool(outputSource)
        self.m_ProfilingEnabled, self.m_OutputNetworkDetailsMethod = profilingEnabled, detailsMethod


def settings_for(preferences: Sequence[BackendId | str], options: OptimizerOptions) -> Settings:
    names = list(map(str, preferences))
    for hint in ("m_ReduceFp32ToFp16", "m_ReduceFp32ToBf16"):
        if getattr(options, hint):
            ignore_precision_hint(hint)
    groups = [group for group in options.m_ModelOptions if str(group.GetBackendId()) in names]
    given: dict[str, Any] = {option.name: option.value for group in groups for option in group}
    if given.pop("FastMathEnabled", False):
        ignore_precision_hint("FastMathEnabled")
    tuning = tuning_level(given.pop("TuningLevel", 0)), given.pop("TuningFile", None)
    settings = Settings(present_backends(names), given.pop("NumberOfThreads", 0) or None, *tuning)
    if unknown := sorted(given.keys() - _NEEDLESS):
        warnings.warn(f"the backend options {unknown} have no meaning in Ulna", stacklevel=3)
    return settings
