"""What must hold of primitives before they become code, checked without trust in the rules that made them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ulna import limits
from ulna.errors import UnsupportedError
from ulna.graph import Dimension
from ulna.graph.dimensions import assume_at_least, substitute
from ulna.lowering.expression import Access, Expression, walk
from ulna.lowering.primitives import Primitive, Repeat, Task

MOST_TURNS = 50_000
"""Of one loop. Each turn is written out in a table of calls, which past this takes longer than NumPy's whole run."""


def require_safe(routine: Sequence[Task | Repeat], turns: Sequence[Mapping[str, Dimension]] = ({},)) -> None:
    """Decline what is too large for kernels, and prove that each view of known geometry lies inside its buffer.

    Limits on symbolic sizes become assumptions, so sizes that break them come back here as numbers. Offsets are
    linear in a loop's index, so its first and last `turns` bound all the others.
    """
    for item in routine:
        if isinstance(item, Repeat):
            if not assume_at_least(MOST_TURNS, item.count):
                raise UnsupportedError(f"it takes {item.count:,} steps in turn, and the most is {MOST_TURNS:,}")
            ends = () if item.count == 0 else (0, item.count - 1)
            require_safe(item.body, [{**turn, item.index: end} for turn in turns for end in ends])
            continue
        for access in _accesses(item.primitive):
            size = access.view.buffer.size
            if not assume_at_least(limits.MOST_ELEMENTS, size):
                raise UnsupportedError(f"it needs a buffer of {size:,} elements, which is too large for kernels")
            assert all(_is_inside(access, turn) for turn in turns), f"{item.sources} would reach outside a buffer"


def _accesses(primitive: Primitive) -> Iterator[Access]:
    for _, member in primitive.members():
        if isinstance(member, Expression):
            yield from (node.detail for node in walk(member) if node.function == "load")
        else:
            yield Access(member)


def _is_inside(access: Access, turn: Mapping[str, Dimension]) -> bool:
    """True also where the geometry is not known."""
    view = access.view
    lowest = highest = substitute(view.offset, turn)
    for extent, stride in zip((*view.shape, *access.extents), (*view.strides, *access.steps), strict=True):
        extent = substitute(extent, turn)
        if not (isinstance(extent, int) and isinstance(stride, int) and extent):
            return True
        lowest, highest = lowest + min((extent - 1) * stride, 0), highest + max((extent - 1) * stride, 0)
    size = view.buffer.size
    return not (isinstance(lowest, int) and isinstance(size, int)) or (lowest >= 0 and highest < size)
