"""Loading and running models. A warm start imports no importer, operator, pass or code generator."""

from ulna.runtime.model import Model, TensorSpec
from ulna.runtime.pipeline import Placement

__all__ = ["Model", "Placement", "TensorSpec"]
