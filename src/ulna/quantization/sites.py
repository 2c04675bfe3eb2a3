"""Where a float graph is rounded to int8.

Rounding serves only the layers that have weights: their inputs must be codes. From there it reaches back through the
operators that can work on codes, if those get codes themselves. So whatever follows the last layer stays in float,
and with it any head that joins numbers of different scales.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass

import numpy as np

from ulna.graph import Graph, Node, Value
from ulna.graph.types import FLOAT32
from ulna.ops.elementwise import Arithmetic, Binary, Clamp
from ulna.ops.linear import Convolution, Linear, TransposedConvolution
from ulna.ops.movement import Concatenate
from ulna.ops.unary import Unary
from ulna.passes.integer_layers import selects

_ON_TWO_CODES = (Arithmetic.ADD, Arithmetic.SUBTRACT, Arithmetic.MULTIPLY)
_FEWEST_PRODUCTS = 2
"""For each element of its input. A layer that makes fewer gains less than rounding that input costs."""


@dataclass(frozen=True)
class Plan:
    rounded: Set[Value]
    """The tensors that are quantized. What only moves their elements passes on the same codes."""
    layers: Set[Node]
    """Those that multiply integers."""


class Sites:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.operands:
                self.readers[value].append(node)
        self.layers = [node for node in graph.nodes if has_float_weights(node)]
        self._worthwhile = {node for node in self.layers if products_per_input(node) >= _FEWEST_PRODUCTS}
        self._on_codes = {node: _variables(node) for node in graph.nodes if _works_on_codes(node)}
        self.full = self.plan(frozenset())
        """With as much rounded as can be."""
        self.tensors = [value for value in self._values() if value in self.full.rounded]
        """Those of the full plan, in order."""

    def plan(self, kept: Set[Value]) -> Plan:
        """With some of `tensors` kept in float, and with them the layers that read them."""
        needed = self._needed(kept)
        layers = {node for node in self._worthwhile if node.operands[0] in needed}
        return Plan({value for value in needed if _moved_from(value) not in needed and not self._fuses(value)}, layers)

    def observed(self) -> list[Value]:
        """Every tensor that some plan rounds, or that a layer takes as codes."""
        needed = self._needed(frozenset())
        return [value for value in self._values() if value in needed and not self._fuses(value)]

    def origin(self, value: Value) -> Value:
        """The one of `tensors` whose codes an observed value is in the full plan."""
        return self.holder(value, self.full)

    def holder(self, value: Value, plan: Plan) -> Value:
        while value not in plan.rounded and (source := _moved_from(value)):
            value = source
        return value

    def _values(self) -> list[Value]:
        return [*self.graph.arguments, *(value for node in self.graph.nodes for value in node.outputs)]

    def _needed(self, kept: Set[Value]) -> set[Value]:
        floats = set(kept)
        if kept:
            floats.update(value for value in self._values() if self.origin(value) in kept)
        layers = {node for node in self._worthwhile if node.operands[0] not in floats}
        needed = {node.operands[0] for node in layers}
        available, passing = set(needed), []
        for node in self.graph.nodes:
            if node in self._on_codes and available.issuperset(self._on_codes[node]):
                passing.append(node)
            elif node not in layers:
                continue
            if node.output not in floats:
                available.add(node.output)
        for node in reversed(passing):
            if node.output in needed:
                needed.update(self._on_codes[node])
        return needed

    def _fuses(self, value: Value) -> bool:
        """Whether the codes that its only reader gives can be computed without codes of its own."""
        if self.graph.uses[value] != 1 or not value.producer or not self.readers[value]:
            return False
        (reader,) = self.readers[value]
        return isinstance(reader.operator, Clamp | Concatenate) or (_is_table(reader) and _is_table(value.producer))


def has_float_weights(node: Node) -> bool:
    """Whether it is a convolution or a dense layer in float32, with constant weights and bias."""
    if not isinstance(node.operator, Linear) or len(node.operands) > 3:
        return False
    x, *constants = node.operands
    is_known = all(value.data is not None and np.isfinite(value.tensor.real()).all() for value in constants)
    return is_known and x.data is None and x.element == node.output.element == FLOAT32 and 0 not in constants[0].shape


def products_per_input(layer: Node) -> float:
    weights, operator = layer.operands[1].tensor.array, layer.operator
    groups = operator.groups if isinstance(operator, Convolution | TransposedConvolution) else 1
    skipped = math.prod(operator.window.strides) if isinstance(operator, Convolution) else 1
    return weights.size / (weights.shape[-1] * groups * skipped)


def _variables(node: Node) -> list[Value]:
    return node.operands[:1] if selects(node.operator) else [value for value in node.operands if value.data is None]


def _moved_from(value: Value) -> Value | None:
    return value.producer.operands[0] if value.producer and selects(value.operator) else None


def _is_table(node: Node) -> bool:
    """Whether it is a function of one number."""
    constants = [value.data for value in node.operands if value.data is not None]
    is_elementwise = isinstance(node.operator, Unary | Binary | Clamp)
    return is_elementwise and len(node.operands) - len(constants) == 1 and all(data.size == 1 for data in constants)


def _works_on_codes(node: Node) -> bool:
    variables = _variables(node)
    if not variables or any(value.element != FLOAT32 for value in (*variables, *node.outputs)):
        return False
    if isinstance(node.operator, Binary) and len(variables) == 2:
        return node.operator.function in _ON_TWO_CODES
    return _is_table(node) or selects(node.operator) or isinstance(node.operator, Concatenate)
