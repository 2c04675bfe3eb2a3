"""Covering several axes with one loop, which makes for longer vectors and less arithmetic on indices."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ulna.graph import Dimension
from ulna.lowering.expression import Expression, walk
from ulna.lowering.views import View


class Axis(NamedTuple):
    """A loop. It may run past its own extent, through outer axes that continue it in every view."""

    number: int
    extent: Dimension


def loaded_views(*expressions: Expression) -> list[View]:
    return [node.detail.view for node in walk(*expressions) if node.function == "load"]


def merged_axes(
    axes: Iterable[Axis], stored: Sequence[View], expressions: Sequence[Expression], apart: Container[int] = ()
) -> list[Axis]:
    """The fewest loops for these axes, in their order. Those `apart`, or whose coordinate is used, keep their own."""
    views = [*stored, *loaded_views(*expressions)]
    counted = {node.detail for node in walk(*expressions) if node.function == "coordinate"}

    def continues(outer: Axis, inner: Axis) -> bool:
        are_free = not any(axis.number in apart or axis.number in counted for axis in (outer, inner))
        return are_free and all(v.strides[outer.number] == v.strides[inner.number] * inner.extent for v in views)

    merged: list[Axis] = []
    for axis in axes:
        if axis.extent == 1 and axis.number not in apart:
            continue
        if merged and continues(merged[-1], axis):
            merged[-1] = Axis(axis.number, merged[-1].extent * axis.extent)
        else:
            merged.append(axis)
    return merged
