"""Short names for the operators of which rows compose others. A Python number takes its partner's type."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ulna.formats import sizes
from ulna.graph import Dimension, Element, Symbolic, Value, constant, require
from ulna.graph.rewrite import apply
from ulna.graph.types import DType
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.indexing import Range
from ulna.ops.layouts import normalized_axis, reshape, transpose
from ulna.ops.logic import Compare, Relation, Select
from ulna.ops.movement import Broadcast
from ulna.ops.unary import Function, Unary

Term: TypeAlias = "Value | Dimension | float"


def like(x: Value, term: Term) -> Value:
    if isinstance(term, Symbolic):
        return cast(sizes.of(term), x.dtype)
    return term if isinstance(term, Value) else constant(np.asarray(term).astype(x.dtype))


def _pair(left: Term, right: Term) -> tuple[Value, Value]:
    model = left if isinstance(left, Value) else right
    assert isinstance(model, Value)
    return like(model, left), like(model, right)


def _binary(operator: Binary | Compare) -> Callable[[Term, Term], Value]:
    return lambda left, right: apply(operator, *_pair(left, right))


add = _binary(Binary(Arithmetic.ADD))
subtract = _binary(Binary(Arithmetic.SUBTRACT))
multiply = _binary(Binary(Arithmetic.MULTIPLY))
divide = _binary(Binary(Arithmetic.DIVIDE))
modulo = _binary(Binary(Arithmetic.MODULO))
power = _binary(Binary(Arithmetic.POWER))
smaller = _binary(Binary(Arithmetic.MINIMUM))
larger = _binary(Binary(Arithmetic.MAXIMUM))
both = _binary(Binary(Arithmetic.AND))
equal = _binary(Compare(Relation.EQUAL))
less = _binary(Compare(Relation.LESS))
at_most = _binary(Compare(Relation.LESS_EQUAL))


def unary(function: Function, x: Value, *parameters: float) -> Value:
    return apply(Unary(function, parameters), x)


def select(condition: Value, chosen: Term, otherwise: Term) -> Value:
    return apply(Select(), condition, *_pair(chosen, otherwise))


def cast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == dtype else apply(Cast(Element(np.dtype(dtype))), x)


def working_type(dtype: DType) -> DType:
    """float32 for a 16-bit float, so that a composition rounds only once, and overflows only if its result does."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype


def widened(x: Value) -> Value:
    return cast(x, working_type(x.dtype))


def broadcast_to(x: Value, shape: Iterable[Dimension]) -> Value:
    shape = tuple(shape)
    return x if x.shape == shape else apply(Broadcast(shape), x)


def filled(shape: Iterable[Dimension], value: Any, dtype: DTypeLike) -> Value:
    return broadcast_to(constant(np.asarray(value).astype(dtype).reshape(())), shape)


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of that rank."""
    return reshape(vector, (vector.type.size, *(1,) * (rank - 1 - normalized_axis(axis, rank))))


def positions(count: Dimension, dtype: DTypeLike = np.int64) -> Value:
    return apply(Range(0, count, 1, np.dtype(dtype)))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normalized_axis(destination, x.rank), order.pop(normalized_axis(source, x.rank)))
    return x if order == sorted(order) else transpose(x, order)


def channels_last(x: Value) -> Value:
    require(x.rank >= 3, f"expected [batch, channels, *space], not {x.type}")
    return move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return move_axis(x, -1, 1)
