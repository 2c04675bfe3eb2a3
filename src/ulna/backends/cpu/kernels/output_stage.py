"""From a contraction's vectors of sums to its stored elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.backends.cpu.ir import Index, Value, concatenate
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.backends.cpu.recipes.portable import Dot
from ulna.lowering.expression import Expression, rebuild, result, walk
from ulna.lowering.primitives import Contraction
from ulna.lowering.views import View
from ulna.records import Array


class OutputStage:
    """Requantizes by the target's recipe if it has one, and otherwise as the first part of the epilogue."""

    def __init__(self, kernel: Kernel, primitive: Contraction, dot: Dot) -> None:
        self.lanes = kernel.recipes.vector_bytes // dot.sum.itemsize
        """In a vector of sums."""
        self.kernel, self.output, self.expression = kernel, primitive.output, primitive.expression
        rounds_to_half = self.expression.function == "cast" and self.expression.dtype == dot.sum == np.float16
        self._stays_half = rounds_to_half and _only_clamps(self.expression.arguments[0])
        self.requantizer = None
        if requantization := primitive.requantization:
            magnitudes = np.abs(primitive.weights).sum(axis=(1, 2, 3), dtype=np.int64)
            reach = magnitudes * primitive.largest_input + np.abs(primitive.bias.astype(np.int64))
            self.requantizer = kernel.recipes.requantizer(requantization, reach)
            if not self.requantizer:
                steps = requantization.expression(result(np.int32), self.output.shape)
                self.expression = rebuild(self.expression, lambda node: steps if node.function == "result" else node)

    @property
    def views(self) -> list[View]:
        """The output, and all that the epilogue reads."""
        return [self.output, *(node.detail.view for node in walk(self.expression) if node.function == "load")]

    @property
    def joins_pixels(self) -> bool:
        """Whether `store` may take the channels of neighbouring pixels as one run of lanes."""
        strides = {(self.output.shape[3], 1), (0, 0)}
        dense = all(view.strides[2:] in strides for view in self.views)
        return dense and all(node.function != "coordinate" for node in walk(self.expression))

    def best_order(self, vectors: int) -> list[int]:
        """Which of their channels the lanes of one or two vectors should hold, where the kernel can choose."""
        return self.requantizer.best_order(vectors) if self.requantizer else list(range(vectors * self.lanes))

    def prepare(self, channels: Array) -> None:
        """Given the channel in each lane of each vector of sums, [vectors, lanes], pack the constants."""
        if self.requantizer:
            constants = self.requantizer.constants(channels)
            shared = (constants == constants[0]).all()  # As with one scale for all channels.
            self._constants = self.kernel.table(constants[:1] if shared else constants)
            self._bytes_per_vector = 0 if shared else constants.shape[-1]

    def scale(self, sums: Sequence[Value], vector: Index, spare_registers: int) -> Sequence[Value]:
        """The first step, for the sums of several pixels in one of the vectors that `prepare` was given."""
        if not self.requantizer:
            return sums
        return self.requantizer.scale(sums, self._constants + vector * self._bytes_per_vector, spare_registers)

    def store(self, scaled: Sequence[Value], order: Sequence[int], position: Position) -> None:
        """The rest, for one or two vectors of one pixel, whose lanes held the position's lanes in that order."""
        if self._stays_half:
            clamped = concatenate([self._clamped_halves(sums, self.expression.arguments[0]) for sums in scaled])
            position.store(self.output, clamped.shuffle(np.argsort(order).tolist()).resize(position.lanes))
            return
        if self.requantizer:
            values = self.requantizer.narrow(scaled, order)
        else:
            values = concatenate(scaled).shuffle(np.argsort(order).tolist())
            values = self.kernel.recipes.widen_half(values) if values.dtype == np.float16 else values
        position.store(self.output, Renderer(position, values.resize(position.lanes))(self.expression))

    def _clamped_halves(self, sums: Value, node: Expression) -> Value:
        """Rounding keeps numbers in order, so a clamp gives the same float16 before it as after."""
        if node.function == "result":
            return sums
        bound, operand = node.arguments
        rounded = self.kernel.constant(bound.detail, np.float16)
        return self.kernel.recipes.bounded(node.function, rounded, self._clamped_halves(sums, operand))


def _only_clamps(node: Expression) -> bool:
    if node.function in ("minimum", "maximum"):
        bound, operand = node.arguments
        return bound.function == "literal" and abs(bound.detail) <= np.finfo(np.float16).max and _only_clamps(operand)
    return node.function == "result"
