"""ONNX Runtime's operators for weights of a few bits, with a scale for each block."""

from __future__ import annotations

import math

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.rows.quantization import Scaling, packed_matrix
from ulna.graph import Value, constant, require
from ulna.graph.rewrite import apply
from ulna.graph.types import is_float
from ulna.ops.blocks import BlockDense, BlockMatrix, Blocks, unpack_codes
from ulna.ops.indexing import Gather
from ulna.ops.layouts import normalized_axis, reshape
from ulna.ops.linear import Dense, matmul
from ulna.records import Array

_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_FP4 = tuple(sign * magnitude for sign in (1.0, -1.0) for magnitude in _FP4_MAGNITUDES)
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
"""The levels of QLoRA's NormalFloat: quantiles of the normal distribution."""
_BITS = {2: 2, 4: 4, 8: 8}


def _block_size(call: Call, *default: int) -> int:
    size = call.attribute("block_size", *default)
    require(size >= 16 and size.bit_count() == 1, f"the block size must be a power of two from 16 on, not {size}")
    return int(size)


def _shaped(call: Call, position: int, what: str, *shape: int) -> Array:
    """Exporters give these tensors flat or with axes."""
    array = call.array(position)
    require(array.size == math.prod(shape), f"the {what} are {call[position].type}, and should fill {list(shape)}")
    return array.reshape(shape)


def _bytes(call: Call, position: int, what: str, *shape: int) -> Array:
    require(call[position].dtype == np.uint8, f"the {what} must be uint8, not {call[position].dtype}")
    return _shaped(call, position, what, *shape)


@row("com.microsoft.MatMulNBits")
def block_product(call: Call) -> Value:
    call.choice("weight_prepacked", {0: None}, 0)
    outputs, bits = call.attribute("N"), call.choice("bits", _BITS, 4)
    rounds_input = call.choice("accuracy_level", {level: level == 4 for level in range(5)}, 0)
    blocks = Blocks(call.attribute("K"), _block_size(call), max(bits, 4))
    codes = _bytes(call, 1, "weights", outputs, blocks.count, blocks.size * bits // 8)
    scales, zero_points = _shaped(call, 2, "scales", outputs, blocks.count), None
    if call.optional(3) and is_float(call[3].dtype):
        zero_points = _shaped(call, 3, "zero points", *scales.shape)
    elif call.optional(3):
        packed = _bytes(call, 3, "zero points", outputs, math.ceil(blocks.count * bits / 8))
        zero_points = unpack_codes(packed, bits)[:, : blocks.count]
    if call.optional(4) and (call.array(4).ravel()[: blocks.depth] != np.arange(blocks.depth) // blocks.size).any():
        raise UnsupportedError("g_idx is not supported where it reorders the blocks")
    if bits == 2:
        codes = blocks.pack(unpack_codes(codes, bits).reshape(outputs, -1)[:, : blocks.depth])
        zero_points = np.full(scales.shape, 2, np.uint8) if zero_points is None else zero_points
    tensors = [None if array is None else constant(array) for array in (codes, scales, zero_points)]
    return apply(BlockDense(blocks, rounds_input), call[0], *tensors, call.optional(5))


@row("com.microsoft.MatMulBnb4")
def bitsandbytes_product(call: Call) -> Value:
    """Its blocks run on from one row into the next, and the first code of a byte is the high one."""
    call.ignore("training_mode")
    outputs, depth, size = call.attribute("N"), call.attribute("K"), _block_size(call)
    levels, count = call.choice("quant_type", {0: _FP4, 1: _NF4}), outputs * depth
    require(min(outputs, depth) > 0, "the matrix is empty")
    stored = _bytes(call, 1, "weights", math.ceil(count / 2))
    codes, scales = stored << 4 | stored >> 4, _shaped(call, 2, "scales", math.ceil(count / size))
    shared = math.gcd(depth, size)
    scales = scales[np.arange(0, count, shared) // size].reshape(outputs, -1)
    if shared % 8 == 0:
        blocks = Blocks(depth, shared, levels=levels)
        matrix = apply(BlockMatrix(blocks), constant(codes.reshape(outputs, blocks.count, -1)), constant(scales))
    else:
        numbers = np.array(levels, np.float32)[unpack_codes(codes, 4)[:count]].reshape(outputs, -1, shared)
        matrix = constant((numbers * scales[..., None]).reshape(outputs, depth).astype(scales.dtype))
    return apply(Dense(), call[0], matrix) if call.flag("transB", 1) else matmul(call[0], matrix)


@row("com.microsoft.GatherBlockQuantized")
def block_gather(call: Call) -> Value:
    rank, size, bits = call[0].rank, _block_size(call, 128), call.choice("bits", _BITS, 4)
    axis = normalized_axis(call.attribute("gather_axis", 0), rank)
    scaling = Scaling(call[2], call.optional(3), normalized_axis(call.attribute("quantize_axis", 1), rank), size)
    require(is_float(call[2].dtype) and call[2].rank == rank, f"the scales {call[2].type} do not fit {call[0].type}")
    require(call[0].dtype.name in ("int4", "uint4", "uint8"), f"{call[0].type} does not hold codes")
    require((scaling.zero_point or call[0]).dtype == call[0].dtype, f"the zero points must be {call[0].dtype}")
    table = (
        _byte_table(call, scaling, bits) if call[0].dtype == np.uint8 else scaling.dequantize(call[0], call[2].dtype)
    )
    return _gathered_or_zero(table, call[1], axis)


def _byte_table(call: Call, scaling: Scaling, bits: int) -> Value:
    """From codes and zero points that are packed along their last axis."""
    codes, scales = call.array(0), call.array(2)
    zero_points = np.full(scales.shape, 1 << (bits - 1), np.uint8)
    if scaling.zero_point:
        packed = _bytes(call, 3, "zero points", *scales.shape[:-1], math.ceil(scales.shape[-1] * bits / 8))
        zero_points = unpack_codes(packed, bits)[..., : scales.shape[-1]]
    if codes.ndim == 2 and scaling.axis == 1 and bits >= 4 and codes.shape[1] * 8 // bits % scaling.block == 0:
        blocks = Blocks(codes.shape[1] * 8 // bits, scaling.block, bits)  # As it is stored, and as a product ties it.
        tensors = reshape(constant(codes), (len(codes), blocks.count, -1)), constant(scales), constant(zero_points)
        return apply(BlockMatrix(blocks), *tensors)
    whole = Scaling(constant(scales), constant(zero_points), scaling.axis, scaling.block)
    unpacked = constant(unpack_codes(codes, bits))
    return packed_matrix(unpacked, whole, max(bits, 4)) or whole.dequantize(unpacked, scales.dtype)


def _gathered_or_zero(table: Value, indices: Value, axis: int) -> Value:
    """Here an index that is out of range gives zeros."""
    require(indices.dtype.kind == "i", f"the indices must be signed integers, not {indices.dtype}")
    extent = table.shape[axis]
    inside = terms.both(terms.at_most(-extent, indices), terms.less(indices, extent))
    found = apply(Gather(axis, wraps_negative=True), table, terms.select(inside, indices, 0))
    return terms.select(reshape(inside, (*inside.shape, *[1] * (table.rank - axis - 1))), found, 0)
