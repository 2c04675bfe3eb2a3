"""Scaled dot-product attention."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulna.graph import Dimension, Operator, Tensor, TensorType, Value, require
from ulna.graph.dimensions import LARGEST_SIZE, assume_equal
from ulna.graph.types import is_float
from ulna.ops.layouts import reshape, transpose
from ulna.records import Array

LARGEST_HEAD = 256
"""A kernel keeps a block of queries and of results on its stack. Larger heads run as separate layers."""


@dataclass(frozen=True)
class Attention(Operator):
    """softmax(scale * query @ key.T) @ value, for tensors of [batch, heads, positions, head size].

    Keys and values may have fewer heads than queries: each then serves a group of consecutive query heads. The
    batch broadcasts, and the other inputs are optional. A score is capped, masked and biased, in that order.

    - `mask`, bool, broadcasts to [batch, heads, queries, keys]. Where it is false, the score is `masked_score`.
    - `bias` broadcasts to the same, and is added.
    - `lengths`, int32 [batch], is how many keys each sequence has. The rest have no weight.
    - `offsets`, int32 [batch], adds to `offset` for each sequence.
    - `sinks`, [heads], is the score of one more key, whose value is zero.
    """

    scale: float
    behind: int | None = None
    """How many keys before its own position a query sees, if not all."""
    ahead: int | None = None
    """How many after it. Zero makes attention causal."""
    offset: Dimension = 0
    """The position of the first query among the keys."""
    soft_cap: float = 0
    """If not zero, a score becomes soft_cap * tanh(score / soft_cap)."""
    masked_score: float = -math.inf
    masked_rows_are_nan: bool = False
    """Whether a query whose scores are all minus infinity gives NaN, as a plain softmax does, instead of zeros."""

    def infer(
        self,
        query: TensorType,
        key: TensorType,
        value: TensorType,
        mask: TensorType | None = None,
        bias: TensorType | None = None,
        lengths: TensorType | None = None,
        offsets: TensorType | None = None,
        sinks: TensorType | None = None,
    ) -> TensorType:
        problem = f"the queries {query} do not fit the keys {key} and the values {value}"
        require(query.rank == key.rank == value.rank == 4 and is_float(query.dtype), problem)
        require(query.element == key.element == value.element and key.shape[1] != 0, problem)
        _, heads, queries, size = query.shape
        batch, *others = [x.shape[0] for x in (query, key, value) if x.shape[0] != 1] or [1]
        require(all(assume_equal(other, batch) for other in others), problem)
        require(assume_equal(size, key.shape[3]) and assume_equal(key.shape[1:3], value.shape[1:3]), problem)
        require(assume_equal(heads % key.shape[1], 0), problem)
        scores = (batch, heads, queries, key.shape[2])
        for term, dtype in ((mask, np.dtype(bool)), (bias, query.dtype)):
            if term:
                pairs = zip(reversed(term.shape), reversed(scores), strict=False)
                fits = term.rank <= 4 and all(own == 1 or assume_equal(own, extent) for own, extent in pairs)
                require(fits and term.dtype == dtype, f"{term} cannot mask scores of {list(scores)}")
        for term in filter(None, (lengths, offsets)):
            require(term.dtype == np.int32 and assume_equal(term.shape, (batch,)), f"{term} is not int32 [{batch}]")
        if sinks:
            require(sinks.dtype == query.dtype and assume_equal(sinks.shape, (heads,)), f"{sinks} is not one a head")
        require(math.isfinite(self.scale) and 0 <= self.soft_cap < math.inf, "the scale and the cap must be finite")
        require(all(0 <= (n or 0) <= LARGEST_SIZE for n in (self.behind, self.ahead)), "the window is out of range")
        return query.with_shape((batch, heads, queries, value.shape[3]))

    def evaluate(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Array:
        wide: Any = np.float64 if query.array.dtype == np.float64 else np.float32
        keys, values = (x.array.astype(wide).repeat(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query.array.astype(wide) @ keys.swapaxes(2, 3) * wide(self.scale)
        if self.soft_cap:
            scores = np.tanh(scores / self.soft_cap) * self.soft_cap
        if mask:
            scores = np.where(mask.array, scores, wide(self.masked_score))
        if bias:
            scores = scores + bias.array.astype(wide)

        places = np.arange(key.shape[2])
        own = np.arange(query.shape[2])[:, None] + int(self.offset) + (_per_sequence(offsets) if offsets else 0)
        hidden = own - places > (math.inf if self.behind is None else self.behind)
        hidden |= places - own > (math.inf if self.ahead is None else self.ahead)
        if lengths:
            padding = places >= _per_sequence(lengths)
            hidden, values = hidden | padding, np.where(padding.swapaxes(2, 3), 0, values)
        scores = np.where(hidden, -np.inf, scores)

        sink = sinks.array.astype(wide)[:, None, None] if sinks else wide(-np.inf)
        highest = np.maximum(scores.max(3, keepdims=True, initial=np.finfo(wide).min), sink)
        weights = np.exp(scores - highest)
        totals = weights.sum(3, keepdims=True) + np.exp(sink - highest)
        weights /= totals if self.masked_rows_are_nan else np.where(totals == 0, 1, totals)
        return np.asarray(weights @ values).astype(query.array.dtype)


def _per_sequence(numbers: Tensor) -> Array:
    return numbers.array.astype(np.int64)[:, None, None, None]


def split_heads(x: Value, heads: Dimension) -> Value:
    """From [batch, positions, heads * head size] to [batch, heads, positions, head size]."""
    require(x.rank == 3 and heads > 0, f"cannot split {x.type} into {heads} heads")
    require(assume_equal(x.shape[2] % heads, 0), f"cannot split {x.type} into {heads} heads")
    return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(x: Value) -> Value:
    batch, heads, positions, size = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, positions, heads * size))
