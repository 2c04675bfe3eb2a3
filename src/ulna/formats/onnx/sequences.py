"""ONNX's sequences of tensors, which exist only at import.

A sequence of known length is a list of values. One whose length varies is held in tensors: a stack if its items have
one shape, or else the items joined along the one axis in which they differ, with a vector of their lengths. What
fits neither raises `UndecidableError`, and becomes a list when the model runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from ulna.formats import parameters, sizes, terms
from ulna.formats.sizes import Entry, SizeTable
from ulna.graph import Dimension, Element, Shape, Value, require
from ulna.graph.dimensions import UndecidableError, minimum
from ulna.graph.rewrite import apply
from ulna.ops import layouts
from ulna.ops.indexing import Gather
from ulna.ops.reduction import CumulativeSum, Reduce, Reduction

Layout: TypeAlias = Literal["list", "stack"] | int
"""An integer is the axis along which the items are joined."""


@dataclass(eq=False, repr=False, kw_only=True)
class TensorList(Value):
    """A sequence. No node may read it; of its type, only the element counts."""

    layout: Layout = "list"
    parts: tuple[Value, ...] = ()
    """The items, or their stack, or the joined items and their lengths."""
    chunk: Dimension | None = None
    """The length of every joined item but the last, if they have one."""
    follows: object = None
    """In a loop's body, what stands for the items of earlier turns. Then items can only be appended."""

    @property
    def length(self) -> Dimension:
        self.require_whole()
        return len(self.parts) if self.layout == "list" else self.parts[-1].shape[0]

    def require_whole(self) -> None:
        if self.follows:
            raise UndecidableError("a loop reads the sequence that it builds")

    def with_parts(self, parts: Iterable[Value], layout: Layout | None = None) -> TensorList:
        return replace(self, parts=tuple(parts), layout=self.layout if layout is None else layout, chunk=None, name="")

    def item_shapes(self) -> list[tuple[Dimension | None, ...]]:
        """With None for an extent that varies."""
        if self.layout == "list":
            return [item.shape for item in self.parts]
        shape = self.parts[0].shape
        return [shape[1:] if self.layout == "stack" else (*shape[: self.layout], None, *shape[self.layout + 1 :])]


def listing(element: Element, items: Iterable[Value] = ()) -> TensorList:
    sequence = TensorList(element.of_shape(()), parts=tuple(items))
    require(all(item.element == element for item in sequence.parts), "the items of a sequence differ in type")
    return sequence


def tensors_in(values: Iterable[Value]) -> list[Value]:
    """The values, with each sequence's parts in its place."""
    return [part for value in values for part in (value.parts if isinstance(value, TensorList) else [value])]


def refilled(models: Iterable[Value], tensors: Iterable[Value]) -> list[Value]:
    """The inverse of `tensors_in`, for values like the models. Tensors that are left over follow."""
    supply = iter(tensors)
    values = [
        model.with_parts([next(supply) for _ in model.parts]) if isinstance(model, TensorList) else next(supply)
        for model in models
    ]
    return [*values, *supply]


@dataclass(frozen=True)
class Form:
    """How tensors can hold some sequences."""

    layout: Literal["stack"] | int
    item: Shape
    """With 0 for the extent that varies."""

    @classmethod
    def of(cls, sequences: Iterable[TensorList], is_fixed: Callable[[Dimension], bool] = lambda _: True) -> Form:
        shapes = [shape for sequence in sequences for shape in sequence.item_shapes()]
        if len(set(map(len, shapes))) != 1:
            raise UndecidableError("the items of a sequence have no one rank")
        columns = [set(column) for column in zip(*shapes, strict=True)]
        fixed = [n if not others and n is not None and is_fixed(n) else None for n, *others in columns]
        if fixed.count(None) > 1:
            raise UndecidableError("the items of a sequence differ in more than one extent")
        return cls(fixed.index(None) if None in fixed else "stack", tuple(0 if n is None else n for n in fixed))

    def holding(self, sequence: TensorList) -> TensorList:
        """The same sequence in this form."""
        parts, axis = sequence.parts, self.layout
        if sequence.layout == axis:
            return sequence
        if isinstance(sequence.layout, int):
            raise UndecidableError("the items of a sequence differ in more than one extent")
        if not parts:
            empty = terms.filled((0, *self.item), 0, sequence.dtype)
            return self.holding(sequence.with_parts([empty], "stack"))
        if axis == "stack":
            return sequence.with_parts([layouts.stack(parts, 0)], axis)
        if sequence.layout == "list":
            lengths = sizes.of([item.shape[axis] for item in parts])
            return sequence.with_parts([layouts.concatenate(parts, axis), lengths], axis)
        count, *item = parts[0].shape
        lengths, item[axis] = terms.broadcast_to(sizes.of(item[axis]), [count]), count * item[axis]
        return sequence.with_parts([layouts.reshape(terms.move_axis(parts[0], 0, axis), item), lengths], axis)


def joined(head: TensorList, tail: TensorList) -> TensorList:
    """One sequence after the other."""
    require(head.element == tail.element, "the items of a sequence differ in type")
    if head.layout == tail.layout == "list" or not tail.parts:
        return head.with_parts((*head.parts, *tail.parts))
    form = Form.of([head, tail])
    if not head.parts:
        return head.with_parts(tail.parts, tail.layout)
    pairs = zip(form.holding(head).parts, form.holding(tail).parts, strict=True)
    axes = (0,) if form.layout == "stack" else (form.layout, 0)
    return head.with_parts(map(layouts.concatenate, pairs, axes), form.layout)


def item_at(table: SizeTable, sequence: TensorList, index: Entry) -> Value:
    """A negative index counts from the end."""
    count = sequence.length
    if isinstance(index, int) and isinstance(count, int):
        require(-count <= index < count, f"a sequence of {count} has no item {index}")
        if sequence.layout == "list":
            return sequence.parts[index]
    sequence = Form.of([sequence]).holding(sequence)

    def pick(x: Value) -> Value:
        if isinstance(index, Value):
            return apply(Gather(wraps_negative=True), x, index)
        return layouts.subscript(x, [index])

    if not isinstance(axis := sequence.layout, int):
        return pick(sequence.parts[0])
    whole, lengths = sequence.parts
    if sequence.chunk is None or isinstance(index, Value):
        start, length = (table.measured(pick(x)) for x in (apply(CumulativeSum(0, True, False), lengths), lengths))
    else:
        start = layouts.from_end(index, count) * sequence.chunk
        length = minimum(sequence.chunk, whole.shape[axis] - start)
    return layouts.slice_axes(whole, {axis: (start, length, 1)})


def concatenated(table: SizeTable, sequence: TensorList, axis: int, on_new_axis: bool) -> Value:
    require(sequence.length != 0, "the sequence is empty")
    if sequence.layout == "list":
        return (layouts.stack if on_new_axis else layouts.concatenate)(sequence.parts, axis)
    axis = layouts.normalized_axis(axis, len(sequence.item_shapes()[0]) + on_new_axis)
    if isinstance(own := sequence.layout, int) and (on_new_axis or own != axis):
        # The reshape fails unless every item is as long as the longest.
        whole, lengths = sequence.parts
        longest = parameters.larger(layouts.reshape(apply(Reduce(Reduction.MAXIMUM, (0,)), lengths), ()), 0)
        shape = (*whole.shape[:own], sequence.length, table.measured(longest), *whole.shape[own + 1 :])
        sequence = sequence.with_parts([terms.move_axis(layouts.reshape(whole, shape), own, 0)], "stack")
    if on_new_axis:
        return terms.move_axis(sequence.parts[0], 0, axis)
    return Form(axis, ()).holding(sequence).parts[0]


def in_chunks(x: Value, axis: int, chunk: Dimension) -> TensorList:
    """A tensor cut into items of one length, of which the last may be shorter."""
    extent = x.shape[axis]
    starts = terms.multiply(terms.positions((extent + chunk - 1) // chunk), chunk)
    lengths = terms.smaller(terms.subtract(extent, starts), chunk)
    return replace(listing(x.element), layout=axis, parts=(x, terms.cast(lengths, np.int64)), chunk=chunk)


def reconciled(one: Value, other: Value, is_fixed: Callable[[Dimension], bool]) -> tuple[Value, Value]:
    """The results of two branches. Sequences come in one layout, with as many parts."""
    if not isinstance(one, TensorList) or not isinstance(other, TensorList):
        require(not isinstance(one, TensorList) and not isinstance(other, TensorList), "only one gives a sequence")
        return one, other
    if one.follows is not other.follows:
        raise UndecidableError("only one branch keeps the sequence that a loop builds")
    if one.layout == other.layout == "list" and len(one.parts) == len(other.parts):
        return one, other
    form = Form.of([one, other], is_fixed)
    return form.holding(one), form.holding(other)
