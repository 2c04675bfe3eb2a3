"""Recipes for AArch64."""

from __future__ import annotations

from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from ulna.backends.cpu.ir import Function, Pointer, Value, Variable, concatenate
from ulna.backends.cpu.recipes.neon import LANES, LaneDot, NeonRecipes, WideningLaneDot
from ulna.backends.cpu.recipes.portable import Dot, Weights, pieces
from ulna.graph.types import DType
from ulna.lowering.primitives import Contraction

_HALVES = "<8 x half>"


class HalfDot(LaneDot):
    """`fmla .8h`: products and sums in float16."""

    input = weight = sum = np.dtype(np.float16)
    groups_per_load = 8
    settles_groups = True

    def spread(self, words: Value, group: int, lanes: int) -> Value:
        whole, mask = _as_halves(words.resize(lanes)), f"<{lanes} x i32> splat (i32 {group})"
        return _from_halves(words.function, f"shufflevector {whole}, {whole}, {mask}")

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return _half_intrinsic("fma", weights, inputs, sums)


def _as_halves(bits: Value) -> str:
    """A register of float16, which a `Value` holds as integers, as an operand of LLVM's own type."""
    return f"{_HALVES} {bits.function.value(f'bitcast {bits} to {_HALVES}', bits.dtype).name}"


def _from_halves(function: Function, instruction: str) -> Value:
    halves = function.value(instruction, HalfDot.sum)
    return function.value(f"bitcast {_HALVES} {halves.name} to <8 x i16>", HalfDot.sum, 8)


def _half_intrinsic(name: str, *operands: Value) -> Value:
    function, callee = operands[0].function, f"{_HALVES} @llvm.{name}.v8f16"
    function.declarations.add(f"declare {callee}({', '.join([_HALVES] * len(operands))})")
    return _from_halves(function, f"call {callee}({', '.join(map(_as_halves, operands))})")


class ByteDot(LaneDot):
    """`sdot`: four products of signed bytes in each lane."""

    depth = 4
    input = weight = np.dtype(np.int8)
    sum = np.dtype(np.int32)

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return sums.function.call("llvm.aarch64.neon.sdot.v4i32.v16i8", np.int32, LANES, sums, weights, inputs)


class DepthwiseByteDot(ByteDot):
    """`sdot` on up to four taps of each channel, which one `tbl` brings side by side."""

    def block(self, vector_bytes: int) -> int:
        return 2 * LANES

    def interleaved_channels(self, block: int, part: int) -> list[int]:
        return list(range(part * LANES, (part + 1) * LANES))

    def interleave(self, taps: Sequence[Value], channels: Sequence[int]) -> Value:
        function, distinct = taps[0].function, list(dict.fromkeys(taps))
        places = ", ".join(f"i8 {16 * distinct.index(tap) + channel}" for channel in channels for tap in taps)
        registers = [tap.shuffle(range(16)) for tap in distinct]
        name = f"llvm.aarch64.neon.tbl{len(registers)}.v16i8"
        return function.call(name, self.input, 16, *registers, Value(function, f"<{places}>", self.input, 16))


class MatrixDot(ByteDot):
    """`smmla`: eight products of signed bytes for each of two pixels and two channels.

    So of two pixels' vectors of sums, the first holds channels 0 and 1 of both, and the second 2 and 3.
    """

    depth = 8
    pixels = groups_per_load = 2
    spare_registers = 3

    def rearrange(self, sums: Sequence[Value]) -> list[Value]:
        return [mixed for pair in zip(sums[::2], sums[1::2], strict=True) for mixed in _transposed(*pair)]

    def multiply(
        self, sums: Sequence[Sequence[Variable]], inputs: Sequence[Pointer], groups: int, weights: Weights
    ) -> None:
        held = self.rearrange([pointer.to(self.word).load(groups).resize(2).bitcast(self.input) for pointer in inputs])
        for group in range(groups):
            for vector, column in enumerate(zip(*sums, strict=True)):
                for side, factors in enumerate(pieces(weights(group, vector), 16)):
                    for total, both in zip(column[side::2], held[group::2], strict=True):
                        total.value = self.accumulate(total.value, both, factors)

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return sums.function.call("llvm.aarch64.neon.smmla.v4i32.v16i8", np.int32, LANES, sums, inputs, weights)


def _transposed(first: Value, second: Value) -> list[Value]:
    """The low halves of two registers, and their high halves."""
    left, right = first.bitcast(np.int64), second.bitcast(np.int64)
    return [left.shuffle([half, 2 + half], right).bitcast(first.dtype) for half in range(2)]


class ArmRecipes(NeonRecipes):
    registers = 32
    intrinsics = MappingProxyType(
        {
            "high_product": "llvm.aarch64.neon.sqrdmulh.v4i32",
            "rounding_shift": "llvm.aarch64.neon.srshl.v4i32",
            "narrow": "llvm.aarch64.neon.sqxtn.v4i16",
        }
    )

    def dot(self, input: DType, *, depthwise: bool = False) -> Dot:
        if input.kind == "f":
            return HalfDot() if input == np.float16 else LaneDot()
        if input.itemsize == 1 and "dotprod" in self.target.features:
            if depthwise:
                return DepthwiseByteDot()
            return MatrixDot() if "i8mm" in self.target.features else ByteDot()
        return WideningLaneDot()

    def dot_for(self, primitive: Contraction, input: DType) -> Dot:
        """Only a convolution's kernel can correct for weights that exceed a byte."""
        dot, weights = super().dot_for(primitive, input), primitive.weights
        exceeds = isinstance(dot, DepthwiseByteDot) and (weights.min() < -128 or weights.max() > 127)
        return WideningLaneDot() if exceeds else dot

    def bounded(self, function: str, bound: Value, value: Value) -> Value:
        if value.dtype == np.float16:
            return _half_intrinsic(function, *value.matched(bound))
        return super().bounded(function, bound, value)

    def look_up_bytes(self, table: Pointer, indices: Value) -> Value | None:
        """A quarter of the table at a time. `tbx` leaves a lane as it is if its index lies beyond the quarter."""
        if indices.lanes < 8:
            return None
        lanes, function = 16 if indices.lanes > 8 else 8, indices.function
        parts = []
        for codes in pieces(indices, lanes):
            found: list[Value] = []
            for start in range(0, 256, 64):
                entries = [(table + (start + row)).load(16) for row in range(0, 64, 16)]
                name = f"llvm.aarch64.neon.{'tbx' if found else 'tbl'}4.v{lanes}i8"
                found = [function.call(name, table.dtype, lanes, *found, *entries, codes ^ start)]
            parts += found
        return concatenate(parts).resize(indices.lanes)

    def pause(self, function: Function) -> None:
        function.declarations.add("declare void @llvm.aarch64.hint(i32)")
        function.emit("call void @llvm.aarch64.hint(i32 1)")
