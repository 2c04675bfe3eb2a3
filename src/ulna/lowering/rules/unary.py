"""Functions of one number: an expression for floats, and a table for narrow codes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ulna.graph import Node, Value
from ulna.graph.types import code_range, is_float
from ulna.lowering import functions, quantized, trigonometry
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, load, maximum, minimum, select
from ulna.lowering.functions import clamp, multiply_add
from ulna.lowering.views import View
from ulna.ops.elementwise import stored_bounds
from ulna.ops.tables import LookUp, all_codes
from ulna.ops.unary import INTEGER_FUNCTIONS, Function, Unary

_TANH_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def _elu(x: Expression, a: float, exponent: Expression) -> Expression:
    return select(x < 0, functions.expm1(minimum(88.0, exponent)) * a, x)


_IN_ANY_WIDTH: dict[Function, Callable[..., Expression]] = {
    Function.ABS: lambda x: x if x.dtype.kind == "u" else abs(x),
    Function.NEGATE: lambda x: -x,
    Function.SIGN: lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    Function.SQUARE: lambda x: x * x,
    Function.SQRT: lambda x: call("square_root", x),
    Function.RSQRT: lambda x: 1 / call("square_root", x),
    Function.RECIPROCAL: lambda x: 1 / x,
    Function.FLOOR: lambda x: call("floor", x),
    Function.CEIL: lambda x: call("ceiling", x),
    Function.ROUND: lambda x: call("round_even", x),
    Function.SOFTSIGN: lambda x: x / (abs(x) + 1),
    Function.HARD_SWISH: lambda x: x * clamp(multiply_add(x, 1 / 6, 0.5), 0, 1),
    Function.CLIP: clamp,
    Function.LINEAR: lambda x, a, b: x * a + b,
    Function.HARD_SIGMOID: lambda x, a, b: clamp(multiply_add(x, a, b), 0, 1),
    Function.LEAKY_RELU: lambda x, a: maximum(x * a, x) if 0 < a <= 1 else select(x < 0, x * a, x),
    Function.THRESHOLDED_RELU: lambda x, a: select(x > a, x, 0),
    Function.NOT: lambda x: ~x,
    Function.IS_NAN: lambda x: x.differs(x),
    Function.IS_INFINITE: lambda x: abs(x).equals(math.inf),
}
_IN_FLOAT32: dict[Function, Callable[..., Expression]] = {
    Function.EXP: functions.exp,
    Function.LOG: functions.log,
    Function.ERF: functions.erf,
    Function.SIN: trigonometry.sin,
    Function.COS: trigonometry.cos,
    Function.TAN: trigonometry.tan,
    Function.ASIN: trigonometry.asin,
    Function.ACOS: trigonometry.acos,
    Function.ATAN: trigonometry.atan,
    Function.SINH: trigonometry.sinh,
    Function.COSH: trigonometry.cosh,
    Function.TANH: functions.tanh,
    Function.ASINH: trigonometry.asinh,
    Function.ACOSH: trigonometry.acosh,
    Function.ATANH: trigonometry.atanh,
    Function.SIGMOID: functions.sigmoid,
    Function.SOFTPLUS: functions.softplus,
    Function.MISH: lambda x: x * functions.tanh(functions.softplus(x)),
    Function.GELU: functions.gelu,
    Function.GELU_TANH: lambda x: (
        x * functions.sigmoid(x * multiply_add(x * x, 0.044715 * _TANH_GELU_SLOPE, _TANH_GELU_SLOPE))
    ),
    Function.SCALED_TANH: lambda x, a, b: functions.tanh(x * b) * a,
    Function.SWISH: lambda x, a: x * functions.sigmoid(x if a == 1 else x * a),
    Function.ELU: lambda x, a: _elu(x, a, x),
    Function.CELU: lambda x, a: _elu(x, a, x / a),
    Function.SELU: lambda x, a, b: _elu(x, a, x) * b,
}


def real_function(operator: Unary, x: Expression) -> Expression:
    """The operator's function of a number, with no regard to its quantization."""
    formulas = _IN_ANY_WIDTH | _IN_FLOAT32 if x.dtype == np.float32 else _IN_ANY_WIDTH
    decline_unless(operator.function in formulas, f"{operator.function!r} has no {x.dtype} kernel")
    return formulas[operator.function](x, *operator.parameters)


def tabulated(context: Context, node: Node, x: Value) -> View:
    """An elementwise node as a table of its NumPy meaning for every code of x. Other inputs are single constants."""
    arrays = [all_codes(x.dtype) if value is x else value.tensor.array.reshape(1) for value in node.operands]
    (table,), shape = node.evaluate(arrays), node.output.shape
    return context.map(shape, quantized.look_up(table, _position(context.stored(x, shape)), shape))


def _position(code: Expression) -> Expression:
    return code.cast(np.int32) - code_range(code.dtype)[0]


@lowers(Unary)
def lower_unary(context: Context, node: Node, operator: Unary) -> View:
    (x,), element = node.operands, node.output.element
    has_slopes = operator.function in (Function.CLIP, Function.LEAKY_RELU) and operator.is_fixed_point(x.element)
    if has_slopes and x.dtype.itemsize == 2:  # Two products cost less than gathers from 128 KiB.
        return context.map(x.shape, _two_slopes(context, operator, x))
    is_direct = is_float(x.dtype) or (operator.function in INTEGER_FUNCTIONS and not x.element.quantization)
    if x.dtype.itemsize <= 2 and not is_direct:
        return tabulated(context, node, x)
    decline_unless(is_direct or x.element.quantization, f"{operator.function!r} has no {x.dtype} kernel")
    value = real_function(operator, context.real(x, x.shape))
    return context.map(x.shape, quantized.encode(value, element, x.shape, ties_to_even=operator.method.ties_to_even))


def _two_slopes(context: Context, operator: Unary, x: Value) -> Expression:
    element, steps = operator.result_element(x.element), context.centered(x, x.shape)
    above = quantized.rescale(steps, x.element.scale / element.scale, x.shape)
    if operator.function is Function.CLIP:
        low, high = operator.parameters
        return clamp(quantized.from_steps(above, element), *stored_bounds(element, (low, high)))
    below = quantized.rescale(steps, x.element.scale * operator.parameters[0] / element.scale, x.shape)
    return quantized.from_steps(select(steps < 0, below, above), element)


@lowers(LookUp)
def lower_look_up(context: Context, node: Node, _: LookUp) -> View:
    x, table = node.operands
    entries = context.view(table)
    position = (_position(context.stored(x, x.shape)), 256, entries.strides[0])
    return context.map(x.shape, load(entries.index(0, 0).broadcast(x.shape), position))
