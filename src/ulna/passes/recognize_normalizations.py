"""Find layer, instance and RMS normalization where exporters wrote them out. `fold_affine` adds scale and bias."""

from __future__ import annotations

import math
from typing import NamedTuple

from ulna.graph import Attribution, Graph, Node, Value
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.normalization import Normalize
from ulna.ops.reduction import Reduce, Reduction
from ulna.ops.unary import Function
from ulna.passes.inexact import rewrite_inexactly
from ulna.passes.matching import Uses, contains, either_way, operands, scalar, sources_between


class _Deviation(NamedTuple):
    """The root of a mean square plus epsilon: of x less its mean if the normalization centers, else of x."""

    x: Value
    normalization: Normalize


def recognize_normalizations(graph: Graph) -> Graph:
    return rewrite_inexactly(graph, _recognize) if contains(graph, Reduce) else graph


def _recognize(node: Node, _: Uses) -> Value | None:
    value = node.output
    candidates = [(x, _reciprocal_deviation(factor)) for x, factor in either_way(value, Arithmetic.MULTIPLY)]
    if quotient := operands(value, Arithmetic.DIVIDE):
        candidates.append((quotient[0], _deviation(quotient[1], Function.SQRT)))
    for numerator, deviation in candidates:
        if not deviation or deviation.x.type != value.type:
            continue
        x, layer = deviation
        if (_centered(numerator, Arithmetic.SUBTRACT, layer.axes) if layer.centers else numerator) is x:
            return Attribution(*sources_between([x], value)).of(apply(layer, x))
    return _distributed(value)


def _distributed(value: Value) -> Value | None:
    """Keras's form: x * factor + (bias - mean * factor), where the factor is scale / deviation."""
    for scaled, rest in either_way(value, Arithmetic.ADD):
        if not (difference := operands(rest, Arithmetic.SUBTRACT)):
            continue
        bias, scaled_mean = difference
        for x, factor in either_way(scaled, Arithmetic.MULTIPLY):
            means = [_mean(mean) for mean, other in either_way(scaled_mean, Arithmetic.MULTIPLY) if other is factor]
            for inverse, scale in [(factor, None), *either_way(factor, Arithmetic.MULTIPLY)]:
                if not (deviation := _reciprocal_deviation(inverse)) or x.type != value.type:
                    continue
                layer = deviation.normalization
                if deviation.x is x and layer.centers and (x, layer.axes) in means:
                    attribution = Attribution(*sources_between(filter(None, (x, scale, bias)), value))
                    result = apply(layer, x)
                    result = apply(Binary(Arithmetic.MULTIPLY), result, scale) if scale else result
                    return attribution.of(apply(Binary(Arithmetic.ADD), result, bias))
    return None


def _reciprocal_deviation(value: Value) -> _Deviation | None:
    if (quotient := operands(value, Arithmetic.DIVIDE)) and scalar(quotient[0]) == 1:
        return _deviation(quotient[1], Function.SQRT)
    if inverted := operands(value, Function.RECIPROCAL):
        return _deviation(inverted[0], Function.SQRT)
    return _deviation(value, Function.RSQRT)


def _deviation(value: Value, root: Function) -> _Deviation | None:
    radicand = operands(value, root)
    if (power := operands(value, Arithmetic.POWER)) and scalar(power[1]) == (0.5 if root is Function.SQRT else -0.5):
        radicand = power
    for variance, term in either_way(radicand[0], Arithmetic.ADD) if radicand else ():
        if (epsilon := scalar(term)) is None or not math.isfinite(epsilon) or not (mean := _mean(variance)):
            continue
        squares, axes = mean
        base = _base(squares)
        difference = (base, Arithmetic.SUBTRACT) if base else (squares, Arithmetic.SQUARED_DIFFERENCE)
        centered = _centered(*difference, axes)
        if x := centered or base:
            return _Deviation(x, Normalize(axes, epsilon, centers=bool(centered)))
    return None


def _base(squares: Value) -> Value | None:
    """What the value is the square of."""
    if (factors := operands(squares, Arithmetic.MULTIPLY)) and factors[0] is factors[1]:
        return factors[0]
    if (power := operands(squares, Arithmetic.POWER)) and scalar(power[1]) == 2 and power[0].rank == squares.rank:
        return power[0]
    return next(iter(operands(squares, Function.SQUARE)), None)


def _centered(value: Value, function: Arithmetic, axes: tuple[int, ...]) -> Value | None:
    """x, if the value is the function of x and its mean over the axes."""
    pair = operands(value, function)
    return pair[0] if pair and _mean(pair[1]) == (pair[0], axes) else None


def _mean(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    """What the value is the mean of, and over which axes."""
    if value.producer and isinstance(mean := value.operator, Reduce) and mean == Reduce(Reduction.MEAN, mean.axes):
        return value.producer.operands[0], mean.axes
    return None
