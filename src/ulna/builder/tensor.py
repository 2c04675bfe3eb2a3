"""The tensor that users hold, and how numbers and arrays become one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna.builder.steps import (
    Extent,
    Handle,
    Size,
    axis_of,
    dimension,
    dimensions,
    element,
    integers,
    named_step,
    public_size,
    result,
    step,
)
from ulna.errors import ModelError
from ulna.graph import Element, Quantization, Value, constant, require
from ulna.graph.rewrite import apply
from ulna.graph.types import FLOAT32, DType, code_range, is_float
from ulna.ops import layouts, linear
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Arithmetic, Binary, Convert
from ulna.ops.logic import Compare, Relation
from ulna.ops.ordering import ArgExtreme
from ulna.ops.reduction import EXTREMES, Reduce, Reduction, without_axes
from ulna.ops.rounding import product_rounding
from ulna.ops.unary import Function, Unary

LARGEST_RANK = 8
Operand: TypeAlias = "Tensor | ArrayLike"
Axes: TypeAlias = int | Sequence[int] | None


def stored(values: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None) -> Value:
    """A constant with a copy of the values. Under a quantization, floats are real numbers and integers are codes."""
    array = np.array(values)
    require(array.dtype.kind in "biu" or is_float(array.dtype), f"expected numbers, not {type(values).__name__}")
    if dtype is None and is_float(array.dtype):
        dtype = np.int8 if quantization else np.float32 if array.dtype == np.float64 else array.dtype
    elif dtype is None:
        dtype = np.int32 if array.dtype == np.int64 and not isinstance(values, np.ndarray | np.generic) else array.dtype
    target = element(dtype, quantization).of_shape(array.shape)
    if is_float(target.dtype) or (quantization and is_float(array.dtype)):
        return constant(np.array(target.element.encode(array)), quantization)
    converted = Element(target.dtype).encode(array)
    require((converted == array).all(), f"{target.dtype} cannot hold these values exactly")
    return constant(converted, quantization)


def value_of(x: Operand, like: Value | None = None) -> Value:
    """A number or an array takes the type of the tensor that it meets."""
    if isinstance(x, Tensor):
        return x._value
    if not like or not like.element.quantization:
        return stored(x, like.dtype if like else None)
    require(np.ndim(x) == 0, "an array that meets a quantized tensor needs a quantization: see `constant`")
    low, high = code_range(like.dtype)
    number, middle = float(x), (low + high + 1) // 2  # type: ignore[arg-type]
    return stored(number, like.dtype, Quantization(abs(number) / (high - middle) or 1, middle))


def values_of(*operands: Operand) -> list[Value]:
    like = next((x._value for x in operands if isinstance(x, Tensor)), None)
    return [value_of(x, like) for x in operands]


def alike(*operands: Operand) -> list[Value]:
    """For a function that moves values unchanged: numbers and arrays are real, and get the first tensor's type."""
    like = next((x._value for x in operands if isinstance(x, Tensor)), None)
    if not like or not like.element.quantization:
        return values_of(*operands)
    dtype, quantization = like.dtype, like.element.quantization
    return [x._value if isinstance(x, Tensor) else stored(np.asarray(x, float), dtype, quantization) for x in operands]


def unary(function: Function, x: Operand, quantization: Quantization | None, *parameters: float) -> Tensor:
    value = value_of(x)
    return Tensor(apply(Unary(function, tuple(map(float, parameters)), result(value, quantization)), value))


def binary(function: Arithmetic, left: Operand, right: Operand, quantization: Quantization | None = None) -> Tensor:
    a, b = values_of(left, right)
    chooses = function in (Arithmetic.MAXIMUM, Arithmetic.MINIMUM) and a.element == b.element
    return Tensor(apply(Binary(function, result(a, quantization, keeps_range=chooses)), a, b))


def matrix_product(left: Operand, right: Operand, quantization: Quantization | None = None) -> Tensor:
    a, b = values_of(left, right)
    return Tensor(
        linear.matmul(a, b, linear.MatMul(result=result(a, quantization), rounding=product_rounding(a.dtype)))
    )


def _operators(function: Arithmetic) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The method for a tensor on the left of an operator, and the one for a tensor on its right."""
    name = function.name.lower()
    return named_step(name, lambda a, b: binary(function, a, b)), named_step(name, lambda b, a: binary(function, a, b))


def _comparison(relation: Relation) -> Any:
    def compare(a: Tensor, b: Operand) -> Tensor:
        # LiteRT's rule for two quantized tensors resolves only 1/256, which a threshold should not be subject to.
        exact = a.dequantize() if a.quantization and not isinstance(b, Tensor) else a
        return Tensor(apply(Compare(relation), *values_of(exact, b)))

    return named_step(relation.name.lower(), compare)


def _reduction(name: str, kind: Reduction) -> Callable[..., Tensor]:
    def reduce(
        self: Tensor, axis: Axes = None, *, keepdims: bool = False, quantization: Quantization | None = None
    ) -> Tensor:
        x = self._value
        listed = range(x.rank) if axis is None else integers(axis)
        axes = tuple(sorted(axis_of(x, index) for index in listed))
        output = result(x, quantization, keeps_range=kind in (*EXTREMES, Reduction.MEAN))
        reduced = apply(Reduce(kind, axes, output), x)
        return Tensor(reduced if keepdims else without_axes(reduced, axes))

    return named_step(name, reduce)


def _search(name: str, largest: bool) -> Callable[..., Tensor]:
    def search(self: Tensor, axis: int | None = None, *, keepdims: bool = False, dtype: DTypeLike = "int32") -> Tensor:
        x = layouts.reshape(self._value, [-1]) if axis is None else self._value
        index = axis_of(x, axis or 0)
        found = apply(ArgExtreme(index, largest, element(dtype).dtype), x)
        if keepdims:
            return Tensor(layouts.reshape(found, [1] * self.ndim) if axis is None else found)
        return Tensor(without_axes(found, [index]))

    return named_step(name, search)


_rows = named_step("iter", lambda x: [Tensor(row) for row in layouts.unstack(x._value, 0)])


class Tensor(Handle):
    """A tensor of a network that is being built. It has a type and a shape, and no values until the model runs."""

    __array_ufunc__ = None  # So that `array + tensor` comes here.

    def __init__(self, value: Value) -> None:
        require(isinstance(value, Value), "a Tensor comes from `input`, `constant` or another Tensor")
        require(value.rank <= LARGEST_RANK, f"{value.type} has more than {LARGEST_RANK} axes")
        self._value = value

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return tuple(map(public_size, self._value.shape))

    @property
    def ndim(self) -> int:
        return self._value.rank

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self._value.element.quantization

    def __repr__(self) -> str:
        return f"<Tensor {self._value.element} {list(self.shape)}>"

    __add__, __radd__ = _operators(Arithmetic.ADD)
    __sub__, __rsub__ = _operators(Arithmetic.SUBTRACT)
    __mul__, __rmul__ = _operators(Arithmetic.MULTIPLY)
    __truediv__, __rtruediv__ = _operators(Arithmetic.DIVIDE)
    __floordiv__, __rfloordiv__ = _operators(Arithmetic.FLOOR_DIVIDE)
    __mod__, __rmod__ = _operators(Arithmetic.MODULO)
    __pow__, __rpow__ = _operators(Arithmetic.POWER)
    __and__, __rand__ = _operators(Arithmetic.AND)
    __or__, __ror__ = _operators(Arithmetic.OR)
    __xor__, __rxor__ = _operators(Arithmetic.XOR)
    __matmul__ = named_step("matmul", lambda a, b: matrix_product(a, b))
    __rmatmul__ = named_step("matmul", lambda b, a: matrix_product(a, b))
    __neg__ = named_step("negative", lambda x: unary(Function.NEGATE, x, None))
    __abs__ = named_step("absolute", lambda x: unary(Function.ABS, x, None))
    __invert__ = named_step("invert", lambda x: unary(Function.NOT, x, None))
    __eq__, __ne__ = _comparison(Relation.EQUAL), _comparison(Relation.NOT_EQUAL)
    __lt__, __le__ = _comparison(Relation.LESS), _comparison(Relation.LESS_EQUAL)
    __gt__, __ge__ = _comparison(Relation.GREATER), _comparison(Relation.GREATER_EQUAL)
    __hash__ = object.__hash__

    sum, prod = _reduction("sum", Reduction.SUM), _reduction("prod", Reduction.PRODUCT)
    max, min = _reduction("max", Reduction.MAXIMUM), _reduction("min", Reduction.MINIMUM)
    mean = _reduction("mean", Reduction.MEAN)
    argmax, argmin = _search("argmax", largest=True), _search("argmin", largest=False)

    def __bool__(self) -> NoReturn:
        raise ModelError("a tensor has no truth value until the model runs: see `where`")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise ModelError("a tensor has no values until the model runs, so NumPy cannot take it")

    def __iter__(self) -> Iterator[Tensor]:
        return iter(_rows(self))

    @step
    def __getitem__(self, key: Any) -> Tensor:
        """NumPy's basic indexing. `take` and `gather_nd` index by arrays."""

        def bound(index: Any) -> Any:
            require(not isinstance(index, Tensor | np.ndarray | list | bool), "to index by an array, use `take`")
            return index if index is None or index is ... else dimension(index)

        items = [
            slice(bound(item.start), bound(item.stop), None if item.step is None else operator.index(item.step))
            if isinstance(item, slice)
            else bound(item)
            for item in (key if isinstance(key, tuple) else (key,))
        ]
        return Tensor(layouts.subscript(self._value, items))

    @step
    def reshape(self, *shape: Extent | Sequence[Extent]) -> Tensor:
        """One extent may be -1."""
        return Tensor(layouts.reshape(self._value, [extent for part in shape for extent in dimensions(part)]))

    @step
    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """Axis i of the result is `axes[i]`. By default the axes are reversed."""
        order = [axis for part in axes for axis in integers(part)] or range(self.ndim)[::-1]
        return Tensor(layouts.transpose(self._value, order))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @step
    def squeeze(self, axis: Axes = None) -> Tensor:
        """By default without every axis whose extent is known to be 1."""
        ones = [index for index, extent in enumerate(self._value.shape) if extent == 1]
        return Tensor(layouts.squeeze(self._value, ones if axis is None else integers(axis)))

    @step
    def astype(self, dtype: DTypeLike) -> Tensor:
        """Convert the stored values, as NumPy would. For a quantized tensor those are its codes."""
        return Tensor(apply(Cast(element(dtype)), self._value))

    @step
    def quantize(self, dtype: DTypeLike, quantization: Quantization) -> Tensor:
        """The same real numbers as codes, rounded with ties away from zero and saturated."""
        require(quantization, "a quantization is needed")
        return Tensor(apply(Convert(element(dtype, quantization)), self._value))

    @step
    def dequantize(self) -> Tensor:
        """The real numbers, as float32."""
        return Tensor(apply(Convert(FLOAT32), self._value))
