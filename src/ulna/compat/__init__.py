"""Drop-in replacements for PyArmNN, TFLite's Interpreter and ONNX Runtime. None has arithmetic of its own."""

from ulna.compat.aliases import install

__all__ = ["install"]
