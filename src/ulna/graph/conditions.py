"""What a node needs of sizes that are known only at run time, found by watching its operator infer its types."""

from __future__ import annotations

import functools
from typing import Any

from ulna.graph.dimensions import Dimension, Symbolic, WatchedName, substitute, symbol
from ulna.graph.nodes import Node
from ulna.records import transform


class Conditions:
    """One serves a whole graph, whose layers mostly repeat each other's questions."""

    def __init__(self) -> None:
        self._assumed: dict[Symbolic, None] = {}
        self._watched = functools.cache(functools.partial(_watched, self._assumed))
        self._answers: dict[Any, tuple[Symbolic, ...]] = {}

    def of(self, node: Node) -> tuple[Symbolic, ...]:
        """Formulas that must not be negative."""
        types = tuple([value and value.type for value in node.inputs])
        if not node.symbols and all(value.type.is_static for value in node.operands):
            return ()
        if (question := (node.operator, types)) not in self._answers:
            watched = [type and type.with_shape(map(self._watched, type.shape)) for type in types]
            operator = transform(node.operator, Symbolic, self._watched)
            self._assumed.clear()
            operator.infer(*watched)
            self._answers[question] = tuple(self._assumed)
        return self._answers[question]


def _watched(assumed: dict[Symbolic, None], dimension: Dimension) -> Dimension:
    twins = {}
    for name in dimension.symbols if isinstance(dimension, Symbolic) else ():
        twin = WatchedName(name)
        twin.assumed, twins[name] = assumed, symbol(twin)
    return substitute(dimension, twins)
