"""Ulna runs trained neural networks on edge devices.

The names exported here are the public surface. Every submodule is private unless the manual documents it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ulna.errors import Error, InputError, InternalError, ModelError, UnsupportedError
from ulna.version import __version__ as __version__

if TYPE_CHECKING:
    from ulna import builder, compute, vision
    from ulna.compiler.compiling import compile
    from ulna.compiler.exporting import export
    from ulna.compiler.saving import save
    from ulna.graph import Graph, Quantization
    from ulna.insight import compare, inspect, profile, watch
    from ulna.loading import load
    from ulna.quantization import quantize
    from ulna.runtime import Model, Placement, TensorSpec
    from ulna.runtime.compiled import load_compiled
    from ulna.vision.preprocessing import preprocess

__all__ = [
    "Error",
    "Graph",
    "InputError",
    "InternalError",
    "Model",
    "ModelError",
    "Placement",
    "Quantization",
    "TensorSpec",
    "UnsupportedError",
    "builder",
    "compare",
    "compile",
    "compute",
    "export",
    "inspect",
    "load",
    "load_compiled",
    "preprocess",
    "profile",
    "quantize",
    "save",
    "vision",
    "watch",
]
_HOMES = {
    **dict.fromkeys(("builder", "compute", "vision"), ""),
    **dict.fromkeys(("Graph", "Quantization"), "graph"),
    **dict.fromkeys(("Model", "Placement", "TensorSpec"), "runtime"),
    **dict.fromkeys(("compare", "inspect", "profile", "watch"), "insight"),
    "compile": "compiler.compiling",
    "export": "compiler.exporting",
    "load": "loading",
    "load_compiled": "runtime.compiled",
    "preprocess": "vision.preprocessing",
    "quantize": "quantization",
    "save": "compiler.saving",
}


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, so a program pays only for what it does."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = importlib.import_module(f"{__name__}.{_HOMES[name] or name}")
    except ModuleNotFoundError as error:
        if (error.name or "").startswith(f"{__name__}."):
            remedy = "install the whole of Ulna in place of ulna-runtime, with `pip install .` in its clone"
            raise Error(
                f"ulna.{name} needs the compiler, and this install only runs compiled files: {remedy}"
            ) from None
        raise Error(f"ulna.{name} needs the package {error.name}: install or repair it") from error
    globals()[name] = found = getattr(module, name) if _HOMES[name] else module
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
