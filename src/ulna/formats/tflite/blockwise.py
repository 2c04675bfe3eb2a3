"""Constants with a scale for each block of elements."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from flatbuffers.number_types import Int32Flags
from flatbuffers.table import Table

from ulna.formats.tflite import slots
from ulna.graph import require
from ulna.records import Array

_SCALES, _ZERO_POINTS, _BLOCK_SIZE, _BLOCK_SHAPE, FIELD_COUNT = range(5)


@dataclass(frozen=True)
class Blockwise:
    scales: int
    """The index of a tensor with an element for each block."""
    zero_points: int
    """Likewise, or -1. A writer that has none may also leave it at 0."""
    block: tuple[int, ...]
    """A block's extent along each axis."""

    @classmethod
    def read(cls, table: Table, rank: int) -> Blockwise:
        """A block without a shape is a run along the last axis."""
        scales, zero_points, size = (slots.number(table, n, Int32Flags) for n in (_SCALES, _ZERO_POINTS, _BLOCK_SIZE))
        return cls(scales, zero_points, slots.numbers(table, _BLOCK_SHAPE, Int32Flags) or (*[1] * (rank - 1), size))

    def dequantize(self, codes: Array, scales: Array, zero_points: Array | None) -> Array:
        require(
            len(self.block) == codes.ndim
            and all(size > 0 and n % size == 0 for n, size in zip(codes.shape, self.block, strict=True)),
            f"blocks of {list(self.block)} do not tile a tensor of {list(codes.shape)}",
        )
        counts = [n // size for n, size in zip(codes.shape, self.block, strict=True)]

        def by_block(values: Array) -> Array:
            require(values.size == np.prod(counts), f"{counts} blocks cannot have {values.size} scales or zero points")
            return values.astype(np.float32).reshape([n for count in counts for n in (count, 1)])

        real = codes.astype(np.float32).reshape([n for pair in zip(counts, self.block, strict=True) for n in pair])
        if zero_points is not None:
            real -= by_block(zero_points)
        real *= by_block(scales)
        return real.reshape(codes.shape)
