"""Operators that rearrange stored values without changing them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Quantization, Shape, Tensor, TensorType, require
from ulna.graph.dimensions import assume_at_least, assume_broadcasts, assume_equal, minimum, product
from ulna.graph.types import round_half_away
from ulna.ops.elementwise import require_one_scale
from ulna.ops.windows import Padding
from ulna.records import Array, Choice


def with_channel_axis(element: Element, axis: int) -> Element:
    """The same per-axis quantization, on another axis."""
    own = element.quantization
    return Element(element.dtype, own and Quantization(own.scales, own.zero_points, axis))


def require_axis(x: TensorType, axis: int) -> None:
    require(0 <= axis < x.rank, f"{x} has no axis {axis}")


def channel_axis(x: TensorType | Element) -> int | None:
    """The axis that has a scale for each index, if any."""
    return x.quantization.axis if x.quantization else None


def resolve_shape(shape: Shape, x: TensorType) -> Shape:
    """A target shape for x, with its one -1, if any, worked out."""
    if -1 not in shape:
        return shape
    known = product([extent for extent in shape if extent != -1])
    require(shape.count(-1) == 1 and known != 0, f"cannot reshape {x} to {list(shape)}")
    return tuple(x.size // known if extent == -1 else extent for extent in shape)


@dataclass(frozen=True)
class Reshape(Operator):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(assume_equal(product(self.shape), x.size), f"cannot reshape {x} to {list(self.shape)}")
        if (axis := channel_axis(x)) is None:
            return x.with_shape(self.shape)
        tails = [(extent, product(self.shape[index + 1 :])) for index, extent in enumerate(self.shape)]
        tail = x.shape[axis], product(x.shape[axis + 1 :])
        require(tail in tails, "cannot reshape an axis that has a scale for each index")
        return with_channel_axis(x.element, tails.index(tail)).of_shape(self.shape)

    def evaluate(self, x: Tensor) -> Array:
        return x.array.reshape(tuple(map(int, self.shape)))


@dataclass(frozen=True)
class Transpose(Operator):
    """Output axis i is input axis `order[i]`."""

    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.order) == list(range(x.rank)), f"{list(self.order)} does not permute the axes of {x}")
        axis = channel_axis(x)
        element = x.element if axis is None else with_channel_axis(x.element, self.order.index(axis))
        return element.of_shape(x.shape[index] for index in self.order)

    def evaluate(self, x: Tensor) -> Array:
        return x.array.transpose(self.order)


@dataclass(frozen=True)
class Reinterpret(Operator):
    """The same stored values under another quantization, or none."""

    quantization: Quantization | None

    def infer(self, x: TensorType) -> TensorType:
        return Element(x.dtype, self.quantization).of_shape(x.shape)

    def evaluate(self, x: Tensor) -> Array:
        return x.array


@dataclass(frozen=True)
class Broadcast(Operator):
    """Repeats x along new leading axes, and along its axes of extent 1."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        extra = len(self.shape) - x.rank
        pairs = zip(x.shape, self.shape[extra:], strict=False)
        fits = all(assume_broadcasts(own, extent) for own, extent in pairs)
        require(extra >= 0 and fits, f"cannot broadcast {x} to {list(self.shape)}")
        axis = channel_axis(x)
        return (x.element if axis is None else with_channel_axis(x.element, axis + extra)).of_shape(self.shape)

    def evaluate(self, x: Tensor) -> Array:
        return np.broadcast_to(x.array, tuple(map(int, self.shape)))


@dataclass(frozen=True)
class Slice(Operator):
    """Along each axis, `count` elements from `start`, a `step` apart. A negative step goes backwards."""

    starts: Shape
    counts: Shape
    steps: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(
            len(self.starts) == len(self.counts) == len(self.steps) == x.rank, f"a slice must name each axis of {x}"
        )
        for axis, (start, count, step) in enumerate(zip(self.starts, self.counts, self.steps, strict=True)):
            require(step != 0, "the step of a slice must not be zero")
            low, high = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
            any_taken = minimum(count, 1)  # An empty slice may start anywhere.
            require(
                assume_at_least(low * any_taken, 0) and assume_at_least((x.shape[axis] - high - 1) * any_taken, 0),
                f"{count} elements from index {start} in steps of {step} do not lie within axis {axis} of {x}",
            )
        if not x.quantization or (channels := channel_axis(x)) is None:
            return x.with_shape(self.counts)
        kept = self._along(channels)
        quantization = Quantization(x.quantization.scales[kept], x.quantization.zero_points[kept], channels)
        return Element(x.dtype, quantization).of_shape(self.counts)

    def evaluate(self, x: Tensor) -> Array:
        return x.array[tuple(map(self._along, range(x.array.ndim)))] if x.shape else x.array

    def _along(self, axis: int) -> slice:
        start, count, step = int(self.starts[axis]), int(self.counts[axis]), self.steps[axis]
        stop = start + count * step
        return slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0)


@dataclass(frozen=True)
class Concatenate(Operator):
    """Joins its inputs along an axis. One whose quantization is not the output's is rescaled, in float32."""

    axis: int
    result: Element | None = None
    """The output's quantization, if it is not the first input's."""

    def infer(self, *parts: TensorType) -> TensorType:
        require(parts, "there is nothing to concatenate")
        first, axis = parts[0], self.axis
        result, others = self.result or first.element, (*first.shape[:axis], *first.shape[axis + 1 :])
        require_axis(first, axis)
        require(channel_axis(result) != axis, "cannot concatenate along an axis that has a scale for each index")
        for part in parts:
            require(
                part.rank == first.rank and assume_equal((*part.shape[:axis], *part.shape[axis + 1 :]), others),
                f"cannot concatenate {first} and {part} along axis {axis}",
            )
            if part.element != result:
                rescalable = part.dtype == result.dtype and part.quantization and result.quantization
                require(rescalable, f"cannot concatenate {part.element} into {result}")
                require_one_scale(part, result)
        # The other extents are equal, so a number in any part stands for a symbol in the first.
        columns = zip(*(part.shape for part in parts), strict=True)
        shape = [next((n for n in column if isinstance(n, int)), column[0]) for column in columns]
        return result.of_shape((*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :]))

    def evaluate(self, *parts: Tensor) -> Array:
        result = self.result or parts[0].element

        def stored(part: Tensor) -> Array:
            if part.element == result:
                return part.array
            factor, offset = self.rescaling(part.element, result)
            steps = round_half_away(part.array.astype(np.float32) * factor + offset)
            return result.saturate(steps.astype(np.float64) + result.zero_point)

        return np.concatenate([stored(part) for part in parts], self.axis)

    @staticmethod
    def rescaling(part: Element, result: Element) -> tuple[np.float32, np.float32]:
        """The factor and the offset that turn an input's codes into output steps."""
        factor = np.float32(part.scale) * (np.float32(1) / np.float32(result.scale))
        return factor, np.float32(-part.zero_point) * factor


class PadMode(Choice):
    CONSTANT = enum.auto()
    REFLECT = enum.auto()
    """Mirrored about the edge element, which is not repeated."""
    SYMMETRIC = enum.auto()
    """Mirrored with the edge element repeated."""
    EDGE = enum.auto()
    WRAP = enum.auto()


@dataclass(frozen=True)
class Pad(Operator):
    padding: Padding
    value: float = 0
    """A real number, so that by default a quantized tensor is padded with its zero point."""
    mode: PadMode = PadMode.CONSTANT

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.padding) == x.rank, f"{x} needs {x.rank} pairs of padding, not {len(self.padding)}")
        require(all(assume_at_least(n, 0) for pair in self.padding for n in pair), "padding must not be negative")
        require_one_scale(x)
        if self.mode is not PadMode.CONSTANT:
            extents = [extent for extent, pair in zip(x.shape, self.padding, strict=True) if pair != (0, 0)]
            require(all(assume_at_least(n, 1) for n in extents), f"an empty axis of {x} has nothing to repeat")
        return x.with_shape(before + n + after for n, (before, after) in zip(x.shape, self.padding, strict=True))

    def evaluate(self, x: Tensor) -> Array:
        if self.mode is not PadMode.CONSTANT:
            padded = x.array
            for axis, extent in enumerate(x.shape):
                padded = padded.take(self.origins(axis, extent), axis)
            return padded
        padded = np.full(self.infer(x.type).static_shape, x.element.encode(self.value))
        padded[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, self.padding, strict=True))] = x.array
        return padded

    def origins(self, axis: int, extent: int) -> Array:
        """For a mode that repeats the input, the index that each output index along an axis is a copy of."""
        before, after = map(int, self.padding[axis])
        return np.pad(np.arange(extent, dtype=np.int32), (before, after), self.mode.name.lower())  # type: ignore[call-overload]
