"""Restating what OpenCL C lacks, or defines too loosely, in what it has.

The result may hold one more function, "library", whose detail names a scalar function of `library`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from ulna.backends.opencl.devices import Device
from ulna.graph.types import is_float
from ulna.lowering import expansion
from ulna.lowering.expansion import is_short_float
from ulna.lowering.expression import Expression, literal, rebuild, select
from ulna.lowering.views import View
from ulna.records import Array


def expanded(expression: Expression, device: Device) -> Expression:
    def expand(node: Expression) -> Expression:
        arguments = node.arguments
        match node.function:
            case "high_product":
                return expansion.high_product(*arguments)
            case "rounding_shift":
                return expansion.rounding_shift(*arguments)
            case "round_product":
                return _round_product(expand(arguments[0].cast(np.int64)), arguments[1])
            case "divide" | "remainder" if expansion.may_trap(node):
                return expansion.guarded(node.function, *arguments)
            case "divide" if node.dtype == np.float32 and not device.exact_division:
                return _library("corrected_quotient", node.dtype, *arguments, node)
            case "square_root" if node.dtype == np.float32 and not device.exact_division:
                return _library("corrected_root", node.dtype, *arguments, node)
            case "absolute" if not is_float(node.dtype):
                return (
                    select(arguments[0] < 0, 0 - arguments[0], arguments[0]) if node.dtype.kind == "i" else arguments[0]
                )
            case "cast" if is_short_float(node.dtype) or is_short_float(arguments[0].dtype):
                # OpenCL converts float16 only on the way to and from memory, and has no bfloat16.
                value = expansion.widened(arguments[0]) if is_short_float(arguments[0].dtype) else arguments[0]
                if is_short_float(node.dtype):
                    return expansion.narrowed(value.cast(np.float32), node.dtype)
                return value.cast(node.dtype)
            case "cast" if device.platform == "rusticl" and node.dtype == np.int64 and arguments[0].dtype.kind == "i":
                # Mesa 22.3 compares a sign-extended integer with a constant as if it were unsigned.
                return (arguments[0].cast(np.int32) ^ -(2**31)).bitcast(np.uint32).cast(np.int64) - 2**31
        return node

    return rebuild(expression, expand)


def split_ratios(ratios: Array) -> tuple[Array, Array]:
    """Ratios that are not negative, as the mantissas and exponents that the library's `round_product` takes."""
    fractions, exponents = np.frexp(ratios)
    return np.asarray(fractions * 2.0**53).astype(np.uint64) << np.uint64(11), exponents.astype(np.int32)


def _library(name: str, dtype: DTypeLike, *arguments: Expression) -> Expression:
    return Expression("library", np.dtype(dtype), arguments, name)


def _round_product(value: Expression, ratio: Expression) -> Expression:
    if ratio.function == "literal":
        parts = [literal(part, part.dtype) for part in split_ratios(np.array(ratio.detail))]
    else:
        view = ratio.detail.view
        views = (replace(view, buffer=View.of_array(part).buffer) for part in split_ratios(view.buffer.data))
        parts = [replace(ratio, dtype=view.dtype, detail=replace(ratio.detail, view=view)) for view in views]
    return _library("round_product", np.int32, value.cast(np.int64), *parts)
