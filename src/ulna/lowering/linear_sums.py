"""The cheapest exact form of an 8-bit sum: two products, a bias and a shift.

The defined rule rounds up to five times, but it has only 65,536 pairs of inputs. Very few of them come close to
a tie, so some linear function usually puts them all on the right side. It is searched for, and tried on every pair.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Tensor
from ulna.graph.types import code_range
from ulna.lowering.expression import Expression
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.tables import all_codes

_SEARCH_RADIUS = 4
"""How far from the nearest integer each factor may be."""
_CLOSEST_PAIRS = 128
"""How many of the pairs nearest to a tie, on either side of it, choose among the factors."""


@dataclass(frozen=True)
class LinearSum:
    left: int
    right: int
    bias: int
    places: int

    def codes(self, a: Expression, b: Expression) -> Expression:
        """The output's codes, yet to be saturated, given the inputs' int32 steps from their zero points."""
        # They fit int16, in which a vector saturates twice as many.
        return ((a * self.left + b * self.right + self.bias) >> 16).cast(np.int16) >> (self.places - 16)


@functools.lru_cache(maxsize=256)
def linear_sum(operator: Binary, left: Element, right: Element) -> LinearSum | None:
    """A form that equals an 8-bit `ADD` or `SUBTRACT` on all inputs, if one is found."""
    result = operator.result or left
    x, y = Tensor(all_codes(left.dtype)[:, None], left), Tensor(all_codes(right.dtype)[None], right)
    a, b, sign = x.centered(), y.centered(), -1 if operator.function is Arithmetic.SUBTRACT else 1
    ratios = np.array([left.scale, sign * right.scale]) / result.scale
    reach = np.abs(a).max() * abs(ratios[0]) + np.abs(b).max() * abs(ratios[1]) + abs(result.zero_point) + 2
    if (places := 30 - math.floor(math.log2(reach * 1.01))) < 16:
        return None

    # The bias must lift every sum to its step, and none to the next, except where saturation hides that.
    codes, (lowest, highest) = operator.evaluate(x, y).astype(np.int64), code_range(result.dtype)
    nearest = np.rint(ratios * 2**places).astype(np.int64)
    excess = a * nearest[0] + b * nearest[1] - ((codes - result.zero_point) << places)
    shortfall, overshoot = np.where(codes > lowest, -excess, -(2**40)), np.where(codes < highest, excess, -(2**40))
    offsets = np.arange(-_SEARCH_RADIUS, _SEARCH_RADIUS + 1)
    needs = []
    for direction, gap in ((-1, shortfall), (1, overshoot)):
        rows, columns = np.divmod(np.argpartition(gap, -_CLOSEST_PAIRS, axis=None)[-_CLOSEST_PAIRS:], 256)
        change = offsets[:, None, None] * a[rows, 0] + offsets[:, None] * b[0, columns]
        needs.append((gap[rows, columns] + direction * change).max(axis=-1))
    best = np.unravel_index(np.argmin(needs[0] + needs[1]), needs[0].shape)
    left_factor, right_factor = map(int, nearest + offsets[list(best)])
    found = LinearSum(left_factor, right_factor, max(int(needs[0][best]), 0) + (result.zero_point << places), places)

    sums = (a * found.left + b * found.right + found.bias).astype(np.int32)
    return found if np.array_equal(result.saturate(sums >> places), codes) else None
