"""Recipes for AArch64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import MappingProxyType

import numpy as np

from ulna.backends.cpu.ir import Function, Pointer, Value, Variable, concatenate
from ulna.backends.cpu.recipes.lane_dots import LANES, LaneDot, WideningLaneDot
from ulna.backends.cpu.recipes.neon import NeonRecipes
from ulna.backends.cpu.recipes.portable import Dot, FloatRequantizer, Requantizer, Weights, pieces
from ulna.backends.cpu.targets import Target
from ulna.graph.types import DType
from ulna.lowering.quantized import Requantization
from ulna.ops.rounding import Rounding
from ulna.records import Array

_HALVES = "<8 x half>"


class HalfDot(LaneDot):
    """`fmla .8h`: products and sums in float16."""

    input = weight = sum = np.dtype(np.float16)
    groups_per_load = 8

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
    """`sdot` on up to four taps of each of eight channels, which `zip` and `tbl` bring side by side."""

    vectors_at_once = 2

    def block(self, vector_bytes: int) -> int:
        return 2 * LANES

    def interleaved_channels(self, block: int, part: int) -> list[int]:
        return list(range(block))

    def interleave(self, taps: Sequence[Value], channels: Sequence[int]) -> Value:
        """A `tbl` of more than two registers is slow, so two taps share the first."""
        function, distinct = taps[0].function, list(dict.fromkeys(taps))
        if len(distinct) == 4:
            low, high = (_zipped(*pair).bitcast(np.int16) for pair in (taps[:2], taps[2:]))
            return _zipped(low, high).bitcast(self.input)
        registers, starts, steps = [tap.shuffle(range(16)) for tap in distinct], [0, 16], [1, 1]
        if len(distinct) == 3:
            registers, starts, steps = [_zipped(*distinct[:2]), registers[2]], [0, 1, 16], [2, 2, 1]
        places = [starts[at] + steps[at] * channel for channel in channels for at in map(distinct.index, taps)]
        tables = [", ".join(f"i8 {place}" for place in half) for half in (places[:16], places[16:])]
        name = f"llvm.aarch64.neon.tbl{len(registers)}.v16i8"
        indices = [Value(function, f"<{table}>", self.input, 16) for table in tables]
        return concatenate([function.call(name, self.input, 16, *registers, index) for index in indices])

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return concatenate(list(map(super().accumulate, pieces(sums, LANES), pieces(inputs, 16), pieces(weights, 16))))


def _zipped(first: Value, second: Value) -> Value:
    return first.shuffle([lane + side * first.lanes for lane in range(first.lanes) for side in range(2)], second)


class MatrixDot(ByteDot):
    """`smmla`: eight products of signed bytes for each of two pixels and two channels.

    So of two pixels' vectors of sums, the first holds channels 0 and 1 of both, and the second 2 and 3.
    """

    depth = 8
    pixels = groups_per_load = 2
    spare_registers = 3

    def starting_sums(self, bias: Pointer, lanes: int, count: int) -> Iterator[Value]:
        return Dot.starting_sums(self, bias, lanes, count)

    def rearrange(self, sums: Sequence[Value]) -> list[Value]:
        return [mixed for pair in zip(sums[::2], sums[1::2], strict=True) for mixed in _transposed(*pair)]

    def multiply(
        self,
        sums: Sequence[Sequence[Variable]],
        inputs: Sequence[Pointer],
        groups: int,
        weights: Weights,
        *,
        slack: bool = False,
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


class ArmFloatRequantizer(FloatRequantizer):
    """`fcvtns` rounds to even and saturates."""

    def __init__(self, recipes: NeonRecipes, requantization: Requantization) -> None:
        super().__init__(requantization, LANES)
        self.recipes = recipes

    def rounded(self, product: Value) -> Value:
        return product.function.call("llvm.aarch64.neon.fcvtns.v4i32.v4f32", np.int32, LANES, product)

    def narrow(self, scaled: Sequence[Value], channels: Sequence[int]) -> Value:
        return concatenate(list(map(self.recipes.narrowed, scaled))).shuffle(np.argsort(channels).tolist())

    def best_order(self, vectors: int) -> list[int]:
        return list(range(vectors * LANES))


class ArmRecipes(NeonRecipes):
    registers = 32
    unrolled_steps = 20  # A store takes a turn in a vector pipe.
    intrinsics = MappingProxyType(
        {
            "high_product": "llvm.aarch64.neon.sqrdmulh.v4i32",
            "rounding_shift": "llvm.aarch64.neon.srshl.v4i32",
            "narrow": "llvm.aarch64.neon.sqxtn.v4i16",
            "rounding_narrow": "llvm.aarch64.neon.sqrshrn.v4i16",
            "multiply_long": "llvm.aarch64.neon.smull.v8i16",
            "add_pairs": "llvm.aarch64.neon.saddlp.v4i32.v8i16",
        }
    )

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        # These run in order. The later two can issue a single load beside a multiplication.
        self.prefers_rows = target.cpu not in ("cortex-a35", "cortex-a53", "cortex-a55", "cortex-a510")
        self.loads_singly = target.cpu in ("cortex-a55", "cortex-a510")

    def dot(self, input: DType, *, depthwise: bool = False) -> Dot:
        if input.kind == "f":
            return HalfDot() if input == np.float16 else LaneDot()
        if input.itemsize > 1:
            return WideningLaneDot()
        if "dotprod" not in self.target.features:
            return self.paired_byte_dot(depthwise=depthwise)
        if depthwise:
            return DepthwiseByteDot()
        return MatrixDot() if "i8mm" in self.target.features else ByteDot()

    def requantizer(self, requantization: Requantization, reach: Array) -> Requantizer | None:
        if requantization.rounding is Rounding.FLOAT32_EVEN:
            return ArmFloatRequantizer(self, requantization)
        return super().requantizer(requantization, reach)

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
