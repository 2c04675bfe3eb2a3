"""The primitive for attention, and the same in simpler primitives for a backend that has no kernel for it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ulna.graph import Dimension
from ulna.lowering.context import Context
from ulna.lowering.expression import Expression, coordinate, load, maximum, rebuild, result, select
from ulna.lowering.functions import exp_of_negative
from ulna.lowering.matrix_product import MatrixProduct
from ulna.lowering.primitives import Primitive, with_views
from ulna.lowering.views import View

LOWEST = float(np.finfo(np.float32).min)
"""Where the search for the highest score starts. Unlike minus infinity, it can be subtracted from a masked one."""


@dataclass(frozen=True, eq=False)
class Attend(Primitive):
    """For each query, the mean of some values, weighted by the softmax of its scores. Everything is float32.

    The output and the operands are [batch, heads, positions, head size], and the last axis of each is contiguous.
    A head of keys and values serves `group` consecutive heads of queries. The expressions from `first_key` on are
    iterated over [batch, heads, queries].
    """

    query: View
    key: View
    value: View
    scale: float
    score: Expression
    """Over [batch, heads, queries, keys]. Its "result" is the product of a query and a key, times `scale`."""
    first_key: Expression
    end_key: Expression
    """With `first_key`, the keys that a query sees, the same for all heads. Both are int32 from 0 to the key count."""
    sink: Expression
    """The score of one more key, whose value is zero."""
    fallback: Expression
    """The result for a query that gives no key any weight."""

    @property
    def group(self) -> Dimension:
        return self.query.shape[1] // self.key.shape[1]

    def expand(self, context: Context) -> View:
        """Emit two products with a softmax between them. They hold all the scores in memory."""
        rows = self.query.shape[:3]
        shape = (*rows, self.key.shape[2])

        def for_each_key(expression: Expression) -> Expression:
            return with_views(expression, lambda view: view.expand(3, shape[3]))

        keys = self.key.transpose((0, 1, 3, 2))
        products = self._product(context, self.query, context.map(keys.shape, load(keys)))
        seen = (coordinate(3) >= for_each_key(self.first_key)) & (coordinate(3) < for_each_key(self.end_key))
        scores = load(context.map(shape, select(seen, _given(self.score, load(products) * self.scale), -math.inf)))
        floor = maximum(LOWEST, self.sink)
        highest = load(context.reduce(rows, shape[3:], scores, "maximum", lambda found: maximum(floor, found)))
        weights = context.map(shape, exp_of_negative(scores - for_each_key(highest)))
        lost = exp_of_negative(self.sink - highest)
        totals = context.reduce(rows, shape[3:], load(weights), "add", lambda total: total + lost)
        sums, total = self._product(context, weights, self.value), load(totals.expand(3, self.output.shape[3]))
        fallback = with_views(self.fallback, lambda view: view.expand(3, self.output.shape[3]))
        return context.write(
            self.output, _given(self.expression, select(total.equals(0), fallback, load(sums) / total))
        )

    def _product(self, context: Context, left: View, right: View) -> View:
        """Of matrices for each head of queries and matrices for each head of keys."""
        batch, _, rows, depth = left.shape
        heads, step = (right.shape[1], self.group), left.strides[1]
        strides = (left.strides[0], step * self.group, step, *left.strides[2:])
        grouped = replace(left, shape=(batch, *heads, rows, depth), strides=strides)
        output = View.allocate(left.dtype, (batch, *heads, rows, right.shape[3]))
        context.emit(MatrixProduct(output, result(np.float32), grouped, right.expand(2, self.group)))
        return View.dense(output.buffer, (*left.shape[:3], right.shape[3]))


def _given(expression: Expression, value: Expression) -> Expression:
    """The expression, with a value in place of its "result"."""
    return rebuild(expression, lambda node: value if node.function == "result" else node)
