"""The scalar expressions that say what a primitive computes at each position.

They are typed like C, with no implicit conversion: operands have one type, which a Python number adopts.
Integers wrap. float16 and bfloat16 can only be loaded, stored, cast and selected. A backend renders the
leaves and `FUNCTIONS`; everything else, exp and log included, is built from those in `functions`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ulna.forking import cached_property
from ulna.graph import Dimension
from ulna.graph.types import DType, code_range
from ulna.lowering.views import View

Operand: TypeAlias = "Expression | int | float"

FUNCTIONS = {
    "add": "",
    "subtract": "",
    "multiply": "",
    "divide": "Correctly rounded for floats. Integers truncate; x / 0 is unspecified, but does not trap.",
    "remainder": "Of integer division, with the sign of the dividend.",
    "multiply_add": "a * b + c in floats, rounded once or twice.",
    "minimum": "a if a < b else b, so a NaN in b is kept.",
    "maximum": "a if a > b else b.",
    "absolute": "",
    "square_root": "",
    "floor": "",
    "ceiling": "",
    "truncate": "",
    "round_even": "",
    "and": "Bitwise, so logical on bool.",
    "or": "",
    "xor": "",
    "shift_left": "By less than the width.",
    "shift_right": "By less than the width. Arithmetic on signed types.",
    "leading_zeros": "",
    "less": "",
    "less_equal": "",
    "equal": "",
    "not_equal": "True for NaN.",
    "select": "b if a else c. Both are computed.",
    "cast": "Floats truncate to integers, and must be in range. Anything but zero casts to true.",
    "bitcast": "",
    "high_product": "(a * b + 2**30) >> 31 of int32, which are not both -2**31.",
    "rounding_shift": "a / 2**b of int32 with ties away from zero, for |a| <= 2**30 or b = 0, and b <= 31.",
    "round_product": "round(float64(a) * b) with ties away from zero, as int32 within 2**30. b is a load or literal.",
    "check": "b, and the run fails with the message in `detail` unless a holds.",
}
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")


@dataclass(frozen=True, eq=False)
class Expression:
    """A node of a DAG: one of `FUNCTIONS`, or a leaf.

    Leaves, with their `detail`: "literal" (a number), "load" (an `Access`), "coordinate" (an axis),
    "size" (a `Dimension`) and "result" (None).
    """

    function: str
    dtype: DType
    arguments: tuple[Expression, ...] = ()
    detail: Any = None
    known_range: tuple[int, int] | None = None

    @property
    def range(self) -> tuple[int, int]:
        """An interval that holds every value of an integer expression."""
        return self.known_range or code_range(self.dtype)

    @cached_property
    def below(self) -> tuple[Expression, ...]:
        """The nodes that it is computed from, each after its arguments."""
        nodes: dict[Expression, None] = {}
        path = [(self, iter(self.arguments))]
        while path:
            for argument in path[-1][1]:
                if argument not in nodes:
                    path.append((argument, iter(argument.arguments)))
                    break
            else:
                nodes[path.pop()[0]] = None
        return tuple(nodes)[:-1]

    def cast(self, dtype: DTypeLike) -> Expression:
        return _cast(self, np.dtype(dtype))

    def bitcast(self, dtype: DTypeLike) -> Expression:
        return Expression("bitcast", np.dtype(dtype), (self,))

    def __add__(self, other: Operand) -> Expression:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Expression:
        return self + -other if isinstance(other, int) and self.dtype.kind == "i" else call("subtract", self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return call("subtract", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return call("multiply", self, other)

    def __truediv__(self, other: Operand) -> Expression:
        return call("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return call("divide", other, self)

    def __neg__(self) -> Expression:
        return self * -1

    def __abs__(self) -> Expression:
        return call("absolute", self)

    def __and__(self, other: Operand) -> Expression:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Expression:
        return call("or", self, other)

    def __xor__(self, other: Operand) -> Expression:
        return call("xor", self, other)

    def __invert__(self) -> Expression:
        return self ^ (True if self.dtype == bool else -1)

    def __lshift__(self, other: Operand) -> Expression:
        return call("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Expression:
        return call("shift_right", self, other)

    def __lt__(self, other: Operand) -> Expression:
        return call("less", self, other)

    def __le__(self, other: Operand) -> Expression:
        return call("less_equal", self, other)

    def __gt__(self, other: Operand) -> Expression:
        return call("less", other, self)

    def __ge__(self, other: Operand) -> Expression:
        return call("less_equal", other, self)

    def equals(self, other: Operand) -> Expression:
        return call("equal", self, other)

    def differs(self, other: Operand) -> Expression:
        return call("not_equal", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until a kernel runs; use select")


@dataclass(frozen=True)
class Access:
    """What a "load" reads: its view at the current coordinates, moved by its arguments.

    Argument i, an int32, moves the address by `steps[i]` elements each. A backend limits it to
    [0, extents[i]), so no data can lead outside the buffer.
    """

    view: View
    extents: tuple[Dimension, ...] = ()
    steps: tuple[Dimension, ...] = ()


def literal(value: Any, dtype: DTypeLike) -> Expression:
    with np.errstate(all="ignore"):
        typed = np.asarray(value).astype(dtype)
    number = typed.item()
    return Expression("literal", typed.dtype, (), number, (number, number) if typed.dtype.kind in "iu" else None)


def load(view: View, *indices: tuple[Expression, Dimension, Dimension]) -> Expression:
    """The view's element at the current coordinates. It has the shape that the primitive iterates over.

    For gathers and tables, each (index, extent, stride) adds an axis whose coordinate is computed.
    """
    data = view.buffer.data
    if (
        data is not None
        and not indices
        and isinstance(view.offset, int)
        and all(s == 0 for s in view.strides)
        and data.size
    ):
        return literal(data.flat[view.offset], view.dtype)
    access = Access(view, tuple(index[1] for index in indices), tuple(index[2] for index in indices))
    return Expression("load", view.dtype, tuple(index[0].cast(np.int32) for index in indices), access)


def coordinate(axis: int) -> Expression:
    return Expression("coordinate", np.dtype(np.int32), (), axis, (0, 2**31 - 1))


def size(dimension: Dimension, dtype: DTypeLike = np.int32) -> Expression:
    """A dimension as a number in a kernel."""
    if isinstance(dimension, int):
        return literal(dimension, dtype)
    return Expression("size", np.dtype(np.int64), (), dimension).cast(dtype)


def result(dtype: DTypeLike, known_range: tuple[int, int] | None = None) -> Expression:
    """In an epilogue, what the primitive itself has computed."""
    return Expression("result", np.dtype(dtype), known_range=known_range)


def minimum(left: Operand, right: Operand) -> Expression:
    return call("minimum", left, right)


def maximum(left: Operand, right: Operand) -> Expression:
    return call("maximum", left, right)


def select(condition: Expression, chosen: Operand, otherwise: Operand) -> Expression:
    branches = _typed((chosen, otherwise))
    return Expression("select", branches[0].dtype, (condition, *branches))


def check(condition: Expression, value: Expression, problem: str) -> Expression:
    """value, but the run raises `InputError(problem)` if the condition is false anywhere."""
    return Expression("check", value.dtype, (condition, value), problem)


def call(function: str, *operands: Operand) -> Expression:
    """One of `FUNCTIONS` on operands of one type."""
    assert function in FUNCTIONS, function
    arguments = _typed(operands)
    dtype = arguments[0].dtype
    if function in _COMPARISONS:
        return Expression(function, np.dtype(bool), arguments)
    if dtype.kind not in "iu" or len(arguments) != 2:
        return Expression(function, dtype, arguments)
    return _integer_call(function, *arguments)


def walk(*roots: Expression) -> Iterator[Expression]:
    """Every distinct node, after its arguments."""
    if len(roots) == 1:
        return iter((*roots[0].below, *roots))
    return iter(dict.fromkeys([node for root in roots for node in (*root.below, root)]))


def rebuild(root: Expression, change: Callable[[Expression], Expression]) -> Expression:
    """A copy with `change` applied to each node, from the leaves up, and simplified again."""
    copies: dict[Expression, Expression] = {}
    for node in walk(root):
        arguments = tuple([copies[argument] for argument in node.arguments])
        if arguments == node.arguments:
            copy = node
        elif node.function == "cast":
            copy = arguments[0].cast(node.dtype)
        elif node.function in ("add", "minimum", "maximum"):
            copy = call(node.function, *arguments)
        else:
            copy = Expression(node.function, node.dtype, arguments, node.detail, node.known_range)
        copies[node] = change(copy)
    return copies[root]


def _typed(operands: Sequence[Operand]) -> tuple[Expression, ...]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Expression)}
    return tuple(operand if isinstance(operand, Expression) else literal(operand, dtype) for operand in operands)


def _within(interval: tuple[int, int], dtype: DType) -> tuple[int, int] | None:
    low, high = code_range(dtype)
    return interval if low <= interval[0] and interval[1] <= high else None


def _integer_call(function: str, left: Expression, right: Expression) -> Expression:
    """Tracks ranges, and merges constants. Fused layers then lose the zero points that they add and remove."""
    (low, high), (other_low, other_high) = left.range, right.range
    interval = None
    if function in ("add", "shift_left", "shift_right", "rounding_shift") and right.range == (0, 0):
        return left
    if function == "add":
        if right.function == "literal" and left.function == "add" and left.arguments[1].function == "literal":
            return left.arguments[0] + literal(np.array(left.arguments[1].detail) + other_low, left.dtype)
        interval = low + other_low, high + other_high
    elif function == "subtract":
        interval = low - other_high, high - other_low
    elif function in ("minimum", "maximum"):
        for small, large in ((left, right), (right, left)):
            if small.range[1] <= large.range[0]:
                return small if function == "minimum" else large
        pick = min if function == "minimum" else max
        interval = pick(low, other_low), pick(high, other_high)
    return Expression(function, left.dtype, (left, right), None, interval and _within(interval, left.dtype))


def _cast(value: Expression, dtype: DType) -> Expression:
    if value.dtype == dtype:
        return value
    if value.function == "literal":
        return literal(np.array(value.detail, value.dtype), dtype)
    if not (value.dtype.kind in "iu" and dtype.kind in "iu"):
        return Expression("cast", dtype, (value,))
    if value.function == "cast" and value.arguments[0].dtype.kind in "iu" and value.known_range:
        return value.arguments[0].cast(dtype)
    widens = dtype.itemsize > value.dtype.itemsize and dtype.kind == "i"
    if widens and value.function == "add" and value.known_range and value.arguments[1].function == "literal":
        return value.arguments[0].cast(dtype) + value.arguments[1].detail
    return Expression("cast", dtype, (value,), None, _within(value.range, dtype))
