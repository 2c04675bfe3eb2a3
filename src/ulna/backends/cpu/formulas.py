"""The functions of expressions that are the same instructions on every target."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from ulna.backends.cpu.ir import INT32, Value, is_real
from ulna.lowering.expression import Expression, result, walk


def applied(formula: Callable[..., Expression], *values: Value) -> Value:
    """A function of expressions that loads nothing, on values that a kernel already has."""
    known, function = {result(value.dtype): value for value in values}, values[0].function
    for node in walk(root := formula(*known)):
        if node.function == "literal":
            known[node] = function.constant(node.detail, node.dtype)
        elif node not in known:
            known[node] = operation(node, [known[argument] for argument in node.arguments])
    return known[root]


def operation(node: Expression, arguments: Sequence[Value]) -> Value:
    if node.function == "cast":
        return arguments[0].cast(node.dtype)
    return arguments[0].bitcast(node.dtype) if node.function == "bitcast" else FUNCTIONS[node.function](*arguments)


def _round_product(value: Value, ratio: Value) -> Value:
    product = (value.cast(np.float64) * ratio).maximum(-(2.0**30)).minimum(2.0**30)
    almost_half = product.function.constant(np.nextafter(0.5, 0), np.float64)
    return (product + almost_half.intrinsic("copysign", product)).cast(INT32)


def _absolute(value: Value) -> Value:
    if is_real(value.dtype):
        return value.intrinsic("fabs")
    return value.intrinsic("abs", "i1 false") if value.dtype.kind == "i" else value


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "remainder": operator.mod,
    "multiply_add": lambda a, b, c: a.intrinsic("fmuladd", b, c),
    "minimum": Value.minimum,
    "maximum": Value.maximum,
    "absolute": _absolute,
    "square_root": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceiling": lambda x: x.intrinsic("ceil"),
    "truncate": lambda x: x.intrinsic("trunc"),
    "round_even": lambda x: x.intrinsic("nearbyint"),  # Where that is a call, not every libm has `roundeven`.
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "leading_zeros": lambda x: x.intrinsic("ctlz", "i1 false"),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "select": Value.select,
    "round_product": _round_product,
}
