"""A kernel's text as it is written: parameters, typed values, memory accesses, and the work item's place.

Nothing from a model enters the text but numbers. What differs between equal layers is an argument.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ulna.backends.opencl.devices import Device
from ulna.backends.opencl.layout import Layout
from ulna.backends.opencl.plan import DevicePlace
from ulna.graph import Dimension
from ulna.graph.dimensions import Factor
from ulna.graph.types import DType
from ulna.lowering.memory import ALIGNMENT
from ulna.lowering.views import View

INT = np.dtype(np.int32)
MEMBER, MEMBERS = "(int)get_local_id(0)", "(int)get_local_size(0)"
"""A work item's number in its team, and the team's size."""

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_OTHERS = {"float32": "float", "float64": "double", "bool": "char", "float16": "ushort", "bfloat16": "ushort"}
"""A bool is 0 or 1. A 16-bit float is its bits, since a device need not have the type."""


def type_name(dtype: DType, lanes: int = 1) -> str:
    scalar = _OTHERS.get(dtype.name) or "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
    return vector_of(scalar, lanes)


def vector_of(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"{scalar}{lanes}"


def converted(text: str, scalar: str, lanes: int) -> str:
    return f"({scalar}){text}" if lanes == 1 else f"convert_{scalar}{lanes}({text})"


def lane_of(text: str, lanes: int, lane: int) -> str:
    return text if lanes == 1 else f"{text}.s{lane:x}"


def weighted_sum(coordinates: Sequence[str], strides: Sequence[Dimension]) -> str:
    pairs = zip(coordinates, map(int, strides), strict=True)
    terms = [name if stride == 1 else f"{name} * {stride}" for name, stride in pairs if stride and name != "0"]
    return " + ".join(terms) or "0"


@dataclass(frozen=True)
class Value:
    """A variable or a literal."""

    text: str
    dtype: DType
    lanes: int = 1

    def lane(self, lane: int) -> str:
        return lane_of(self.text, self.lanes, lane)

    def spread(self, lanes: int) -> str:
        return self.text if self.lanes == lanes else f"(({type_name(self.dtype, lanes)}){self.text})"


@dataclass(frozen=True)
class Span:
    """The lanes of a work item: neighbours along one axis, from `first`.

    Where they do not divide the extent, the last span moves back to end with the axis. All its loads are then
    in bounds, and it stores only the lanes that the span before it lacks.
    """

    axis: int
    extent: int
    lanes: int
    number: str
    first: str

    @property
    def overlap(self) -> int:
        return -self.extent % self.lanes

    @property
    def count(self) -> int:
        return -(-self.extent // self.lanes)


class Kernel:
    def __init__(self, device: Device, layout: Layout, number_problem: Callable[[str], int]) -> None:
        self.device, self._layout, self._number_problem = device, layout, number_problem
        self.arguments: dict[str, DevicePlace | int | str] = {}
        """By their declarations."""
        self.items = 0
        self.team: int | None = None
        """The largest size of a group, if its items work together. A driver may allow only a smaller one."""
        self._names: dict[object, str] = {}
        self._serial = itertools.count()
        self._head: list[str] = []
        self._body: list[str] = []
        self._depth = 1

    def text(self) -> str:
        """All but the kernel's name."""
        return "\n".join([f"({', '.join(self.arguments)}) {{", *self._head, *self._body, "}\n"])

    def line(self, text: str) -> None:
        self._body.append("  " * self._depth + text)

    def name(self, stem: str) -> str:
        return f"{stem}_{next(self._serial)}"

    def declare(self, type: str, text: str, stem: str = "v") -> str:
        self.line(f"{type} {(name := self.name(stem))} = {text};")
        return name

    def let(self, dtype: DType, lanes: int, text: str) -> Value:
        return Value(self.declare(type_name(dtype, lanes), text), dtype, lanes)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def loop(self, stem: str, end: int | str, start: int | str = 0, step: int | str = 1) -> Iterator[str]:
        if (start, end) == (0, step):
            yield "0"
            return
        name = self.name(stem)
        with self.block(f"for (int {name} = {start}; {name} < {end}; {name} += {step})"):
            yield name

    def number(self, value: int) -> str:
        """An `int` that is not part of the text."""
        return f"(int){self._parameter('uint', 'number', value % 2**32)}"

    def dimension(self, dimension: Dimension) -> str:
        """As a `long`. Its symbols are the indices of enclosing loops."""
        if isinstance(dimension, int):
            return f"{dimension}L"
        terms = (" * ".join([f"{weight}L", *map(self._factor, factors)]) for factors, weight in dimension.terms)
        return f"({' + '.join(terms)})"

    def fail_if(self, condition: str, problem: str) -> None:
        status = self._once("status", lambda: self._parameter("global uint *", "status", self._layout.status_word()))
        self.line(f"if ({condition}) atomic_min({status}, (uint){self.number(self._number_problem(problem))});")

    def split(self, leading: Sequence[int], extent: int, lanes: int, axis: int) -> tuple[list[str], Span]:
        """Give each work item, or each team, a span of an axis and one coordinate within each of `leading`."""
        count = -(-extent // lanes)
        self.items = math.prod(leading) * count * (self.team or 1)
        item = self.declare("int", "get_group_id(0)" if self.team else "get_global_id(0)", "item")
        if not self.team:
            self.line(f"if ({item} >= {self.items}) return;")
        *coordinates, number = self.unravel(item, (*leading, count))
        first = f"min({number} * {lanes}, {extent - lanes})" if extent % lanes else f"{number} * {lanes}"
        return coordinates, Span(axis, extent, lanes, number, self.declare("int", first, "first"))

    def unravel(self, flat: str, shape: Sequence[int]) -> list[str]:
        coordinates = []
        for axis, extent in enumerate(shape):
            inner = math.prod(shape[axis + 1 :])
            text = f"(uint){flat}" + f" / {inner}u" * (inner > 1) + f" % {extent}u" * (math.prod(shape[:axis]) > 1)
            coordinates.append("0" if extent == 1 else self.declare("int", text, "at"))
        return coordinates

    def start_of(self, view: View, *, writes: bool = False) -> str:
        """A pointer to the view's first element."""

        def declare() -> str:
            place, qualifier = self._layout.place(view.buffer), "global" if writes else "global const"
            # A primitive never reads an element that it writes, so both pointers into the arena are `restrict`.
            block = self._once(
                (place.block, writes),
                lambda: self._parameter(f"{qualifier} char *restrict", "block", DevicePlace(place.block)),
            )
            start, moving = (view.offset, "") if isinstance(view.offset, int) else (0, self.dimension(view.offset))
            offset = self.number(place.offset // view.dtype.itemsize + start) + f" + {moving}" * bool(moving)
            pointer, name = f"{qualifier} {type_name(view.dtype)} *", self.name("target" if writes else "source")
            self._head.append(f"  {pointer}{name} = ({pointer}){block} + {offset};")
            return name

        return self._once((view.buffer, view.offset, writes), declare)

    def load(self, view: View, index: str, lanes: int = 1, stride: int = 1, *, aligned: bool = False) -> Value:
        """`lanes` elements, `stride` apart. With a stride of zero, a scalar."""
        start, vector = self.start_of(view), type_name(view.dtype, lanes)
        if lanes == 1 or stride == 0:
            return self.let(view.dtype, 1, f"{start}[{index}]")
        if stride != 1:
            text = f"({vector})({', '.join(f'{start}[{index} + {lane * stride}]' for lane in range(lanes))})"
        elif aligned:
            text = f"*(global const {vector} *)({start} + ({index}))"
        else:
            text = f"vload{lanes}(0, {start} + ({index}))"
        return self.let(view.dtype, lanes, text)

    def store(self, view: View, coordinates: Sequence[str], span: Span, value: Value) -> None:
        start, lanes = self.start_of(view, writes=True), span.lanes
        target = f"({start} + ({weighted_sum(coordinates, view.strides)}))"
        stride = int(view.strides[span.axis]) if lanes > 1 else 0

        def store_lanes(first: int) -> None:
            for lane in range(first, lanes):
                self.line(f"{target}[{lane * stride}] = {value.lane(lane)};")

        if span.overlap:
            with self.block(f"if ({span.number} == {span.count - 1})"):
                store_lanes(span.overlap)
        with self.block("else") if span.overlap else contextlib.nullcontext():
            if stride != 1:
                store_lanes(0)
            elif is_aligned(view, span.axis, lanes):
                self.line(f"*(global {type_name(view.dtype, lanes)} *){target} = {value.spread(lanes)};")
            else:
                self.line(f"vstore{lanes}({value.spread(lanes)}, 0, {target});")

    def _factor(self, factor: Factor) -> str:
        if factor.kind == "symbol":
            return self._once(("index", factor.name), lambda: f"(long){self._parameter('uint', 'turn', factor.name)}")
        function = "floor_divide" if factor.kind == "//" else factor.kind
        return f"{function}({', '.join(map(self.dimension, factor.operands))})"

    def _parameter(self, type: str, stem: str, argument: DevicePlace | int | str) -> str:
        self.arguments[f"{type} {(name := self.name(stem))}"] = argument
        return name

    def _once(self, key: object, make: Callable[[], str]) -> str:
        if key not in self._names:
            self._names[key] = make()
        return self._names[key]


def is_aligned(view: View, axis: int, lanes: int) -> bool:
    """Whether every vector along an axis starts at a multiple of its size. Some drivers split any other access."""
    numbers = (view.offset, view.shape[axis], *(stride for other, stride in enumerate(view.strides) if other != axis))
    return lanes * view.dtype.itemsize <= ALIGNMENT and all(isinstance(n, int) and n % lanes == 0 for n in numbers)
