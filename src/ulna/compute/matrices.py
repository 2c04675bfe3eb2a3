"""GEMM, and GEMMLowp with its output stages."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna import builder as nn
from ulna.builder import Tensor
from ulna.builder.steps import element
from ulna.builder.tensor import Operand, binary, value_of, values_of
from ulna.compute.activations import Activation, activated
from ulna.graph import Element, Quantization, Value, require
from ulna.graph.rewrite import apply
from ulna.graph.types import code_range, is_float
from ulna.ops import linear
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Arithmetic
from ulna.records import Array

_INT32 = Element(np.dtype(np.int32))
_LOWEST, _HIGHEST = code_range(_INT32.dtype)


def gemm(
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: Activation = None,
) -> Tensor:
    """alpha * a @ b + beta * c, for [..., M, K] by [..., K, N] of one float type, summed in at least float32.

    c broadcasts to the product, so it may be a bias of [N]. With beta = 0 its values are not read.
    """
    operands = values_of(a, b, *([] if c is None else [c]))
    dtype = operands[0].dtype
    require(is_float(dtype) and all(x.dtype == dtype for x in operands), "the matrices must have one float type")
    left, right, *addend = (apply(Cast(element("float32")), x) if dtype.itemsize == 2 else x for x in operands)
    total = Tensor(_product(left, right, transpose_a, transpose_b, None))
    total = total if float(alpha) == 1 else total * float(alpha)
    for term in map(Tensor, addend):
        require((total + term).shape == total.shape, f"c of {list(term.shape)} does not fit {list(total.shape)}")
        total = total if float(beta) == 0 else total + (term if beta == 1 else term * float(beta))
    total = activated(total, activation)
    return total if total.dtype == dtype else total.astype(dtype)


def _product(a: Value, b: Value, transpose_a: bool, transpose_b: bool, result: Element | None) -> Value:
    require(min(a.rank, b.rank) >= 2, f"cannot multiply the matrices {a.type} and {b.type}")
    a, b = (linear.transpose_matrices(x) if flips else x for x, flips in ((a, transpose_a), (b, transpose_b)))
    return linear.matmul(a, b, linear.MatMul(result=result))


@dataclass(frozen=True, eq=False, kw_only=True)
class OutputStage:
    """From int32 sums to codes. A multiplier or a shift is one number, or one for each column."""

    offset: int = 0
    bounds: tuple[int, int] | None = None
    """The lowest and the highest code, within the type's own range."""

    def unclamped(self, sums: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class QuantizeDown(OutputStage):
    """((sums + offset) * multiplier) >> shift."""

    multiplier: ArrayLike
    shift: ArrayLike

    def unclamped(self, sums: Tensor) -> Tensor:
        multiplier = _integers("multiplier", self.multiplier, sums)
        product = (sums.astype("int64") + self.offset) * multiplier
        return binary(Arithmetic.SHIFT_RIGHT, product, _integers("shift", self.shift, sums, 0, 31))


@dataclass(frozen=True, eq=False)
class QuantizeDownFixedPoint(OutputStage):
    """sums * multiplier / 2**31 with ties up, then / 2**shift with ties away from zero, then + offset.

    A negative shift multiplies the sums first, and saturates to 32 bits.
    """

    multiplier: ArrayLike
    shift: ArrayLike

    def unclamped(self, sums: Tensor) -> Tensor:
        shift, x = _integers("shift", self.shift, sums, -31, 31), sums.astype("int64")
        if (shift < 0).any():
            x = nn.clip(x * 2 ** np.maximum(-shift, 0), _LOWEST, _HIGHEST)
        product = x * _integers("multiplier", self.multiplier, sums) + 2**30
        high, places = nn.minimum(binary(Arithmetic.SHIFT_RIGHT, product, 31), _HIGHEST), np.maximum(shift, 0)
        half = nn.where(high < 0, nn.constant((2**places - 1) // 2), nn.constant(2**places // 2))
        return binary(Arithmetic.SHIFT_RIGHT, high + half, places) + self.offset


@dataclass(frozen=True, eq=False)
class QuantizeDownFloat(OutputStage):
    """sums * multiplier + offset in float32, rounded with ties away from zero."""

    multiplier: ArrayLike

    def unclamped(self, sums: Tensor) -> Tensor:
        multiplier = _per_column("multiplier", self.multiplier, sums).astype(np.float64)
        require(np.isfinite(multiplier).all(), "the multiplier must be finite")
        return Tensor(apply(Cast(_INT32, rounds=True), value_of(sums.astype("float32") * multiplier + self.offset)))


def _per_column(name: str, numbers: ArrayLike, sums: Tensor) -> Array:
    array = np.asarray(numbers)
    require(array.shape in ((), sums.shape[-1:]), f"expected one {name}, or one for each column of {list(sums.shape)}")
    return array


def _integers(name: str, numbers: ArrayLike, sums: Tensor, low: int = _LOWEST, high: int = _HIGHEST) -> Array:
    array = _per_column(name, numbers, sums)
    fits = array.dtype.kind in "iu" and ((low <= array) & (array <= high)).all()
    require(fits, f"the {name} must be an integer from {low} to {high}")
    return array.astype(np.int64)


def _biased(sums: Tensor, bias: Operand | None) -> Tensor:
    if bias is None:
        return sums
    offsets = value_of(bias, value_of(sums))
    require(
        offsets.dtype == np.int32 and offsets.shape == sums.shape[-1:],
        f"expected a bias of int32{list(sums.shape[-1:])}, not {offsets.type}",
    )
    return sums + Tensor(offsets).astype("int32")


def gemm_lowp_output_stage(
    sums: Operand,
    bias: Operand | None = None,
    *,
    stage: OutputStage,
    dtype: DTypeLike = "uint8",
    quantization: Quantization | None = None,
) -> Tensor:
    """int32 sums, plus an int32 bias for each column, as uint8, int8 or int16. A quantization only labels them."""
    x, output = Tensor(value_of(sums)), element(dtype, quantization)
    require(x.dtype == np.int32, f"the sums must be int32, not {x.dtype}")
    require(output.dtype.name in ("uint8", "int8", "int16"), f"an output stage gives uint8, int8 or int16, not {dtype}")
    require(
        isinstance(stage, OutputStage), f"{stage!r} is no QuantizeDown, QuantizeDownFixedPoint or QuantizeDownFloat"
    )
    require(_LOWEST <= operator.index(stage.offset) <= _HIGHEST, "the offset must fit int32")
    codes = stage.unclamped(_biased(x.astype("int32"), bias))
    if stage.bounds is not None:
        low, high = map(operator.index, stage.bounds)
        codes = nn.clip(codes, low, high)
    return Tensor(apply(Cast(output, saturates=True), value_of(codes)))


def gemm_lowp(
    a: Operand,
    b: Operand,
    bias: Operand | None = None,
    *,
    a_offset: int | None = None,
    b_offset: int | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    stage: OutputStage | None = None,
    dtype: DTypeLike | None = None,
    quantization: Quantization | None = None,
) -> Tensor:
    """(a + a_offset) @ (b + b_offset) + bias of 8-bit codes, as int32. An offset defaults to minus the zero point.

    With an output stage the result is codes, by default of a's type. Without one, a dtype of float32 gives real
    numbers: the sums times the scales of a and b.
    """
    left, right = value_of(a), value_of(b)
    require({left.dtype.name, right.dtype.name} <= {"uint8", "int8"}, f"{left.type} and {right.type} are not 8-bit")
    channels = [x.type.quantization and x.type.quantization.axis for x in (left, right)]
    require(
        channels in ([None, None], [None, right.rank - 1 - bool(transpose_b)]),
        "only b may have several scales, one for each column",
    )
    product = _product(_offset(left, a_offset), _offset(right, b_offset), transpose_a, transpose_b, _INT32)
    sums = _biased(Tensor(product), bias)
    if stage is not None:
        dtype = left.dtype if dtype is None else dtype
        return gemm_lowp_output_stage(sums, stage=stage, dtype=dtype, quantization=quantization)
    output = element("int32" if dtype is None else dtype, quantization)
    require(output in (_INT32, element("float32")), f"a result of {output} needs an output stage")
    if output == _INT32:
        return sums
    return sums.astype("float32") * (left.element.scale * linear.channel_scales(right.element))


def _offset(codes: Value, offset: int | None) -> Value:
    """A tensor whose codes, less their zero point, are these codes plus the offset."""
    offset = -codes.element.zero_point if offset is None else operator.index(offset)
    low, high = code_range(codes.dtype)
    require(abs(offset) < 2**15, f"the offset {offset} does not fit 16 bits")
    dtype = codes.dtype if low <= -offset <= high else np.dtype(np.int16)
    return apply(Cast(Element(dtype, Quantization(1, -offset))), codes)
