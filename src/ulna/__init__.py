"""Ulna runs trained neural networks on edge devices.

The names exported here are the public surface. Every submodule is private unless the manual documents it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ulna.compiler.exporting import export
from ulna.compiler.saving import save
from ulna.errors import Error, InputError, InternalError, ModelError, UnsupportedError
from ulna.graph import Graph, Quantization
from ulna.loading import load
from ulna.runtime import Model, Placement, TensorSpec

if TYPE_CHECKING:
    from ulna import builder, compute, vision
    from ulna.insight import compare, inspect, profile, watch
    from ulna.quantization import quantize
    from ulna.vision.preprocessing import preprocess

__version__ = "0.1.0"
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
    "compute",
    "export",
    "inspect",
    "load",
    "preprocess",
    "profile",
    "quantize",
    "save",
    "vision",
    "watch",
]


def __getattr__(name: str) -> Any:
    """These import every operator, which a program that only runs a cached model never needs."""
    if name in ("builder", "compute", "vision"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("compare", "inspect", "profile", "watch"):
        return getattr(importlib.import_module(f"{__name__}.insight"), name)
    if module := {"quantize": "quantization", "preprocess": "vision.preprocessing"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
