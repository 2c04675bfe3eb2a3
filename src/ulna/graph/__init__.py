"""The typed graph that importers produce, passes rewrite and backends compile."""

import importlib
from typing import TYPE_CHECKING

from ulna.graph.dimensions import Dimension, Shape, Symbolic
from ulna.graph.types import Element, Quantization, TensorType

if TYPE_CHECKING:
    from ulna.graph.nodes import Attribution, Graph, Node, Source, State, Value, constant, placeholder
    from ulna.graph.operator import Operator, Tensor, require, required
else:

    def __getattr__(name: str) -> object:
        """A compiled model needs only the types, so the rest is imported when it is first used."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "operator" if name in ("Operator", "Tensor", "require", "required") else "nodes"
        globals()[name] = found = getattr(importlib.import_module(f"{__name__}.{home}"), name)
        return found


__all__ = [
    "Attribution",
    "Dimension",
    "Element",
    "Graph",
    "Node",
    "Operator",
    "Quantization",
    "Shape",
    "Source",
    "State",
    "Symbolic",
    "Tensor",
    "TensorType",
    "Value",
    "constant",
    "placeholder",
    "require",
    "required",
]
