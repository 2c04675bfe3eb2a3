"""Find attention where exporters wrote it out: two matrix products with a softmax between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ulna.graph import Attribution, Graph, Node, Shape, Value, constant
from ulna.graph.dimensions import product
from ulna.graph.rewrite import apply
from ulna.graph.types import FLOAT32
from ulna.ops.attention import LARGEST_HEAD, Attention
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.linear import MatMul
from ulna.ops.logic import Select
from ulna.ops.movement import Broadcast, Reshape, Transpose
from ulna.ops.softmax import Softmax
from ulna.ops.unary import Function, Unary
from ulna.passes.inexact import rewrite_inexactly
from ulna.passes.matching import Uses, contains, either_way, is_private, operands, scalar, sources_between
from ulna.passes.sink_transposes import transposed

_MOST_STEPS = 8
"""Between the first product and the softmax, and before each operand."""
_MANY_QUERIES = 32
"""From here on, copying keys or values into another layout costs little beside the products."""


@dataclass(frozen=True)
class _Scores:
    """The logits are `factor` times `value`, then capped, masked and biased."""

    value: Value
    factor: float
    soft_cap: float = 0
    mask: Value | None = None
    inverted: bool = False
    masked_score: float = -math.inf
    biases: tuple[tuple[Value, float], ...] = ()
    """Each with its own factor."""
    leading: Shape | None = None
    """The axes before the queries', as the mask and the biases see them."""


def recognize_attention(graph: Graph) -> Graph:
    return rewrite_inexactly(graph, _recognize) if contains(graph, Softmax) else graph


def _recognize(node: Node, uses: Uses) -> Value | None:
    if not (pair := _factors(node.output)):
        return None
    if _is_turned(pair[1]) and (found := _attention(_turned(pair[1]), pair[0], node, uses, turned=True)):
        return found
    return _attention(pair[0], pair[1], node, uses, turned=False)


def _attention(weights: Value, value: Value, node: Node, uses: Uses, *, turned: bool) -> Value | None:
    """With `turned`, the node multiplies the transposes of the values and of the weights."""
    if turned and not is_private(node.operands[1], uses):
        return None
    weights, guarded = _unguarded(weights, uses)
    softmax = weights.operator
    if not (weights.producer and isinstance(softmax, Softmax) and softmax.axis == weights.rank - 1):
        return None
    if not (guarded or is_private(weights, uses)):
        return None
    if not (scores := _scores(_Scores(weights.producer.operands[0], softmax.beta), uses, _MOST_STEPS)):
        return None
    query, turned_key = _factors(scores.value)
    starts = [query, turned_key, value, scores.mask, *(bias for bias, _ in scores.biases)]
    attribution = Attribution(*sources_between(filter(None, starts), node.output))

    (query, query_factor), (turned_key, key_factor) = _unscaled(query, uses), _unscaled(turned_key, uses)
    key, value = _turned(turned_key), _turned(value) if turned else value
    scale = scores.factor * query_factor * key_factor
    if not (math.isfinite(scale) and _is_worthwhile(query, key, value)):
        return None
    if not (inputs := _with_four_axes(scores, query, key, value)):
        return None
    layer = Attention(
        scale, soft_cap=scores.soft_cap, masked_score=scores.masked_score, masked_rows_are_nan=not guarded
    )
    result, shape = apply(layer, *inputs), node.output.shape
    result = _turned(_reshaped(result, (*shape[:-2], shape[-1], shape[-2]))) if turned else _reshaped(result, shape)
    return attribution.of(result)


def _factors(value: Value) -> Sequence[Value]:
    """The two matrices, if the value is their plain product in float32."""
    node = value.producer
    if not (node and isinstance(node.operator, MatMul) and node.operator.bounds == MatMul().bounds):
        return []
    is_plain = len(node.operands) == 2 and all(x.element == FLOAT32 for x in (value, *node.operands))
    return node.operands if is_plain else []


def _unguarded(weights: Value, uses: Uses) -> tuple[Value, bool]:
    """PyTorch turns the NaN of a row that is masked throughout into zeros."""
    if weights.producer and isinstance(weights.operator, Select) and is_private(weights, uses):
        condition, zero, inner = weights.producer.operands
        is_test = condition.operator == Unary(Function.IS_NAN) and is_private(condition, uses)
        is_guard = is_test and condition.producer and condition.producer.operands == [inner] and uses[inner] == 2
        if is_guard and scalar(zero) == 0 and zero.rank <= inner.rank:
            return inner, True
    return weights, False


def _scores(found: _Scores, uses: Uses, steps: int) -> _Scores | None:
    """Walk back from the softmax to a product, if the steps between are those of `Attention`, in its order."""
    value, node = found.value, found.value.producer
    if not (node and steps and value.rank >= 2 and is_private(value, uses)):
        return None
    if _factors(value):
        return found
    earlier, leading = [], value.shape[:-2]
    if scaled := _scaled(value):
        earlier.append(replace(found, value=scaled[0], factor=found.factor * scaled[1]))
    elif isinstance(node.operator, Reshape) and _alike(node.operands[0].shape[-2:], value.shape[-2:]):
        earlier.append(replace(found, value=node.operands[0]))
    elif found.soft_cap:
        return None
    elif (capped := operands(value, Function.TANH)) and 0 < found.factor < math.inf:
        earlier.append(replace(found, value=capped[0], soft_cap=found.factor))
    elif found.mask or not (found.leading is None or _alike(found.leading, leading)):
        return None
    elif isinstance(node.operator, Select):
        mask, *sides = node.operands
        for inverted, (kept, other) in enumerate((sides, sides[::-1])):
            if (number := scalar(other)) is not None and _alike(kept.shape, value.shape):
                masked = replace(found, mask=mask, inverted=bool(inverted), masked_score=number * found.factor)
                earlier.append(replace(masked, value=kept, leading=leading))
    else:
        earlier += [
            replace(found, value=kept, biases=(*found.biases, (bias, found.factor)), leading=leading)
            for kept, bias in either_way(value, Arithmetic.ADD)
            if _alike(kept.shape, value.shape)
        ]
    return next(filter(None, (_scores(step, uses, steps - 1) for step in earlier)), None)


def _alike(left: Shape, right: Shape) -> bool:
    """Whether shapes differ only where a size is open. Each input has symbols of its own, which operators equate."""
    return len(left) == len(right) and all(
        a == b or (1 not in (a, b) and not (isinstance(a, int) and isinstance(b, int)))
        for a, b in zip(left, right, strict=True)
    )


def _scaled(value: Value) -> tuple[Value, float] | None:
    """x and the factor, if the value is x times or over a number."""
    for x, factor in either_way(value, Arithmetic.MULTIPLY):
        if (number := scalar(factor)) and x.shape == value.shape:
            return x, number
    quotient = operands(value, Arithmetic.DIVIDE)
    if quotient and (number := scalar(quotient[1])) and quotient[0].shape == value.shape:
        return quotient[0], 1 / number
    return None


def _unscaled(x: Value, uses: Uses, steps: int = _MOST_STEPS) -> tuple[Value, float]:
    """x without a factor that was applied to it, before or after its axes were rearranged, and that factor."""
    if x.producer and steps and is_private(x, uses):
        if scaled := _scaled(x):
            return scaled
        if isinstance(x.operator, Reshape | Transpose):
            inner, factor = _unscaled(x.producer.operands[0], uses, steps - 1)
            if factor != 1:
                return apply(x.operator, inner), factor
    return x, 1


def _is_worthwhile(query: Value, key: Value, value: Value) -> bool:
    """Whether a kernel takes these heads, and a few queries would not have to wait for a copy of a whole cache."""
    if not all(isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= LARGEST_HEAD for x in (query, value)):
        return False
    queries = query.shape[-2]
    is_many = queries == key.shape[-2] or (isinstance(queries, int) and queries >= _MANY_QUERIES)
    orders = [x.operator.order for x in (key, value) if isinstance(x.operator, Transpose)]
    return is_many or all(order[-1] == len(order) - 1 for order in orders)


def _with_four_axes(scores: _Scores, query: Value, key: Value, value: Value) -> list[Value | None] | None:
    """The inputs of `Attention`: the first of several leading axes is the batch, and the rest are the heads."""
    # An export may merge the batch and the heads for its products, and part them again for a mask.
    is_merged = query.rank == 3 and all(_alike(x.shape[:-2], query.shape[:-2]) for x in (key, value))
    apart = _unmerged(key).shape[:-2] if scores.leading is None and is_merged else scores.leading
    if is_merged and apart is not None:
        query, key, value = (_reshaped(_unmerged(x), (*apart, *x.shape[-2:])) for x in (query, key, value))
    elif apart is not None and not _alike(apart, scores.value.shape[:-2]):
        return None
    rank = max(query.rank, 4)

    def spanned(x: Value) -> list[bool]:
        """Which of the axes of the heads x does not broadcast along."""
        return [n != 1 for n in _padded(x, rank)[1:-2]]

    def merged(x: Value) -> Value:
        first, *heads, rows, columns = _padded(x, rank)
        return _reshaped(x, (first, product(heads), rows, columns))

    terms = [*filter(None, [scores.mask]), *(bias for bias, _ in scores.biases)]
    if any(x.rank > query.rank for x in (key, value, *terms)):
        return None
    whole, shared = spanned(query), spanned(key)
    groups = [whole[:kept] + [False] * (len(whole) - kept) for kept in range(len(whole) + 1)]
    if shared not in groups or spanned(value) != shared:
        return None
    if any(any(spanned(term)) and spanned(term) != whole for term in terms):
        return None

    caches = [_unrepeated(x) for x in map(merged, (key, value))]
    key, value = caches if caches[0].shape[1] == caches[1].shape[1] else map(merged, (key, value))
    mask = scores.mask and merged(apply(Unary(Function.NOT), scores.mask) if scores.inverted else scores.mask)
    biases = [
        merged(bias if factor == 1 else apply(Binary(Arithmetic.MULTIPLY), bias, constant(FLOAT32.encode(factor))))
        for bias, factor in reversed(scores.biases)
    ]
    add = functools.partial(apply, Binary(Arithmetic.ADD))
    return [merged(query), key, value, mask, functools.reduce(add, biases) if biases else None]


def _unmerged(x: Value) -> Value:
    """x before its batch and its heads became one axis, which may have needed a copy."""
    before = x.producer.operands[0] if x.producer and isinstance(x.operator, Reshape) else x
    return before if before.rank == 4 and _alike(before.shape[2:], x.shape[-2:]) else x


def _unrepeated(x: Value) -> Value:
    """Keys or values before each head was repeated for its group, by way of a fifth axis."""
    repeated = x.producer.operands[0] if x.producer and isinstance(x.operator, Reshape) else None
    if repeated and repeated.producer and isinstance(repeated.operator, Broadcast):
        (heads,) = repeated.producer.operands
        if heads.rank == repeated.rank == 5 and heads.shape[2] == 1 and isinstance(repeated.shape[2], int):
            shape = (*heads.shape[:2], *heads.shape[3:])
            if _alike((shape[0], shape[1] * repeated.shape[2], *shape[2:]), x.shape):
                return _reshaped(heads, shape)
    return x


def _padded(x: Value, rank: int) -> Shape:
    return (1,) * (rank - x.rank) + x.shape


def _reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else apply(Reshape(shape), x)


def _is_turned(x: Value) -> bool:
    return x.operator == Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _turned(x: Value) -> Value:
    return transposed(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))
