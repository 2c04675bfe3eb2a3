"""What must hold of primitives before they become code, checked without trust in the rules that made them.

A view of known geometry is proved here to lie inside its buffer. For any other, a backend checks the same margins
once it has the sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ulna import limits
from ulna.errors import UnsupportedError
from ulna.graph import Dimension
from ulna.graph.dimensions import substitute
from ulna.lowering.expression import Access, Expression, walk
from ulna.lowering.primitives import Primitive
from ulna.lowering.routine import Repeat, Statement, Task, bodies


def require_safe(routine: Sequence[Statement], turns: Sequence[Mapping[str, Dimension]] = ({},)) -> None:
    """Decline what is too large for kernels, and prove that each view of known geometry lies inside its buffer.

    Offsets are linear in a loop's index, so its first and last `turns` bound all the others.
    """
    for item in routine:
        if isinstance(item, Task):
            for access in accesses(item.primitive):
                size = access.view.buffer.size
                if isinstance(size, int) and size > limits.MOST_ELEMENTS:
                    raise UnsupportedError(f"it needs a buffer of {size:,} elements, which is too large for kernels")
                assert all(_is_inside(access, turn) for turn in turns), f"{item.sources} would reach outside a buffer"
        elif isinstance(item, Repeat) and isinstance(item.count, int) and all(isinstance(s, Task) for s in item.body):
            ends = (0, item.count - 1) if item.count else ()
            require_safe(item.body, [{**turn, item.index: end} for turn in turns for end in ends])
        else:
            for body in bodies(item):
                require_safe(body, turns)


def accesses(primitive: Primitive) -> Iterator[Access]:
    """All the memory that its kernel touches."""
    for _, member in primitive.members():
        if isinstance(member, Expression):
            yield from (node.detail for node in walk(member) if node.function == "load")
        else:
            yield Access(member)


def margin(
    access: Access, value: Callable[[Dimension], Any], least: Callable[..., Any], most: Callable[..., Any]
) -> Any:
    """Not negative if an access with some elements lies inside its buffer, in the arithmetic that is given."""
    view = access.view
    lowest = highest = value(view.offset)
    for extent, stride in zip((*view.shape, *access.extents), (*view.strides, *access.steps), strict=True):
        reach = most(value(extent) - 1, 0) * value(stride)
        lowest, highest = lowest + least(reach, 0), highest + most(reach, 0)
    return least(lowest, value(view.buffer.size) - 1 - highest)


def _is_inside(access: Access, turn: Mapping[str, Dimension]) -> bool:
    """True also where the geometry is not known."""
    view = access.view
    extents = (*view.shape, *access.extents)
    geometry = (*extents, *view.strides, *access.steps, view.buffer.size, view.offset)
    if not all(isinstance(part, int) or part.symbols <= turn.keys() for part in geometry):
        return True
    if not all(substitute(extent, turn) for extent in extents):
        return True
    return margin(access, lambda dimension: substitute(dimension, turn), min, max) >= 0
