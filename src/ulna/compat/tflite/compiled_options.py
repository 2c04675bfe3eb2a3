"""The options of LiteRT's `CompiledModel`. Only the accelerators and the number of threads have an effect."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any


class HardwareAccelerator(enum.IntFlag):
    CPU = 1
    GPU = 2
    NPU = 4


class CpuKernelMode(enum.IntEnum):
    """All give the results of `REFERENCE`."""

    DELEGATE = 0
    REFERENCE = 1
    BUILTIN = 2


@dataclass
class CpuOptions:
    num_threads: int = 0
    kernel_mode: CpuKernelMode | None = None
    enable_ynnpack: bool = False
    xnnpack_flags: int | None = None
    xnnpack_weight_cache_path: str = ""


class GpuOptions(SimpleNamespace):
    """They steer LiteRT's own GPU backend, or permit it lower precision."""


@dataclass
class Options:
    hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU
    cpu_options: CpuOptions | None = None
    gpu_options: GpuOptions | None = None
    qualcomm_options: Any = None
    intel_openvino_options: Any = None


class EnvironmentOptions(SimpleNamespace):
    """They say where LiteRT's libraries are."""


class Environment:
    """Ulna's models need none to share."""

    @classmethod
    def create(cls, options: object = None, **paths: str | None) -> Environment:
        return cls()
