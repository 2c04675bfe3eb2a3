"""Activations, arithmetic, comparisons and changes of type."""

from __future__ import annotations

import math

import numpy as np

from ulna.formats.armnn.layers.call import Call, maps, requantized
from ulna.graph import Element, Quantization, Value, constant, require
from ulna.graph.rewrite import apply
from ulna.graph.types import FLOAT32
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Arithmetic, Binary, Clamp, QuantizedMethod
from ulna.ops.logic import Compare, Relation
from ulna.ops.unary import Function, Unary

_FUNCTIONS = {
    "Abs": Function.ABS,
    "Ceil": Function.CEIL,
    "Exp": Function.EXP,
    "Floor": Function.FLOOR,
    "Gelu": Function.GELU,
    "HardSwish": Function.HARD_SWISH,
    "Log": Function.LOG,
    "LogicalNot": Function.NOT,
    "Neg": Function.NEGATE,
    "Rsqrt": Function.RSQRT,
    "Sigmoid": Function.SIGMOID,
    "Sin": Function.SIN,
    "SoftReLu": Function.SOFTPLUS,
    "Sqrt": Function.SQRT,
    "Square": Function.SQUARE,
}
_OPERATIONS = {
    "Add": Arithmetic.ADD,
    "Div": Arithmetic.DIVIDE,
    "FloorDiv": Arithmetic.FLOOR_DIVIDE,
    "LogicalAnd": Arithmetic.AND,
    "LogicalOr": Arithmetic.OR,
    "Maximum": Arithmetic.MAXIMUM,
    "Minimum": Arithmetic.MINIMUM,
    "Mul": Arithmetic.MULTIPLY,
    "Power": Arithmetic.POWER,
    "SqDiff": Arithmetic.SQUARED_DIFFERENCE,
    "Sub": Arithmetic.SUBTRACT,
}
_ARITHMETIC_LAYERS = {
    "Addition": Arithmetic.ADD,
    "Division": Arithmetic.DIVIDE,
    "Maximum": Arithmetic.MAXIMUM,
    "Minimum": Arithmetic.MINIMUM,
    "Multiplication": Arithmetic.MULTIPLY,
    "Prelu": Arithmetic.PRELU,
    "Subtraction": Arithmetic.SUBTRACT,
}
_RELATIONS = {
    "Equal": Relation.EQUAL,
    "Greater": Relation.GREATER,
    "GreaterOrEqual": Relation.GREATER_EQUAL,
    "Less": Relation.LESS,
    "LessOrEqual": Relation.LESS_EQUAL,
    "NotEqual": Relation.NOT_EQUAL,
}


def _unary(call: Call, function: Function, *parameters: float) -> Value:
    return apply(Unary(function, parameters, call.result, QuantizedMethod.REAL), call[0])


@maps("Activation")
def activation(call: Call) -> Value:
    a, b = call.options.A, call.options.B
    match name := call.options.Function:
        case "ReLu" | "BoundedReLu":
            bounds = (0, math.inf) if name == "ReLu" else (b, a)  # A is the upper bound.
            if call[0].element == call.result and bounds[0] <= bounds[1]:
                return apply(Clamp(bounds), call[0])
            return _unary(call, Function.CLIP, *bounds)
        case "TanH":
            return _unary(call, Function.TANH) if a == b == 1 else _unary(call, Function.SCALED_TANH, a, b)
        case "Linear":
            return _unary(call, Function.LINEAR, a, b)
        case "LeakyReLu":
            return _unary(call, Function.LEAKY_RELU, a)
        case "Elu":
            return _unary(call, Function.ELU, a)
    return _unary(call, _FUNCTIONS[name])


@maps("ElementwiseUnary", "Floor")
def unary(call: Call) -> Value:
    return _unary(call, _FUNCTIONS[call.layer.descriptor.get("Operation", call.layer.type)])


@maps("ElementwiseBinary", "LogicalBinary", *_ARITHMETIC_LAYERS)
def binary(call: Call) -> Value:
    function = _ARITHMETIC_LAYERS.get(call.layer.type) or _OPERATIONS[call.options.Operation]
    return apply(Binary(function, call.result, QuantizedMethod.REAL), call[0], call[1])


@maps("Comparison")
def comparison(call: Call) -> Value:
    return apply(Compare(_RELATIONS[call.options.Operation], QuantizedMethod.REAL), call[0], call[1])


@maps("Cast")
def cast(call: Call) -> Value:
    return apply(Cast(call.result, rounds=bool(call.result.quantization), saturates=True), call[0])


@maps("Quantize", "Dequantize", "ConvertFp16ToFp32", "ConvertFp32ToFp16", "Debug", "MemCopy", "MemImport")
def convert(call: Call) -> Value:
    return requantized(call[0], call.result)


@maps("FakeQuantization")
def fake_quantization(call: Call) -> Value:
    low, high = call.options.Min, call.options.Max
    require(low <= 0 <= high and low < high, f"the range from {low} to {high} must hold zero")
    codes = Element(np.dtype(np.uint8), Quantization((high - low) / 255, int(-low * 255 / (high - low))))
    return requantized(call[0], codes)


@maps("BatchNormalization")
def batch_normalization(call: Call) -> Value:
    x = requantized(call.image, FLOAT32)
    statistics = [call.member(name) for name in ("Mean", "Variance", "Beta", "Gamma")]
    require(
        x.rank and all(member.shape == x.shape[-1:] for member in statistics),
        f"its statistics do not have one value for each channel of {call[0].type}",
    )
    mean, variance, beta, gamma = (member.tensor.real().astype(np.float64) for member in statistics)
    with np.errstate(all="ignore"):
        factor = gamma / np.sqrt(variance + call.options.Eps)
        factor, shift = (constant(FLOAT32.encode(term)) for term in (factor, beta - mean * factor))
    y = apply(Binary(Arithmetic.ADD), apply(Binary(Arithmetic.MULTIPLY), x, factor), shift)
    return call.in_layout(requantized(y, call.result))
