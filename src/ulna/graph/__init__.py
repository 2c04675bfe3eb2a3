"""The typed graph that importers produce, passes rewrite and backends compile."""

from ulna.graph.dimensions import Dimension, Shape, Symbolic
from ulna.graph.nodes import Attribution, Graph, Node, Source, State, Value, constant, placeholder
from ulna.graph.operator import Operator, Tensor, require, required
from ulna.graph.types import Element, Quantization, TensorType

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
