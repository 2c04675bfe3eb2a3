"""The steps of a product with weights that are quantized in blocks, for each instruction set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar

import numpy as np

from ulna.backends.cpu.ir import Pointer, Value, concatenate
from ulna.backends.cpu.recipes.arm import ByteDot, MatrixDot
from ulna.backends.cpu.recipes.portable import Recipes, Weights, pieces
from ulna.backends.cpu.recipes.x86 import Avx2Recipes, PairDot, QuadDot, SseRecipes, byte_pair_products

_REGISTER_KINDS = {"x86_64": "v", "aarch64": "w", "armv7": "w"}
_WIDENED_PAIRS = {"aarch64": "llvm.aarch64.neon.saddlp.v4i32.v8i16", "armv7": "llvm.arm.neon.vpaddls.v4i32.v8i16"}


class RunDot:
    """The int32 sums of a run of at most 32 inputs in [-127, 127] by codes of weights, for a tile of rows.

    A vector of codes has four bytes in each lane: one group of the depth, for that lane's output.
    This one multiplies bytes into int16, as `smlal` does. That holds a whole run's sums for codes of 4 bits.
    """

    shapes: ClassVar[Mapping[int, tuple[tuple[int, int], int]]] = MappingProxyType({16: ((4, 1), 2), 32: ((4, 2), 4)})
    """By the number of registers: a tile's rows and vectors of outputs, and the vectors for a single row."""
    centers_bytes: ClassVar[bool] = False
    """Whether it wants 8-bit codes less 128."""

    def __init__(self, recipes: Recipes) -> None:
        self.lanes, self.architecture = recipes.lanes, recipes.target.architecture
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
            partials = {place: self.settled(partial) for place, partial in partials.items()}
        return [[self.widen(partials[row, vector]) for vector in range(vectors)] for row in range(len(inputs))]

    def settled(self, value: Value, *, in_order: bool = True) -> Value:
        """The same value, in registers, from which LLVM learns nothing. In order, it comes before any later load."""
        if not (kind := _REGISTER_KINDS.get(self.architecture)):
            return value
        statement = f'asm {"sideeffect" * in_order} "", "={kind},0"'
        parts = pieces(value.bitcast(np.int32), self.lanes)
        held = [part.function.value(f"call {part.type} {statement}({part})", part.dtype, part.lanes) for part in parts]
        return concatenate(held).bitcast(value.dtype)

    def operand(self, value: Value) -> Value:
        """Where LLVM sees a mask or a repeated word, it widens the bytes first or moves their upper half down."""
        return self.settled(value, in_order=False) if self.architecture in _WIDENED_PAIRS else value

    def spread(self, words: Pointer, group: int) -> Value:
        return (words + group).load(once=True).splat(self.lanes)

    def accumulate(self, partial: Value | None, inputs: Value, codes: Value) -> Value:
        products = inputs.cast(np.int16) * codes.cast(np.int16)
        return partial + products if partial else products

    def widen(self, partial: Value) -> Value:
        return self.widened_pairs(_pair_sums(partial))

    def widened_pairs(self, halves: Value) -> Value:
        """The int32 sums of neighbouring int16."""
        if not (name := _WIDENED_PAIRS.get(self.architecture)):
            return _pair_sums(halves.cast(np.int32))
        return concatenate([halves.function.call(name, np.int32, 4, part) for part in pieces(halves, 8)])


def _pair_sums(value: Value) -> Value:
    return value.shuffle(range(0, value.lanes, 2)) + value.shuffle(range(1, value.lanes, 2))


class ByteRunDot(RunDot):
    """For 8-bit codes, whose products are widened at once."""

    centers_bytes = True

    def accumulate(self, partial: Value | None, inputs: Value, codes: Value) -> Value:
        pairs = self.widened_pairs(super().accumulate(None, inputs, codes))
        return partial + pairs if partial else pairs

    def widen(self, partial: Value) -> Value:
        return _pair_sums(partial)


class NibblePairsDot(RunDot):
    """`vpmaddubsw`, which cannot saturate on 4-bit codes, and one `vpmaddwd` for the whole run."""

    shapes = MappingProxyType({16: ((4, 2), 4), 32: ((6, 2), 2)})

    def accumulate(self, partial: Value | None, inputs: Value, codes: Value) -> Value:
        pairs = byte_pair_products(codes, inputs)
        return partial + pairs if partial else pairs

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
        return partial + sums if partial else sums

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

    def spread(self, words: Pointer, group: int) -> Value:
        """A run of two groups is followed by two more words, so four can always be read."""
        return (words + group // 4 * 4).load(4).shuffle([group % 4] * 4)

    def settled(self, value: Value, *, in_order: bool = True) -> Value:
        """There are registers enough for LLVM to load early, which a core that runs in order needs."""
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
