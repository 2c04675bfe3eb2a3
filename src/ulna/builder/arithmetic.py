"""Functions of each element, and the matrix product. `quantization` is that of a quantized result."""

from __future__ import annotations

import math
from collections.abc import Callable

from ulna.builder.steps import named_step, step
from ulna.builder.tensor import Operand, Tensor, alike, binary, matrix_product, unary, value_of
from ulna.graph import Quantization, require
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Arithmetic, Clamp
from ulna.ops.logic import Select
from ulna.ops.unary import Function


def _of_one(name: str, function: Function, meaning: str) -> Callable[..., Tensor]:
    def build(x: Operand, *, quantization: Quantization | None = None) -> Tensor:
        return unary(function, x, quantization)

    return named_step(name, build, meaning)


def _of_two(name: str, function: Arithmetic, meaning: str) -> Callable[..., Tensor]:
    def build(a: Operand, b: Operand, *, quantization: Quantization | None = None) -> Tensor:
        return binary(function, a, b, quantization)

    return named_step(name, build, f"{meaning}, with broadcasting.")


absolute = _of_one("absolute", Function.ABS, "abs(x).")
negative = _of_one("negative", Function.NEGATE, "-x.")
floor = _of_one("floor", Function.FLOOR, "The largest whole number that is at most x.")
ceil = _of_one("ceil", Function.CEIL, "The smallest whole number that is at least x.")
sqrt = _of_one("sqrt", Function.SQRT, "The square root.")
rsqrt = _of_one("rsqrt", Function.RSQRT, "1 / sqrt(x).")
exp = _of_one("exp", Function.EXP, "e ** x.")
log = _of_one("log", Function.LOG, "The natural logarithm.")
sin = _of_one("sin", Function.SIN, "The sine of an angle in radians.")
tanh = _of_one("tanh", Function.TANH, "The hyperbolic tangent.")
sigmoid = _of_one("sigmoid", Function.SIGMOID, "1 / (1 + exp(-x)).")
softplus = _of_one("softplus", Function.SOFTPLUS, "log(1 + exp(x)).")
gelu = _of_one("gelu", Function.GELU, "x * (1 + erf(x / sqrt(2))) / 2.")
hard_swish = _of_one("hard_swish", Function.HARD_SWISH, "x * clip(x + 3, 0, 6) / 6.")

add = _of_two("add", Arithmetic.ADD, "a + b")
subtract = _of_two("subtract", Arithmetic.SUBTRACT, "a - b")
multiply = _of_two("multiply", Arithmetic.MULTIPLY, "a * b")
divide = _of_two("divide", Arithmetic.DIVIDE, "a / b, which for integers truncates")
power = _of_two("power", Arithmetic.POWER, "a ** b")
maximum = _of_two("maximum", Arithmetic.MAXIMUM, "The larger of a and b")
minimum = _of_two("minimum", Arithmetic.MINIMUM, "The smaller of a and b")
squared_difference = _of_two("squared_difference", Arithmetic.SQUARED_DIFFERENCE, "(a - b) ** 2")


@step
def clip(x: Operand, low: float | None, high: float | None, *, quantization: Quantization | None = None) -> Tensor:
    """x limited to real bounds, of which either may be None."""
    bounds = (-math.inf if low is None else float(low), math.inf if high is None else float(high))
    require(bounds[0] <= bounds[1], f"the bounds {bounds} are not in order")
    if quantization is not None:
        return unary(Function.CLIP, x, quantization, *bounds)
    return Tensor(apply(Clamp(bounds), value_of(x)))


@step
def relu(x: Operand, *, quantization: Quantization | None = None) -> Tensor:
    """max(x, 0)."""
    return clip(x, 0, None, quantization=quantization)


@step
def leaky_relu(x: Operand, alpha: Operand, *, quantization: Quantization | None = None) -> Tensor:
    """alpha * x below zero. With an array or a tensor of slopes, which broadcasts, this is PReLU."""
    if isinstance(alpha, int | float):
        return unary(Function.LEAKY_RELU, x, quantization, alpha)
    return binary(Arithmetic.PRELU, x, alpha, quantization)


@step
def elu(x: Operand, alpha: float = 1.0, *, quantization: Quantization | None = None) -> Tensor:
    """alpha * (exp(x) - 1) below zero."""
    return unary(Function.ELU, x, quantization, alpha)


@step
def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Tensor:
    """`chosen` where the condition holds, and `otherwise` elsewhere. All three broadcast."""
    return Tensor(apply(Select(), value_of(condition), *alike(chosen, otherwise)))


@step
def matmul(a: Operand, b: Operand, *, quantization: Quantization | None = None) -> Tensor:
    """a @ b, by NumPy's rules."""
    return matrix_product(a, b, quantization)
