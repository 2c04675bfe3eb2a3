"""Expressions as OpenCL C, a statement for each node, so that no two float operations can be contracted."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

import numpy as np

from ulna.backends.opencl.kernels.expansion import expanded
from ulna.backends.opencl.kernels.kernel import INT, SCALAR, Kernel, Span, Value, converted, type_name
from ulna.graph import Dimension
from ulna.graph.dimensions import bounds, product
from ulna.graph.types import DType, is_float
from ulna.lowering.expression import Access, Expression, result, walk

_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "shift_left": "<<"}
_INFIX = _WRAPPING | {"divide": "/", "remainder": "%", "and": "&", "or": "|", "xor": "^", "shift_right": ">>"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_BUILT_IN = {
    "multiply_add": "fma",
    "absolute": "fabs",
    "square_root": "sqrt",
    "floor": "floor",
    "ceiling": "ceil",
    "truncate": "trunc",
    "round_even": "rint",
    "leading_zeros": "clz",
}
MOST_ARGUMENTS_FOR_LITERALS = 32


@dataclass
class Renderer:
    """Renders at one work item's place. What does not vary between the lanes stays a scalar."""

    kernel: Kernel
    coordinates: Sequence[str]
    span: Span
    result: Value | None = None
    passed: Container[Expression] = ()
    """Literals to pass as arguments, so that layers which differ only in quantization share a kernel."""
    values: dict[Expression, Value] = field(default_factory=dict)

    def __call__(self, expression: Expression) -> Value:
        root = expanded(expression, self.kernel.device)
        for node in walk(root):
            if node not in self.values:
                self.values[node] = self._node(node, [self.values[argument] for argument in node.arguments])
        return self.values[root]

    def _node(self, node: Expression, arguments: list[Value]) -> Value:
        kernel, dtype = self.kernel, node.dtype
        match node.function:
            case "literal":
                return self._literal(node)
            case "result":
                assert self.result
                return self.result
            case "size":
                return kernel.let(dtype, 1, kernel.dimension(node.detail))
            case "coordinate":
                lanes = self.span.lanes if node.detail == self.span.axis else 1
                numbers = f"({type_name(INT, lanes)})({', '.join(map(str, range(lanes)))})"
                return kernel.let(dtype, lanes, f"{self.coordinates[node.detail]} + {numbers}")
            case "load":
                return self._load(node, arguments)
            case "check":
                holds = arguments[0]
                kernel.fail_if(f"!({' & '.join(map(holds.lane, range(holds.lanes)))})", node.detail)
                return arguments[1]
        lanes = max(argument.lanes for argument in arguments)
        return kernel.let(dtype, lanes, _operation(node, arguments, lanes))

    def _literal(self, node: Expression) -> Value:
        has_room = len(self.kernel.arguments) < MOST_ARGUMENTS_FOR_LITERALS
        if node in self.passed and node.dtype.name in ("int16", "int32") and has_room:
            return self.kernel.let(node.dtype, 1, self.kernel.number(node.detail))
        return Value(literal_text(node.detail, node.dtype), node.dtype)

    def _load(self, node: Expression, indices: list[Value]) -> Value:
        """Where no index is valid, a check has failed, and nothing is read."""
        access: Access = node.detail
        kernel, choices, zero = self.kernel, product(access.extents), literal_text(0, node.dtype)
        if 0 in (access.view.buffer.size, choices):
            return Value(zero, node.dtype)
        if bounds(choices)[0] > 0:
            return self._elements(node, indices)
        loaded = kernel.let(node.dtype, self.span.lanes, zero)
        with kernel.block(f"if ({kernel.dimension(choices)})"):
            kernel.line(f"{loaded.text} = {self._elements(node, indices).spread(loaded.lanes)};")
        return loaded

    def _elements(self, node: Expression, indices: list[Value]) -> Value:
        access: Access = node.detail
        kernel, view, span = self.kernel, access.view, self.span
        start = kernel.weighted_sum(self.coordinates, view.strides)
        stride = view.strides[span.axis] if span.lanes > 1 else 0
        limited = [
            index if 0 <= source.range[0] <= source.range[1] < bounds(extent)[0] else self._limited(index, extent)
            for index, source, extent in zip(indices, node.arguments, access.extents, strict=True)
        ]

        def index_of(lane: int) -> str:
            moved = kernel.weighted_sum([index.lane(lane) for index in limited], access.steps)
            return f"{start} + {moved}" if limited else start

        if all(index.lanes == 1 for index in limited):
            steps_align = all(step % span.lanes == 0 for step in access.steps)
            aligned = stride == 1 and steps_align and kernel.is_aligned(view, span.axis, span.lanes)
            return kernel.load(view, index_of(0), span.lanes, stride, aligned=aligned)
        pointer, step = kernel.start_of(view), kernel.size(stride)
        elements = (f"{pointer}[{index_of(lane)} + {lane} * {step}]" for lane in range(span.lanes))
        return kernel.let(node.dtype, span.lanes, f"({type_name(node.dtype, span.lanes)})({', '.join(elements)})")

    def _limited(self, index: Value, extent: Dimension) -> Value:
        signed, unsigned = (type_name(np.dtype(dtype), index.lanes) for dtype in (np.int32, np.uint32))
        # Oclgrind gets the minimum of a vector and a scalar wrong.
        last = f"({unsigned})((uint){self.kernel.size(extent)} - 1)"
        return self.kernel.let(INT, index.lanes, f"as_{signed}(min(as_{unsigned}({index.text}), {last}))")


def applied(kernel: Kernel, formula: Callable[..., Expression], *values: Value) -> Value:
    """A formula of scalars that the kernel already has."""
    leaves = {result(value.dtype): value for value in values}
    return Renderer(kernel, [], SCALAR, values=leaves)(formula(*leaves))


def literal_text(number: float, dtype: DType) -> str:
    name = type_name(dtype)
    if name in ("float", "double") and math.isfinite(number):
        mantissa, exponent = float(number).hex().split("p")
        return f"({mantissa.rstrip('0')}p{exponent}{'f' * (name == 'float')})"
    if dtype.kind in "iub" and abs(number) < 2**31:
        return f"(({name}){int(number)})"
    unsigned = np.dtype(f"u{dtype.itemsize}")
    return f"as_{name}(({type_name(unsigned)}){np.array(number, dtype).view(unsigned):#x}UL)"


def _operation(node: Expression, arguments: Sequence[Value], lanes: int) -> str:
    function, dtype = node.function, node.dtype
    texts, vector = [argument.spread(lanes) for argument in arguments], type_name(dtype, lanes)
    if function in _WRAPPING and dtype.kind in "iu" and not node.known_range:
        # Signed overflow is undefined, and short scalars are promoted to `int`.
        unsigned = type_name(np.dtype(f"u{dtype.itemsize if lanes > 1 else max(dtype.itemsize, 4)}"), lanes)
        cast = f"as_{unsigned}" if lanes > 1 else f"({unsigned})"
        text = f"{cast}({texts[0]}) {_WRAPPING[function]} {cast}({texts[1]})"
        return f"as_{vector}({text})" if lanes > 1 else f"({vector})({text})"
    if function in _INFIX:
        return f"{texts[0]} {_INFIX[function]} {texts[1]}"
    if function in _COMPARISONS:
        return _truth(f"{texts[0]} {_COMPARISONS[function]} {texts[1]}", lanes)
    match function:
        case "minimum" | "maximum":
            return f"{texts[0]} {'<' if function == 'minimum' else '>'} {texts[1]} ? {texts[0]} : {texts[1]}"
        case "select":
            condition, mask = arguments[0], np.dtype(f"i{dtype.itemsize}")
            if condition.lanes == 1:
                return f"{condition.text} ? {texts[1]} : {texts[2]}"
            return f"-{converted(condition.text, type_name(mask), lanes)} ? {texts[1]} : {texts[2]}"
        case "cast" if dtype.kind == "b":
            return _truth(f"{texts[0]} != ({type_name(arguments[0].dtype, lanes)})0", lanes)
        case "cast":
            assert not (is_float(dtype) and dtype.itemsize == 2)
            return converted(texts[0], type_name(dtype), lanes)
        case "bitcast":
            return f"as_{vector}({texts[0]})"
        case "library":
            calls = (f"{node.detail}({', '.join(value.lane(lane) for value in arguments)})" for lane in range(lanes))
            return f"({vector})({', '.join(calls)})"
    return f"{_BUILT_IN[function]}({', '.join(texts)})"


def _truth(comparison: str, lanes: int) -> str:
    """A comparison of vectors gives -1 in the operands' width."""
    return comparison if lanes == 1 else f"-convert_char{lanes}({comparison})"
