"""Matrices whose rows are quantized in blocks, and stay packed: the weights of language models."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ulna.graph import Operator, Tensor, TensorType, Value, constant, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.rewrite import apply
from ulna.graph.types import is_float
from ulna.ops.indexing import Indexing
from ulna.records import Array, Record

LEAST_REACH = 2.0**-100
"""A run of a rounded input is scaled as if its largest magnitude were at least this, so the scale has an inverse."""
_DECODED_AT_ONCE = 1 << 20
"""In elements. A large matrix is never held as floats."""


@dataclass(frozen=True)
class Blocks(Record):
    """How a matrix of [rows, depth] is stored. Each run of `size` elements of a row has a scale and a zero point.

    It takes three tensors: uint8 codes of [rows, blocks, bytes], with the first code of a byte in its lowest bits;
    float scales of [rows, blocks]; and optional zero points of the same shape, in uint8 or a float type.
    An element is scale * (code - zero point), and the zero point is `middle` by default. The last block is padded.
    A code of 32 bits is a float32, and has no zero point.
    """

    depth: int
    size: int
    bits: int = 4
    levels: tuple[float, ...] = ()
    """If given, the number that each 4-bit code stands for, in place of its distance from a zero point."""

    def __post_init__(self) -> None:
        require(self.bits in (4, 8, 32), f"codes have 4, 8 or 32 bits, not {self.bits}")
        require(self.size > 0 and self.size % 8 == 0, f"the block size must be a multiple of 8, not {self.size}")
        require(self.depth > 0, "a row must not be empty")
        require(not self.levels or (self.bits, len(self.levels)) == (4, 16), "levels are for the 16 codes of 4 bits")

    @classmethod
    def by_rows(cls, depth: int, bits: int) -> Blocks:
        """With one block for each row."""
        return cls(depth, depth + -depth % 32, bits)

    @property
    def count(self) -> int:
        """In a row."""
        return -(-self.depth // self.size)

    @property
    def is_linear(self) -> bool:
        """Whether a code is a number of steps."""
        return self.bits < 32 and not self.levels

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def run(self) -> int:
        """How many elements of a product's input share a scale, if it is rounded."""
        return math.gcd(self.size, 32)

    def rows(self, codes: TensorType, scales: TensorType, zero_points: TensorType | None) -> int:
        """Checks the three tensors."""
        require(
            codes.dtype == np.uint8 and codes.shape[1:] == (self.count, self.size * self.bits // 8),
            f"{codes} does not hold rows of {self.depth} codes of {self.bits} bits in blocks of {self.size}",
        )
        require(_is_narrow_float(scales) and scales.shape == codes.shape[:2], f"the scales {scales} do not fit {codes}")
        if zero_points:
            fits = zero_points.shape == scales.shape and (
                zero_points.dtype == np.uint8 or _is_narrow_float(zero_points)
            )
            require(fits and self.is_linear, f"the zero points {zero_points} do not fit {codes}")
        require(int(codes.shape[0]) > 0, "the matrix has no rows")
        return int(codes.shape[0])

    def pack(self, codes: Array) -> Array:
        """The first tensor, from one unsigned code for each element of the matrix."""
        padded = np.full((len(codes), self.count * self.size), self.middle, np.uint8)
        padded[:, : self.depth] = codes
        packed = padded if self.bits == 8 else padded[:, ::2] | padded[:, 1::2] << 4
        return packed.reshape(len(codes), self.count, -1)

    def decode(self, rows: slice | Array, codes: Tensor, scales: Tensor, zero_points: Tensor | None) -> Array:
        """Some rows of the matrix, in float32."""
        if self.bits == 32:
            numbers = codes.array[rows].copy().view(np.float32)
        elif self.levels:
            numbers = np.array(self.levels, np.float32)[unpack_codes(codes.array[rows], self.bits)]
        else:
            origins = zero_points.array[rows][..., None].astype(np.float32) if zero_points else self.middle
            numbers = unpack_codes(codes.array[rows], self.bits).astype(np.float32) - origins
        numbers *= scales.array[rows][..., None].astype(np.float32)
        return numbers.reshape(*numbers.shape[:-2], self.count * self.size)[..., : self.depth]


def _is_narrow_float(type: TensorType) -> bool:
    return is_float(type.dtype) and type.dtype.itemsize <= 4


def unpack_codes(packed: Array, bits: int) -> Array:
    """A byte for each code along the last axis. The first code of a byte is in its lowest bits."""
    codes = np.stack([(packed >> place) & ((1 << bits) - 1) for place in range(0, 8, bits)], axis=-1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


@dataclass(frozen=True)
class BlockMatrix(Operator):
    """The whole matrix, in the type of its scales. `passes.block_layers` merges it into the layers that read it."""

    blocks: Blocks
    can_fold: ClassVar[bool] = False

    def infer(self, codes: TensorType, scales: TensorType, zero_points: TensorType | None = None) -> TensorType:
        return scales.with_shape((self.blocks.rows(codes, scales, zero_points), self.blocks.depth))

    def evaluate(self, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Array:
        return self.blocks.decode(slice(None), codes, scales, zero_points).astype(scales.array.dtype)


@dataclass(frozen=True)
class BlockGather(Indexing):
    """The rows of the matrix that the indices name, in the type of its scales."""

    blocks: Blocks

    def infer(
        self, indices: TensorType, codes: TensorType, scales: TensorType, zero_points: TensorType | None = None
    ) -> TensorType:
        require(indices.dtype.kind in "iu", f"indices must be integers, not {indices.dtype}")
        self.blocks.rows(codes, scales, zero_points)
        return scales.with_shape((*indices.shape, self.blocks.depth))

    def evaluate(self, indices: Tensor, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Array:
        rows = self.positions(indices.array, len(codes.array))
        return self.blocks.decode(rows, codes, scales, zero_points).astype(scales.array.dtype)


@dataclass(frozen=True)
class BlockDense(Operator):
    """Floats of [..., depth] by the matrix, whose rows are the outputs, plus an optional bias. Sums are float32."""

    blocks: Blocks
    rounds_input: bool = False
    """Whether each `blocks.run` elements of the input may be rounded to int8, with the largest as 127.

    That lets a backend use byte products. One that has no use for them keeps the input as it is.
    """

    def infer(
        self,
        x: TensorType,
        codes: TensorType,
        scales: TensorType,
        zero_points: TensorType | None = None,
        bias: TensorType | None = None,
    ) -> TensorType:
        outputs, depth = self.blocks.rows(codes, scales, zero_points), self.blocks.depth
        require(
            _is_narrow_float(x) and x.rank and assume_equal(x.shape[-1], depth),
            f"weights of depth {depth} do not fit an input of {x}",
        )
        require(
            not bias or (_is_narrow_float(bias) and assume_equal(bias.shape, (outputs,))),
            f"a bias of {bias} does not fit {outputs} channels",
        )
        require(self.blocks.is_linear or not self.rounds_input, "a rounded input needs codes that count steps")
        return x.with_shape((*x.shape[:-1], outputs))

    def evaluate(
        self, x: Tensor, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None, bias: Tensor | None = None
    ) -> Array:
        inputs = _rounded(x.real(), self.blocks.run) if self.rounds_input else x.real()
        step = -(-_DECODED_AT_ONCE // self.blocks.depth)
        parts = (slice(first, first + step) for first in range(0, len(codes.array), step))
        sums = np.concatenate([inputs @ self.blocks.decode(rows, codes, scales, zero_points).T for rows in parts], -1)
        return (sums + bias.real() if bias else sums).astype(x.array.dtype)


def _in_blocks(x: Array, size: int) -> Array:
    """[..., depth] as [..., blocks, size], padded with zeros."""
    padded = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % size)])
    return padded.reshape(*x.shape[:-1], padded.shape[-1] // size, size)


def _rounded(x: Array, run: int) -> Array:
    runs = _in_blocks(x, run)
    reach = np.maximum(np.abs(runs).max(-1, keepdims=True), np.float32(LEAST_REACH))
    rounded = np.rint(runs * (127 / reach)) * (reach / 127)
    return rounded.reshape(*x.shape[:-1], runs.shape[-2] * run)[..., : x.shape[-1]]


def block_matrix(blocks: Blocks, codes: Array, scales: Array, zero_points: Array | None) -> Value:
    """From an int8 or uint8 code for each element, and scales and zero points that broadcast to [rows, blocks]."""
    offset, shape = blocks.middle if codes.dtype == np.int8 else 0, (len(codes), blocks.count)
    origins = np.asarray(0 if zero_points is None else zero_points, np.float32) + offset
    tensors = [blocks.pack(codes.view(np.uint8) + np.uint8(offset)), np.broadcast_to(scales, shape)]
    if np.any(origins != blocks.middle):
        is_code = np.array_equal(origins, np.clip(np.rint(origins), 0, 255))
        tensors.append(np.broadcast_to(origins, shape).astype(np.uint8 if is_code else np.float32))
    return apply(BlockMatrix(blocks), *(constant(np.ascontiguousarray(tensor)) for tensor in tensors))


def quantize_blocks(weights: Array, blocks: Blocks) -> tuple[Value, Value]:
    """Constant codes and scales for a matrix of finite floats, with the default zero point.

    Each block's element of largest magnitude takes the lowest code, which has no counterpart above the zero point,
    so a scale may be negative. Scales are float16 where that type has the range.
    """
    require(blocks.is_linear, "weights are quantized to codes that count steps")
    grouped = _in_blocks(weights.astype(np.float32), blocks.size)
    require(np.isfinite(grouped).all(), "weights that are not finite cannot be quantized")
    scales = np.take_along_axis(grouped, np.abs(grouped).argmax(-1, keepdims=True), -1) / -blocks.middle
    magnitudes, half = np.abs(scales), np.finfo(np.float16)
    if magnitudes.max() <= half.max and magnitudes[magnitudes > 0].min(initial=1) >= half.smallest_normal:
        scales = scales.astype(np.float16)
    steps = np.rint(grouped / np.where(scales == 0, 1, scales))
    codes = np.clip(steps + blocks.middle, 0, 2 * blocks.middle - 1).reshape(len(weights), -1)
    return constant(blocks.pack(codes[:, : blocks.depth])), constant(scales[..., 0])


def block_dense(
    x: Value,
    weights: Array,
    bias: Value | None = None,
    *,
    bits: int = 4,
    block_size: int | None = 32,
    rounds_input: bool = False,
) -> Value:
    """A dense layer from float weights of [outputs, depth], which it quantizes. With no block size, by whole rows."""
    depth = weights.shape[1]
    blocks = Blocks(depth, block_size, bits) if block_size else Blocks.by_rows(depth, bits)
    return apply(BlockDense(blocks, rounds_input), x, *quantize_blocks(weights, blocks), None, bias)
