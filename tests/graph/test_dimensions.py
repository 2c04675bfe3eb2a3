"""Symbolic dimensions against plain integers."""

import contextlib
import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ulna import ModelError
from ulna.graph.dimensions import (
    UndecidableError,
    WatchedName,
    assume_equal,
    bounds,
    broadcast,
    ceiling_divide,
    maximum,
    minimum,
    substitute,
    symbol,
)

NAMES = ["n", "h", "w"]
STEPS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (min, minimum),
    "max": (max, maximum),
}
formulas = st.recursive(
    st.sampled_from(NAMES) | st.integers(-9, 12),
    lambda parts: st.tuples(st.sampled_from(list(STEPS)), parts, parts),
    max_leaves=8,
)
assignments = st.fixed_dictionaries({name: st.integers(0, 40) | st.integers(0, 2**31 - 1) for name in NAMES})
n, h, w = map(symbol, NAMES)


def both(formula, sizes):
    """The formula's value in integers, and as a dimension."""
    if not isinstance(formula, tuple):
        return (sizes[formula], symbol(formula)) if formula in NAMES else (formula, formula)
    step, left, right = formula
    (a, x), (b, y) = both(left, sizes), both(right, sizes)
    assume(b or step not in ("//", "%"))
    plain, symbolic = STEPS[step]
    return plain(a, b), symbolic(x, y)


@settings(max_examples=400)
@given(formulas, assignments)
def test_arithmetic_is_that_of_integers(formula, sizes):
    number, dimension = both(formula, sizes)
    assert substitute(dimension, sizes) == number
    assert substitute(substitute(dimension, {"h": sizes["h"]}), sizes) == number
    low, high = bounds(dimension)
    assert low <= number <= high


@settings(max_examples=150)
@given(formulas, formulas, assignments)
def test_a_comparison_is_right_or_undecided(left, right, sizes):
    (a, x), (b, y) = both(left, sizes), both(right, sizes)
    for compare in (operator.lt, operator.le, operator.gt, operator.ge):
        with contextlib.suppress(UndecidableError):
            assert compare(x, y) == compare(a, b)
    margins, watched = {}, {name: WatchedName(name) for name in NAMES}
    for name in watched.values():
        name.assumed = margins
    possible = assume_equal(*(substitute(side, {name: symbol(watched[name]) for name in NAMES}) for side in (x, y)))
    assert (possible and all(substitute(margin, sizes) >= 0 for margin in margins)) == (a == b)


def test_equal_formulas_have_one_form():
    assert (n + 1) * (n - 1) == n * n - 1
    assert n * h * w * 6 // (h * 2) == 3 * w * n
    assert ceiling_divide(ceiling_divide(h, 2), 2) == ceiling_divide(h, 4)
    assert (4 * n + 3) % 2 == 1
    assert type(n - n) is int


@pytest.mark.parametrize("question", [int, bool, range, lambda size: size > 3])
def test_an_open_question_raises(question):
    with pytest.raises(UndecidableError):
        question(n)


def test_broadcast():
    assert broadcast((n, 1, 3), (h, 1), (3,)) == (n, h, 3)
    assert substitute(broadcast((n,), (h,))[0], {"n": 1, "h": 7}) == 7
    with pytest.raises(ModelError):
        broadcast((n, 2), (3,))
