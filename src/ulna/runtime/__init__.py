"""Running compiled models. This package needs only NumPy: it imports no compiler, operator or LLVM."""

from ulna.runtime.model import Model
from ulna.runtime.pipeline import Placement
from ulna.runtime.specs import TensorSpec

__all__ = ["Model", "Placement", "TensorSpec"]
