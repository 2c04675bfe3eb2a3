"""From a contraction's vectors of sums to its stored elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ulna.backends.cpu.ir import Index, Value, concatenate
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.kernels.pixels import Pixel
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.backends.cpu.recipes.portable import Dot
from ulna.graph.types import DType, code_range
from ulna.lowering.expression import Expression, rebuild, result, walk
from ulna.lowering.primitives import Contraction
from ulna.lowering.views import View
from ulna.records import Array

_TAKING_ANY_NUMBER = ("add", "subtract", "multiply", "divide", "multiply_add", "minimum", "maximum", "high_product")
_LIMITS = {0, *code_range(np.dtype(np.int8)), 255, *code_range(np.dtype(np.int16))}


class OutputStage:
    """Requantizes by the target's recipe if it has one, and otherwise as the first part of the epilogue.

    Zero points, bounds and factors are arguments, so that layers share their code.
    """

    def __init__(self, kernel: Kernel, primitive: Contraction, dot: Dot) -> None:
        self.lanes = kernel.recipes.vector_bytes // dot.sum.itemsize
        """In a vector of sums."""
        self.kernel, self.output, self.expression = kernel, primitive.output, primitive.expression
        rounds_to_half = self.expression.function == "cast" and self.expression.dtype == dot.sum == np.float16
        self._stays_half = rounds_to_half and _only_clamps(self.expression.arguments[0])
        self.requantizer = None
        self._clamps: list[tuple[Callable[[Value, Value], Value], Value]] = []
        self._saturates = False
        self._splats: dict[tuple[Value, int], Value] = {}
        if requantization := primitive.requantization:
            magnitudes = np.abs(primitive.weights, dtype=np.int16).sum(axis=(1, 2, 3), dtype=np.int64)
            reach = magnitudes * primitive.largest_input + np.abs(primitive.bias.astype(np.int64))
            self.requantizer = kernel.recipes.requantizer(requantization, reach)
            if self.requantizer:
                self._bound(requantization.low, requantization.high)
            else:
                steps = requantization.expression(result(np.int32), self.output.shape)
                self.expression = rebuild(self.expression, lambda node: steps if node.function == "result" else node)
        nodes = [] if self._saturates or self._stays_half else list(walk(self.expression))
        self._literals = {node: self._passed(node.detail, node.dtype) for node in _peculiar_literals(nodes)}
        self._is_long = sum(map(_operations, nodes)) > kernel.recipes.unrolled_steps

    def _bound(self, low: int, high: int) -> None:
        """Where the epilogue only makes bytes of the steps, a saturating narrow keeps those in the type's range."""
        offset, least, most = _byte_offset(self.expression), -math.inf, math.inf
        if offset is not None:
            lowest, highest = code_range(self.expression.dtype)
            if lowest <= low + offset and high + offset <= highest:
                self._saturates, least, most = True, lowest - offset, highest - offset
                self._flips_sign = offset == lowest != 0
                self._offset = self._passed(offset, np.dtype(np.int16)) if offset and not self._flips_sign else None
        for pick, bound, is_needed in ((Value.maximum, low, low > least), (Value.minimum, high, high < most)):
            if is_needed:
                self._clamps.append((pick, self._passed(bound, np.dtype(np.int16))))

    def _passed(self, number: float, dtype: DType) -> Value:
        bits = np.array(number, dtype).view(f"i{dtype.itemsize}")
        word = self.kernel.passed(int(bits))
        with self.kernel.at_entry():
            return word.cast(bits.dtype).bitcast(dtype)

    def _splat(self, number: Value, lanes: int) -> Value:
        """Made once for the call. LLVM would make it again in every loop."""
        if (number, lanes) not in self._splats:
            with self.kernel.at_entry():
                self._splats[number, lanes] = number.splat(lanes)
        return self._splats[number, lanes]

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

    @property
    def pairs_pixels(self) -> bool:
        """Whether `store_in_pairs` applies."""
        is_uniform = all(node.function not in ("load", "coordinate") for node in walk(self.expression))
        return bool(self.requantizer) and is_uniform

    def best_order(self, vectors: int) -> list[int]:
        """Which of their channels the lanes of one or two vectors should hold, where the kernel can choose."""
        return self.requantizer.best_order(vectors) if self.requantizer else list(range(vectors * self.lanes))

    def prepare(self, channels: Array) -> None:
        """Given the channel in each lane of each vector of sums, [vectors, lanes], pack the constants."""
        if self.requantizer:
            constants = self.requantizer.constants(channels)
            shared = len(constants) > 1 and (constants == constants[0]).all()  # As with one scale for all channels.
            self._constants = self.kernel.table(constants[:1] if shared else constants)
            self._bytes_per_vector = 0 if shared else constants.shape[-1]

    def scaling(self, vector: Index, spare_registers: int) -> Callable[[Value], Value]:
        """Gives the first step, for any pixel's sums in one of the vectors that `prepare` was given."""
        if not self.requantizer:
            return lambda sums: sums
        return self.requantizer.scaling(self._constants + vector * self._bytes_per_vector, spare_registers)

    def narrow(self, scaled: Sequence[Value], order: Sequence[int]) -> Value:
        """The second, for one or two vectors of a pixel whose lanes hold channels in that order."""
        if self.requantizer:
            steps = self.requantizer.narrow(scaled, order)
            for pick, bound in self._clamps:
                steps = pick(steps, self._splat(bound, steps.lanes))
            return steps
        if self._stays_half:
            scaled = [self._clamped_halves(sums, self.expression.arguments[0]) for sums in scaled]
        return concatenate(scaled).shuffle(np.argsort(order).tolist())

    def store(
        self, results: Sequence[Sequence[Value]], pixel: Callable[[Index], Pixel], first: Index, channels: int
    ) -> None:
        """The last: the epilogue. Each pixel has a row of results, for that many channels from `first` on."""
        together = max(16 // results[0][0].lanes, 1)  # Enough to fill a register with bytes.
        rows = [[concatenate(row[at : at + together]) for at in range(0, len(row), together)] for row in results]
        if not self._is_long or len(rows) == 1:
            for number, row in enumerate(rows):
                self._store_pixel(row, pixel(number), first, channels)
            return
        like, pitch = rows[0], len(rows[0]) * rows[0][0].lanes
        held = self.kernel.stack(like[0].dtype, len(rows) * pitch)
        for number, row in enumerate(rows):
            for at, values in enumerate(row):
                (held + (number * pitch + at * like[0].lanes)).store(values)
        with self.kernel.loop(0, len(rows)) as turn:
            row = [(held + (turn * pitch + at * like[0].lanes)).load(values.lanes) for at, values in enumerate(like)]
            self._store_pixel(row, pixel(turn), first, channels)

    def store_in_pairs(self, scaled: Sequence[Value], order: Sequence[int], pixel: Callable[[Index], Pixel]) -> None:
        """The last two steps. Narrowing takes two vectors, so where a pixel has only one it goes with the next's."""
        for number in range(0, len(scaled), 2):
            steps = self.narrow(scaled[number : number + 2], [*order, *(self.lanes + lane for lane in order)])
            both = self._elements(steps, pixel(number)).splat(steps.lanes)
            for side in range(2):
                position = pixel(number + side)
                position.store(self.output, both.shuffle([side * self.lanes + at for at in range(position.lanes)]))

    def _store_pixel(self, row: Sequence[Value], pixel: Pixel, first: Index, channels: int) -> None:
        for start, values in zip(range(0, channels, row[0].lanes), row, strict=False):
            position = pixel.at_channels(first + start, min(values.lanes, channels - start))
            position.store(self.output, self._elements(values.resize(position.lanes), position))

    def _elements(self, values: Value, position: Position) -> Value:
        if self._stays_half:
            return values
        if self._saturates:
            if self._flips_sign:  # As after a ReLU. It is one step for all the bytes of a register.
                return (values.maximum(0).minimum(255).cast(np.uint8) ^ 128).cast(np.int8)
            if self._offset:
                values = values.intrinsic("sadd.sat", self._splat(self._offset, values.lanes))
            lowest, highest = code_range(self.expression.dtype)
            return values.maximum(lowest).minimum(highest).cast(self.expression.dtype)
        values = self.kernel.recipes.widen_half(values) if values.dtype == np.float16 else values
        literals = {node: self._splat(number, values.lanes) for node, number in self._literals.items()}
        return Renderer(position, values, literals)(self.expression)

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


def _byte_offset(node: Expression) -> int | None:
    """The number that the expression adds to the result before it casts that to a byte, if it does no more."""
    if node.function != "cast" or node.dtype not in (np.int8, np.uint8):
        return None
    (inner,) = node.arguments
    if inner.function == "add" and [term.function for term in inner.arguments] == ["result", "literal"]:
        return int(inner.arguments[1].detail)
    return 0 if inner.function == "result" else None


def _operations(node: Expression) -> int:
    if node.function == "load" and node.arguments:  # A table takes many instructions on any target.
        return 24
    return node.function not in ("literal", "result")


def _peculiar_literals(nodes: Sequence[Expression]) -> list[Expression]:
    """Those that may differ from layer to layer, and from whose values LLVM would gain nothing."""

    def is_peculiar(user: Expression, number: float) -> bool:
        if user.dtype.kind not in "iu":
            return user.dtype == np.float32 and math.isfinite(number) and number % 0.5 != 0
        if user.function in ("minimum", "maximum"):
            return number not in _LIMITS
        return user.function == "add" or (user.function != "divide" and int(number).bit_count() > 1)

    users = [node for node in nodes if node.function in _TAKING_ANY_NUMBER]
    pairs = [(user, node) for user in users for node in user.arguments if node.function == "literal"]
    found = (node for user, node in pairs if node.dtype.itemsize <= 4 and is_peculiar(user, node.detail))
    return list(dict.fromkeys(found))
