"""The recipes in plain vector IR, which run on any processor. An instruction set overrides some."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, TypeAlias

import numpy as np

from ulna.backends.cpu.formulas import applied
from ulna.backends.cpu.ir import INT64, Function, Pointer, Value, Variable
from ulna.backends.cpu.targets import Target
from ulna.graph.types import DType
from ulna.lowering import expansion
from ulna.lowering.primitives import Contraction, Depthwise
from ulna.lowering.quantized import Requantization
from ulna.records import Array

Weights: TypeAlias = Callable[[int, int], Value]
"""Loads the weights of a group of the depth and a vector of channels."""


def pieces(value: Value, lanes: int) -> list[Value]:
    """The value cut into vectors of that many lanes. Its last lane fills up the last of them."""
    starts = range(0, value.lanes, lanes)
    return [value.shuffle([min(start + lane, value.lanes - 1) for lane in range(lanes)]) for start in starts]


def byte_excess(weights: Array) -> Array:
    """What must be taken from each channel's weights for them to fit int8, which only a zero point can prevent."""
    if weights.dtype == np.int8:
        return np.zeros(len(weights), np.int16)
    return np.maximum(weights.max(axis=(1, 2, 3)) - 127, 0) + np.minimum(weights.min(axis=(1, 2, 3)) + 128, 0)


class Dot:
    """The multiply-accumulate step of a contraction: each lane of a sum gains `depth` products.

    This one is for float32.
    """

    depth: ClassVar[int] = 1
    input: ClassVar[DType] = np.dtype(np.float32)
    """How activations are stored for it. In int16 they have their zero point removed."""
    weight: ClassVar[DType] = np.dtype(np.float32)
    sum: ClassVar[DType] = np.dtype(np.float32)
    spare_registers: ClassVar[int] = 1
    """What it needs besides sums and weights."""
    groups_per_load: ClassVar[int] = 1
    """How many groups of `depth` inputs `multiply` can take at once."""
    pixels: ClassVar[int] = 1
    """A tile has a multiple of this many pixels."""
    vectors_at_once: ClassVar[int] = 1
    """For a depthwise layer: how many vectors of sums `accumulate` takes as one value."""

    @property
    def word(self) -> DType:
        """A type that holds `depth` inputs."""
        return np.dtype(f"i{self.depth * self.input.itemsize}") if self.depth > 1 else self.input

    def most_pixels(self, registers: int, vectors: int) -> int:
        """In a tile with that many vectors of sums for each."""
        return (registers - self.spare_registers) // vectors - 1

    def arrange(self, weights: Array) -> Array:
        """From [..., lane, whole groups of a run] to [..., group, a vector's weights], which are [lane, depth]."""
        words = weights.view(f"u{self.depth * weights.itemsize}")
        return np.ascontiguousarray(words.swapaxes(-1, -2)).view(weights.dtype)

    def starting_sums(self, bias: Pointer, lanes: int, count: int) -> Iterator[Value]:
        """For that many pixels, in the form that `multiply` keeps them in."""
        return iter(self.rearrange([bias.load(lanes)] * count))

    def rearrange(self, sums: Sequence[Value]) -> list[Value]:
        """From one vector of sums for each pixel to the form that `multiply` keeps them in, and back again."""
        return list(sums)

    def multiply(
        self,
        sums: Sequence[Sequence[Variable]],
        inputs: Sequence[Pointer],
        groups: int,
        weights: Weights,
        *,
        slack: bool = False,
    ) -> None:
        """For a convolution: add that many groups of each pixel's inputs to its row of sums.

        It reads no other inputs, unless there is `slack` for a register's worth after them.
        """
        held: dict[int, Value] = {}
        for row, pointer in zip(sums, inputs, strict=True):
            spread = pointer.to(self.word).load().splat(row[0].lanes).bitcast(self.input)
            for vector, total in enumerate(row):
                if vector not in held:
                    held[vector] = weights(0, vector)
                total.value = self.accumulate(total.value, spread, held[vector])

    def block(self, vector_bytes: int) -> int:
        """For a depthwise layer: the channels that it loads at once."""
        return vector_bytes // self.input.itemsize

    def interleaved_channels(self, block: int, part: int) -> list[int]:
        """For a depthwise layer: which of a vector of channels go to each of its vectors of sums."""
        lanes = block * self.input.itemsize // self.sum.itemsize
        return list(range(part * lanes, (part + 1) * lanes))

    def fitting(self, weights: Array) -> Array:
        """For a depthwise layer: as much of each weight as one product can take."""
        return np.clip(weights, -128, 127) if self.weight == np.int8 else weights

    def tap_weights(self, packed: Pointer, lanes: int, used: Sequence[bool]) -> Value:
        """For a depthwise layer: those of a group of taps. Slots that are not `used` hold zeros."""
        return packed.load(lanes * self.depth, once=True)

    def interleave(self, taps: Sequence[Value], channels: Sequence[int]) -> Value:
        """Those channels of `depth` taps, side by side."""
        return taps[0].shuffle(
            [channel + tap * taps[0].lanes for channel in channels for tap in range(self.depth)], taps[-1]
        )

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return inputs.intrinsic("fmuladd", weights, sums)


class WideningDot(Dot):
    input = weight = np.dtype(np.int16)
    sum = np.dtype(np.int32)
    spare_registers = 2

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return sums + weights.cast(np.int32) * inputs.cast(np.int32)


class Requantizer(ABC):
    """A faster way to `Requantization.expression`, for vectors of sums whose lanes hold any channels.

    The caller clamps the results, which need be right only as far as that lets them show.
    """

    @abstractmethod
    def constants(self, channels: Array) -> Array:
        """For [..., lanes] channel numbers, the [..., bytes] that `scaling` reads for each vector."""

    @abstractmethod
    def scaling(self, constants: Pointer, spare_registers: int) -> Callable[[Value], Value]:
        """Loads what it will hold, and gives the first step for vectors of the channels that have those constants."""

    @abstractmethod
    def narrow(self, scaled: Sequence[Value], channels: Sequence[int]) -> Value:
        """From one or two scaled vectors, whose sums held these channels, to saturated int16 in channel order."""

    @abstractmethod
    def best_order(self, vectors: int) -> list[int]:
        """The channels for the lanes of one or two vectors that make `narrow` cheapest."""


class FloatRequantizer(Requantizer):
    """`Rounding.FLOAT32_EVEN`, on a target that rounds and converts in one instruction."""

    def __init__(self, requantization: Requantization, lanes: int) -> None:
        self.ratios, self.lanes = requantization.ratios.astype(np.float32), lanes

    @abstractmethod
    def rounded(self, product: Value) -> Value:
        """The nearest int32, with ties to even. Beyond int16, any that is beyond it on the same side."""

    def constants(self, channels: Array) -> Array:
        return np.ascontiguousarray(self.ratios[channels]).view(np.uint8)

    def scaling(self, constants: Pointer, spare_registers: int) -> Callable[[Value], Value]:
        ratios = constants.to(np.float32).load(self.lanes)
        return lambda sums: self.rounded(sums.cast(np.float32) * ratios)


class Recipes:
    vector_bytes = 16
    registers = 16
    index_type: DType = INT64
    unrolled_steps = 6
    """An epilogue with more operations than this is a loop over the tile's pixels, whose results wait on the stack."""
    prefers_rows = False
    """Whether a smaller tile that never leaves its row is faster, by enough to pay for more kernels."""
    loads_singly = False
    """Whether loading two registers of weights with one instruction is slower than with two."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    def lanes(self) -> int:
        """In a vector of 32-bit numbers."""
        return self.vector_bytes // 4

    def halved(self) -> Recipes:
        """For a layer that would leave half of each vector empty, where a shorter vector may take less time."""
        return self

    def dot(self, input: DType, *, depthwise: bool = False) -> Dot:
        """The input is float16 only on a target that has such arithmetic."""
        return Dot() if input == np.float32 else WideningDot()

    def dot_for(self, primitive: Contraction, input: DType) -> Dot:
        """The step for a layer with an input of that type. It must be the same again for the step's own type."""
        return self.dot(input, depthwise=isinstance(primitive, Depthwise))

    def requantizer(self, requantization: Requantization, reach: Array) -> Requantizer | None:
        """`reach` bounds the magnitude of each channel's sums."""
        return None

    def high_product(self, left: Value, right: Value) -> Value:
        return applied(expansion.high_product, left, right)

    def rounding_shift(self, value: Value, places: Value) -> Value:
        return applied(expansion.rounding_shift, value, places)

    def bounded(self, function: str, bound: Value, value: Value) -> Value:
        """The "minimum" or "maximum" of a float and a bound that is a number. NaN stays NaN."""
        return bound.minimum(value) if function == "minimum" else bound.maximum(value)

    def look_up_bytes(self, table: Pointer, indices: Value) -> Value | None:
        """table[indices] for a table of 256 bytes, where that beats a load for each lane."""
        return None

    def widen_half(self, bits: Value) -> Value:
        return applied(expansion.widened, bits.cast(np.float16))

    def narrow_to_half(self, value: Value) -> Value:
        return applied(lambda real: expansion.narrowed(real, np.dtype(np.float16)), value)

    @contextlib.contextmanager
    def flushing_subnormals(self, function: Function) -> Iterator[None]:
        """Around a float contraction: take subnormals as zero, if the processor may be slow on them."""
        yield

    def pause(self, function: Function) -> None:
        """Tell the core that this is a spin loop."""


class HardwareHalves(Recipes):
    """For processors that convert float16 themselves."""

    def widen_half(self, bits: Value) -> Value:
        half, function = bits.type.replace("i16", "half"), bits.function
        held = function.value(f"bitcast {bits} to {half}", bits.dtype, bits.lanes)
        return function.value(
            f"fpext {half} {held.name} to {half.replace('half', 'float')}", np.dtype(np.float32), bits.lanes
        )

    def narrow_to_half(self, value: Value) -> Value:
        half, function, dtype = value.type.replace("float", "half"), value.function, np.dtype(np.float16)
        held = function.value(f"fptrunc {value} to {half}", dtype, value.lanes)
        return function.value(f"bitcast {half} {held.name} to {held.type}", dtype, value.lanes)
