"""Functions of one number, activations among them."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.types import code_range
from ulna.ops import unary_kernels
from ulna.ops.cast import saturated
from ulna.ops.elementwise import QuantizedMethod, clamp, is_real, require_one_scale
from ulna.records import Array, Choice


class Function(Choice):
    """What `Unary` computes. Where a function has parameters, a and b stand for them, in that order."""

    ABS = enum.auto()
    NEGATE = enum.auto()
    SIGN = enum.auto()
    SQUARE = enum.auto()
    SQRT = enum.auto()
    RSQRT = enum.auto()
    RECIPROCAL = enum.auto()
    EXP = enum.auto()
    LOG = enum.auto()
    ERF = enum.auto()
    FLOOR = enum.auto()
    CEIL = enum.auto()
    ROUND = enum.auto()
    """Ties to even."""
    SIN = enum.auto()
    COS = enum.auto()
    TAN = enum.auto()
    ASIN = enum.auto()
    ACOS = enum.auto()
    ATAN = enum.auto()
    SINH = enum.auto()
    COSH = enum.auto()
    TANH = enum.auto()
    ASINH = enum.auto()
    ACOSH = enum.auto()
    ATANH = enum.auto()
    SIGMOID = enum.auto()
    SOFTPLUS = enum.auto()
    SOFTSIGN = enum.auto()
    MISH = enum.auto()
    HARD_SWISH = enum.auto()
    GELU = enum.auto()
    GELU_TANH = enum.auto()
    """The approximation of GELU by tanh."""
    CLIP = enum.auto()
    """min(b, max(a, x)). Unlike `Clamp`, it can change the quantization."""
    LINEAR = enum.auto()
    """a * x + b."""
    SCALED_TANH = enum.auto()
    """a * tanh(b * x)."""
    HARD_SIGMOID = enum.auto()
    """a * x + b, limited to [0, 1]."""
    SWISH = enum.auto()
    """x * sigmoid(a * x)."""
    LEAKY_RELU = enum.auto()
    """a * x below zero."""
    THRESHOLDED_RELU = enum.auto()
    """x above a, and zero elsewhere."""
    ELU = enum.auto()
    """a * (exp(x) - 1) below zero."""
    CELU = enum.auto()
    """a * (exp(x / a) - 1) below zero."""
    SELU = enum.auto()
    """b times `ELU`."""
    NOT = enum.auto()
    """Bitwise on integers, logical on bool."""
    IS_NAN = enum.auto()
    IS_INFINITE = enum.auto()


_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


def _elu(x: Array, a: float) -> Array:
    return np.where(x < 0, a * np.expm1(x), x)


_MEANINGS: dict[Function, Callable[..., Array]] = {
    Function.ABS: np.abs,
    Function.NEGATE: np.negative,
    Function.SIGN: np.sign,
    Function.SQUARE: np.square,
    Function.SQRT: np.sqrt,
    Function.RSQRT: lambda x: 1 / np.sqrt(x),
    Function.RECIPROCAL: np.reciprocal,
    Function.EXP: np.exp,
    Function.LOG: np.log,
    Function.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Function.FLOOR: np.floor,
    Function.CEIL: np.ceil,
    Function.ROUND: np.rint,
    Function.SIN: np.sin,
    Function.COS: np.cos,
    Function.TAN: np.tan,
    Function.ASIN: np.arcsin,
    Function.ACOS: np.arccos,
    Function.ATAN: np.arctan,
    Function.SINH: np.sinh,
    Function.COSH: np.cosh,
    Function.TANH: np.tanh,
    Function.ASINH: np.arcsinh,
    Function.ACOSH: np.arccosh,
    Function.ATANH: np.arctanh,
    Function.SIGMOID: _sigmoid,
    Function.SOFTPLUS: _softplus,
    Function.SOFTSIGN: lambda x: x / (1 + np.abs(x)),
    Function.MISH: lambda x: x * np.tanh(_softplus(x)),
    Function.HARD_SWISH: lambda x: x * np.clip(x + 3, 0, 6) / 6,
    Function.GELU: lambda x: x / 2 * _erfc(x * -math.sqrt(0.5)),
    Function.GELU_TANH: lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    Function.CLIP: lambda x, a, b: np.minimum(np.maximum(x, a), b),
    Function.LINEAR: lambda x, a, b: a * x + b,
    Function.SCALED_TANH: lambda x, a, b: a * np.tanh(b * x),
    Function.HARD_SIGMOID: lambda x, a, b: np.clip(a * x + b, 0, 1),
    Function.SWISH: lambda x, a: x * _sigmoid(a * x),
    Function.LEAKY_RELU: lambda x, a: np.where(x < 0, a * x, x),
    Function.THRESHOLDED_RELU: lambda x, a: np.where(x > a, x, 0),
    Function.ELU: _elu,
    Function.CELU: lambda x, a: np.where(x < 0, a * np.expm1(x / a), x),
    Function.SELU: lambda x, a, b: b * _elu(x, a),
    Function.NOT: np.invert,
    Function.IS_NAN: np.isnan,
    Function.IS_INFINITE: np.isinf,
}
_PARAMETER_COUNTS = dict.fromkeys(
    (Function.SWISH, Function.LEAKY_RELU, Function.THRESHOLDED_RELU, Function.ELU, Function.CELU), 1
) | dict.fromkeys((Function.CLIP, Function.LINEAR, Function.SCALED_TANH, Function.HARD_SIGMOID, Function.SELU), 2)
_PREDICATES = (Function.IS_NAN, Function.IS_INFINITE)
INTEGER_FUNCTIONS = (Function.ABS, Function.NEGATE, Function.SIGN, Function.SQUARE, Function.NOT)
"""Those that wrap on plain integers. The others are computed in float64, and truncate and saturate."""


@dataclass(frozen=True)
class Unary(Operator):
    """A function of each element. `IS_NAN` and `IS_INFINITE` give bool."""

    function: Function
    parameters: tuple[float, ...] = ()
    result: Element | None = None
    """The output's type, if it is not the input's. Any float or quantized type can become any other."""
    method: QuantizedMethod = QuantizedMethod.FIXED_POINT

    def result_element(self, x: Element) -> Element:
        return Element(np.dtype(bool)) if self.function in _PREDICATES else self.result or x

    def infer(self, x: TensorType) -> TensorType:
        result, count = self.result_element(x.element), _PARAMETER_COUNTS.get(self.function, 0)
        require(len(self.parameters) == count, f"{self.function!r} takes {count} parameter(s)")
        require(not any(map(math.isnan, self.parameters)), f"a parameter of {self.function!r} is NaN")
        if self.function is Function.NOT:
            fits = x.dtype.kind in "iub" and not x.quantization
        else:
            fits = is_real(x.element) or x.dtype.kind in "iu"
        require(fits, f"{self.function!r} is not defined for {x.element}")
        require(
            result == x.element or (is_real(x.element) and is_real(result)) or self.function in _PREDICATES,
            f"{self.function!r} cannot turn {x.element} into {result}",
        )
        require_one_scale(x, result)
        return result.of_shape(x.shape)

    def evaluate(self, x: Tensor) -> Array:
        result, meaning = self.result_element(x.element), _MEANINGS[self.function]
        if self.is_fixed_point(x.element) and (codes := self._by_kernel(x, result)) is not None:
            return codes
        if is_real(x.element) or self.function in INTEGER_FUNCTIONS + _PREDICATES:
            return result.encode(meaning(x.real(), *self.parameters), ties_to_even=self.method.ties_to_even)
        return saturated(meaning(x.array.astype(np.float64), *self.parameters), result.dtype)

    def is_fixed_point(self, x: Element) -> bool:
        """Whether LiteRT's kernel is asked for, and the types are such that it may have one."""
        result = self.result_element(x)
        narrow = x.dtype == result.dtype and x.dtype in (np.int8, np.uint8, np.int16)
        return self.method is QuantizedMethod.FIXED_POINT and narrow and bool(x.quantization and result.quantization)

    def _by_kernel(self, x: Tensor, result: Element) -> Array | None:
        def rounded_once(real: Array) -> Array:
            """What a good C library gives for float32. NumPy's own float32 routines vary with the processor."""
            return _MEANINGS[self.function](real.astype(np.float64), *self.parameters).astype(np.float32)

        def on_positive(function: Callable[[Array], Array], other_code: int) -> Callable[[Array], Array]:
            return lambda real: np.where(real > 0, function(real), result.decode(np.array(other_code)))

        narrow, symmetric = x.array.dtype.itemsize == 1, x.element.zero_point == result.zero_point == 0
        match self.function:
            case Function.ABS:
                return unary_kernels.magnitude(x, result)
            case Function.LEAKY_RELU:
                return unary_kernels.two_slopes(x, result, *self.parameters)
            case Function.CLIP:
                return clamp(unary_kernels.two_slopes(x, result, 1), result, (self.parameters[0], self.parameters[1]))
            case Function.SQRT:
                return unary_kernels.square_root(x, result)
            case Function.HARD_SWISH if narrow:
                return unary_kernels.hard_swish(x, result)
            case Function.RSQRT if narrow:
                return unary_kernels.reciprocal_square_root(x, result)
            case Function.SIGMOID if narrow:
                return unary_kernels.tabulated(x, result, unary_kernels.single_precision_sigmoid)
            case Function.TANH | Function.ELU if narrow:
                return unary_kernels.tabulated(x, result, rounded_once)
            case Function.SIGMOID | Function.TANH if symmetric and round(math.log2(result.scale), 2) == -15:
                return unary_kernels.int16_sigmoid(x, as_tanh=self.function is Function.TANH)
            case Function.EXP | Function.GELU | Function.GELU_TANH if narrow or symmetric:
                return unary_kernels.tabulated(x, result, rounded_once)
            case Function.LOG if narrow or symmetric:
                return unary_kernels.tabulated(x, result, on_positive(rounded_once, code_range(result.dtype)[0]))
            case Function.RSQRT if symmetric:
                return unary_kernels.tabulated(x, result, on_positive(_MEANINGS[self.function], 2**15 - 1))
        return None
