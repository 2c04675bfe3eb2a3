"""Dimensions: integers, or polynomials over sizes that are known only at run time.

A `Symbolic` does arithmetic like an `int`, so shape code is written once for both. Two things differ.
`==` compares formulas, so False means "not known to be equal": validate with `assume_equal` instead.
Any other question without a provable answer (`<`, `bool`, `int`) raises `UndecidableError`, on which
the layer is compiled when the model runs, for the real sizes.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NoReturn, TypeAlias

from ulna.errors import ModelError, UnsupportedError
from ulna.forking import cached_property
from ulna.limits import MOST_ELEMENTS
from ulna.records import Record

Dimension: TypeAlias = "int | Symbolic"
Shape: TypeAlias = "tuple[Dimension, ...]"
Sizes: TypeAlias = Mapping[str, int]

LARGEST_SIZE = MOST_ELEMENTS
"""A symbol stands for a size from 0 to this."""


class UndecidableError(UnsupportedError):
    """The answer depends on the value of a symbol."""


@dataclass(frozen=True)
class Factor(Record):
    """A symbol, or an operation that does not distribute over a polynomial."""

    kind: Literal["symbol", "//", "min", "max"]
    name: str = ""
    operands: Shape = ()

    @cached_property
    def text(self) -> str:
        if self.kind == "symbol":
            return self.name
        left, right = self.operands
        return f"(({left})//({right}))" if self.kind == "//" else f"{self.kind}({left}, {right})"

    def __hash__(self) -> int:
        return hash(self.text)

    def substitute(self, sizes: Mapping[str, Dimension]) -> Dimension:
        if self.kind == "symbol":
            return sizes[self.name] if self.name in sizes else symbol(self.name)
        left, right = (substitute(operand, sizes) for operand in self.operands)
        if self.kind == "//":
            return 0 if right == 0 else left // right
        return minimum(left, right) if self.kind == "min" else maximum(left, right)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        if self.kind == "symbol":
            return 0, LARGEST_SIZE
        (low, high), (other_low, other_high) = map(bounds, self.operands)
        if self.kind != "//":
            pick = min if self.kind == "min" else max
            return pick(low, other_low), pick(high, other_high)
        if other_low == other_high:
            return low // other_low, high // other_low
        reach = max(abs(low), abs(high))
        return 0 if low >= 0 and other_low >= 0 else -reach, reach


Product: TypeAlias = tuple[Factor, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Symbolic(Record):
    """A sum of products in a canonical order. Never a plain number: arithmetic returns an `int` for those."""

    terms: tuple[tuple[Product, int], ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Symbolic and self.terms == other.terms)

    def __add__(self, other: Dimension) -> Dimension:
        if type(other) is int:  # Only the constant term changes, which comes first.
            has_constant = not self.terms[0][0]
            constant = other + self.terms[0][1] * has_constant
            return Symbolic((((), constant),) * bool(constant) + self.terms[has_constant:]) if other else self
        return _polynomial((*self.terms, *_terms(other)))

    def __mul__(self, other: Dimension) -> Dimension:
        if isinstance(other, int):
            if other == 1:
                return self
            return Symbolic(tuple([(factors, weight * other) for factors, weight in self.terms])) if other else 0
        return _polynomial([(p + q, a * b) for p, a in self.terms for q, b in _terms(other)])

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dimension:
        return self * -1

    def __sub__(self, other: Dimension) -> Dimension:
        return 0 if other is self else self + -other

    def __rsub__(self, other: Dimension) -> Dimension:
        return -self + other

    def __floordiv__(self, other: Dimension) -> Dimension:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dimension) -> Dimension:
        return _divide(other, self)

    def __mod__(self, other: Dimension) -> Dimension:
        return self - self // other * other

    def __rmod__(self, other: Dimension) -> Dimension:
        return other - other // self * self

    def __ge__(self, other: Dimension) -> bool:
        low, high = bounds(self - other)
        return low >= 0 if low >= 0 or high < 0 else self._undecidable()

    def __gt__(self, other: Dimension) -> bool:
        return self >= other + 1

    def __lt__(self, other: Dimension) -> bool:
        return not self >= other

    def __le__(self, other: Dimension) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def _undecidable(self) -> NoReturn:
        raise UndecidableError(f"the size {self} is not known until the model runs")

    __index__ = __int__ = __float__ = _undecidable

    @cached_property
    def name(self) -> str | None:
        """The symbol's name, if this is one symbol and nothing more."""
        factor = _lone_factor(self)
        return factor.name if factor and factor.kind == "symbol" else None

    @cached_property
    def symbols(self) -> frozenset[str]:
        factors = [factor for product, _ in self.terms for factor in product]
        nested = [operand.symbols for f in factors for operand in f.operands if isinstance(operand, Symbolic)]
        return frozenset(factor.name for factor in factors if factor.kind == "symbol").union(*nested)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        low: float = 0
        high: float = 0
        for factors, weight in self.terms:
            ends: Sequence[float] = (weight,)
            for factor in factors:
                ends = [end * bound for end in (min(ends), max(ends)) for bound in factor.bounds]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def __repr__(self) -> str:
        terms = [
            "*".join([str(weight)] * (weight != 1 or not product) + [factor.text for factor in product])
            for product, weight in reversed(self.terms)
        ]
        return " + ".join(terms).replace("+ -", "- ")


def symbol(name: str | None = None) -> Symbolic:
    """The size called name, or with no name a new one that equals no other."""
    if name and not name.isprintable():  # It comes from a file, and is shown wherever a shape is.
        name = name.encode("unicode_escape").decode()
    return _of(Factor("symbol", name or f"size_{os.urandom(4).hex()}"))


def substitute(dimension: Dimension, sizes: Mapping[str, Dimension]) -> Dimension:
    """Replace the symbols that `sizes` names."""
    if not isinstance(dimension, Symbolic):
        return dimension
    total: Dimension = 0
    for factors, weight in dimension.terms:
        total += weight * product([factor.substitute(sizes) for factor in factors])
    return total


def symbols_in(*shapes: Shape) -> set[str]:
    return {name for shape in shapes for extent in shape if isinstance(extent, Symbolic) for name in extent.symbols}


def product(dimensions: Sequence[Dimension]) -> Dimension:
    return math.prod(dimensions)


def bounds(dimension: Dimension) -> tuple[float, float]:
    """An interval that holds every value that the dimension can take."""
    return dimension.bounds if isinstance(dimension, Symbolic) else (int(dimension), int(dimension))


def minimum(left: Dimension, right: Dimension) -> Dimension:
    return _extreme("min", left, right)


def maximum(left: Dimension, right: Dimension) -> Dimension:
    return _extreme("max", left, right)


def ceiling_divide(dividend: Dimension, divisor: Dimension) -> Dimension:
    return (dividend + divisor - 1) // divisor


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's broadcasting rule. Where a symbol may turn out to be 1, the result allows for it."""
    rank = max(map(len, shapes))
    result = []
    for column in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        extents = list(dict.fromkeys(extent for extent in column if extent != 1)) or [1]
        fixed = [extent for extent in extents if isinstance(extent, int)]
        if len(fixed) > 1:
            raise ModelError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
        result.append(extent := fixed[0] if fixed else functools.reduce(maximum, extents))
        for other in extents:
            assume_broadcasts(other, extent)
    return tuple(result)


class WatchedName(str):
    """A symbol's name that notes what is assumed of the formulas that it is part of. See `conditions`."""

    assumed: dict[Symbolic, None]


def assume_at_least(dimension: Dimension, least: Dimension) -> bool:
    """False if dimension < least for certain. An open case is checked when the sizes are known."""
    margin = dimension - least
    low, high = bounds(margin)
    if low < 0 <= high and isinstance(margin, Symbolic) and isinstance(name := min(margin.symbols), WatchedName):
        name.assumed[margin] = None
    return high >= 0


def assume_broadcasts(extent: Dimension, result: Dimension) -> bool:
    """False if the extent is for certain neither 1 nor the result."""
    if extent == result or extent == 1:
        return True
    return assume_at_least(maximum(result, 1), extent) and assume_at_least(0, (extent - 1) * (result - extent))


def assume_equal(left: Dimension | Shape, right: Dimension | Shape) -> bool:
    """False if two dimensions, or two shapes, differ for certain. An open case is checked later."""
    if left == right:
        return True
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(assume_equal, left, right))
    assert not isinstance(left, tuple) and not isinstance(right, tuple)
    return assume_at_least(left, right) and assume_at_least(right, left)


def _terms(dimension: Dimension) -> tuple[tuple[Product, int], ...]:
    return dimension.terms if isinstance(dimension, Symbolic) else (((), int(dimension)),)


def _of(factor: Factor) -> Symbolic:
    return Symbolic((((factor,), 1),))


def _lone_factor(dimension: Dimension) -> Factor | None:
    match _terms(dimension):
        case (((factor,), 1),):
            return factor
    return None


def _polynomial(terms: Sequence[tuple[Product, int]]) -> Dimension:
    weights: dict[Product, int] = {}
    for factors, weight in terms:
        if len(factors) > 1:
            factors = tuple(sorted(factors, key=attrgetter("text")))
        weights[factors] = weights.get(factors, 0) + weight
    kept = sorted((term for term in weights.items() if term[1]), key=lambda term: [f.text for f in term[0]])
    return Symbolic(tuple(kept)) if any(factors for factors, _ in kept) else weights.get((), 0)


def _divide(dividend: Dimension, divisor: Dimension) -> Dimension:
    if isinstance(divisor, Symbolic):
        exact = _divide_exactly(dividend, divisor)
        return _of(Factor("//", operands=(dividend, divisor))) if exact is None else exact
    divisor = int(divisor)
    if divisor < 0:
        return -dividend // -divisor
    whole = _polynomial([(factors, weight // divisor) for factors, weight in _terms(dividend)])
    rest = dividend - whole * divisor
    if not isinstance(rest, Symbolic):
        return whole
    common = math.gcd(divisor, *(weight for factors, weight in rest.terms if factors))
    rest, divisor = (
        _polynomial([(factors, weight // common) for factors, weight in rest.terms]),
        divisor // common,
    )
    offset = dict(_terms(rest)).get((), 0)
    inner = _lone_factor(rest - offset)
    if inner and inner.kind == "//" and isinstance(inner_divisor := inner.operands[1], int):
        return whole + (inner.operands[0] + offset * inner_divisor) // (inner_divisor * divisor)
    return whole + _of(Factor("//", operands=(rest, divisor)))


def _divide_exactly(dividend: Dimension, divisor: Symbolic) -> Dimension | None:
    """Long division, or None if it leaves a remainder."""

    def leading(dimension: Dimension) -> tuple[Product, int]:
        return max(_terms(dimension), key=lambda term: (len(term[0]), [f.text for f in reversed(term[0])]))

    quotient: Dimension = 0
    factors, weight = leading(divisor)
    while dividend != 0:
        top_factors, top_weight = leading(dividend)
        remaining = list(top_factors)
        for factor in factors:
            if factor not in remaining:
                return None
            remaining.remove(factor)
        if top_weight % weight:
            return None
        step = _polynomial([(tuple(remaining), top_weight // weight)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _extreme(kind: Literal["min", "max"], left: Dimension, right: Dimension) -> Dimension:
    for small, large in ((left, right), (right, left)):
        lower, upper = _lone_factor(small), _lone_factor(large)
        if (
            bounds(large - small)[0] >= 0
            or (lower and lower.kind == "min" and large in lower.operands)
            or (upper and upper.kind == "max" and small in upper.operands)
        ):
            return small if kind == "min" else large
    return _of(Factor(kind, operands=tuple(sorted((left, right), key=str))))
