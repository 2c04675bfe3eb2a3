"""Elementwise arithmetic, activations, comparisons and changes of type."""

from __future__ import annotations

import functools
import math

import tflite

from ulna.formats.tflite.rows.call import CLAMPS, Call, activated, row
from ulna.graph import Element, Quantization, Value, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.rewrite import apply
from ulna.ops.cast import Cast, ComplexPart, Component
from ulna.ops.elementwise import Arithmetic, Binary, Clamp, Convert, QuantizedMethod
from ulna.ops.layouts import reinterpret
from ulna.ops.logic import Compare, Relation, Select
from ulna.ops.movement import Broadcast, Reinterpret, Reshape
from ulna.ops.unary import Function, Unary

_ARITHMETIC = {
    "ADD": (Arithmetic.ADD, tflite.AddOptions),
    "SUB": (Arithmetic.SUBTRACT, tflite.SubOptions),
    "MUL": (Arithmetic.MULTIPLY, tflite.MulOptions),
    "DIV": (Arithmetic.DIVIDE, tflite.DivOptions),
}
_BINARY = {
    "ATAN2": Arithmetic.ATAN2,
    "POW": Arithmetic.POWER,
    "PRELU": Arithmetic.PRELU,
    "SQUARED_DIFFERENCE": Arithmetic.SQUARED_DIFFERENCE,
    "LOGICAL_AND": Arithmetic.AND,
    "LOGICAL_OR": Arithmetic.OR,
}
_BINARY_ON_CODES = {
    "FLOOR_DIV": Arithmetic.FLOOR_DIVIDE,
    "FLOOR_MOD": Arithmetic.MODULO,
    "BITWISE_XOR": Arithmetic.XOR,
    "RIGHT_SHIFT": Arithmetic.SHIFT_RIGHT,
}
_UNARY = {"LOGISTIC": Function.SIGMOID, "LOGICAL_NOT": Function.NOT} | {
    name: Function[name]
    for name in "ABS CEIL COS EXP FLOOR HARD_SWISH LOG ROUND RSQRT SIGN SIN SQRT SQUARE TANH".split()  # noqa: SIM905
}
_COMPONENTS = {"REAL": Component.REAL, "IMAG": Component.IMAGINARY, "COMPLEX_ABS": Component.MAGNITUDE}
_IGNORED_ACTIVATIONS = (tflite.ActivationFunctionType.TANH, tflite.ActivationFunctionType.SIGN_BIT)
"""LiteRT's arithmetic kernels accept these, and apply only activations that are bounds."""


@row(*_ARITHMETIC)
def arithmetic(call: Call) -> Value:
    function, schema_table = _ARITHMETIC[call.name]
    options, operands = call.options(schema_table), [call[0], call[1]]
    if getattr(options, "PotScaleInt16", False):
        operands = _aligned_by_shift(operands, call.result)
    value = apply(Binary(function, call.result), *operands)
    return value if options.FusedActivationFunction in _IGNORED_ACTIVATIONS else activated(value, options)


def _aligned_by_shift(operands: list[Value], result: Element) -> list[Value]:
    """Where all int16 scales are powers of two, the finer input is rounded to the output's before it is added."""
    elements = [operands[0].element, operands[1].element, result]
    if not all(e.dtype == "int16" and e.quantization and e.zero_point == 0 for e in elements):
        return operands
    exponents = [math.log2(element.scale) for element in elements]
    *shifts, own = map(round, exponents)
    if max(shifts) != own or any(abs(exponent - round(exponent)) >= 1e-3 for exponent in exponents):
        return operands
    aligned = []
    for value, shift in zip(operands, shifts, strict=True):
        if shift < own:
            halving = Unary(Function.LINEAR, (2.0 ** (shift - own), 0), method=QuantizedMethod.REAL)
            value = apply(halving, apply(Reinterpret(Quantization(1)), value))
        aligned.append(reinterpret(value, result.quantization))
    return aligned


@row(*_BINARY)
def binary(call: Call) -> Value:
    return apply(Binary(_BINARY[call.name], call.result), call[0], call[1])


@row(*_BINARY_ON_CODES)
def binary_on_codes(call: Call) -> Value:
    return apply(Binary(_BINARY_ON_CODES[call.name]), reinterpret(call[0], None), reinterpret(call[1], None))


@row("MINIMUM", "MAXIMUM")
def extreme(call: Call) -> Value:
    return apply(Binary(Arithmetic[call.name]), call[0], reinterpret(call[1], call[0].quantization))


@row("ADD_N")
def add_all(call: Call) -> Value:
    others = [call[position] for position in range(1, len(call.inputs))]
    require(all(assume_equal(other.shape, call[0].shape) for other in others), "its inputs differ in shape")
    return functools.reduce(functools.partial(apply, Binary(Arithmetic.ADD, call.result)), others, call[0])


@row(*_UNARY)
def unary(call: Call) -> Value:
    return apply(Unary(_UNARY[call.name], result=call.result), call[0])


@row("NEG")
def negate(call: Call) -> Value:
    return apply(Unary(Function.NEGATE), reinterpret(call[0], None))


@row(*CLAMPS)
def relu(call: Call) -> Value:
    bounds = CLAMPS[call.name]
    return apply(
        Clamp(bounds) if call.result == call[0].element else Unary(Function.CLIP, bounds, call.result), call[0]
    )


@row("LEAKY_RELU")
def leaky_relu(call: Call) -> Value:
    return apply(Unary(Function.LEAKY_RELU, (call.options(tflite.LeakyReluOptions).Alpha,), call.result), call[0])


@row("ELU")
def elu(call: Call) -> Value:
    return apply(Unary(Function.ELU, (1.0,), call.result), call[0])


@row("GELU")
def gelu(call: Call) -> Value:
    function = Function.GELU_TANH if call.options(tflite.GeluOptions).Approximate else Function.GELU
    return apply(Unary(function, result=call.result), call[0])


@row(*Relation.__members__)
def compare(call: Call) -> Value:
    """LiteRT orders int16 tensors by their codes, though it rescales them to test for equality."""
    left, right = call[0], call[1]
    if left.dtype == "int16" and call.name not in ("EQUAL", "NOT_EQUAL"):
        left, right = reinterpret(left, None), reinterpret(right, None)
    return apply(Compare(Relation[call.name]), left, right)


@row("SELECT", "SELECT_V2")
def select(call: Call) -> Value:
    condition, chosen = call[0], call[1]
    if call.name == "SELECT" and condition.rank == 1 and chosen.rank > 1:  # It chooses whole rows.
        condition = apply(Reshape((*condition.shape, *[1] * (chosen.rank - 1))), condition)
    return apply(Select(), condition, chosen, reinterpret(call[2], chosen.quantization))


@row("ZEROS_LIKE")
def zeros_like(call: Call) -> Value:
    zero = Value(call.result.of_shape(()), data=call.result.encode(0))
    return apply(Broadcast(call[0].shape), zero)


@row("CAST")
def cast(call: Call) -> Value:
    return apply(Cast(call.result), call[0])


@row(*_COMPONENTS)
def complex_part(call: Call) -> Value:
    return apply(ComplexPart(_COMPONENTS[call.name]), call[0])


@row("QUANTIZE", "DEQUANTIZE")
def convert(call: Call) -> Value:
    return apply(Convert(call.result), call[0])
