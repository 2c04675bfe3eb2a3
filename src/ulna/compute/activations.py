"""The Compute Library's activation functions, alone or after another function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from ulna import builder as nn
from ulna.builder import Tensor
from ulna.builder.steps import one_of, result
from ulna.builder.tensor import Operand, unary, value_of
from ulna.graph import Quantization, require
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Convert, is_real
from ulna.ops.unary import Function

Activation: TypeAlias = "str | tuple[Any, ...] | None"
"""The name of a function, or a tuple of it and its parameters."""

# Each takes real values, and then its parameters a and b.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda x: x,
    "linear": lambda x, a, b=0: x * a + b,
    "relu": lambda x: nn.relu(x),
    "bounded_relu": lambda x, a: nn.clip(x, 0, a),
    "lu_bounded_relu": lambda x, a, b: nn.clip(x, b, a),
    "leaky_relu": lambda x, a: nn.leaky_relu(x, a),
    "soft_relu": lambda x: nn.softplus(x),
    "elu": lambda x, a=1: nn.elu(x, a),
    "logistic": lambda x: nn.sigmoid(x),
    "tanh": lambda x, a=1, b=1: nn.tanh(x) if a == b == 1 else nn.tanh(x * b) * a,
    "abs": lambda x: nn.absolute(x),
    "square": lambda x: unary(Function.SQUARE, x, None),
    "sqrt": lambda x: nn.sqrt(x),
    "hard_swish": lambda x: nn.hard_swish(x),
    "swish": lambda x, a=1: x * nn.sigmoid(x * a),
    "gelu": lambda x: nn.gelu(x),
}
_KEEP_RANGE = ("identity", "relu", "bounded_relu", "lu_bounded_relu")


def activation(
    x: Operand,
    function: str,
    a: float | None = None,
    b: float | None = None,
    *,
    quantization: Quantization | None = None,
) -> Tensor:
    """An activation function by name, with its parameters."""
    value, formula = value_of(x), one_of(_ACTIVATIONS, function)
    require(is_real(value.element), f"an activation needs a float or quantized type, not {value.dtype}")
    output = result(value, quantization, keeps_range=function in _KEEP_RANGE)
    parameters = {name: float(number) for name, number in (("a", a), ("b", b)) if number is not None}
    most = formula.__code__.co_argcount - 1
    needed = set("ab"[: most - len(formula.__defaults__ or ())])
    require(needed <= parameters.keys() <= set("ab"[:most]), f"{function} takes the parameters {list('ab'[:most])}")
    if output == value.element and (function in _KEEP_RANGE or value.dtype == "float32"):
        return formula(Tensor(value), **parameters)
    return Tensor(apply(Convert(output), value_of(formula(Tensor(value).dequantize(), **parameters))))


def activated(x: Tensor, choice: Activation) -> Tensor:
    """The result of a function that takes `activation=`. It keeps its quantization."""
    if choice is None:
        return x
    name, *parameters = [choice] if isinstance(choice, str) else choice
    return activation(x, name, *parameters, quantization=x.quantization)
