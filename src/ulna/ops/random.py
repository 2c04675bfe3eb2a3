"""Random numbers, as pure functions of a key.

A counter-based generator has no hidden state, so any backend or thread computes any element alike, and passes
need no exception for it. What makes runs differ is a `State` that each run advances.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ulna.graph import (
    Dimension,
    Element,
    Operator,
    Shape,
    State,
    Tensor,
    TensorType,
    Value,
    constant,
    placeholder,
    require,
)
from ulna.graph.dimensions import assume_at_least, broadcast, product
from ulna.graph.rewrite import apply
from ulna.graph.types import DType, is_float
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Arithmetic, Binary, Clamp
from ulna.ops.indexing import Range
from ulna.ops.layouts import reshape, subscript
from ulna.ops.logic import Compare, Relation
from ulna.ops.reduction import CumulativeSum, Reduce, Reduction
from ulna.ops.softmax import Softmax
from ulna.ops.unary import Function, Unary
from ulna.records import Array

ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
ROUNDS = 20
PARITY = 0x1BD11BDA
_INT32, _INT64, _FLOAT32 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float32)
STATE_TYPE = Element(_INT64).of_shape([2])


@dataclass(frozen=True)
class Threefry(Operator):
    """64 random bits for each pair of a key and a counter, which broadcast.

    This is Threefry-2x32-20 of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". All three tensors are
    int64, with the first word in the low half.
    """

    def infer(self, key: TensorType, counter: TensorType) -> TensorType:
        require(key.element == counter.element == Element(_INT64), f"{key} and {counter} must be plain int64")
        return key.with_shape(broadcast(key.shape, counter.shape))

    def evaluate(self, key: Tensor, counter: Tensor) -> Array:
        def words(pairs: Array) -> list[Array]:
            return [pairs.astype(np.uint32), (pairs >> 32).astype(np.uint32)]

        keys = words(key.array)
        keys.append(keys[0] ^ keys[1] ^ np.uint32(PARITY))
        low, high = (word + own for word, own in zip(words(counter.array), keys, strict=False))
        for turn in range(ROUNDS):
            rotation = ROTATIONS[turn % len(ROTATIONS)]
            low = low + high
            high = (high << rotation | high >> 32 - rotation) ^ low
            if turn % 4 == 3:
                count = turn // 4 + 1
                low, high = low + keys[count % 3], high + keys[(count + 1) % 3] + count
        result: Array = high.astype(np.int64) << 32 | low
        return result


def new_state() -> State:
    """Two counters of runs. The first starts anywhere. The second starts at zero, for layers with a seed."""
    before = placeholder(STATE_TYPE, "random state")
    return State(before, _with(Arithmetic.ADD, before, 1), np.zeros(2, np.int64), is_entropy=True)


def split(state: Value, number: Value | int) -> Value:
    """An independent state for each number, such as a layer's index or a loop's iteration."""
    return apply(Threefry(), state, number if isinstance(number, Value) else constant(np.int64(number)))


def key_of(state: Value, seed: int | None) -> Value:
    return subscript(state, [0]) if seed is None else split(subscript(state, [1]), seed)


def uniform(key: Value, shape: Shape, dtype: DType, low: float = 0, high: float = 1) -> Value:
    """From `low` up to, but never, `high`."""
    require(is_float(dtype), f"random numbers cannot be {dtype}")
    require(math.isfinite(high - low) and low <= high, f"there are no numbers from {low} to {high}")
    bits = _bits(key, shape)
    fractions = _fraction(bits, 53, dtype) if dtype == np.float64 else _fraction(_cast(bits, _INT32), 24, _FLOAT32)
    numbers = _scaled(fractions, high - low, low)
    with np.errstate(over="ignore"):
        first, end = np.array([low, high]).astype(dtype)
    # The bound is a number of the result's type, so nothing below it rounds past it.
    return _cast(apply(Clamp((-math.inf, float(np.nextafter(end, first)))), numbers), dtype)


def normal(key: Value, shape: Shape, dtype: DType, mean: float = 0, deviation: float = 1) -> Value:
    """By the transform of Box and Muller, in float32. The tails end at 6.6 deviations."""
    require(is_float(dtype), f"random numbers cannot be {dtype}")
    bits = _bits(key, shape)
    low, high = (_cast(half, _INT32) for half in (bits, _with(Arithmetic.SHIFT_RIGHT, bits, 32)))
    positive = _with(Arithmetic.ADD, _fraction(low, 31, _FLOAT32), 2.0**-32)
    radius = apply(Unary(Function.SQRT), _scaled(apply(Unary(Function.LOG), positive), -2))
    cosine = apply(Unary(Function.COS), _scaled(_fraction(high, 24, _FLOAT32), 2 * math.pi, -math.pi))
    standard = apply(Binary(Arithmetic.MULTIPLY), radius, cosine)
    return _cast(_scaled(_cast(standard, dtype) if dtype == np.float64 else standard, deviation, mean), dtype)


def bernoulli(key: Value, probabilities: Value, dtype: DType) -> Value:
    require(is_float(probabilities.dtype), f"probabilities cannot be {probabilities.dtype}")
    wide = probabilities if probabilities.dtype == np.float64 else _cast(probabilities, _FLOAT32)
    return _cast(apply(Compare(Relation.LESS), uniform(key, wide.shape, wide.dtype), wide), dtype)


def categorical(key: Value, logits: Value, count: Dimension, dtype: DType) -> Value:
    """[batch, count] classes, from the logarithms of their weights, [batch, classes]."""
    require(logits.rank == 2 and is_float(logits.dtype), f"{logits.type} is not a matrix of floats")
    require(assume_at_least(count, 0) and dtype in (_INT32, _INT64), f"cannot draw {count} classes as {dtype}")
    batch, classes = logits.shape
    shares = _cast(apply(Softmax(1), logits if logits.dtype == np.float64 else _cast(logits, _FLOAT32)), _FLOAT32)
    totals = reshape(apply(CumulativeSum(1), shares), (batch, 1, classes))
    # The last total is only about 1. A draw stays below it, so a class of no weight is never chosen.
    whole = apply(Reduce(Reduction.MAXIMUM, (2,)), totals)
    draws = apply(Binary(Arithmetic.MULTIPLY), uniform(key, (batch, count, 1), _FLOAT32), whole)
    passed = _cast(apply(Compare(Relation.LESS_EQUAL), totals, draws), _INT32)
    return _cast(reshape(apply(Reduce(Reduction.SUM, (2,)), passed), (batch, count)), dtype)


def _bits(key: Value, shape: Shape) -> Value:
    return reshape(apply(Threefry(), key, apply(Range(0, product(shape), 1, _INT64))), shape)


def _fraction(bits: Value, count: int, dtype: DType) -> Value:
    """The lowest bits, as a multiple of 2**-count."""
    return _scaled(_cast(_with(Arithmetic.AND, bits, 2**count - 1), dtype), 2.0**-count)


def _scaled(x: Value, factor: float, offset: float = 0) -> Value:
    x = x if factor == 1 else _with(Arithmetic.MULTIPLY, x, factor)
    return _with(Arithmetic.ADD, x, offset) if offset else x


def _with(function: Arithmetic, x: Value, number: float) -> Value:
    return apply(Binary(function), x, constant(np.array(number, x.dtype)))


def _cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else apply(Cast(Element(dtype)), x)
