"""Comparing elements, and choosing between them. The logical operators are `Binary` and `Unary` on bool."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from ulna.graph import Element, Operator, Tensor, TensorType, require
from ulna.graph.dimensions import broadcast
from ulna.ops.elementwise import QuantizedMethod, require_one_scale
from ulna.ops.rounding import rescale
from ulna.records import Array, Choice

COMPARISON_HEADROOM = 8
"""Fixed-point comparisons resolve real values to this many fraction bits."""


class Relation(Choice):
    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    GREATER = enum.auto()
    GREATER_EQUAL = enum.auto()


_RELATIONS = {
    Relation.EQUAL: np.equal,
    Relation.NOT_EQUAL: np.not_equal,
    Relation.LESS: np.less,
    Relation.LESS_EQUAL: np.less_equal,
    Relation.GREATER: np.greater,
    Relation.GREATER_EQUAL: np.greater_equal,
}


@dataclass(frozen=True)
class Compare(Operator):
    """Whether a relation holds, as bool, with broadcasting."""

    relation: Relation
    method: QuantizedMethod = QuantizedMethod.FIXED_POINT

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        require(
            (left.element == right.element and left.dtype.kind != "c") or (left.quantization and right.quantization),
            f"cannot compare {left.element} with {right.element}",
        )
        require_one_scale(left, right)
        return Element(np.dtype(bool)).of_shape(broadcast(left.shape, right.shape))

    def is_fixed_point(self, left: Element, right: Element) -> bool:
        """Whether LiteRT's rule is both asked for and defined. Otherwise real values are compared."""
        narrow = all(e.quantization and e.dtype.itemsize <= 2 and e.scale < 1 for e in (left, right))
        return narrow and self.method is QuantizedMethod.FIXED_POINT

    def evaluate(self, left: Tensor, right: Tensor) -> Array:
        if self.is_fixed_point(left.element, right.element):
            a, b = (rescale(x.centered() << COMPARISON_HEADROOM, x.element.scale) for x in (left, right))
        else:
            a, b = left.real(), right.real()
        return _RELATIONS[self.relation](a, b)


@dataclass(frozen=True)
class Select(Operator):
    """The second input where the first is true, and the third elsewhere. All three broadcast."""

    def infer(self, condition: TensorType, chosen: TensorType, otherwise: TensorType) -> TensorType:
        require(condition.dtype == bool, f"the condition must be bool, not {condition.dtype}")
        require(chosen.element == otherwise.element, f"cannot choose between {chosen.element} and {otherwise.element}")
        require_one_scale(chosen)
        return chosen.with_shape(broadcast(condition.shape, broadcast(chosen.shape, otherwise.shape)))

    def evaluate(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Array:
        return np.where(condition.array, chosen.array, otherwise.array)
