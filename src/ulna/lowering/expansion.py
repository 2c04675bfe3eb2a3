"""Functions of expressions, restated in simpler ones, for a target that has no instruction for them."""

from __future__ import annotations

import numpy as np

from ulna.graph.types import DType, is_float
from ulna.lowering.expression import Expression, call, literal, minimum, select


def high_product(left: Expression, right: Expression) -> Expression:
    return ((left.cast(np.int64) * right.cast(np.int64) + 2**30) >> 31).cast(np.int32)


def rounding_shift(value: Expression, places: Expression) -> Expression:
    mask = ((literal(1, np.uint32) << places.cast(np.uint32)) - 1).cast(np.int32)
    threshold = (mask >> 1) - (value >> 31)
    return (value >> places) + ((value & mask) > threshold).cast(np.int32)


def may_trap(node: Expression) -> bool:
    """Whether it is an integer division that must be `guarded`."""
    return node.function in ("divide", "remainder") and not is_float(node.dtype) and node.arguments[1].range[0] <= 0


def guarded(function: str, dividend: Expression, divisor: Expression) -> Expression:
    """An integer "divide" or "remainder", kept from the two cases in which the instruction traps."""
    negates = divisor.equals(-1) if divisor.dtype.kind == "i" else literal(False, bool)
    outcome = call(function, dividend, select(divisor.equals(0) | negates, 1, divisor))
    return select(negates, 0 - outcome, outcome)


def is_short_float(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def widened(value: Expression) -> Expression:
    """float16 or bfloat16 as float32. No step has a subnormal, which a processor may flush."""
    bits = value.bitcast(np.uint16).cast(np.uint32)
    if value.dtype != np.float16:
        return (bits << 16).bitcast(np.float32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude < 0x7C00, literal(112 << 23, np.uint32), 224 << 23)
    subnormal = (magnitude.cast(np.int32).cast(np.float32) * 2.0**-24).bitcast(np.uint32)
    return (select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16)).bitcast(np.float32)


def narrowed(value: Expression, dtype: DType) -> Expression:
    """float32 as float16 or bfloat16, rounded to even."""
    bits, is_number = value.bitcast(np.uint32), value.equals(value)
    if dtype != np.float16:
        rounded = select(is_number, bits + 0x7FFF + ((bits >> 16) & 1), bits | 0x400000)
        return (rounded >> 16).cast(np.uint16).bitcast(dtype)
    magnitude = bits & 0x7FFFFFFF
    normal = minimum((magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13, 0x7C00)
    subnormal = (abs(value) + 0.5).bitcast(np.uint32) & 0x7FF  # The last place of 0.5 is float16's least step.
    finite = select(magnitude < (113 << 23), subnormal, normal)
    return (select(is_number, finite, 0x7E00) | ((bits >> 16) & 0x8000)).cast(np.uint16).bitcast(dtype)
