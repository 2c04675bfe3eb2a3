"""The steps of a product with weights that are quantized in blocks, for each instruction set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar

import numpy as np

from ulna.backends.cpu.ir import Pointer, Value, concatenate
from ulna.backends.cpu.recipes.arm import ByteDot, MatrixDot
from ulna.backends.cpu.recipes.neon import NeonRecipes
from ulna.backends.cpu.recipes.neon_bytes import opaque
from ulna.backends.cpu.recipes.portable import Recipes, Weights, pieces
from ulna.backends.cpu.recipes.x86 import Avx2Recipes, PairDot, QuadDot, SseRecipes, byte_pair_products


class RunDot:
    """The int32 sums of a run of at most 32 inputs in [-127, 127] by codes of weights, for a tile of rows.

    A vector of codes has four bytes in each lane: one group of the depth, for that lane's output.
    This one multiplies bytes into int16, as `smlal` does. That holds a whole run's sums for codes of 4 bits.
    """

    shapes: ClassVar[Mapping[int, tuple[tuple[int, int], int]]] = MappingProxyType({16: ((4, 1), 2), 32: ((4, 2), 4)})
    """By the number of registers: a tile's rows and vectors of outputs, and the vectors for a single row."""
    centers_bytes: ClassVar[bool] = False
    """Whether it wants 8-bit codes less 128."""
    keeps_order: ClassVar[bool] = True
    """Whether LLVM runs out of registers unless it finishes each group before the next."""

    def __init__(self, recipes: Recipes) -> None:
        self.lanes, self.neon = recipes.lanes, recipes if isinstance(recipes, NeonRecipes) else None
        self.tile, self.streamed_vectors = self.shapes[recipes.registers]

    def arranged(self, first: Value, second: Value) -> tuple[Value, Value]:
        """Two groups of codes, as `sums` wants them for a whole tile."""
        return first, second

    def sums(self, inputs: Sequence[Pointer], groups: int, vectors: int, weights: Weights) -> list[list[Value]]:
        """For each row, whose words of codes are the input, and for each vector."""
        partials: dict[tuple[int, int], Value] = {}
        for group in range(groups):
            codes = [self.operand(weights(group, vector)) for vector in range(vectors)]
            for row, words in enumerate(inputs):
                spread = self.operand(self.spread(words, group).bitcast(np.int8))
                for vector in range(vectors):
                    partials[row, vector] = self.accumulate(partials.get((row, vector)), spread, codes[vector])
            if self.keeps_order:
                inputs[0].function.keep_order()
        return [[self.widen(partials[row, vector]) for vector in range(vectors)] for row in range(len(inputs))]

    def operand(self, value: Value) -> Value:
        """Where LLVM sees a mask or a repeated word, it widens the bytes first or moves their upper half down."""
        return opaque(value) if self.neon else value

    def spread(self, words: Pointer, group: int) -> Value:
        return (words + group).load(once=True).splat(self.lanes)

    def accumulate(self, partial: Value | None, inputs: Value, codes: Value) -> Value:
        products = inputs.cast(np.int16) * codes.cast(np.int16)
        return partial + products if partial else products

    def widen(self, partial: Value) -> Value:
        return self.add_pairs(None, _pair_sums(partial))

    def add_pairs(self, sums: Value | None, halves: Value) -> Value:
        """Each lane of int32 gains two neighbouring int16."""
        sums = sums or halves.function.constant(0, np.int32, halves.lanes // 2)
        if not self.neon:
            return sums + _pair_sums(halves.cast(np.int32))
        return concatenate(list(map(self.neon.add_pairs, pieces(sums, 4), pieces(halves, 8))))


def _pair_sums(value: Value) -> Value:
    return value.shuffle(range(0, value.lanes, 2)) + value.shuffle(range(1, value.lanes, 2))


class ByteRunDot(RunDot):
    """For 8-bit codes, whose products are widened at once."""

    centers_bytes = True

    def accumulate(self, partial: Value | None, inputs: Value, codes: Value) -> Value:
        return self.add_pairs(partial, super().accumulate(None, inputs, codes))

    def widen(self, partial: Value) -> Value:
        return _pair_sums(partial)


class NibblePairsDot(RunDot):
    """`vpmaddubsw`, which cannot saturate on 4-bit codes, and one `vpmaddwd` for the whole run."""

    shapes = MappingProxyType({16: ((4, 2), 4), 32: ((6, 2), 2)})

    def accumulate(self, partial: Value | None, inputs: Value, codes: Value) -> Value:
        pairs = byte_pair_products(codes, inputs)
        return (partial + pairs).fenced() if partial else pairs

    def widen(self, partial: Value) -> Value:
        return _widened_pairs(partial)


class BytePairsDot(NibblePairsDot):
    """`vpmaddubsw` on the codes' magnitudes, with their signs moved to the inputs: 2 * 128 * 127 fits int16."""

    centers_bytes = True

    def accumulate(self, partial: Value | None, inputs: Value, codes: Value) -> Value:
        parts = []
        for some, signs in zip(*(pieces(value, min(codes.lanes, 32)) for value in (inputs, codes)), strict=True):
            name = "avx2.psign.b" if some.lanes == 32 else "ssse3.psign.b.128"
            parts.append(some.function.call(f"llvm.x86.{name}", np.int8, some.lanes, some, signs))
        sums = _widened_pairs(byte_pair_products(codes.intrinsic("abs", "i1 false"), concatenate(parts)))
        return (partial + sums).fenced() if partial else sums

    def widen(self, partial: Value) -> Value:
        return partial


def _widened_pairs(pairs: Value) -> Value:
    function = pairs.function
    return PairDot().accumulate(
        function.constant(0, np.int32, pairs.lanes // 2), pairs, function.constant(1, np.int16, pairs.lanes)
    )


class QuadRunDot(RunDot):
    """`vpdpbusd`, with the codes as its unsigned operand."""

    shapes = MappingProxyType({16: ((6, 2), 4), 32: ((6, 2), 2)})

    def accumulate(self, partial: Value | None, inputs: Value, codes: Value) -> Value:
        return QuadDot().accumulate(partial or codes.function.constant(0, np.int32, codes.lanes // 4), codes, inputs)

    def widen(self, partial: Value) -> Value:
        return partial


class LaneRunDot(QuadRunDot):
    """`sdot`, which names one lane of a register of inputs."""

    shapes = MappingProxyType({32: ((4, 2), 4)})
    centers_bytes = True
    keeps_order = False

    def spread(self, words: Pointer, group: int) -> Value:
        """A run of two groups is followed by two more words, so four can always be read."""
        return (words + group // 4 * 4).load(4).shuffle([group % 4] * 4)

    def operand(self, value: Value) -> Value:
        return value

    def accumulate(self, partial: Value | None, inputs: Value, codes: Value) -> Value:
        return ByteDot().accumulate(partial or codes.function.constant(0, np.int32, 4), inputs, codes)


class MatrixRunDot(LaneRunDot):
    """`smmla`: two groups for each of two rows and two outputs. A single row takes `sdot`."""

    shapes = MappingProxyType({32: ((4, 4), 4)})

    def arranged(self, first: Value, second: Value) -> tuple[Value, Value]:
        left, right = first.bitcast(np.int32), second.bitcast(np.int32)
        return left.shuffle([0, 4, 1, 5], right).bitcast(np.int8), left.shuffle([2, 6, 3, 7], right).bitcast(np.int8)

    def sums(self, inputs: Sequence[Pointer], groups: int, vectors: int, weights: Weights) -> list[list[Value]]:
        if len(inputs) == 1:
            return super().sums(inputs, groups, vectors, weights)
        dot, zero = MatrixDot(), inputs[0].function.constant(0, np.int32, 4)
        columns = [[zero] * len(inputs) for _ in range(vectors)]
        for first in range(0, groups, 4):
            held = dot.rearrange([(words + first).load(4) for words in inputs])
            for group in range(first, min(first + 4, groups)):
                for vector, column in enumerate(columns):
                    codes = weights(group, vector)
                    for row in range(0, len(inputs), 2):
                        both = held[row + group % 4 // 2].bitcast(np.int8)
                        column[row + group % 2] = dot.accumulate(column[row + group % 2], both, codes)
        return [list(row) for row in zip(*map(dot.rearrange, columns), strict=True)]


def run_dot(recipes: Recipes, bits: int) -> RunDot:
    features = recipes.target.features
    if isinstance(recipes, Avx2Recipes) and recipes.vnni in features:
        return QuadRunDot(recipes)
    if isinstance(recipes, SseRecipes):
        return NibblePairsDot(recipes) if bits == 4 else BytePairsDot(recipes)
    if "dotprod" in features:
        return MatrixRunDot(recipes) if "i8mm" in features else LaneRunDot(recipes)
    return RunDot(recipes) if bits == 4 else ByteRunDot(recipes)


def look_up_level(recipes: Recipes, levels: Pointer, codes: Value) -> Value:
    """levels[codes], for a table of 16 float32 and a vector of int32."""
    function, lanes = codes.function, codes.lanes
    if isinstance(recipes, Avx2Recipes):
        name = "llvm.x86.avx2.permps" if lanes == 8 else "llvm.x86.avx512.permvar.sf.512"
        found = [function.call(name, np.float32, lanes, (levels + at).load(lanes), codes) for at in range(0, 16, lanes)]
        return ((codes << 28) < 0).select(found[1], found[0]) if lanes == 8 else found[0]
    if recipes.target.architecture == "aarch64":
        table = [(levels + at).load(4).bitcast(np.uint8) for at in range(0, 16, 4)]
        places = (codes * 0x04040404 + 0x03020100).bitcast(np.uint8)
        return function.call("llvm.aarch64.neon.tbl4.v16i8", np.uint8, 16, *table, places).bitcast(np.float32)
    return function.gather([(levels + codes.lane(lane).cast(function.index_type)).load() for lane in range(lanes)])
