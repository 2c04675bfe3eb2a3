"""In place of `tflite_runtime.interpreter` and `ai_edge_litert.interpreter`; and a delegate for the real ones."""

from ulna.compat.tflite.delegates import Delegate, delegate, load_delegate
from ulna.compat.tflite.interpreter import Interpreter, InterpreterWithCustomOps, OpResolverType, SignatureRunner

__version__ = "2.14.0"
__all__ = [
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "delegate",
    "load_delegate",
]
