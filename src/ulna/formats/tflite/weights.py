"""Expanding the compact forms in which a .tflite file may store a constant."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ulna.graph import require
from ulna.graph.dimensions import LARGEST_SIZE
from ulna.graph.types import DType
from ulna.records import Array

Level: TypeAlias = int | tuple[Array, Array]
"""One axis of a sparse tensor: the extent of a dense one, or the segments and indices of a compressed one."""


def unpack(data: memoryview, count: int, bits: int, dtype: DType) -> Array:
    """Integers of a few bits each, the first of a byte in its lowest bits."""
    packed = np.frombuffer(data, np.uint8, -(-count * bits // 8))
    at_top = packed[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return (at_top.view(dtype) >> (8 - bits)).ravel()[:count]


def densify(
    elements: Callable[[int], Array],
    shape: tuple[int, ...],
    order: Sequence[int],
    block_axes: Sequence[int],
    levels: Sequence[Level],
) -> Array:
    """A sparse tensor, with the stored value 0 in its gaps. `elements` reads a number of stored values.

    `order` has the axis of each level. Axis `rank + i` is the position within a block along `block_axes[i]`.
    """
    rank, problem = len(shape), "a sparse tensor's layout is inconsistent"
    require(
        sorted(order[:rank]) == list(range(rank))
        and sorted(order) == list(range(rank + len(block_axes))) == list(range(len(levels)))
        and all(0 <= axis < rank for axis in block_axes)
        and all(isinstance(level, int) for level in levels[rank:])
        and 0 < math.prod(shape) <= LARGEST_SIZE,
        problem,
    )
    coordinates, count = [np.zeros(1, np.int64)] * rank, 1
    for axis, level in zip(order, levels, strict=True):
        if isinstance(level, int):
            require(0 <= count * level <= math.prod(shape), problem)
            children, indices = np.full(count, level), np.tile(np.arange(level if count else 0), count)
        else:
            segments, indices = level
            children = np.diff(segments)
            require(len(children) == count and (children >= 0).all() and children.sum() == len(indices), problem)
        coordinates, count = [np.repeat(values, children) for values in coordinates], len(indices)
        if axis < rank:
            coordinates[axis] = indices
        else:
            coordinates[block_axes[axis - rank]] = coordinates[block_axes[axis - rank]] * level + indices
    pairs = zip(coordinates, shape, strict=True)
    require(all(((values >= 0) & (values < extent)).all() for values, extent in pairs), problem)
    stored = elements(count)
    dense = np.zeros(shape, stored.dtype)
    dense[tuple(coordinates)] = stored
    return dense
