"""Making other engines' module names resolve to the drop-ins."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

_ONNX_RUNTIME_PARTS = (
    "onnxruntime.capi",
    "onnxruntime.capi._pybind_state",
    "onnxruntime.capi.onnxruntime_inference_collection",
    "onnxruntime.capi.onnxruntime_pybind11_state",
)
"""Programs import the exceptions and a few classes from these."""


class Aliases:
    """An import hook. Each of its modules has the public names of a drop-in, or is an empty package."""

    def __init__(self, drop_ins: Mapping[str, str | None]) -> None:
        self.drop_ins = drop_ins

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in self.drop_ins else None  # type: ignore[arg-type]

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


_REPLACED = Aliases(
    {"pyarmnn": "pyarmnn", "tflite_runtime.interpreter": "tflite", "ai_edge_litert.interpreter": "tflite"}
    | dict.fromkeys(("onnxruntime", *_ONNX_RUNTIME_PARTS), "onnxruntime")
)
_PARENTS = Aliases({"tflite_runtime": None, "ai_edge_litert": None})
"""Asked last, so that an installed package keeps its other modules."""


def install() -> None:
    """From now on, in this process, other engines' names import the drop-ins.

    They are `pyarmnn`, `onnxruntime`, `tflite_runtime.interpreter` and `ai_edge_litert.interpreter`. Code that has
    imported the real one already keeps it.
    """
    if _REPLACED in sys.meta_path:
        return
    sys.meta_path[:] = [_REPLACED, *sys.meta_path, _PARENTS]
    for name in _REPLACED.drop_ins:
        parent, _, child = name.rpartition(".")
        if sys.modules.pop(name, None) and parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
