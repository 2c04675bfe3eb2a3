"""The primitive for one pass of a fast Fourier transform, and its arithmetic as expressions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulna.graph import Shape
from ulna.lowering.expression import Expression, literal, load
from ulna.lowering.functions import multiply_add
from ulna.lowering.primitives import Primitive
from ulna.lowering.views import View
from ulna.records import Array


@dataclass(frozen=True, eq=False)
class Butterflies(Primitive):
    """At each place, the Fourier transform of a few complex numbers, which all stay in registers.

    The input and the output are [radix, 2, *places], with the real part first. An input may have real parts alone.
    It is a map with many results that share their arithmetic, so it takes no epilogue.
    """

    takes_epilogue: ClassVar[bool] = False
    input: View
    twiddles: View | None
    """[count, 2, *places]: what the last `count` inputs are multiplied by first."""
    inverse: bool = False
    scale: float = 1.0
    """Of the results."""

    @property
    def places(self) -> Shape:
        return self.output.shape[2:]

    def results(self) -> list[list[tuple[View, Expression]]]:
        """For each number of the output, where each of its parts goes and what it is. Both are over the places."""
        terms = _numbers(self.input)
        for index, twiddle in enumerate(reversed(_numbers(self.twiddles) if self.twiddles else []), 1):
            terms[-index] = terms[-index].times(twiddle)
        spectrum = _transform(terms, 1 if self.inverse else -1)
        return [
            list(zip(views, number if self.scale == 1 else number.scaled(self.scale), strict=True))
            for views, number in zip(_parts(self.output), spectrum, strict=True)
        ]


def roots_of_unity(exponents: ArrayLike, order: int) -> Array:
    """exp(2 pi i * exponents / order) in complex128, and exact at quarter turns."""
    quarters, rest = np.divmod(4 * (np.asarray(exponents, np.int64) % order), order)
    return np.asarray(np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * rest / order))


class _Complex(NamedTuple):
    real: Expression
    imaginary: Expression

    def plus(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def minus(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def scaled(self, factor: float, onto: _Complex | None = None) -> _Complex:
        if onto is None:
            return _Complex(self.real * factor, self.imaginary * factor)
        return _Complex(*(multiply_add(part, factor, total) for part, total in zip(self, onto, strict=True)))

    def times(self, other: _Complex) -> _Complex:
        (a, b), (c, d) = self, other
        return _Complex(multiply_add(a, c, -(b * d)), multiply_add(a, d, b * c))

    def turned(self, root: complex) -> _Complex:
        """By a quarter turn this is free, since a code generator folds a negation into the next sum."""
        if root == 1:
            return self
        if root.real == 0:
            return _Complex(-self.imaginary, self.real) if root.imag > 0 else _Complex(self.imaginary, -self.real)
        return self.times(_Complex(literal(root.real, self.real.dtype), literal(root.imag, self.real.dtype)))


def _parts(view: View) -> list[list[View]]:
    return [[view.index(0, n).index(0, part) for part in range(int(view.shape[1]))] for n in range(int(view.shape[0]))]


def _numbers(view: View) -> list[_Complex]:
    zero = literal(0, view.dtype)
    return [_Complex(load(real), load(others[0]) if others else zero) for real, *others in _parts(view)]


def _transform(terms: Sequence[_Complex], sign: int) -> list[_Complex]:
    """Cooley and Tukey's recursion, written out."""
    count = len(terms)
    if count <= 2:
        return list(terms) if count == 1 else [terms[0].plus(terms[1]), terms[0].minus(terms[1])]
    roots = roots_of_unity(sign * np.arange(count), count).tolist()
    factor = next((factor for factor in (4, 2, 3) if count % factor == 0 and factor < count), None)
    if factor is None:
        return _odd_transform(terms, roots)
    inner = [_transform(terms[first::factor], sign) for first in range(factor)]
    outer = [
        _transform([part[k].turned(roots[first * k]) for first, part in enumerate(inner)], sign)
        for k in range(count // factor)
    ]
    return [part[k] for k in range(factor) for part in outer]


def _odd_transform(terms: Sequence[_Complex], roots: Sequence[complex]) -> list[_Complex]:
    """By the definition. Opposite terms, and opposite frequencies, share their cosines and sines."""
    count, steps = len(terms), range(1, len(terms) // 2 + 1)
    sums = {n: terms[n].plus(terms[-n]) for n in steps}
    differences = {n: terms[n].minus(terms[-n]).turned(1j) for n in steps}
    spectrum = [functools.reduce(_Complex.plus, sums.values(), terms[0])] * count
    for k in steps:
        even, odd = terms[0], None
        for n in steps:
            root = roots[n * k % count]
            even, odd = sums[n].scaled(root.real, even), differences[n].scaled(root.imag, odd)
        assert odd
        spectrum[k], spectrum[-k] = even.plus(odd), even.minus(odd)
    return spectrum
