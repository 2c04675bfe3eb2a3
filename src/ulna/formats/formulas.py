"""Shape arithmetic, done at import on symbolic dimensions.

A file's `Shape` becomes an `Extents` node. What small operators compute from such nodes and from constants is worked
out here entry by entry, so a whole chain ends as formulas in the attributes of the operator that needed it, and its
nodes are never run. An entry that only a run can tell does not hide its neighbours.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulna.errors import InputError
from ulna.graph import Dimension, Node, Symbolic, Value, constant
from ulna.graph.dimensions import UndecidableError, bounds, ceiling_divide, maximum, minimum, substitute, symbol
from ulna.graph.rewrite import apply
from ulna.graph.types import DType, is_float, name_of
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Arithmetic, Binary, Clamp
from ulna.ops.extents import Extents
from ulna.ops.indexing import Gather, GatherElements, GatherND, Merge, Scatter
from ulna.ops.logic import Compare, Relation, Select
from ulna.ops.movement import Broadcast, Concatenate, Reshape, Slice, Transpose
from ulna.ops.reduction import Reduce, Reduction
from ulna.ops.unary import Function, Unary
from ulna.records import Array

_MOST_ENTRIES = 256
_SMALL_SIZES = 32
_DEEPEST = 32
"""How many nodes back an entry is followed at once."""
_EXACT_TYPES = ("bool", "int32", "int64", "float32", "float64")
_FINEST_FRACTION = 64
"""A size times or over a multiple of its reciprocal is exact in float32, or near enough to round the same way."""


@dataclass(frozen=True)
class Unread:
    """An entry that only a run can tell: the element of a tensor at a row-major position."""

    tensor: Value
    position: int


@dataclass(frozen=True)
class _Scaled:
    """Exporters scale sizes in floats, and round them back."""

    numerator: Dimension
    denominator: int


def tensor_of(entries: Any, dtype: DType | type = np.int64) -> Value:
    """A tensor of dimensions."""
    array = np.array(entries, object)
    if any(isinstance(entry, Symbolic) for entry in array.flat):
        flat = tuple(entry if isinstance(entry, Symbolic) else int(entry) for entry in array.flat)
        return apply(Extents(flat, array.shape, np.dtype(dtype)))
    return constant(array.astype(np.int64).astype(dtype))


@functools.lru_cache(1024)
def least_size(extent: Symbolic) -> int:
    """For an extent in one symbol, a value of that below which the extent would be negative."""
    (name,) = extent.symbols
    return next((size for size in range(_SMALL_SIZES) if substitute(extent, {name: size}) >= 0), 0)


@functools.lru_cache(1024)
def simplified(formula: Symbolic, least: int) -> Dimension:
    """A formula in one symbol, which is at least `least`, without minima and maxima if they never matter.

    Most are settled once the symbol is large. What is left must then be right for each small value too.
    """
    (name,) = formula.symbols
    large = substitute(formula, {name: symbol(name) + _SMALL_SIZES})
    plain = substitute(large, {name: symbol(name) - _SMALL_SIZES})
    values = ({name: size} for size in range(least, _SMALL_SIZES))
    is_right = len(str(plain)) < len(str(formula)) and all(
        substitute(plain, v) == substitute(formula, v) for v in values
    )
    return plain if is_right else formula


def is_whole(entry: Any) -> bool:
    return isinstance(entry, int | Symbolic)


class Formulas:
    """Works out the entries of small tensors, and remembers them."""

    def __init__(self) -> None:
        self.extents: set[Dimension] = set()
        """Formulas that are not negative whatever their bounds allow, as all that `Shape` gives."""
        self._entries: dict[Value, Array] = {}
        self._symbolic: set[Value] = set()

    def entries(self, value: Value) -> list[Dimension | float | Unread]:
        """Of a tensor of fixed shape, in row-major order."""
        entries = self._array(value, _DEEPEST).flat
        return [Unread(value, place) if isinstance(entry, _Scaled) else entry for place, entry in enumerate(entries)]

    def is_symbolic(self, value: Value | None) -> bool:
        """Whether the tensor is known to hold a formula, so that what reads it may fold."""
        return value is not None and (isinstance(value.operator, Extents) or value in self._symbolic)

    def folded(self, value: Value) -> Value:
        """The same tensor as formulas or as a constant, if it can be computed now."""
        if not value.producer or isinstance(value.operator, Extents) or not _is_small(value):
            return value
        array = self._array(value, _DEEPEST)
        if all(map(is_whole, array.flat)):
            return tensor_of(array, value.dtype)
        if any(isinstance(entry, Symbolic | _Scaled) for entry in array.flat):
            self._symbolic.add(value)
        return value

    def _array(self, value: Value, depth: int) -> Array:
        if value not in self._entries:
            shape, node = value.type.static_shape, value.producer
            found = None
            if value.data is not None:
                found = _numbers(value.data)
            elif node and depth and all(map(_is_small, (value, *node.operands))):
                found = self._computed(node, depth - 1)
            array = np.array(np.broadcast_to(np.array(found, object), shape))
            for place, entry in enumerate(array.flat):
                array.flat[place] = Unread(value, place) if entry is None else entry
            self._entries[value] = array
        return self._entries[value]

    def _computed(self, node: Node, depth: int) -> Any:
        """The entries of a node's output, with None for those that are not known."""

        def operands() -> list[Array]:
            return [self._array(value, depth) for value in node.operands]

        def each(function: Callable[..., Any]) -> Any:
            return np.frompyfunc(functools.partial(_attempt, function), len(node.operands), 1)(*operands())

        dtype = node.outputs[0].dtype
        match node.operator:
            case Extents(entries, shape):
                return np.array(entries, object).reshape(shape)
            case Reshape() | Transpose() | Slice() | Broadcast() | Concatenate():
                return _moved(node, operands(), range(len(node.inputs)))
            case Gather() | GatherElements() | GatherND():
                return _moved(node, operands(), [0])
            case Scatter(merge=Merge.UPDATE):
                return _moved(node, operands(), [0, 2])
            case Select():
                return each(
                    lambda condition, chosen, other: (other, chosen)[condition] if is_whole(condition) else None
                )
            case Cast(rounds=False, saturates=False):
                return each(functools.partial(self._cast, node.operands[0].dtype, dtype))
            case Unary(function):
                return each(functools.partial(_unary, function, dtype))
            case Binary(function):
                return each(functools.partial(self._binary, function, dtype))
            case Compare(relation):
                return each(functools.partial(self._compare, relation))
            case Clamp((low, high)):
                return each(functools.partial(_clamped, low, high))
            case Reduce(kind, axes) if kind in _REDUCTIONS and node.operands[0].type.size:
                combine = functools.partial(_attempt, functools.partial(self._binary, _REDUCTIONS[kind], dtype))
                ufunc, (totals,) = np.frompyfunc(combine, 2, 1), operands()
                return functools.reduce(lambda rest, axis: ufunc.reduce(rest, axis, keepdims=True), axes, totals)
        return None

    def _is_size(self, entry: Dimension) -> bool:
        return entry in self.extents or bounds(entry)[0] >= 0

    def _quotient(self, dividend: Dimension, divisor: Dimension) -> Dimension:
        """Division toward zero, whatever the sign of the dividend turns out to be."""
        if divisor == 1 or (self._is_size(dividend) and self._is_size(divisor)):
            return dividend // divisor
        if divisor < 0:
            return -self._quotient(dividend, -divisor)
        return maximum(dividend, 0) // divisor - maximum(-dividend, 0) // divisor

    def _cast(self, source: DType, target: DType, entry: Any) -> Any:
        if target.kind == "b":
            return self._compare(Relation.NOT_EQUAL, entry, 0)
        if isinstance(entry, _Scaled) and target.kind == "i":
            return self._quotient(entry.numerator, entry.denominator)
        widens = source.kind == target.kind == "i" and source.itemsize <= target.itemsize
        fits = isinstance(entry, int) and abs(entry) < (2**24 if is_float(target) else 2**31)
        return entry if widens or fits or isinstance(entry, Symbolic) else None

    def _binary(self, function: Arithmetic, dtype: DType, left: Any, right: Any) -> Any:
        if is_float(dtype) and function in (Arithmetic.MULTIPLY, Arithmetic.DIVIDE):
            swaps = function is Arithmetic.MULTIPLY and not isinstance(left, Symbolic)
            return _scaled(function, *((right, left) if swaps else (left, right)))
        if not (is_whole(left) and is_whole(right)):
            return None
        if dtype.kind == "b":
            return _LOGIC[function](left, right) if function in _LOGIC else None
        if function is Arithmetic.DIVIDE:
            return self._quotient(left, right)
        if function is Arithmetic.REMAINDER:
            return left - self._quotient(left, right) * right
        if function in (Arithmetic.FLOOR_DIVIDE, Arithmetic.MODULO) and not self._is_size(right):
            return None
        result = _ARITHMETIC[function](left, right) if function in _ARITHMETIC else None
        if isinstance(result, Symbolic) and function is not Arithmetic.SUBTRACT:
            self.extents.update([result] * (self._is_size(left) and self._is_size(right)))
        return result

    def _compare(self, relation: Relation, left: Any, right: Any) -> bool | None:
        if not (is_whole(left) and is_whole(right)):
            return None
        for size, other, sign in ((left, right, 1), (right, left, -1)):
            if self._is_size(size) and bounds(other)[1] < 0:
                return _RELATIONS[relation](sign)
        return _RELATIONS[relation](left - right)


_ARITHMETIC: dict[Arithmetic, Callable[[Any, Any], Dimension]] = {
    Arithmetic.ADD: operator.add,
    Arithmetic.SUBTRACT: operator.sub,
    Arithmetic.MULTIPLY: operator.mul,
    Arithmetic.FLOOR_DIVIDE: operator.floordiv,
    Arithmetic.MODULO: operator.mod,
    Arithmetic.MINIMUM: minimum,
    Arithmetic.MAXIMUM: maximum,
}
_LOGIC = {Arithmetic.AND: operator.and_, Arithmetic.OR: operator.or_, Arithmetic.XOR: operator.xor}
_RELATIONS: dict[Relation, Callable[[Dimension], bool]] = {
    Relation.EQUAL: lambda difference: not difference,
    Relation.NOT_EQUAL: bool,
    Relation.LESS: lambda difference: difference < 0,
    Relation.LESS_EQUAL: lambda difference: difference <= 0,
    Relation.GREATER: lambda difference: difference > 0,
    Relation.GREATER_EQUAL: lambda difference: difference >= 0,
}
_REDUCTIONS = {
    Reduction.SUM: Arithmetic.ADD,
    Reduction.PRODUCT: Arithmetic.MULTIPLY,
    Reduction.MINIMUM: Arithmetic.MINIMUM,
    Reduction.MAXIMUM: Arithmetic.MAXIMUM,
    Reduction.ANY: Arithmetic.OR,
    Reduction.ALL: Arithmetic.AND,
}


def _is_small(value: Value) -> bool:
    plain = name_of(value.dtype) in _EXACT_TYPES and not value.quantization
    return plain and value.type.is_static and value.type.size <= _MOST_ENTRIES


def _numbers(data: Array) -> Array:
    """Floats that are whole numbers become integers."""
    numbers = [
        int(number) if isinstance(number, float) and number.is_integer() and abs(number) < 2**24 else number
        for number in (data.astype(np.float64) if is_float(data.dtype) else data).ravel().tolist()
    ]
    return np.array(numbers, object).reshape(data.shape)


def _attempt(function: Callable[..., Any], *entries: Any) -> Any:
    """What has no answer now is left to the run, which also reports a division by zero."""
    try:
        return function(*entries)
    except (UndecidableError, ZeroDivisionError):
        return None


def _moved(node: Node, operands: Sequence[Array], moved: Iterable[int]) -> Array | None:
    """The operator, given each entry's place in a table instead of the entry, says where it goes."""
    table: list[Any] = []
    arrays = list(operands)
    for position in moved:
        arrays[position] = np.arange(len(table), len(table) + arrays[position].size).reshape(arrays[position].shape)
        table += operands[position].ravel().tolist()
    if node.symbols or not all(isinstance(entry, int | np.integer) for array in arrays for entry in array.flat):
        return None
    try:
        (places,) = node.evaluate([array.astype(np.int64) for array in arrays])
    except InputError:
        return None
    return np.array(table, object)[places]


def _unary(function: Function, dtype: DType, entry: Any) -> Any:
    if isinstance(entry, _Scaled) and function in (Function.FLOOR, Function.CEIL):
        return (operator.floordiv if function is Function.FLOOR else ceiling_divide)(entry.numerator, entry.denominator)
    if not is_whole(entry):
        return None
    if dtype.kind == "b":
        return not entry if function is Function.NOT else None
    if function is Function.ABS:
        return maximum(entry, -entry)
    if function is Function.NEGATE:
        return -entry
    return entry if function in (Function.FLOOR, Function.CEIL, Function.ROUND) else None


def _clamped(low: float, high: float, entry: Any) -> Any:
    for bound, limit in ((low, maximum), (high, minimum)):
        if not is_whole(entry) or (abs(bound) < 2**63 and bound % 1):
            return None
        entry = limit(entry, int(bound)) if abs(bound) < 2**63 else entry
    return entry


def _scaled(function: Arithmetic, size: Any, factor: Any) -> _Scaled | Dimension | None:
    steps = factor * _FINEST_FRACTION if isinstance(factor, int | float) else 0
    if not (is_whole(size) and 0 < steps < 2**16 and steps % 1 == 0):
        return None
    numerator, denominator = (int(steps), _FINEST_FRACTION)[:: 1 if function is Arithmetic.MULTIPLY else -1]
    return _Scaled(size * numerator, denominator) if numerator % denominator else size * (numerator // denominator)
