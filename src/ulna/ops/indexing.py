"""Operators that read or write the positions that another tensor names, and those that make such tensors."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulna.errors import InputError
from ulna.graph import Dimension, Element, Operator, Symbolic, Tensor, TensorType, Value, constant, require
from ulna.graph.dimensions import assume_at_least, assume_equal, symbol
from ulna.graph.rewrite import apply
from ulna.graph.types import DType, is_float
from ulna.ops.elementwise import require_one_scale
from ulna.ops.movement import require_axis
from ulna.records import Array, Choice


def _require_integers(indices: TensorType) -> None:
    require(indices.dtype.kind in "iu", f"indices must be integers, not {indices.dtype}")


@dataclass(frozen=True, kw_only=True)
class Indexing(Operator):
    """Takes a tensor and integer indices into it. An index out of range fails the run."""

    wraps_negative: bool = False
    """Whether a negative index counts from the end, instead of being out of range."""

    def positions(self, indices: Array, extent: int) -> Array:
        """The indices as checked offsets into an axis."""
        outside = (indices < (-extent if self.wraps_negative else 0)) | (indices >= extent)
        if np.any(outside):
            raise InputError(f"the index {indices[outside].flat[0]} is out of range for an axis of extent {extent}")
        return indices.astype(np.intp) % max(extent, 1)

    def coordinates(self, indices: Array, shape: Sequence[int]) -> tuple[Array, ...]:
        """One array of positions for each entry of the indices' last axis."""
        return tuple(self.positions(indices[..., axis], shape[axis]) for axis in range(indices.shape[-1]))

    def along(self, axis: int, indices: Array, extent: int) -> tuple[Array, ...]:
        """Each index's own coordinates, with the one on `axis` replaced by the index."""
        own = np.indices(indices.shape, sparse=True)
        return (*own[:axis], self.positions(indices, extent), *own[axis + 1 :])


def _require_operands(x: TensorType, indices: TensorType, batch_rank: int = 0) -> None:
    _require_integers(indices)
    require_one_scale(x)
    require(
        0 <= batch_rank <= min(x.rank, indices.rank) and assume_equal(x.shape[:batch_rank], indices.shape[:batch_rank]),
        f"{x} and the indices {indices} do not share {batch_rank} batch axes",
    )


def _addressed_shape(x: TensorType, indices: TensorType, batch_rank: int) -> tuple[Dimension, ...]:
    """The shape of what indices address when their last axis holds coordinates."""
    _require_operands(x, indices, batch_rank)
    require(
        indices.rank > batch_rank and 0 < int(indices.shape[-1]) <= x.rank - batch_rank,
        f"the indices {indices} do not hold coordinates of {x}",
    )
    return (*indices.shape[:-1], *x.shape[batch_rank + int(indices.shape[-1]) :])


def _require_element_indices(x: TensorType, indices: TensorType, axis: int) -> None:
    _require_operands(x, indices)
    require_axis(x, axis)
    require(
        indices.rank == x.rank
        and all(assume_at_least(x.shape[other], indices.shape[other]) for other in range(x.rank) if other != axis),
        f"the indices {indices} do not fit {x}",
    )


@dataclass(frozen=True)
class Gather(Indexing):
    """Replaces an axis by the indices' axes. The first `batch_rank` axes of both inputs go together."""

    axis: int = 0
    batch_rank: int = 0

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require_axis(x, self.axis)
        _require_operands(x, indices, self.batch_rank)
        require(self.batch_rank <= self.axis, f"axis {self.axis} is one of the {self.batch_rank} batch axes")
        return x.with_shape((*x.shape[: self.axis], *indices.shape[self.batch_rank :], *x.shape[self.axis + 1 :]))

    def evaluate(self, x: Tensor, indices: Tensor) -> Array:
        positions, batch = self.positions(indices.array, x.shape[self.axis]), self.batch_rank
        gathered = np.empty((*x.shape[: self.axis], *indices.shape[batch:], *x.shape[self.axis + 1 :]), x.array.dtype)
        for item in np.ndindex(x.shape[:batch]):
            gathered[(*item, ...)] = x.array[item].take(positions[item], self.axis - batch)
        return gathered


@dataclass(frozen=True)
class GatherND(Indexing):
    """The indices' last axis holds coordinates in the axes of x that follow the batch axes."""

    batch_rank: int = 0

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return x.with_shape(_addressed_shape(x, indices, self.batch_rank))

    def evaluate(self, x: Tensor, indices: Tensor) -> Array:
        batch = np.indices(indices.shape[:-1], sparse=True)[: self.batch_rank]
        places = (*batch, *self.coordinates(indices.array, x.shape[self.batch_rank :]))
        return np.asarray(x.array[places], x.array.dtype)


@dataclass(frozen=True)
class GatherElements(Indexing):
    """For each index, the element of x at the index's own coordinates, except along `axis`."""

    axis: int = 0

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _require_element_indices(x, indices, self.axis)
        return x.with_shape(indices.shape)

    def evaluate(self, x: Tensor, indices: Tensor) -> Array:
        return x.array[self.along(self.axis, indices.array, x.shape[self.axis])]


class Merge(Choice):
    """How a scattered value meets the one in its place. With UPDATE, the last of several wins."""

    UPDATE = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Scatter(Indexing):
    """Takes a tensor, indices and updates, and gives a changed copy. Arithmetic is on real values."""

    merge: Merge = Merge.UPDATE

    def require_updates(self, x: TensorType, updates: TensorType, shape: tuple[Dimension, ...]) -> None:
        require(updates.element == x.element, f"cannot scatter {updates.element} into {x.element}")
        require(assume_equal(updates.shape, shape), f"the indices address {list(shape)}, but the updates are {updates}")
        require(x.dtype != bool or self.merge is not Merge.SUBTRACT, "cannot subtract bool")

    def scattered(self, x: Tensor, places: tuple[Array, ...], updates: Tensor) -> Array:
        if self.merge is Merge.UPDATE:
            changed = x.array.copy()
            changed[places] = updates.array
            return changed
        changed = x.real().copy()
        getattr(np, self.merge.name.lower()).at(changed, places, updates.real())
        return x.element.encode(changed)


@dataclass(frozen=True)
class ScatterND(Scatter):
    """Writes what `GatherND` would read."""

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        self.require_updates(x, updates, _addressed_shape(x, indices, 0))
        return x

    def evaluate(self, x: Tensor, indices: Tensor, updates: Tensor) -> Array:
        return self.scattered(x, self.coordinates(indices.array, x.shape), updates)


@dataclass(frozen=True)
class ScatterElements(Scatter):
    """Writes what `GatherElements` would read."""

    axis: int = 0

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        _require_element_indices(x, indices, self.axis)
        self.require_updates(x, updates, indices.shape)
        return x

    def evaluate(self, x: Tensor, indices: Tensor, updates: Tensor) -> Array:
        return self.scattered(x, self.along(self.axis, indices.array, x.shape[self.axis]), updates)


@dataclass(frozen=True)
class UpdateSlice(Operator):
    """Takes a tensor, a block to write over it, and the block's corner, which is moved until the block fits."""

    def infer(self, x: TensorType, update: TensorType, corner: TensorType) -> TensorType:
        _require_integers(corner)
        require_one_scale(x)
        require(assume_equal(corner.shape, (x.rank,)), f"{corner} is not a position in {x}")
        require(
            update.element == x.element and update.rank == x.rank and all(map(assume_at_least, x.shape, update.shape)),
            f"the update {update} does not fit into {x}",
        )
        return x

    def evaluate(self, x: Tensor, update: Tensor, corner: Tensor) -> Array:
        starts = np.clip(corner.array.astype(np.int64), 0, np.subtract(x.shape, update.shape))
        changed = x.array.copy()
        changed[tuple(slice(start, start + n) for start, n in zip(starts, update.shape, strict=True))] = update.array
        return changed


@dataclass(frozen=True)
class ReverseSequence(Operator):
    """Takes a tensor and a length for each item of its batch, and reverses that many leading elements of each."""

    batch_axis: int
    sequence_axis: int

    def infer(self, x: TensorType, lengths: TensorType) -> TensorType:
        _require_integers(lengths)
        require_one_scale(x)
        require_axis(x, self.batch_axis)
        require_axis(x, self.sequence_axis)
        require(self.batch_axis != self.sequence_axis, "the batch axis is also the sequence axis")
        require(assume_equal(lengths.shape, (x.shape[self.batch_axis],)), f"the lengths {lengths} do not fit {x}")
        return x

    def evaluate(self, x: Tensor, lengths: Tensor) -> Array:
        axes, extent = (self.batch_axis, self.sequence_axis), x.shape[self.sequence_axis]
        changed = x.array.copy()
        for sequence, length in zip(np.moveaxis(changed, axes, (0, 1)), lengths.array.tolist(), strict=True):
            if not 0 <= length <= extent:
                raise InputError(f"the length {length} is out of range for sequences of {extent}")
            sequence[:length] = sequence[:length][::-1].copy()
        return changed


@dataclass(frozen=True)
class OneHot(Operator):
    """Takes indices and the two values "on" and "off". An index out of range turns nothing on."""

    depth: Dimension
    axis: int
    """The place of the new axis in the output."""
    wraps_negative: bool = False

    def infer(self, indices: TensorType, on: TensorType, off: TensorType) -> TensorType:
        _require_integers(indices)
        require_one_scale(on)
        require(0 <= self.axis <= indices.rank, f"the indices {indices} cannot get an axis {self.axis}")
        require(on.element == off.element and on.size == off.size == 1, "on and off must be two numbers of one type")
        return on.with_shape((*indices.shape[: self.axis], self.depth, *indices.shape[self.axis :]))

    def evaluate(self, indices: Tensor, on: Tensor, off: Tensor) -> Array:
        wanted, classes = indices.array.astype(np.int64)[..., None], np.arange(int(self.depth))
        hot = (wanted == classes) | (self.wraps_negative & (wanted == classes - len(classes)))
        return np.where(np.moveaxis(hot, -1, self.axis), on.array.reshape(()), off.array.reshape(()))


@dataclass(frozen=True)
class Range(Operator):
    """`start + index * step` for `count` indices. It has no input."""

    start: Dimension | float
    count: Dimension
    step: Dimension | float
    dtype: DType

    def infer(self) -> TensorType:
        whole = all(isinstance(number, int | Symbolic) for number in (self.start, self.step))
        require(
            is_float(self.dtype) or (self.dtype.kind in "iu" and whole),
            f"cannot count from {self.start} in steps of {self.step} in {self.dtype}",
        )
        return Element(self.dtype).of_shape([self.count])

    @property
    def working_type(self) -> Any:
        """What the arithmetic is done in."""
        return (np.float64 if self.dtype.itemsize == 8 else np.float32) if is_float(self.dtype) else np.int64

    def evaluate(self) -> Array:
        wide = self.working_type
        return (np.arange(int(self.count)).astype(wide) * wide(self.step) + wide(self.start)).astype(self.dtype)


@dataclass(frozen=True)
class NonZero(Operator):
    """The int64 coordinates of the elements that are not zero, one row each, in row-major order."""

    count: Dimension
    """A symbol of its own: see `nonzero`."""

    def infer(self, x: TensorType) -> TensorType:
        require(isinstance(self.count, Symbolic) and self.count.name, "the number of non-zero elements must be open")
        return Element(np.dtype(np.int64)).of_shape((self.count, x.rank))

    def evaluate(self, x: Tensor) -> Array:
        return np.argwhere(x.real() != 0).astype(np.int64)


def nonzero(x: Value) -> Value:
    operator = NonZero(symbol())
    return apply(operator, x) if x.data is None else constant(operator.evaluate(x.tensor))
