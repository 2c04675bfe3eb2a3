"""Arithmetic, activations, comparisons and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import terms
from ulna.formats.onnx.file import dtype_of
from ulna.formats.onnx.rows.call import Call, is_constant, row
from ulna.graph import Value, require
from ulna.graph.rewrite import apply
from ulna.graph.types import is_float
from ulna.ops.bits import BitCast
from ulna.ops.elementwise import Arithmetic, Binary, Clamp
from ulna.ops.layouts import reshape
from ulna.ops.logic import Compare, Relation
from ulna.ops.unary import Function

_NAMED_ALIKE = "Abs Sign Sqrt Reciprocal Exp Log Erf Floor Ceil Round Sigmoid Softplus Softsign Mish Not"
_TRIGONOMETRY = "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
FUNCTIONS: dict[str, tuple[Function, tuple[str, ...]]] = {
    **{name: (Function[name.upper()], ()) for name in f"{_NAMED_ALIKE} {_TRIGONOMETRY}".split()},
    "Neg": (Function.NEGATE, ()),
    "BitwiseNot": (Function.NOT, ()),
    "IsNaN": (Function.IS_NAN, ()),
    "HardSwish": (Function.HARD_SWISH, ()),
    "HardSigmoid": (Function.HARD_SIGMOID, ("alpha", "beta")),
    "Swish": (Function.SWISH, ("alpha",)),
    "LeakyRelu": (Function.LEAKY_RELU, ("alpha",)),
    "ThresholdedRelu": (Function.THRESHOLDED_RELU, ("alpha",)),
    "Elu": (Function.ELU, ("alpha",)),
    "Celu": (Function.CELU, ("alpha",)),
    "Selu": (Function.SELU, ("alpha", "gamma")),
}
"""Each operator's function, and the attributes that are its parameters."""
_ARITHMETIC = {
    "Add": Arithmetic.ADD,
    "Sub": Arithmetic.SUBTRACT,
    "Mul": Arithmetic.MULTIPLY,
    "Div": Arithmetic.DIVIDE,
    "Min": Arithmetic.MINIMUM,
    "Max": Arithmetic.MAXIMUM,
    "PRelu": Arithmetic.PRELU,
    **{prefix + name: Arithmetic[name.upper()] for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")},
}
_RELATIONS = {
    "Equal": Relation.EQUAL,
    "Less": Relation.LESS,
    "LessOrEqual": Relation.LESS_EQUAL,
    "Greater": Relation.GREATER,
    "GreaterOrEqual": Relation.GREATER_EQUAL,
}


@row(*FUNCTIONS.keys() - {"ThresholdedRelu"})
def function(call: Call) -> Value:
    kind, parameters = FUNCTIONS[call.name]
    if kind in (Function.LOG, Function.SQRT) and (total := call.scope.unrounded.get(call[0])):
        return terms.cast(terms.unary(kind, total), call[0].dtype)
    return terms.unary(kind, call[0], *map(call.attribute, parameters))


@row("ThresholdedRelu", unofficial=True)
def thresholded_relu(call: Call) -> Value:
    return terms.unary(Function.THRESHOLDED_RELU, call[0], call.attribute("alpha", 1.0))


@row("Expm1")
def exponential_minus_one(call: Call) -> Value:
    """2 * exp(x / 2) * sinh(x / 2) keeps the precision near zero that the subtraction loses."""
    x = terms.widened(call[0])
    half = terms.multiply(x, 0.5)
    near = terms.multiply(terms.multiply(terms.unary(Function.EXP, half), terms.unary(Function.SINH, half)), 2)
    far = terms.subtract(terms.unary(Function.EXP, x), 1)
    return terms.cast(terms.select(terms.less(terms.unary(Function.ABS, x), 1), near, far), call[0].dtype)


@row("Log1p")
def logarithm_of_one_plus(call: Call) -> Value:
    """2 * atanh(x / (2 + x)) keeps the precision near zero that the addition loses."""
    x = terms.widened(call[0])
    near = terms.multiply(terms.unary(Function.ATANH, terms.divide(x, terms.add(x, 2))), 2)
    far = terms.unary(Function.LOG, terms.add(x, 1))
    return terms.cast(terms.select(terms.less(terms.unary(Function.ABS, x), 0.5), near, far), call[0].dtype)


@row("Gelu", "com.microsoft.Gelu")
def gelu(call: Call) -> Value:
    return terms.unary(call.choice("approximate", {"none": Function.GELU, "tanh": Function.GELU_TANH}, "none"), call[0])


@row("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def biased_gelu(call: Call) -> Value:
    x = terms.add(terms.widened(call[0]), terms.widened(call[1])) if call.optional(1) else call[0]
    return terms.cast(terms.unary(Function.GELU if call.name == "BiasGelu" else Function.GELU_TANH, x), call[0].dtype)


@row("com.microsoft.QuickGelu")
def quick_gelu(call: Call) -> Value:
    return terms.unary(Function.SWISH, call[0], call.attribute("alpha", 1.702))


@row("Relu")
def relu(call: Call) -> Value:
    return apply(Clamp((0, math.inf)), call[0])


@row("Clip")
def clip(call: Call) -> Value:
    x, low, high = call[0], call.optional(1), call.optional(2)
    if is_constant(low, high):
        bounds = call.number(1, call.attribute("min", -math.inf)), call.number(2, call.attribute("max", math.inf))
        if bounds[0] <= bounds[1] and (is_float(x.dtype) or x.dtype.itemsize < 8):
            return apply(Clamp(bounds), x)
        if call.version < 11:
            low, high = (terms.like(x, bound) for bound in bounds)
    x = terms.larger(x, reshape(low, ())) if low else x
    return terms.smaller(x, reshape(high, ())) if high else x


@row("IsInf")
def is_infinite(call: Call) -> Value:
    x, negative, positive = call[0], call.flag("detect_negative"), call.flag("detect_positive")
    if negative != positive:
        return terms.equal(x, math.inf if positive else -math.inf)
    return terms.unary(Function.IS_INFINITE, x) if positive else terms.filled(x.shape, False, bool)


@row(*_ARITHMETIC)
def arithmetic(call: Call) -> Value:
    return functools.reduce(functools.partial(apply, Binary(_ARITHMETIC[call.name])), call.operands)


@row("Sum", "Mean")
def total(call: Call) -> Value:
    require(len({value.dtype for value in call.operands}) == 1, "its inputs must have one type")
    result = functools.reduce(terms.add, map(terms.widened, call.operands))
    return terms.cast(terms.divide(result, len(call.inputs)) if call.name == "Mean" else result, call[0].dtype)


@row("Mod")
def modulo(call: Call) -> Value:
    return apply(Binary(Arithmetic.REMAINDER if call.flag("fmod") else Arithmetic.MODULO), call[0], call[1])


@row("Pow")
def power(call: Call) -> Value:
    base, exponent = call[0], call[1]
    if exponent.data is not None and exponent.data.size == 1 and exponent.rank <= base.rank and exponent.data == 2:
        return terms.unary(Function.SQUARE, base)
    if base.dtype == exponent.dtype:
        return terms.power(base, exponent)
    common = terms.widened(base).dtype if is_float(base.dtype) else np.float64 if is_float(exponent.dtype) else np.int64
    return terms.cast(terms.power(terms.cast(base, common), terms.cast(exponent, common)), base.dtype)


@row("BitShift")
def shift(call: Call) -> Value:
    """A negative count shifts every bit out."""
    x, count = call[0], call[1]
    direction = call.choice("direction", {"LEFT": Arithmetic.SHIFT_LEFT, "RIGHT": Arithmetic.SHIFT_RIGHT})
    if count.dtype.kind == "i":
        count = terms.select(terms.less(count, 0), 8 * x.dtype.itemsize, count)
    return apply(Binary(direction), x, count)


@row(*_RELATIONS)
def compare(call: Call) -> Value:
    return apply(Compare(_RELATIONS[call.name]), call[0], call[1])


@row("Where")
def where(call: Call) -> Value:
    return terms.select(call[0], call[1], call[2])


@row("Cast", "CastLike")
def cast(call: Call) -> Value:
    call.ignore("saturate", "round_mode")  # They concern 8-bit floats only.
    return terms.cast(call[0], dtype_of(call.attribute("to")) if call.name == "Cast" else call[1].dtype)


@row("BitCast")
def bit_cast(call: Call) -> Value:
    return apply(BitCast(dtype_of(call.attribute("to"))), call[0])


@row("Identity")
def identity(call: Call) -> Value:
    return call[0]


@row("Dropout")
def dropout(call: Call) -> Sequence[Value]:
    call.ignore("ratio", "seed")
    if call.number(2, False) and call.number(1, 0.5):
        raise UnsupportedError("training is not supported")
    return call[0], terms.filled(call[0].shape, 1, bool if call.version >= 10 else call[0].dtype)


@row("OptionalHasElement")
def has_element(call: Call) -> Value:
    """Only tensors reach a row, and an input that is left out is the one empty optional."""
    return terms.filled((), bool(call.optional(0)), bool)


@row("OptionalGetElement")
def get_element(call: Call) -> Value:
    require(call.optional(0), "the optional is empty")
    return call[0]
