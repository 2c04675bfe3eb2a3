"""How the generator's state reaches the nodes that draw random numbers.

It is one more tensor that they read from the graph around them. So it enters branches, loops and functions as any
other does. Each node on the way, and each iteration, splits off a state of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from onnx import FunctionProto, NodeProto

from ulna.graph import Value
from ulna.ops import random

STATE = "\0random state"
"""The tensor's name, which cannot meet one of the file."""
_DRAWING = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_NESTING = {"If", "Loop", "Scan", "SequenceMap"}


def draws(node: NodeProto, function_of: Callable[[NodeProto], FunctionProto | None]) -> bool:
    """Whether the node draws random numbers, or any within it does."""
    if function := function_of(node):
        return any(draws(inner, function_of) for inner in function.node)
    if node.op_type in _NESTING:
        return any(draws(inner, function_of) for attribute in node.attribute for inner in attribute.g.node)
    return node.op_type in _DRAWING


def split(values: Mapping[str, Value], number: Value | int) -> Mapping[str, Value]:
    """The same tensors, with the state for this number if the state is among them."""
    return {**values, STATE: random.split(values[STATE], number)} if STATE in values else values
