"""Constants with a scale for each block of elements."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from flatbuffers.number_types import Int32Flags
from flatbuffers.table import Table

from ulna.formats.tflite import slots
from ulna.graph import Value, require
from ulna.ops.blocks import Blocks, block_matrix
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

    def _counts(self, codes: Array) -> list[int]:
        require(
            len(self.block) == codes.ndim
            and all(size > 0 and n % size == 0 for n, size in zip(codes.shape, self.block, strict=True)),
            f"blocks of {list(self.block)} do not tile a tensor of {list(codes.shape)}",
        )
        return [n // size for n, size in zip(codes.shape, self.block, strict=True)]

    def packed(self, codes: Array, scales: Array, zero_points: Array | None, bits: int) -> Value | None:
        """The real values of a matrix, if `Blocks` can hold it."""
        counts = self._counts(codes)
        if codes.ndim != 2 or not codes.size or codes.dtype not in (np.int8, np.uint8) or self.block[1] % 8:
            return None

        def by_row(values: Array) -> Array:
            return _shaped(values, counts).repeat(self.block[0], axis=0)

        blocks = Blocks(codes.shape[1], self.block[1], max(bits, 4))
        return block_matrix(blocks, codes, by_row(scales), None if zero_points is None else by_row(zero_points))

    def dequantize(self, codes: Array, scales: Array, zero_points: Array | None) -> Array:
        counts = self._counts(codes)

        def by_block(values: Array) -> Array:
            return _shaped(values, counts).reshape([n for count in counts for n in (count, 1)])

        real = codes.astype(np.float32).reshape([n for pair in zip(counts, self.block, strict=True) for n in pair])
        if zero_points is not None:
            real -= by_block(zero_points)
        real *= by_block(scales)
        return real.reshape(codes.shape)


def _shaped(values: Array, counts: list[int]) -> Array:
    require(values.size == np.prod(counts), f"{counts} blocks cannot have {values.size} scales or zero points")
    return values.astype(np.float32).reshape(counts)
