"""Vectors of elements that are not neighbours in memory, from whole loads and shuffles where that is possible."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.backends.cpu.ir import BOOL, Index, Pointer, Value, Variable, concatenate
from ulna.graph import Dimension
from ulna.graph.dimensions import bounds

LONGEST_SHUFFLED_STRIDE = 4
"""Up to this, it is cheaper to load the elements in between too."""


def is_unit(stride: Dimension) -> bool:
    """Whether lanes with this stride are one load. A symbolic one is that of an axis which may be broadcast."""
    low, high = bounds(stride)
    return low >= -1 and high <= 1


def is_short(stride: Dimension) -> bool:
    return is_unit(stride) or (isinstance(stride, int) and 0 < stride <= LONGEST_SHUFFLED_STRIDE)


def load_strided(start: Pointer, stride: Index, lanes: int) -> Value:
    """It reads nothing before the first of them or after the last. With a stride of zero, it gives a scalar."""
    if lanes == 1 or stride in (0, 1):
        return start.load(1 if stride == 0 else lanes)
    if start.dtype == BOOL:
        return load_strided(start.to(np.uint8), stride, lanes).cast(BOOL)
    if stride == -1:
        return (start + (1 - lanes)).load(lanes).shuffle(range(lanes)[::-1])
    if not (isinstance(stride, int) and is_short(stride) and lanes % 4 == 0):
        return start.function.gather([(start + stride * lane).load() for lane in range(lanes)])
    last = (lanes - 1) * stride + 1 - lanes
    span = concatenate([(start + first).load(lanes) for first in (*range(0, (stride - 1) * lanes, lanes), last)])
    return span.shuffle(
        [at if at < (stride - 1) * lanes else at + stride - 1 for at in range(0, lanes * stride, stride)]
    )


def load_unit_strided(start: Pointer, stride: Value, lanes: int) -> Value:
    """For a stride that turns out to be -1, 0 or 1. It is the same in every turn of a loop, so the branch is cheap."""
    loaded = Variable(start.load().splat(lanes))
    for step in (1, -1):
        with start.function.when(stride.equals(step)):
            loaded.value = load_strided(start, step, lanes)
    return loaded.value


def load_transposed(start: Pointer, stride: Index, lanes: int, count: int) -> list[Value]:
    """`load_strided` at each of `count` neighbouring starts, which is a power of two.

    Squares of `count` lanes are transposed side by side, so that no shuffle crosses between a register's halves.
    """
    if count == 1 or lanes % count:
        return [load_strided(start + offset, stride, lanes) for offset in range(count)]
    if start.dtype == BOOL:
        return [vector.cast(BOOL) for vector in load_transposed(start.to(np.uint8), stride, lanes, count)]
    squares, half = range(0, lanes, count), count // 2
    vectors = [concatenate([(start + stride * (first + n)).load(count) for first in squares]) for n in range(count)]
    zips = [
        [first + side + lane // 2 + lane % 2 * lanes for first in squares for lane in range(count)]
        for side in (0, half)
    ]
    for _ in range(half.bit_length()):
        vectors = [vectors[n].shuffle(order, vectors[n + half]) for n in range(half) for order in zips]
    return vectors


def store_strided(start: Pointer, stride: Index, value: Value, lanes: int) -> None:
    """A scalar is stored in each lane."""
    if lanes == 1 or stride == 1:
        start.store(value.splat(lanes))
    else:
        for lane in range(lanes):
            (start + stride * lane).store(value.lane(lane))


def store_interleaved(start: Pointer, vectors: Sequence[Value]) -> None:
    """The first lane of each, then the second of each, and so on."""
    lanes = vectors[0].lanes
    joined = concatenate([vector.cast(np.uint8) if vector.dtype == BOOL else vector for vector in vectors])
    start.store(joined.shuffle([number * lanes + lane for lane in range(lanes) for number in range(len(vectors))]))
