"""Expressions as vector code."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ulna.backends.cpu.ir import BOOL, INT32, Index, Pointer, Value, is_real
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.graph import Shape
from ulna.graph.types import DType, is_float
from ulna.lowering.expression import Access, Expression, result, walk
from ulna.lowering.views import View


@dataclass(frozen=True)
class Position:
    """Consecutive places along one axis of a primitive's iteration. An axis that is not named is at zero."""

    kernel: Kernel
    coordinates: Mapping[int, Index]
    lane_axis: int | None = None
    lanes: int = 1

    def address(self, view: View) -> Pointer:
        steps = (at * self.kernel.size(view.strides[axis]) for axis, at in self.coordinates.items())
        return self.kernel.start_of(view) + sum(steps)

    def coordinate(self, axis: int) -> Index:
        return self.coordinates.get(axis, 0)

    def lane_stride(self, view: View) -> Index:
        return 0 if self.lane_axis is None or self.lanes == 1 else self.kernel.size(view.strides[self.lane_axis])

    def store(self, view: View, value: Value) -> None:
        start, stride = self.address(view), self.lane_stride(view)
        if self.lanes == 1 or stride == 1:
            start.store(value.splat(self.lanes))
        else:
            for lane in range(self.lanes):
                (start + stride * lane).store(value.lane(lane))


@dataclass
class Renderer:
    """Renders at one position. What does not vary between the lanes stays a scalar."""

    position: Position
    result: Value | None = None
    values: dict[Expression, Value] = field(default_factory=dict)

    def __call__(self, root: Expression) -> Value:
        for node in walk(root):
            if node not in self.values:
                self.values[node] = self._node(node, [self.values[argument] for argument in node.arguments])
        return self.values[root]

    def _node(self, node: Expression, arguments: list[Value]) -> Value:
        position, kernel = self.position, self.position.kernel
        match node.function:
            case "literal":
                return kernel.constant(node.detail, node.dtype)
            case "result":
                assert self.result
                return self.result
            case "size":
                return kernel.index(kernel.size(node.detail)).cast(node.dtype)
            case "coordinate":
                first = kernel.index(position.coordinate(node.detail)).cast(INT32)
                return (
                    first + kernel.lane_numbers(position.lanes, INT32) if node.detail == position.lane_axis else first
                )
            case "load":
                return self._load(node, arguments)
            case "cast":
                return self._cast(arguments[0], node.dtype)
            case "bitcast":
                return arguments[0].bitcast(node.dtype)
            case "check":
                kernel.report(is_any(arguments[0] ^ 1), node.detail)
                return arguments[1]
            case "high_product" | "rounding_shift":
                return getattr(kernel.recipes, node.function)(*arguments)
            case "minimum" | "maximum" if node.dtype == np.float32 and _is_number(node.arguments[0]):
                return kernel.recipes.bounded(node.function, *arguments)
            case "divide" | "remainder" if not is_real(node.dtype):
                return _divide(node, *arguments)
        return FUNCTIONS[node.function](*arguments)

    def _load(self, node: Expression, indices: list[Value]) -> Value:
        access: Access = node.detail
        position, kernel = self.position, self.position.kernel
        start, stride = position.address(access.view), position.lane_stride(access.view)
        varying = []
        for index, source, extent, step in zip(indices, node.arguments, access.extents, access.steps, strict=True):
            if not (isinstance(extent, int) and source.range[0] >= 0 and source.range[1] < extent):
                index = limited(index, kernel.size(extent))
            if index.lanes == 1:
                start += index.cast(kernel.index_type) * kernel.size(step)
            else:
                varying.append((index, extent, kernel.size(step)))
        if not varying and stride in (0, 1):
            return start.load(position.lanes if stride else 1)
        if not varying and stride == -1:
            return (start + (1 - position.lanes)).load(position.lanes).shuffle(range(position.lanes)[::-1])
        if len(varying) == 1 and varying[0][1:] == (256, 1) and stride == 0 and node.dtype.name in ("int8", "uint8"):
            found = kernel.recipes.look_up_bytes(start, varying[0][0].cast(np.uint8))
            if found:
                return found
        offsets = [
            sum((index.lane(lane).cast(kernel.index_type) * step for index, _, step in varying), stride * lane)
            for lane in range(position.lanes)
        ]
        return kernel.gather([(start + offset).load() for offset in offsets])

    def _cast(self, value: Value, dtype: DType) -> Value:
        recipes = self.position.kernel.recipes
        if value.dtype == np.float16:
            value = recipes.widen_half(value)
        elif is_float(value.dtype) and not is_real(value.dtype):
            value = (value.cast(np.uint16).cast(np.uint32) << 16).bitcast(np.float32)
        if is_real(dtype) or not is_float(dtype):
            return value.cast(dtype)
        value = value.cast(np.float32)
        if dtype == np.float16:
            return recipes.narrow_to_half(value)
        bits = value.bitcast(np.uint32)  # bfloat16 is the upper half, rounded to even.
        rounded = value.equals(value).select(bits + 0x7FFF + ((bits >> 16) & 1), bits | 0x400000)
        return (rounded >> 16).cast(np.uint16).cast(dtype)


def applied(kernel: Kernel, formula: Callable[..., Expression], *values: Value) -> Value:
    """A function of expressions, on values that the kernel already has."""
    leaves = {result(value.dtype): value for value in values}
    return Renderer(Position(kernel, {}), values=leaves)(formula(*leaves))


def limited(index: Value, extent: Index) -> Value:
    """An int32 index, moved into an axis if it lies outside."""
    return index.cast(np.uint32).minimum(index.function.index(extent - 1).cast(np.uint32)).cast(INT32)


def is_any(mask: Value) -> Value:
    return mask if mask.lanes == 1 else mask.function.call(f"llvm.vector.reduce.or.v{mask.lanes}i1", BOOL, 1, mask)


def unravel(kernel: Kernel, number: Index, shape: Shape) -> list[Index]:
    """The coordinates of the place with that number in row-major order."""
    coordinates: list[Index] = []
    for extent in map(kernel.size, reversed(shape[1:])):
        outer = number // extent
        coordinates.append(number - outer * extent)
        number = outer
    return [number, *reversed(coordinates)][: len(shape)]


def _is_number(node: Expression) -> bool:
    return node.function == "literal" and not np.isnan(node.detail)


def _divide(node: Expression, dividend: Value, divisor: Value) -> Value:
    """Integer division, kept from the two cases in which the instruction traps."""
    function = operator.truediv if node.function == "divide" else operator.mod
    if node.arguments[1].range[0] > 0:
        return function(dividend, divisor)
    negates = divisor.equals(-1) if node.dtype.kind == "i" else divisor.function.constant(False, BOOL)
    outcome = function(dividend, (divisor.differs(0) & (negates ^ 1)).select(divisor, 1))
    return negates.select(0 - outcome, outcome)


def _round_product(value: Value, ratio: Value) -> Value:
    product = (value.cast(np.float64) * ratio).maximum(-(2.0**30)).minimum(2.0**30)
    almost_half = product.function.constant(np.nextafter(0.5, 0), np.float64)
    return (product + almost_half.intrinsic("copysign", product)).cast(INT32)


def _absolute(value: Value) -> Value:
    if is_real(value.dtype):
        return value.intrinsic("fabs")
    return value.intrinsic("abs", "i1 false") if value.dtype.kind == "i" else value


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "multiply_add": lambda a, b, c: a.intrinsic("fmuladd", b, c),
    "minimum": Value.minimum,
    "maximum": Value.maximum,
    "absolute": _absolute,
    "square_root": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceiling": lambda x: x.intrinsic("ceil"),
    "truncate": lambda x: x.intrinsic("trunc"),
    "round_even": lambda x: x.intrinsic("nearbyint"),  # Where that is a call, not every libm has `roundeven`.
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "leading_zeros": lambda x: x.intrinsic("ctlz", "i1 false"),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "select": Value.select,
    "round_product": _round_product,
}
