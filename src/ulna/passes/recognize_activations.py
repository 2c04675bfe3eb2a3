"""Find activations of the form x * gate(x) where exporters wrote them out: GELU, hard-swish, SiLU and Mish.

Exporters order the constants in many ways, so the gate's argument is compared as a polynomial in x.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
from numpy.polynomial import polynomial

from ulna.graph import Attribution, Graph, Node, Value
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Arithmetic, Binary, Clamp
from ulna.ops.unary import Function, Unary
from ulna.passes.affine import Affine
from ulna.passes.inexact import rewrite_inexactly
from ulna.passes.matching import Uses, contains, either_way, operands, scalar, sources_between
from ulna.records import Array

_DEEPEST_SEARCH = 6
_TOLERANCE = 1e-6
"""Relative: constants are stored as float32."""
_TANH_SLOPE = math.sqrt(2 / math.pi)


def recognize_activations(graph: Graph) -> Graph:
    return rewrite_inexactly(graph, _recognize) if contains(graph, Binary) else graph


def _recognize(node: Node, uses: Uses) -> Value | None:
    for factor, other in either_way(node.output, Arithmetic.MULTIPLY):
        gate = Affine.ending_in(other, uses)
        if not (gate.x.producer and gate.is_scalar and gate.scale.all() and factor.shape == node.output.shape):
            continue
        for x, weight in _multiples(factor):
            if found := _activation(x, gate.x.producer, (gate.offset / gate.scale).item()):
                activation, multiple = found
                scale = gate.scale.reshape(()) * weight * multiple
                return Attribution(*sources_between([x], node.output)).of(
                    replace(gate, x=apply(activation, x), scale=scale, offset=np.zeros(())).applied()
                )
    return None


def _multiples(value: Value) -> list[tuple[Value, float]]:
    """The ways to write a value as another times a number."""
    step = Affine.of_producer(value)
    is_multiple = step and step.is_scalar and not step.offset.any()
    return [(value, 1), (step.x, step.scale.item())] if step and is_multiple else [(value, 1)]


def _activation(x: Value, gate: Node, shift: float) -> tuple[Unary, float] | None:
    """The activation that x * (gate + shift) is a multiple of, and that multiple."""
    if not isinstance(gate.operator, Unary | Clamp) or gate.operands[0].dtype != np.float32:
        return None
    (argument,) = gate.operands
    terms = _polynomial(argument, x, _DEEPEST_SEARCH)
    match gate.operator:
        case Unary(function=Function.ERF) if _is_near([shift], [1]) and _is_near(terms, [0, math.sqrt(0.5)]):
            return Unary(Function.GELU), 2
        case Unary(function=Function.TANH) if _is_near([shift], [1]):
            is_gelu = _is_near(terms, [0, _TANH_SLOPE, 0, 0.044715 * _TANH_SLOPE])
            return (Unary(Function.GELU_TANH), 2) if is_gelu else None
        case Unary(function=Function.TANH) if not shift and operands(argument, Function.SOFTPLUS) == [x]:
            return Unary(Function.MISH), 1
        case _ if shift or terms is None or len(terms) != 2:
            return None
        case Unary(function=Function.SIGMOID) if not terms[0]:
            return Unary(Function.SWISH, (float(terms[1]),)), 1
        case Unary(function=Function.HARD_SIGMOID, parameters=(slope, middle)):
            is_swish = _is_near(terms * slope + [middle, 0], [1 / 2, 1 / 6])
            return (Unary(Function.HARD_SWISH), 1) if is_swish else None
        case Clamp(bounds=(0, top)) if math.isfinite(top) and _is_near(terms, [top / 2, top / 6]):
            return Unary(Function.HARD_SWISH), top
    return None


def _polynomial(value: Value, x: Value, depth: int) -> Array | None:
    """The coefficients, from the lowest power up, with which the value is a polynomial in x."""
    if value is x:
        return np.array([0.0, 1.0])
    if not depth:
        return None
    if (step := Affine.of_producer(value)) and step.is_scalar:
        inner = _polynomial(step.x, x, depth - 1)
        return None if inner is None else polynomial.polyadd(inner * step.scale.item(), [step.offset.item()])
    factors = operands(value, Arithmetic.MULTIPLY) or operands(value, Function.SQUARE) * 2
    if (power := operands(value, Arithmetic.POWER)) and (exponent := scalar(power[1])) in (2, 3):
        factors = power[:1] * int(exponent)
    parts = factors or operands(value, Arithmetic.ADD)
    known = [terms for part in parts if (terms := _polynomial(part, x, depth - 1)) is not None]
    if not parts or len(known) < len(parts):
        return None
    return reduce(polynomial.polymul if factors else polynomial.polyadd, known)


def _is_near(numbers: Array | Sequence[float] | None, wanted: Sequence[float]) -> bool:
    return numbers is not None and len(numbers) == len(wanted) and np.allclose(numbers, wanted, _TOLERANCE, 0)
