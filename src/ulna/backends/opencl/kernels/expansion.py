"""Restating what OpenCL C lacks, or defines too loosely, in what it has.

The result may hold one more function, "library", whose detail names a scalar function of `library`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from ulna.backends.opencl.devices import Device
from ulna.graph.types import DType, is_float
from ulna.lowering.expression import Expression, literal, minimum, rebuild, select
from ulna.lowering.views import View
from ulna.records import Array


def expanded(expression: Expression, device: Device) -> Expression:
    def expand(node: Expression) -> Expression:
        arguments = node.arguments
        match node.function:
            case "high_product":
                left, right = (argument.cast(np.int64) for argument in arguments)
                return ((left * right + 2**30) >> 31).cast(np.int32)
            case "rounding_shift":
                return _rounding_shift(*arguments)
            case "round_product":
                return _round_product(*arguments)
            case "divide" | "remainder" if not is_float(node.dtype):
                return _integer_division(node)
            case "divide" if node.dtype == np.float32 and not device.exact_division:
                return _library("corrected_quotient", node.dtype, *arguments, node)
            case "square_root" if node.dtype == np.float32 and not device.exact_division:
                return _library("corrected_root", node.dtype, *arguments, node)
            case "absolute" if not is_float(node.dtype):
                return (
                    select(arguments[0] < 0, 0 - arguments[0], arguments[0]) if node.dtype.kind == "i" else arguments[0]
                )
            case "cast" if _is_short_float(node.dtype) or _is_short_float(arguments[0].dtype):
                value = _widened(arguments[0]) if _is_short_float(arguments[0].dtype) else arguments[0]
                return (
                    _narrowed(value.cast(np.float32), node.dtype)
                    if _is_short_float(node.dtype)
                    else value.cast(node.dtype)
                )
        return node

    return rebuild(expression, expand)


def split_ratios(ratios: Array) -> tuple[Array, Array]:
    """Ratios that are not negative, as the mantissas and exponents that the library's `round_product` takes."""
    fractions, exponents = np.frexp(ratios)
    return np.asarray(fractions * 2.0**53).astype(np.uint64) << np.uint64(11), exponents.astype(np.int32)


def _library(name: str, dtype: DTypeLike, *arguments: Expression) -> Expression:
    return Expression("library", np.dtype(dtype), arguments, name)


def _rounding_shift(value: Expression, places: Expression) -> Expression:
    sign, places = value >> 31, places.cast(np.uint32)
    half = (literal(1, np.uint32) << places) >> 1
    magnitude = (((value ^ sign) - sign).cast(np.uint32) + half) >> places
    return (magnitude.cast(np.int32) ^ sign) - sign


def _round_product(value: Expression, ratio: Expression) -> Expression:
    if ratio.function == "literal":
        parts = [literal(part, part.dtype) for part in split_ratios(np.array(ratio.detail))]
    else:
        view = ratio.detail.view
        views = (replace(view, buffer=View.of_array(part).buffer) for part in split_ratios(view.buffer.data))
        parts = [replace(ratio, dtype=view.dtype, detail=replace(ratio.detail, view=view)) for view in views]
    return _library("round_product", np.int32, value.cast(np.int64), *parts)


def _integer_division(node: Expression) -> Expression:
    """Kept from the two cases that trap on a CPU."""
    dividend, divisor = node.arguments
    if divisor.range[0] > 0:
        return node
    negates = divisor.equals(-1) if node.dtype.kind == "i" else literal(False, bool)
    outcome = Expression(node.function, node.dtype, (dividend, select(divisor.equals(0) | negates, 1, divisor)))
    return select(negates, 0 - outcome, outcome)


def _is_short_float(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def _widened(value: Expression) -> Expression:
    """OpenCL converts float16 only on the way from memory, and has no bfloat16."""
    bits = value.bitcast(np.uint16).cast(np.uint32)
    if value.dtype != np.float16:
        return (bits << 16).bitcast(np.float32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude < 0x7C00, literal(112 << 23, np.uint32), 224 << 23)
    subnormal = (magnitude.cast(np.float32) * 2.0**-24).bitcast(np.uint32)
    return (select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16)).bitcast(np.float32)


def _narrowed(value: Expression, dtype: DType) -> Expression:
    """float32 rounded to even."""
    bits, is_number = value.bitcast(np.uint32), value.equals(value)
    if dtype != np.float16:
        return (
            (select(is_number, bits + 0x7FFF + ((bits >> 16) & 1), bits | 0x400000) >> 16)
            .cast(np.uint16)
            .bitcast(dtype)
        )
    magnitude = bits & 0x7FFFFFFF
    normal = minimum((magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13, 0x7C00)
    subnormal = (abs(value) + 0.5).bitcast(np.uint32) & 0x7FF  # The last place of 0.5 is float16's least step.
    finite = select(magnitude < (113 << 23), subnormal, normal)
    return (select(is_number, finite, 0x7E00) | ((bits >> 16) & 0x8000)).cast(np.uint16).bitcast(dtype)
