"""The primitives whose steps depend on each other: running sums, scatters, searches, sorting and suppression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from ulna.graph import Dimension, Shape
from ulna.graph.dimensions import ceiling_divide, product
from ulna.lowering.expression import Expression, maximum, minimum, select
from ulna.lowering.functions import exp
from ulna.lowering.primitives import Primitive
from ulna.lowering.views import View

LARGEST = 2**31 - 1
MOST_PARTS = 64
"""Of the rows of one procedure. It bounds both the threads that can share them, and the working memory."""
WIDEST_VECTOR = 16


@dataclass(frozen=True, eq=False)
class Procedure(Primitive):
    """Sequential work on each of some independent rows.

    Unlike other primitives, it may read what it has written, and each row must run exactly once. It takes no
    epilogue: `expression` is the bare result, unless the class says otherwise. Where it has several results, they
    are slices of the one `output`. A view from `working_memory` is one that nothing else touches.
    """

    takes_epilogue: ClassVar[bool] = False


@dataclass(frozen=True, eq=False)
class Scan(Procedure):
    """Running sums along the middle axis of [rows, length, width]. Those of floats keep their digits at any length."""

    operand: Expression
    exclusive: bool
    """Whether a term is left out of its own sum."""


@dataclass(frozen=True, eq=False)
class Scatter(Procedure):
    """Changes some elements of an output [rows, extent, width] that earlier primitives have filled.

    At each place of [rows, count, width], in order, the element that `positions` names along the middle axis becomes
    `expression`, in which the result is that element as it stands. The output's lines may overlap in memory.
    """

    positions: View
    """int32 [rows, count, width]. A backend limits them to the extent."""


@dataclass(frozen=True, eq=False)
class Find(Procedure):
    """The output is int32 [1 + length]: how many of the bool `marks` [length] are true, and then their indices.

    The rest of it is not written.
    """

    marks: View


@dataclass(frozen=True, eq=False)
class Sort(Procedure):
    """The output is int32 [*rows, count]: the indices of the largest keys, largest first, equal ones in order."""

    keys: Expression
    """int32 or int64, over [*rows, length]."""
    length: Dimension
    """At least the count."""
    heap: View
    """Working memory, int64 [count]."""


@dataclass(frozen=True, eq=False)
class Suppress(Procedure):
    """Non-max suppression, as `ops.detection.NonMaxSuppression` defines it.

    The output is int32 [images, classes, 1 + 2 * limit]: how many boxes are taken, `limit` places for their indices,
    and as many for the bits of their scores. Places beyond the count are not written.
    """

    boxes: View
    """float32 [images, boxes, 4]: two opposite corners."""
    scores: Expression
    """float32, over [images, classes, boxes]."""
    limit: Dimension
    overlap_threshold: Expression
    score_threshold: Expression
    decay: Expression
    """-1 / (2 * sigma), or zero. All three are float32 over no axes."""
    is_soft: bool
    """Whether the decay may be other than zero."""
    queue: View
    """Working memory, int64 [boxes]: an `entry` for each box that still stands."""
    taken: View
    """Working memory, float32 [4, limit + WIDEST_VECTOR]: the `sides` of the boxes that are taken."""
    met: View
    """Working memory, int32 [boxes], empty unless it is soft: how many taken boxes have lowered each score."""

    @staticmethod
    def decayed(score: Expression, overlap: Expression, decay: Expression) -> Expression:
        return score * exp(overlap * decay * overlap)


def rows_in_a_part(rows: Shape) -> Dimension:
    """Rows are dealt in order into parts. Those of a part run one after another, and share working memory."""
    return product(rows) // MOST_PARTS + 1


def working_memory(dtype: DTypeLike, rows: Shape, *shape: Dimension) -> View:
    """[parts, *shape]."""
    return View.allocate(np.dtype(dtype), (ceiling_divide(product(rows), rows_in_a_part(rows)), *shape))


def ordered_bits(bits: Expression) -> Expression:
    """A float's bits, as a signed integer with the same order. It is its own inverse, but that -0 becomes 0."""
    magnitude = 2 ** (8 * bits.dtype.itemsize - 1) - 1
    return select(bits < 0, -(bits & magnitude), bits)


def entry(key: Expression, index: Expression) -> Expression:
    """An int32 key and its index as one int64, which is larger for a larger key, and else for a lower index."""
    return key.cast(np.int64) << 32 | (LARGEST - index.cast(np.int32)).cast(np.int64)


def key_of(entry: Expression) -> Expression:
    return (entry >> 32).cast(np.int32)


def index_of(entry: Expression) -> Expression:
    return LARGEST - entry.cast(np.int32)


def score_entry(score: Expression, index: Expression) -> Expression:
    return entry(ordered_bits(score.bitcast(np.int32)), index)


def score_of(entry: Expression) -> Expression:
    return ordered_bits(key_of(entry)).bitcast(np.float32)


def sides(*corners: Expression) -> Sequence[Expression]:
    """A box's top, left, bottom and right, from two opposite corners."""
    return [pick(corners[i], corners[i + 2]) for pick in (minimum, maximum) for i in (0, 1)]


def intersection_over_union(*both: Expression) -> Expression:
    """Of two boxes, given by the four `sides` of each."""
    own, other = both[:4], both[4:]
    height, width = (maximum(minimum(own[i + 2], other[i + 2]) - maximum(own[i], other[i]), 0) for i in (0, 1))
    area, other_area = ((bottom - top) * (right - left) for top, left, bottom, right in (own, other))
    shared = height * width
    return select(shared > 0, shared / (area + other_area - shared), 0)
