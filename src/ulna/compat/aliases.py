"""Making other engines' module names resolve to the drop-ins."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_ONNX_RUNTIME_PARTS = (
    "onnxruntime.capi",
    "onnxruntime.capi._pybind_state",
    "onnxruntime.capi.onnxruntime_inference_collection",
    "onnxruntime.capi.onnxruntime_pybind11_state",
)
"""Programs import the exceptions and a few classes from these."""
_LITERT_RUNTIMES = ("interpreter", "compiled_model", "tensor_buffer")
_LITERT_OPTIONS = ("cpu_kernel_mode", "cpu_options", "environment", "gpu_options", "hardware_accelerator", "options")


class Aliases:
    """An import hook. Each of its modules has the public names of a drop-in, or is an empty package."""

    def __init__(self, drop_ins: Mapping[str, str | None]) -> None:
        self.drop_ins = drop_ins

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """An installed package of the same name lends its folder, so that its tools can still be imported."""
        if name not in self.drop_ins:
            return None
        spec = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if real := PathFinder.find_spec(name, path):
            spec.submodule_search_locations = list(real.submodule_search_locations or ())
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if name := self.drop_ins[module.__name__]:
            drop_in = importlib.import_module(f"{__package__}.{name}")
            vars(module).update({key: getattr(drop_in, key) for key in drop_in.__all__})
            vars(module).update(__file__=drop_in.__file__, __version__=drop_in.__version__)
        if module.__name__ == "onnxruntime":
            for part in _ONNX_RUNTIME_PARTS:
                importlib.import_module(part)
        elif module.__name__ in _ONNX_RUNTIME_PARTS:
            vars(module)["__getattr__"] = _weight_quantizer


def _weight_quantizer(name: str) -> Any:
    """ONNX Runtime's tools take their `quantize_matmul_4bits` and the like from its native module."""
    if name.startswith("quantize_") and (native := _native_onnx_runtime()):
        return getattr(native, name)
    raise AttributeError(f"Ulna's stand-in for onnxruntime has no attribute {name!r}")


@functools.cache
def _native_onnx_runtime() -> ModuleType | None:
    """Loaded under another name, since its own is the drop-in's."""
    spec = PathFinder.find_spec("_real.onnxruntime_pybind11_state", sys.modules["onnxruntime.capi"].__path__)
    if not spec or not spec.loader:
        return None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


_REPLACED = Aliases(
    {"pyarmnn": "pyarmnn", "tflite_runtime.interpreter": "tflite"}
    | {f"ai_edge_litert.{name}": "tflite" for name in _LITERT_RUNTIMES}
    | dict.fromkeys(("onnxruntime", *_ONNX_RUNTIME_PARTS), "onnxruntime")
)
_PARENTS = Aliases(
    {"tflite_runtime": None, "ai_edge_litert": None} | {f"ai_edge_litert.{name}": "tflite" for name in _LITERT_OPTIONS}
)
"""Asked last, so that an installed package keeps its other modules."""


def install() -> None:
    """From now on, in this process, other engines' names import the drop-ins.

    They are `pyarmnn`, `onnxruntime`, `tflite_runtime.interpreter`, and `ai_edge_litert`'s `interpreter`,
    `compiled_model` and `tensor_buffer`. Code that has imported the real one already keeps it.
    """
    if _REPLACED in sys.meta_path:
        return
    sys.meta_path[:] = [_REPLACED, *sys.meta_path, _PARENTS]
    for name in _REPLACED.drop_ins:
        parent, _, child = name.rpartition(".")
        if sys.modules.pop(name, None) and parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
