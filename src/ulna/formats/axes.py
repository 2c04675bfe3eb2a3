"""Finding which of the axes that a file names alike are really equally long.

Each starts with a symbol of its own. Where a layer relates two, one symbol takes the other's place in the inputs,
and the walk translates again what it had made of those. Shared symbols are what lets layers fuse.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ulna.formats.sizes import symbols_of
from ulna.graph import Dimension, Node, Symbolic, TensorType, Value
from ulna.graph.axis_names import hint, numbered
from ulna.graph.conditions import Conditions
from ulna.graph.dimensions import substitute, symbol
from ulna.graph.rewrite import apply
from ulna.ops.extents import Extents


def kept_apart(types: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """The types of inputs, with a symbol of its own for each open axis."""
    seen: Counter[str] = Counter()

    def own(extent: Dimension) -> Dimension:
        if isinstance(extent, int):
            return extent
        seen[name := hint(str(extent))] += 1
        return numbered(name, seen[name] - 1)

    return {name: type.with_shape(map(own, type.shape)) for name, type in types.items()}


class OpenAxes:
    """Those of a graph's inputs. `seen_through` are the `Extents` that a subgraph takes from the graph around it."""

    def __init__(self, inputs: Sequence[Value] = (), seen_through: Iterable[Value] = ()) -> None:
        self.inputs = list(inputs)
        self.changed: list[Value] = []
        """The inputs whose types now claim that an extent equals another input's, which a run must check."""
        self._seen_through = list(seen_through)
        self._observed: set[Node] = set()
        self._related: list[tuple[str, str]] = []
        self._conditions = Conditions()
        self._count()

    def _count(self) -> None:
        extents = (extent for value in self.inputs for extent in value.shape)
        self._axes = Counter(extent.name for extent in extents if isinstance(extent, Symbolic) and extent.name)
        self.are_settled = len(set(map(hint, self._axes))) == len(self._axes)
        """Whether no two symbols have one name."""

    def observe(self, outputs: Iterable[Value]) -> None:
        """Look for relations in the nodes that a layer has made."""
        assumed: set[Symbolic] = set()
        extents: set[Dimension] = set()
        pending = [] if self.are_settled else [value.producer for value in outputs]
        while pending:
            if (node := pending.pop()) and node not in self._observed:
                self._observed.add(node)
                pending += [value.producer for value in node.operands]
                extents.update(extent for value in node.outputs for extent in value.shape)
                names = symbols_of(node.operands) | node.symbols
                if len(set(map(hint, names))) < len(names):
                    assumed.update(self._conditions.of(node))
        for left, right in itertools.chain(*map(_sides, assumed), *map(_operands, extents)):
            pairs = itertools.product(sorted(left - right), sorted(right - left))
            self._related += [(one, other) for one, other in pairs if hint(one) == hint(other)]

    def merge(self) -> dict[Value, Value]:
        """Give the related axes one symbol. Returns what stands for each input that this changes."""
        renamed: dict[str, str] = {}
        for pair in sorted(self._related):
            names = {renamed.get(name, name) for name in pair}
            if len(names) == 2 and names <= self._axes.keys():
                # Less was made of the symbol that fewer inputs have.
                kept, lost = sorted(names, key=lambda name: (-self._axes[name], len(name), name))
                renamed = {old: kept if new == lost else new for old, new in renamed.items()} | {lost: kept}
                self._axes[kept] += self._axes[lost]
        self._related = []
        if not renamed:
            return {}
        symbols = {old: symbol(new) for old, new in renamed.items()}
        twins = {value: twin for value in (*self.inputs, *self._seen_through) if (twin := _renamed(value, symbols))}
        self.changed = [twins.get(value, value) for value in self.inputs if value in twins or value in self.changed]
        self.inputs = [twins.get(value, value) for value in self.inputs]
        self._seen_through = [twins.get(value, value) for value in self._seen_through]
        self._count()
        return twins


def _renamed(value: Value, symbols: Mapping[str, Dimension]) -> Value | None:
    extents = value.operator if isinstance(value.operator, Extents) else None
    old = extents.entries if extents else value.shape
    if all(isinstance(entry, int) or entry.symbols.isdisjoint(symbols) for entry in old):
        return None
    new = tuple(substitute(entry, symbols) for entry in old)
    return apply(replace(extents, entries=new)) if extents else replace(value, type=value.type.with_shape(new))


def _symbols(dimension: Dimension) -> frozenset[str]:
    return dimension.symbols if isinstance(dimension, Symbolic) else frozenset()


def _sides(margin: Symbolic) -> Iterator[tuple[frozenset[str], frozenset[str]]]:
    """The symbols that a formula adds and those that it subtracts."""
    added, taken = (Symbolic(tuple(term for term in margin.terms if term[1] * sign > 0)) for sign in (1, -1))
    yield added.symbols, taken.symbols


def _operands(dimension: Dimension) -> Iterator[tuple[frozenset[str], frozenset[str]]]:
    """The symbols on either side of each minimum, maximum and quotient: broadcasts and reshapes leave such."""
    for factors, _ in dimension.terms if isinstance(dimension, Symbolic) else ():
        for left, right in (factor.operands for factor in factors if factor.operands):
            yield _symbols(left), _symbols(right)
            yield from itertools.chain(_operands(left), _operands(right))
