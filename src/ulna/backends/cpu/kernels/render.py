"""Expressions as vector code."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ulna.backends.cpu.formulas import applied, operation
from ulna.backends.cpu.ir import BOOL, INT32, Index, Pointer, Value
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.kernels.strided import is_unit, load_strided, load_unit_strided, store_strided
from ulna.graph import Shape
from ulna.graph.types import DType
from ulna.lowering import expansion
from ulna.lowering.expression import Access, Expression, walk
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
        store_strided(start, stride, value, self.lanes)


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
            case "check":
                kernel.report(is_any(arguments[0] ^ 1), node.detail)
                return arguments[1]
            case "high_product" | "rounding_shift":
                return getattr(kernel.recipes, node.function)(*arguments)
            case "minimum" | "maximum" if node.dtype == np.float32 and _is_number(node.arguments[0]):
                return kernel.recipes.bounded(node.function, *arguments)
            case "divide" | "remainder" if expansion.may_trap(node):
                return applied(functools.partial(expansion.guarded, node.function), *arguments)
        return operation(node, arguments)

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
        if not varying:
            if isinstance(stride, Value) and is_unit(access.view.strides[position.lane_axis or 0]):
                return load_unit_strided(start, stride, position.lanes)
            return load_strided(start, stride, position.lanes)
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
        elif expansion.is_short_float(value.dtype):
            value = applied(expansion.widened, value)
        if not expansion.is_short_float(dtype):
            return value.cast(dtype)
        value = value.cast(np.float32)
        if dtype == np.float16:
            return recipes.narrow_to_half(value)
        return applied(functools.partial(expansion.narrowed, dtype=dtype), value)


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
