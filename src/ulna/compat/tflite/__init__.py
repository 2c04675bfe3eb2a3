"""In place of `tflite_runtime` and `ai_edge_litert`; and a delegate for their real `Interpreter`."""

from ulna.compat.tflite.compiled_model import CompiledModel, TensorBuffer
from ulna.compat.tflite.compiled_options import (
    CpuKernelMode,
    CpuOptions,
    Environment,
    EnvironmentOptions,
    GpuOptions,
    HardwareAccelerator,
    Options,
)
from ulna.compat.tflite.delegates import Delegate, delegate, load_delegate
from ulna.compat.tflite.interpreter import Interpreter, InterpreterWithCustomOps, OpResolverType, SignatureRunner

__version__ = "2.14.0"
__all__ = [
    "CompiledModel",
    "CpuKernelMode",
    "CpuOptions",
    "Delegate",
    "Environment",
    "EnvironmentOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "Options",
    "SignatureRunner",
    "TensorBuffer",
    "delegate",
    "load_delegate",
]
