"""Recipes for x86-64: the same steps in vectors of 128, 256 and 512 bits."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ulna.backends.cpu.ir import Function, Pointer, Value, Variable, concatenate
from ulna.backends.cpu.recipes.outliers import has_few_outliers
from ulna.backends.cpu.recipes.portable import (
    Dot,
    FloatRequantizer,
    HardwareHalves,
    Recipes,
    Requantizer,
    Weights,
    pieces,
)
from ulna.graph.types import DType
from ulna.lowering.primitives import Contraction, Convolution
from ulna.lowering.quantized import Requantization
from ulna.ops.rounding import Rounding, fixed_point, rescale
from ulna.records import Array

_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_BYTE_PAIR_PRODUCTS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_ROUNDINGS = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256", 16: "avx512.mask.cvtps2dq.512"}
_EXTREMES = {4: "sse.{}.ps", 8: "avx.{}.ps.256", 16: "avx512.{}.ps.512"}
_PACKS = {4: "sse2.packssdw.128", 8: "avx2.packssdw", 16: "avx512.packssdw.512"}
"""LLVM's names, by the lanes of int32."""
_FLUSH_TO_ZERO, _SUBNORMALS_ARE_ZERO = 1 << 15, 1 << 6


class PairDot(Dot):
    """`vpmaddwd`: two products of int16 in each lane."""

    depth = 2
    input = weight = np.dtype(np.int16)
    sum = np.dtype(np.int32)
    spare_registers = 2

    def interleaved_channels(self, block: int, part: int) -> list[int]:
        """As `vpunpcklwd` and `vpunpckhwd` take them."""
        return [first + part * 4 + lane for first in range(0, block, 8) for lane in range(4)]

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        products = sums.function.call(f"llvm.x86.{_PAIR_PRODUCTS[sums.lanes]}", np.int32, sums.lanes, inputs, weights)
        # Left to itself, LLVM adds the products to each other first, and runs out of registers.
        return (sums + products).fenced()


class FusedPairDot(PairDot):
    """`vpdpwssd`: the same with its addition."""

    spare_registers = 1

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return _vnni("vpdpwssd", sums, inputs, weights)


class QuadDot(Dot):
    """`vpdpbusd`: four products of an unsigned and a signed byte in each lane, without saturation."""

    depth = 4
    input, weight, sum = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int32)

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return _vnni("vpdpbusd", sums, inputs, weights)


class NarrowQuadDot(QuadDot):
    """`vpmaddubsw`, then `vpmaddwd` by ones. Only for weights so small that the first cannot saturate."""

    LARGEST_WEIGHT = 64
    spare_registers = 3

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        pairs = byte_pair_products(inputs, weights)
        return PairDot().accumulate(sums, pairs, sums.function.constant(1, np.int16, pairs.lanes))


class ChainedQuadDot(NarrowQuadDot):
    """The same with one `vpmaddwd` for two groups. It takes only weights that `outliers` has left."""

    LEAST_DEPTH = 16
    groups_per_load = 2
    spare_registers = 6

    def multiply(
        self,
        sums: Sequence[Sequence[Variable]],
        inputs: Sequence[Pointer],
        groups: int,
        weights: Weights,
        *,
        slack: bool = False,
    ) -> None:
        held, function, lanes = functools.cache(weights), inputs[0].function, sums[0][0].lanes
        with function.at_entry():  # An operand in memory, since a tile needs every register.
            ones = function.pointer(f"alloca <{2 * lanes} x i16>", np.dtype(np.int16))
            ones.store(function.constant(1, np.int16, 2 * lanes))
        for row, pointer in zip(sums, inputs, strict=True):
            spread = [(pointer.to(self.word) + group).load().splat(lanes) for group in range(groups)]
            for vector, total in enumerate(row):
                first, *rest = (
                    byte_pair_products(x.bitcast(self.input), held(n, vector)) for n, x in enumerate(spread)
                )
                total.value = PairDot().accumulate(total.value, sum(rest, first), ones.load(2 * lanes, once=True))
                function.keep_order()


def byte_pair_products(unsigned: Value, signed: Value) -> Value:
    """`vpmaddubsw`: two products of bytes in each lane of int16, which saturates."""
    name = f"llvm.x86.{_BYTE_PAIR_PRODUCTS[signed.lanes // 4]}"
    return signed.function.call(name, np.int16, signed.lanes // 2, unsigned, signed)


def _vnni(instruction: str, sums: Value, inputs: Value, weights: Value) -> Value:
    """LLVM has one name for both encodings, and every version accepts operands typed as int32."""
    name = f"llvm.x86.avx512.{instruction}.{32 * sums.lanes}"
    return sums.function.call(name, np.int32, sums.lanes, sums, inputs.bitcast(np.int32), weights.bitcast(np.int32))


def _low_products(left: Value, right: Value) -> Value:
    """`vpmuldq`: the 64-bit products of the even int32 lanes."""
    return ((left.bitcast(np.int64) << 32) >> 32) * ((right.bitcast(np.int64) << 32) >> 32)


def _odd_lanes(value: Value) -> Value:
    return value.shuffle([lane | 1 for lane in range(value.lanes)])


def _packed_lanes(vectors: int, sources: Sequence[int]) -> list[int]:
    """The lane of the sums from which each lane of `vpackssdw` comes, given that for each lane of an operand."""
    quarters = [(min(side, vectors - 1), block) for block in range(0, len(sources), 4) for side in range(2)]
    return [side * len(sources) + lane for side, block in quarters for lane in sources[block : block + 4]]


def _packed(scaled: Sequence[Value], channels: Sequence[int], sources: Sequence[int]) -> Value:
    lanes = len(sources)
    packed = scaled[0].function.call(f"llvm.x86.{_PACKS[lanes]}", np.int16, 2 * lanes, scaled[0], scaled[-1])
    held = [channels[lane] for lane in _packed_lanes(len(scaled), sources)]
    return packed.shuffle([held.index(channel) for channel in sorted(channels)])


def _order_for_packing(vectors: int, sources: Sequence[int]) -> list[int]:
    return np.argsort(list(dict.fromkeys(_packed_lanes(vectors, sources)))).tolist()


class MergedRequantizer(Requantizer):
    """Both of `Rounding.TWICE`'s roundings in one 64-bit addition.

    With y = (x * m + 2**30) >> 31, the rule gives (y + 2**(s-1) - (y < 0)) >> s, which equals
    (x * m + 2**30 + 2**(30+s) - (x < 0) * 2**31) >> (31 + s): the high word of a sum, shifted by s - 1.
    Where s < 1 there is no second rounding, and x is shifted left until the high word is the result.
    Below a ReLU the sign is irrelevant, since negative results are clamped.

    For any other rule it rounds once, which serves only if `is_exact` says so.
    """

    def __init__(self, requantization: Requantization, lanes: int) -> None:
        self.lanes, blocks = lanes, range(0, lanes, 4)
        self._high_words = [block + word for block in blocks for word in (1, 3, lanes + 1, lanes + 3)]
        """Of the even and the odd products, as one `vshufps` can take them."""
        self._scaled = [block + lane for block in blocks for lane in (0, 2, 1, 3)]
        """The lane of the sum from which each of those comes."""
        self.requantization, self.low, self.high = requantization, requantization.low, requantization.high
        self.multiplier, exponent = fixed_point(requantization.ratios)
        self.left_shift, self.right_shift = np.maximum(exponent + 1, 0), np.maximum(-exponent - 1, 0)
        rounds_twice = (exponent < 0) & (requantization.rounding is Rounding.TWICE)
        self.addend = rounds_twice * 2**30 + (1 << (31 + self.right_shift))
        self.negative_addend = self.addend - rounds_twice * 2**31
        self.minds_sign = self.low < 0 and rounds_twice.any()

    def is_exact(self, reach: Array) -> bool:
        """Whether it equals the rule for all sums within each channel's reach."""
        rule, ratios = self.requantization.rounding, self.requantization.ratios
        if (reach * 2.0**self.left_shift >= 2**31)[self.left_shift > 0].any():
            return False
        if rule is Rounding.TWICE:
            return True
        if np.ptp(ratios) or not 2**-20 < ratios[0] < 1:  # Of many ratios one is all but sure to fail.
            return False
        # Both rise with the sum, so they are equal if they take each step at the same place.
        steps = np.arange(self.low + 1, self.high + 1)
        firsts = -((self.addend[0] - (steps << (32 + self.right_shift[0]))) // (self.multiplier << self.left_shift)[0])
        return bool(
            ((rescale(firsts - 1, ratios[0], rule) < steps) & (rescale(firsts, ratios[0], rule) >= steps)).all()
        )

    def _tables(self) -> dict[str, tuple[Array, Sequence[int]]]:
        """Each vector of constants, with the lanes of the sums whose channels it holds."""
        wide = {"multiplier": self.multiplier, "addend": self.addend}
        if self.minds_sign:
            wide["negative_addend"] = self.negative_addend
        tables: dict[str, tuple[Array, Sequence[int]]] = {
            f"{name} {parity}": (values.astype(np.int64), range(parity, self.lanes, 2))
            for name, values in wide.items()
            for parity in range(2)
        }
        tables["right_shift"] = self.right_shift.astype(np.int32), self._scaled
        if self.left_shift.any():
            tables["left_shift"] = self.left_shift.astype(np.int32), range(self.lanes)
        return tables

    def constants(self, channels: Array) -> Array:
        vectors = [
            np.ascontiguousarray(values[channels[..., list(lanes)]]) for values, lanes in self._tables().values()
        ]
        return np.concatenate([vector.view(np.uint8) for vector in vectors], axis=-1)

    def scaling(self, constants: Pointer, spare_registers: int) -> Callable[[Value], Value]:
        tables = self._tables()

        def read(name: str, *, once: bool) -> Value:
            values, lanes = tables[name]
            return (constants + 4 * self.lanes * list(tables).index(name)).to(values.dtype).load(len(lanes), once=once)

        held = {name: read(name, once=False) for name in list(tables)[: max(spare_registers - 2, 0)]}

        def constant(name: str) -> Value:
            return held.get(name) or read(name, once=True)

        def scale(value: Value) -> Value:
            value = value << constant("left_shift") if "left_shift" in tables else value
            words = []
            for parity, operand in enumerate((value, _odd_lanes(value))):
                product, addend = _low_products(operand, constant(f"multiplier {parity}")), constant(f"addend {parity}")
                if self.minds_sign:
                    addend = (product < 0).select(constant(f"negative_addend {parity}"), addend)
                words.append((product + addend).bitcast(np.float32))
            return words[0].shuffle(self._high_words, words[1]).bitcast(np.int32) >> constant("right_shift")

        return scale

    def narrow(self, scaled: Sequence[Value], channels: Sequence[int]) -> Value:
        return _packed(scaled, channels, self._scaled)

    def best_order(self, vectors: int) -> list[int]:
        return _order_for_packing(vectors, self._scaled)


class SseFloatRequantizer(FloatRequantizer):
    """`cvtps2dq` rounds to even, and gives -2**31 for what is out of range."""

    def __init__(self, requantization: Requantization, reach: Array, lanes: int) -> None:
        super().__init__(requantization, lanes)
        self.may_overflow = (reach * requantization.ratios >= 2**30).any()

    def rounded(self, product: Value) -> Value:
        product = product.minimum(2.0**30) if self.may_overflow else product
        # AVX-512 also takes a mask, what to keep outside it, and the rounding: here the thread's own.
        others = (product.function.constant(0, np.int32, 16), "i16 -1", "i32 4") if self.lanes == 16 else ()
        return product.function.call(f"llvm.x86.{_ROUNDINGS[self.lanes]}", np.int32, self.lanes, product, *others)

    def narrow(self, scaled: Sequence[Value], channels: Sequence[int]) -> Value:
        return _packed(scaled, channels, range(self.lanes))

    def best_order(self, vectors: int) -> list[int]:
        return _order_for_packing(vectors, range(self.lanes))


class SseRecipes(Recipes):
    def dot(self, input: DType, *, depthwise: bool = False) -> Dot:
        return Dot() if input == np.float32 else PairDot()

    def dot_for(self, primitive: Contraction, input: DType) -> Dot:
        dot = super().dot_for(primitive, input)
        # Winograd's transform saves more than bytes do, and takes int16.
        is_3x3 = primitive.weights.shape[1:3] == (3, 3) and primitive.window.strides == (1, 1)
        is_best = isinstance(dot, QuadDot) or (is_3x3 and primitive.weights.shape[3] >= 16)
        if input.itemsize == 1 and isinstance(primitive, Convolution) and not is_best:
            weights = primitive.weights
            is_pointwise = primitive.window.size == (1, 1) and weights.shape[3] >= ChainedQuadDot.LEAST_DEPTH
            if is_pointwise and has_few_outliers(weights[:, 0, 0]):
                return ChainedQuadDot()
            largest = max(int(weights.max()), -int(weights.min()))
            return NarrowQuadDot() if largest <= NarrowQuadDot.LARGEST_WEIGHT else dot
        return dot

    def requantizer(self, requantization: Requantization, reach: Array) -> Requantizer | None:
        if requantization.rounding is Rounding.FLOAT32_EVEN:
            return SseFloatRequantizer(requantization, reach, self.lanes)
        merged = MergedRequantizer(requantization, self.lanes)
        return merged if merged.is_exact(reach) else None

    def high_product(self, left: Value, right: Value) -> Value:
        left, right = left.matched(right)
        if left.lanes % 4:
            return super().high_product(left, right)
        even = ((_low_products(left, right) + 2**30).cast(np.uint64) >> 31).bitcast(np.int32)
        odd = ((_low_products(_odd_lanes(left), _odd_lanes(right)) + 2**30) << 1).bitcast(np.int32)
        return even.shuffle([lane + left.lanes * (lane % 2) for lane in range(left.lanes)], odd)

    def rounding_shift(self, value: Value, places: Value) -> Value:
        if not places.name.isdigit():
            return super().rounding_shift(value, places)
        return (value + ((1 << int(places.name)) >> 1) + (value >> 31)) >> places

    def bounded(self, function: str, bound: Value, value: Value) -> Value:
        """A register at a time. For a longer vector and a bound of zero, LLVM would compare and then mask."""
        if value.lanes <= self.lanes or value.lanes % self.lanes:
            return super().bounded(function, bound, value)
        name = f"llvm.x86.{_EXTREMES[self.lanes].format(function[:3])}"
        rounding = ("i32 4",) if self.lanes == 16 else ()
        pairs = zip(*(pieces(operand, self.lanes) for operand in bound.matched(value)), strict=True)
        return concatenate([value.function.call(name, np.float32, self.lanes, *pair, *rounding) for pair in pairs])

    def pause(self, function: Function) -> None:
        function.declarations.add("declare void @llvm.x86.sse2.pause()")
        function.emit("call void @llvm.x86.sse2.pause()")


class Avx2Recipes(SseRecipes, HardwareHalves):
    vector_bytes = 32
    vnni = "avxvnni"
    """The extension that has dot products for vectors of this size."""

    def dot(self, input: DType, *, depthwise: bool = False) -> Dot:
        if input == np.float32 or self.vnni not in self.target.features:
            return super().dot(input)
        return QuadDot() if input.itemsize == 1 and not depthwise else FusedPairDot()

    @contextlib.contextmanager
    def flushing_subnormals(self, function: Function) -> Iterator[None]:
        """Dead channels of trained models are full of them, and each costs an Intel core a microcode assist."""
        function.declarations |= {f"declare void @llvm.x86.sse.{verb}mxcsr(ptr)" for verb in ("st", "ld")}
        with function.at_entry():
            saved, changed = (function.pointer("alloca i32", np.dtype(np.int32)) for _ in range(2))
        function.emit(f"call void @llvm.x86.sse.stmxcsr({saved})")
        changed.store(saved.load() | _FLUSH_TO_ZERO | _SUBNORMALS_ARE_ZERO)
        function.emit(f"call void @llvm.x86.sse.ldmxcsr({changed})")
        yield
        function.emit(f"call void @llvm.x86.sse.ldmxcsr({saved})")

    def look_up_bytes(self, table: Pointer, indices: Value) -> Value | None:
        """Sixteen rows of sixteen entries, two rows to each `vpshufb`, which gives zero for a set top bit.

        So that bit of a code chooses by itself, and the three below it choose by blending.
        """
        if indices.lanes < 8:
            return None

        def chosen(codes: Value, bit: int, clear: Value, otherwise: Value) -> Value:
            return ((codes << (7 - bit)).cast(np.int8) < 0).select(otherwise, clear)

        def picked(start: int, selectors: Value) -> Value:
            entries = (table + start).load(32, once=True)
            return entries.function.call("llvm.x86.avx2.pshuf.b", table.dtype, 32, entries, selectors)

        parts = []
        for codes in pieces(indices, 16):
            twice = concatenate([codes, codes])
            flipped = twice ^ 128
            found = [picked(start, twice) | picked(start + 128, flipped) for start in range(0, 128, 32)]
            both = chosen(twice, 6, chosen(twice, 5, *found[:2]), chosen(twice, 5, *found[2:]))
            parts.append(chosen(codes, 4, *pieces(both, 16)))
        return concatenate(parts).resize(indices.lanes)


class Avx512Recipes(Avx2Recipes):
    vector_bytes = 64
    registers = 32
    vnni = "avx512vnni"

    def halved(self) -> Recipes:
        """Zen 4 takes two turns over 512 bits, and no core is slower on 256."""
        return HalvedAvx512Recipes(self.target)


class HalvedAvx512Recipes(Avx512Recipes):
    vector_bytes = 32
