"""Buffers and strided views of them. Reshaping, slicing, transposing and broadcasting move no data."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulna.forking import cached_property
from ulna.graph import Dimension, Shape
from ulna.graph.dimensions import minimum, product
from ulna.graph.types import DType
from ulna.ops.windows import Window
from ulna.records import Array


class Role(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    CONSTANT = enum.auto()
    TEMPORARY = enum.auto()
    KEPT = enum.auto()
    """A temporary that a statement reads, swaps or extends, and that fusion must therefore leave."""


@dataclass(eq=False)
class Buffer:
    dtype: DType
    size: Dimension
    """In elements."""
    role: Role = Role.TEMPORARY
    position: int = 0
    """Among the graph's inputs or outputs."""
    data: Array | None = None
    """A constant's content, C-contiguous."""
    reuses: Buffer | None = None
    """For an output, an input whose memory and content it takes over if their shapes are equal."""


@dataclass(frozen=True)
class View:
    """The element at some coordinates is `buffer[offset + dot(coordinates, strides)]`."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Dimension = 0

    def __post_init__(self) -> None:
        # The stride of an axis of extent 1 means nothing; with one spelling, equal views compare equal.
        strides = tuple([0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)])
        object.__setattr__(self, "strides", strides)

    @classmethod
    def allocate(cls, dtype: DType, shape: Sequence[Dimension], role: Role = Role.TEMPORARY, position: int = 0) -> View:
        return cls.dense(Buffer(dtype, product(shape), role, position), shape)

    @classmethod
    def of_array(cls, array: Array) -> View:
        data = np.asarray(array, order="C")
        return cls.dense(Buffer(data.dtype, data.size, Role.CONSTANT, data=data), data.shape)

    @classmethod
    def dense(cls, buffer: Buffer, shape: Sequence[Dimension], offset: Dimension = 0) -> View:
        strides: list[Dimension] = [1] * len(shape)
        for axis in reversed(range(1, len(shape))):
            strides[axis - 1] = shape[axis] * strides[axis]
        return cls(buffer, tuple(shape), tuple(strides), offset)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def is_dense(self) -> bool:
        return self == View.dense(self.buffer, self.shape, self.offset)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        return self.offset == 0 and product(self.shape) == self.buffer.size and self.is_dense

    def broadcast(self, shape: Shape) -> View:
        """Repeat along new leading axes, and along axes of extent 1, also those that are 1 only at run time."""
        extra, strides = len(shape) - self.rank, list(self.strides)
        for axis, (own, extent) in enumerate(zip(self.shape, shape[extra:], strict=True)):
            if own != extent and not isinstance(own, int):
                strides[axis] *= minimum(own, 2) // 2
            else:
                assert own in (1, extent) or not isinstance(extent, int), f"{self.shape} does not broadcast to {shape}"
        return View(self.buffer, tuple(shape), (0,) * extra + tuple(strides), self.offset)

    def transpose(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def slice(self, axis: int, start: Dimension, count: Dimension, step: int = 1) -> View:
        """`count` indices of an axis. The step may be negative."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def region(self, starts: Sequence[Dimension], shape: Shape) -> View:
        steps = (start * stride for start, stride in zip(starts, self.strides, strict=True))
        return View(self.buffer, shape, self.strides, sum(steps, self.offset))

    def index(self, axis: int, position: Dimension) -> View:
        """One index of an axis, without that axis."""
        return self.slice(axis, position, 1).transpose([other for other in range(self.rank) if other != axis])

    def expand(self, axis: int, extent: Dimension = 1) -> View:
        """With a new axis, along which the elements repeat."""
        shape, strides = self.shape, self.strides
        return replace(
            self, shape=(*shape[:axis], extent, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:])
        )

    def windows(self, window: Window) -> View:
        """[batch, *space, channels], padded already, as [batch, *output space, channels, *window.size]."""
        unpadded = Window.valid(window.size, window.strides, window.dilations)
        batch, *space, channels = self.strides
        steps = [stride * step for stride, step in zip(space, window.strides, strict=True)]
        taps = [stride * step for stride, step in zip(space, window.dilations, strict=True)]
        shape = (self.shape[0], *unpadded.output_space(self.shape[1:-1]), self.shape[-1], *window.size)
        return View(self.buffer, shape, (batch, *steps, channels, *taps), self.offset)

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in the same order, or None if strides cannot express that."""
        if self.is_dense:
            return View.dense(self.buffer, shape, self.offset)
        runs: list[tuple[Dimension, Dimension]] = []  # Extent and stride of evenly spaced stretches.
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == extent * stride:
                runs[-1] = (runs[-1][0] * extent, stride)
            elif extent != 1:
                runs.append((extent, stride))
        strides: list[Dimension] = []
        covered: Dimension = 1
        for extent in reversed(shape):
            if extent != 1 and not runs:
                return None
            strides.append(runs[-1][1] * covered if runs else 0)
            covered *= extent
            if runs and covered == runs[-1][0]:
                runs.pop()
                covered = 1
        return None if runs else View(self.buffer, tuple(shape), tuple(reversed(strides)), self.offset)
