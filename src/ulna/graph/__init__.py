"""The typed graph that importers produce, passes rewrite and backends compile."""

from ulna.graph.dimensions import Dimension, Shape, Symbolic
from ulna.graph.nodes import Graph, Node, Source, State, Value, attributed_to, constant, placeholder
from ulna.graph.operator import Operator, Tensor, require, required
from ulna.graph.types import Element, Quantization, TensorType

__all__ = [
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
    "attributed_to",
    "constant",
    "placeholder",
    "require",
    "required",
]
