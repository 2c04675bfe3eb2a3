"""Between real numbers and codes.

An ONNX tensor of codes is a plain integer tensor, whose scale and zero point each reader states again. Where those
are constant they become part of a type: `Reinterpret` leads into it and out of it, and `Convert` does the work.
Where they arrive at run time, or go by blocks, they are operands of ordinary arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulna.formats import sizes, terms
from ulna.formats.onnx.file import NIBBLE_TYPES, dtype_of
from ulna.formats.onnx.rows.call import Call, is_constant, row
from ulna.graph import Element, Node, Quantization, Value, constant, require
from ulna.graph.dimensions import assume_equal, ceiling_divide
from ulna.graph.rewrite import apply, apply_many
from ulna.graph.types import DType, is_float
from ulna.ops.blocks import Blocks, block_matrix
from ulna.ops.cast import Cast
from ulna.ops.dynamic_range import DynamicQuantize
from ulna.ops.elementwise import Convert
from ulna.ops.indexing import Gather
from ulna.ops.layouts import normalized_axis, reshape, transpose
from ulna.ops.movement import Reinterpret
from ulna.ops.unary import Function
from ulna.records import Array

FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Scaling:
    """A scale and a zero point as a node's inputs: one for all, one for each index of an axis, or for each block."""

    scale: Value
    zero_point: Value | None
    axis: int = 1
    block: int = 0

    @classmethod
    def at(cls, call: Call, position: int, axis: int = 1, block: int = 0) -> Scaling:
        scale, zero_point = call[position], call.optional(position + 1)
        require(is_float(scale.dtype), f"a scale cannot be {scale.type}")
        is_integer = not zero_point or zero_point.dtype.kind in "iu" or zero_point.dtype.name in NIBBLE_TYPES
        require(is_integer, "a zero point must be an integer")
        return cls(scale, zero_point, axis, block)

    def quantization(self, rank: int) -> Quantization | None:
        """As part of a type, if it can be."""
        if self.block or self.scale.rank > 1 or not is_constant(self.scale, self.zero_point):
            return None
        scales = sizes.known(self.scale).astype(np.float32)
        zero_points = sizes.known(self.zero_point) if self.zero_point else np.zeros(1, int)
        if not (np.isfinite(scales) & (scales > 0)).all() or zero_points.size > scales.size:
            return None
        return Quantization(scales, zero_points, normalized_axis(self.axis, rank) if scales.size > 1 else None)

    def typed(self, codes: Value) -> Value | None:
        """The codes with this quantization in their type, if it can be."""
        require(codes.dtype.kind in "iu", f"{codes.type} does not hold codes")
        require(codes.dtype == (self.zero_point or codes).dtype, f"the zero point is not {codes.dtype}")
        quantization = self.quantization(codes.rank)
        return apply(Reinterpret(quantization), codes) if quantization else None

    def spread(self, parameter: Value, x: Value) -> Value:
        """The scale or the zero point, shaped to broadcast against x."""
        if parameter.type.size == 1:
            return reshape(parameter, ())
        axis = normalized_axis(self.axis, x.rank)
        extent = x.shape[axis]
        if not self.block:
            require(assume_equal(parameter.shape, (extent,)), f"{parameter.type} does not fit axis {axis} of {x.type}")
            return terms.along(parameter, axis, x.rank)
        blocks = (*x.shape[:axis], ceiling_divide(extent, self.block), *x.shape[axis + 1 :])
        require(assume_equal(parameter.shape, blocks), f"{parameter.type} does not fit the blocks of {x.type}")
        return apply(Gather(axis), parameter, terms.divide(terms.positions(extent), self.block))

    def dequantize(self, codes: Value, dtype: DType = FLOAT32) -> Value:
        is_narrow = codes.dtype.name in NIBBLE_TYPES
        require(codes.dtype == (self.zero_point or codes).dtype, f"the zero point is not {codes.dtype}")
        packs = (is_narrow or self.block) and dtype == self.scale.dtype
        if packs and (matrix := packed_matrix(codes, self, 4 if is_narrow else 8)):
            return matrix
        if is_narrow:
            return replace(self, zero_point=self.zero_point and _in_bytes(self.zero_point)).dequantize(
                _in_bytes(codes), dtype
            )
        if typed := self.typed(codes):
            return _converted(typed, Convert(Element(dtype)))
        steps = terms.cast(codes, np.int32)
        if self.zero_point:
            steps = terms.subtract(steps, terms.cast(self.spread(self.zero_point, codes), np.int32))
        scale = terms.cast(self.spread(self.scale, codes), FLOAT32)
        return terms.cast(terms.multiply(terms.cast(steps, FLOAT32), scale), dtype)

    def quantize(self, x: Value, dtype: DType, precision: DType = FLOAT32) -> Value:
        x = terms.cast(x, precision)
        if precision == FLOAT32 and (quantization := self.quantization(x.rank)):
            return plain(apply(Convert(Element(dtype, quantization), ties_to_even=True), x))
        return self.store(terms.divide(x, terms.cast(self.spread(self.scale, x), precision)), dtype)

    def store(self, steps: Value, dtype: DType) -> Value:
        """The codes for real numbers that are already divided by the scale."""
        steps = terms.unary(Function.ROUND, terms.widened(steps))
        if self.zero_point:
            steps = terms.add(steps, terms.cast(self.spread(self.zero_point, steps), steps.dtype))
        return apply(Cast(Element(dtype), saturates=True), steps)


def _in_bytes(codes: Value) -> Value:
    return constant(sizes.known(codes).astype(np.int8 if codes.dtype.name.startswith("int") else np.uint8, copy=False))


def packed_matrix(codes: Value, scaling: Scaling, bits: int) -> Value | None:
    """The real values of a constant matrix of codes that fit the bits, if `Blocks` can hold it."""
    scale, zero_point, block = scaling.scale, scaling.zero_point, scaling.block
    if codes.rank != 2 or codes.dtype.itemsize != 1 or block % 8 or not is_constant(codes, scale, zero_point):
        return None
    # Without blocks, a scale serves a whole line of the other axis.
    axis = (
        0
        if scale.type.size == 1
        else normalized_axis(scaling.axis, 2)
        if block
        else 1 - normalized_axis(scaling.axis, 2)
    )
    depth, rows = int(codes.shape[axis]), int(codes.shape[1 - axis])
    if not depth * rows or block > 2 * depth or codes.dtype == bool or scale.dtype.itemsize > 4:
        return None
    blocks = Blocks(depth, block, bits) if block else Blocks.by_rows(depth, bits)

    def by_rows(array: Array) -> Array:
        return array if axis else array.T

    def for_each_block(parameter: Value) -> Array:
        array = sizes.known(parameter)
        if array.size == 1:
            return array.reshape(())
        array = by_rows(array) if block else array[:, None]
        require(array.shape == (rows, blocks.count), f"{parameter.type} does not fit the blocks of {codes.type}")
        return array

    zero_points = for_each_block(zero_point) if zero_point else None
    matrix = block_matrix(blocks, by_rows(_in_bytes(codes).tensor.array), for_each_block(scale), zero_points)
    return matrix if axis else transpose(matrix, (1, 0))


def plain(x: Value) -> Value:
    return apply(Reinterpret(None), x)


def _converted(codes: Value, convert: Convert) -> Value:
    """Not folded even if constant: a pass may still give the codes to an integer kernel."""
    return Node(convert, [codes]).output


def dequantized_constant(x: Value) -> Value | None:
    """The constant codes that x is the real values of, if there are such."""
    codes = x.producer.operands[0] if x.producer and isinstance(x.operator, Convert) else None
    return codes if codes and codes.data is not None and codes.element.quantization else None


def rearranged(x: Value, transposition: Callable[[Value], Value]) -> Value:
    """Dequantized weights are transposed as codes, so that their `Convert` stays next to the layer that reads it."""
    codes = dequantized_constant(x)
    return _converted(transposition(codes), Convert(x.element)) if codes else transposition(x)


def _scaling(call: Call) -> Scaling:
    block = call.attribute("block_size", 0)
    require(block >= 0, "the block size must not be negative")
    return Scaling.at(call, 1, call.attribute("axis", 1), block)


def _type_attribute(call: Call, name: str, default: DType) -> DType:
    return dtype_of(code) if (code := call.attribute(name, 0)) else default


@row("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(call: Call) -> Value:
    call.ignore("saturate")  # It concerns 8-bit floats only.
    scaling = _scaling(call)
    dtype = _type_attribute(call, "output_dtype", scaling.zero_point.dtype if scaling.zero_point else np.dtype("uint8"))
    require(
        dtype.kind in "iu" and (not scaling.zero_point or scaling.zero_point.dtype == dtype), f"cannot give {dtype}"
    )
    return scaling.quantize(call[0], dtype, _type_attribute(call, "precision", scaling.scale.dtype))


@row("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(call: Call) -> Value:
    return _scaling(call).dequantize(call[0], _type_attribute(call, "output_dtype", call[1].dtype))


@row("DynamicQuantizeLinear")
def quantize_dynamically(call: Call) -> Sequence[Value]:
    return apply_many(DynamicQuantize(), call[0])
