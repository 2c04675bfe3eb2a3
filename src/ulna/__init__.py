"""Ulna runs trained neural networks on edge devices.

The names exported here are the public surface. Every submodule is private unless the manual documents it.
"""

from ulna.errors import Error, InputError, ModelError, UnsupportedError
from ulna.graph import Graph, Quantization
from ulna.runtime import Model, Placement, TensorSpec, load
from ulna.runtime.saving import save

__version__ = "0.1.0"
__all__ = [
    "Error",
    "Graph",
    "InputError",
    "Model",
    "ModelError",
    "Placement",
    "Quantization",
    "TensorSpec",
    "UnsupportedError",
    "load",
    "save",
]
