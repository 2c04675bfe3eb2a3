"""A routine's symbols and formulas, as registers of its program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from ulna.backends.cpu.assembler import Assembler, Number, Register, least, most
from ulna.graph import Dimension, Shape
from ulna.graph.dimensions import Factor

Result = TypeVar("Result")


class SizeRegisters:
    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self.symbols: dict[str, Number] = {}
        self._formulas: dict[Hashable, Any] = {}
        self.variables: dict[str, Register] = {}
        """For each symbol that an enclosing loop or branch assigns, the register that outlasts that."""

    def __call__(self, dimension: Dimension) -> Number:
        if isinstance(dimension, int):
            return dimension
        if dimension not in self._formulas:
            total: Number = 0
            for factors, weight in reversed(dimension.terms):  # The constant comes last, so the rest may be shared.
                term: Number = 1
                for factor in factors:
                    term *= self._factor(factor)
                total = total - term if weight == -1 else total + term * weight
            self._formulas[dimension] = total
        return self._formulas[dimension]

    def _factor(self, factor: Factor) -> Number:
        if factor.kind == "symbol":
            return self.symbols[factor.name]
        if factor not in self._formulas:
            left, right = map(self, factor.operands)
            if factor.kind == "//":
                self._formulas[factor] = 0 if right == 0 else left // right
            else:
                self._formulas[factor] = (least if factor.kind == "min" else most)(left, right)
        return self._formulas[factor]

    def product(self, shape: Shape) -> Number:
        if shape not in self._formulas:
            total: Number = 1
            for extent in sorted(shape, key=lambda extent: isinstance(extent, int)):
                total *= self(extent)
            self._formulas[shape] = total
        return self._formulas[shape]

    def remembered(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """For arithmetic that layers repeat. The key must have all of its formulas."""
        if key not in self._formulas:
            self._formulas[key] = compute()
        return self._formulas[key]

    def set(self, name: str, value: Number) -> None:
        if name in self.symbols:
            self._formulas = {}
        self.symbols[name] = value

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What the block sets is forgotten after it."""
        outer = self.symbols, self._formulas
        self.symbols, self._formulas = dict(self.symbols), dict(self._formulas)
        yield
        self.symbols, self._formulas = outer
