"""Functions of each element, with the Compute Library's policies for overflow and rounding."""

from __future__ import annotations

import operator

from numpy.typing import DTypeLike

from ulna import builder as nn
from ulna.builder import Tensor
from ulna.builder.steps import element, one_of, result
from ulna.builder.tensor import Operand, unary, value_of, values_of
from ulna.compute.activations import Activation, activated
from ulna.compute.kinds import kind_among
from ulna.graph import Element, Quantization, Value, require
from ulna.graph.rewrite import apply
from ulna.graph.types import is_float
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Arithmetic, Binary, QuantizedMethod
from ulna.ops.scaled_product import IntegerRounding, ScaledProduct
from ulna.ops.unary import Function

_SATURATES = {"saturate": True, "wrap": False}
_ROUNDINGS = {rounding.name.lower(): rounding for rounding in IntegerRounding}
_NARROW = ("U8", "QASYMM8", "QASYMM8_SIGNED", "QSYMM16")
_RELATIONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _kind(type: Element) -> str:
    return kind_among(type, (*_NARROW, "S16", "S32", "F16", "F32"), "a tensor")


def _output(a: Value, b: Value, dtype: DTypeLike | None, quantization: Quantization | None) -> Element:
    """By default the first input's type, or the second's if the first's could not be the result."""
    if dtype is not None:
        return element(dtype, quantization)
    first, second = _kind(a.element), _kind(b.element)
    return result(b if first != second and (first in _NARROW or second == "S32") else a, quantization)


def multiply(
    a: Operand,
    b: Operand,
    *,
    scale: float = 1.0,
    policy: str = "saturate",
    rounding: str = "to_zero",
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    quantization: Quantization | None = None,
) -> Tensor:
    """a * b * scale, with broadcasting: pixel-wise multiplication.

    An integer result is rounded "to_zero", "to_nearest_up" or "to_nearest_even", and then the policy is to "saturate"
    or "wrap". A quantized result always goes to the nearest, ties to even, and saturates.
    """
    left, right = values_of(a, b)
    output = _output(left, right, dtype, quantization)
    inputs, kind = {_kind(left.element), _kind(right.element)}, _kind(output)
    require(kind not in _NARROW or inputs == {kind}, f"a {kind} output needs two {kind} inputs")
    require("S32" not in inputs or kind == "S32", "an S32 input needs an S32 output")
    require(activation is None or is_float(output.dtype), "an activation needs a float output")
    saturates, rule = one_of(_SATURATES, policy), one_of(_ROUNDINGS, rounding)
    if output.quantization:
        saturates, rule = True, IntegerRounding.TO_NEAREST_EVEN
    if inputs == {"QSYMM16"} and kind == "S32":  # The product of the codes, for the caller to rescale.
        left, right = (apply(Cast(Element(value.dtype)), value) for value in (left, right))
    return activated(Tensor(apply(ScaledProduct(output, float(scale), rule, saturates), left, right)), activation)


def complex_multiply(a: Operand, b: Operand, *, activation: Activation = None) -> Tensor:
    """The product of complex numbers, which are (real, imaginary) along a last axis of 2."""
    x, y = map(Tensor, values_of(a, b))
    require(is_float(x.dtype) and x.shape[-1:] == y.shape[-1:] == (2,), "expected floats with a last axis of 2")
    parts = [x[..., 0] * y[..., 0] - x[..., 1] * y[..., 1], x[..., 0] * y[..., 1] + x[..., 1] * y[..., 0]]
    return activated(nn.stack(parts, -1), activation)


def _sum(function: Arithmetic, a: Value, b: Value, output: Element, policy: str) -> Tensor:
    saturates = one_of(_SATURATES, policy)
    inputs, kind = {_kind(a.element), _kind(b.element)}, _kind(output)
    require(
        inputs == {kind} or (kind == "S16" and inputs <= {"U8", "S16"}),
        f"{' and '.join(sorted(inputs))} cannot give {kind}: the types must be one, or U8 and S16 giving S16",
    )
    if output.quantization or is_float(output.dtype):
        return Tensor(apply(Binary(function, output, QuantizedMethod.REAL_EVEN), a, b))
    wide = element(f"int{16 * max(a.dtype.itemsize, b.dtype.itemsize)}") if saturates else output
    exact = apply(Binary(function), apply(Cast(wide), a), apply(Cast(wide), b))
    return Tensor(apply(Cast(output, saturates=saturates), exact))


def add(
    a: Operand,
    b: Operand,
    *,
    policy: str = "saturate",
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    quantization: Quantization | None = None,
) -> Tensor:
    """a + b, with broadcasting. The policy for integers is to "saturate" or "wrap"; quantized types saturate."""
    left, right = values_of(a, b)
    return activated(_sum(Arithmetic.ADD, left, right, _output(left, right, dtype, quantization), policy), activation)


def subtract(
    a: Operand,
    b: Operand,
    *,
    policy: str = "saturate",
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    quantization: Quantization | None = None,
) -> Tensor:
    """a - b, as in `add`."""
    left, right = values_of(a, b)
    output = _output(left, right, dtype, quantization)
    return activated(_sum(Arithmetic.SUBTRACT, left, right, output, policy), activation)


def cast(x: Operand, dtype: DTypeLike, *, policy: str = "saturate") -> Tensor:
    """Convert the stored values. Integers "saturate" or "wrap"; a float truncates and always saturates."""
    return Tensor(apply(Cast(element(dtype), saturates=one_of(_SATURATES, policy)), value_of(x)))


def quantize(x: Operand, dtype: DTypeLike, quantization: Quantization) -> Tensor:
    """The same real numbers as codes, rounded with ties away from zero and saturated."""
    return Tensor(value_of(x)).dequantize().quantize(dtype, quantization)


def dequantize(x: Operand, dtype: DTypeLike = "float32") -> Tensor:
    """The real numbers, as floats."""
    require(is_float(element(dtype).dtype), f"real numbers need a float type, not {dtype}")
    return Tensor(value_of(x)).dequantize().astype(dtype)


def compare(a: Operand, b: Operand, relation: str) -> Tensor:
    """Whether a is "equal", "not_equal", "less", "less_equal", "greater" or "greater_equal" to b, as real numbers."""
    tensors = [x if isinstance(x, Tensor) else None for x in (a, b)]
    a, b = (t.dequantize() if t is not None and t.quantization else x for t, x in zip(tensors, (a, b), strict=True))
    return one_of(_RELATIONS, relation)(*map(Tensor, values_of(a, b)))


def round(x: Operand, *, quantization: Quantization | None = None) -> Tensor:
    """The nearest whole number, ties to even."""
    return unary(Function.ROUND, x, quantization)


def bitwise_and(a: Operand, b: Operand) -> Tensor:
    """a & b, which is logical on bool."""
    return Tensor(apply(Binary(Arithmetic.AND), *values_of(a, b)))


def bitwise_or(a: Operand, b: Operand) -> Tensor:
    """a | b, which is logical on bool."""
    return Tensor(apply(Binary(Arithmetic.OR), *values_of(a, b)))


def bitwise_xor(a: Operand, b: Operand) -> Tensor:
    """a ^ b, which is logical on bool."""
    return Tensor(apply(Binary(Arithmetic.XOR), *values_of(a, b)))


def bitwise_not(x: Operand) -> Tensor:
    """~x, which is logical on bool."""
    return unary(Function.NOT, x, None)
