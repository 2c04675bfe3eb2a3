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
from ulna.graph.dimensions import Factor, ceiling_divide, product
from ulna.graph.types import DType
from ulna.lowering.views import Buffer, Role, View
from ulna.runtime.abi import ALIGNMENT

INT = np.dtype(np.int32)
MEMBER, MEMBERS = "(int)get_local_id(0)", "(int)get_local_size(0)"
"""A work item's number in its team, and the team's size."""
LOCAL_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"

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
    in bounds, and it stores only the lanes that the span before it lacks. An open extent is always divided.
    """

    axis: int
    extent: Dimension
    lanes: int
    number: str
    first: str

    @property
    def overlap(self) -> int:
        return int(-self.extent % self.lanes)

    @property
    def count(self) -> Dimension:
        return ceiling_divide(self.extent, self.lanes)


SCALAR = Span(-1, 1, 1, "0", "0")


class Kernel:
    def __init__(self, device: Device, layout: Layout, problems: list[str]) -> None:
        self.device, self._layout, self._problems = device, layout, problems
        self.layers = ""
        """What the message of a failed check starts with."""
        self.arguments: dict[str, DevicePlace | Dimension] = {}
        """By their declarations."""
        self.items: Dimension = 0
        """The work items, or the teams if there are any."""
        self.team: int | None = None
        """The largest size of a group, if its items work together. A driver may allow only a smaller one."""
        self._names: dict[object, str] = {}
        self._pointers: dict[object, str] = {}
        self._turns: dict[str, str] = {}
        self._scratch: dict[Buffer, tuple[str, str]] = {}
        self._step: contextlib.ExitStack | None = None
        self._serial = itertools.count()
        self._locals: list[str] = []
        self._head: list[str] = []
        self._body: list[str] = []
        self._depth = 1

    def text(self) -> str:
        """All but the kernel's name."""
        return "\n".join([f"({', '.join(self.arguments)}) {{", *self._locals, *self._head, *self._body, "}\n"])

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
        if (str(start), str(end)) == ("0", str(step)):
            yield "0"
            return
        name = self.name(stem)
        with self.block(f"for (int {name} = {start}; {name} < {end}; {name} += {step})"):
            yield name

    def number(self, value: int) -> str:
        """An `int` that is not part of the text."""
        return f"(int){self._parameter('uint', 'number', value % 2**32)}"

    def dimension(self, dimension: Dimension) -> str:
        """As a `long`. The host computes a formula and passes it, but for the parts that hold a loop's index."""
        if isinstance(dimension, int):
            return f"{dimension}L"
        if dimension.symbols.isdisjoint(self._turns):
            return self._once(dimension, lambda: self._parameter("long", "size", dimension))
        terms = []
        for factors, weight in dimension.terms:
            parts = [(factor, factor.substitute({})) for factor in factors]
            moving = [factor for factor, part in parts if self._moves(part)]
            fixed = weight * product([part for _, part in parts if not self._moves(part)])
            terms.append(" * ".join([self.dimension(fixed), *map(self._factor, moving)]))
        return f"({' + '.join(terms)})"

    def size(self, dimension: Dimension) -> str:
        """As an `int`."""
        return str(dimension) if isinstance(dimension, int) else f"(int){self.dimension(dimension)}"

    def root(self, dimension: Dimension) -> str:
        """About the square root, and at least 1."""
        if isinstance(dimension, int):
            return str(max(math.isqrt(dimension), 1))
        return self.declare("int", f"max((int)sqrt((float){self.size(dimension)}), 1)", "root")

    def weighted_sum(self, coordinates: Sequence[str], strides: Sequence[Dimension]) -> str:
        pairs = ((name, stride) for name, stride in zip(coordinates, strides, strict=True) if stride != 0)
        terms = [name if stride == 1 else f"{name} * {self.size(stride)}" for name, stride in pairs if name != "0"]
        return " + ".join(terms) or "0"

    @contextlib.contextmanager
    def turns(self, index: str, count: Dimension, most: int) -> Iterator[None]:
        """A loop that one team runs, for `most` turns from the kernel's first argument. Its body is `step`s."""
        assert self.team and not self.arguments
        self.items, first = 1, self.number(0)
        with self.loop("turn", f"{first} + min({self.size(count)} - {first}, {most})", first) as turn:
            self._turns[index] = turn
            yield

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Holds a primitive's code. The team's members take its work items in turn, and then wait for each other.

        A primitive with one piece of work may ask for a team, and is then shared by all the members.
        """
        outer, team, start = (self._head, self._pointers), self.team, len(self._body)
        self._head, self._pointers, self.team = [], {}, None
        with contextlib.ExitStack() as self._step:
            yield
        self._body[start:start] = ["  " * (self._depth - 1) + line for line in self._head]
        (self._head, self._pointers), self.team, self._step = outer, team, None
        self.line("barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);")

    def hold_locally(self, buffer: Buffer, first: str, count: int) -> None:
        """From here on a team has `count` of the buffer's elements, from the index `first`, in local memory."""
        self._scratch[buffer] = self.local(type_name(buffer.dtype), count, "scratch"), first

    def local(self, type: str, count: int, stem: str) -> str:
        """An array in local memory."""
        self._locals.append(f"  local {type} {(name := self.name(stem))}[{count}] __attribute__((aligned(128)));")
        return name

    def fail_if(self, condition: str, problem: str) -> None:
        status = self._once("status", lambda: self._parameter("global uint *", "status", self._layout.status_word()))
        self.line(f"if ({condition}) atomic_min({status}, (uint){self.number(len(self._problems))});")
        self._problems.append(self.layers + problem)

    def split(self, leading: Sequence[Dimension], extent: Dimension, lanes: int, axis: int) -> tuple[list[str], Span]:
        """Give each work item, or each team, a span of an axis and one coordinate within each of `leading`."""
        count = ceiling_divide(extent, lanes)
        items = product(leading) * count
        if self._step and self.team:
            assert items == 1
            item = "0"
        elif self._step:
            item = self._step.enter_context(self.loop("item", self.size(items), MEMBER, MEMBERS))
        else:
            self.items = items
            item = self.declare("int", "get_group_id(0)" if self.team else "get_global_id(0)", "item")
            if not self.team:
                self.line(f"if ({item} >= {self.size(items)}) return;")
        *coordinates, number = self.unravel(item, (*leading, count))
        return coordinates, self.span(number, extent, lanes, axis)

    def span(self, number: str, extent: Dimension, lanes: int, axis: int) -> Span:
        first = f"{number} * {lanes}" if extent % lanes == 0 else f"min({number} * {lanes}, {int(extent) - lanes})"
        return Span(axis, extent, lanes, number, self.declare("int", first, "first"))

    def unravel(self, flat: str, shape: Sequence[Dimension]) -> list[str]:
        coordinates = []
        for axis, extent in enumerate(shape):
            if extent == 1:
                coordinates.append("0")
                continue
            text, inner = f"(uint){flat}", product(shape[axis + 1 :])
            text += f" / (uint){self.size(inner)}" if inner != 1 else ""
            text += f" % (uint){self.size(extent)}" if product(shape[:axis]) != 1 else ""
            coordinates.append(self.declare("int", text, "at"))
        return coordinates

    def start_of(self, view: View, *, writes: bool = False) -> str:
        """A pointer to the view's first element."""
        key = view.buffer, view.offset, writes
        if key not in self._pointers:
            place, qualifier = self._layout.place(view.buffer), "global" if writes else "global const"
            # A primitive never reads an element that it writes, so both pointers into the arena are `restrict`.
            # The steps of a loop do read what the others write.
            kind = "global char *" if self._turns else f"{qualifier} char *restrict"
            block = self._once((place.block, kind), lambda: self._parameter(kind, "block", DevicePlace(place.block)))
            start = place.offset // view.dtype.itemsize + view.offset
            offset = self.number(start) if isinstance(start, int) else self.dimension(start)
            pointer, name = f"{qualifier} {type_name(view.dtype)} *", self.name("target" if writes else "source")
            self._head.append(f"  {pointer}{name} = ({pointer}){block} + {offset};")
            self._pointers[key] = name
        return self._pointers[key]

    def load(self, view: View, index: str, lanes: int = 1, stride: Dimension = 1, *, aligned: bool = False) -> Value:
        """`lanes` elements, `stride` apart. With a stride of zero, a scalar."""
        (space, address), vector = self._address(view, index), type_name(view.dtype, lanes)
        if lanes == 1 or stride == 0:
            return self.let(view.dtype, 1, f"*{address}")
        if stride != 1:
            text = f"({vector})({', '.join(f'{address}[{lane} * {self.size(stride)}]' for lane in range(lanes))})"
        elif aligned:
            text = f"*({space} const {vector} *){address}"
        else:
            text = f"vload{lanes}(0, {address})"
        return self.let(view.dtype, lanes, text)

    def store(self, view: View, coordinates: Sequence[str], span: Span, value: Value) -> None:
        space, target = self._address(view, self.weighted_sum(coordinates, view.strides), writes=True)
        lanes, stride = span.lanes, view.strides[span.axis] if span.lanes > 1 else 0

        def store_lanes(first: int) -> None:
            for lane in range(first, lanes):
                self.line(f"{target}[{lane} * {self.size(stride)}] = {value.lane(lane)};")

        if span.overlap:
            with self.block(f"if ({span.number} == {span.count - 1})"):
                store_lanes(span.overlap)
        with self.block("else") if span.overlap else contextlib.nullcontext():
            if stride != 1:
                store_lanes(0)
            elif self.is_aligned(view, span.axis, lanes):
                self.line(f"*({space} {type_name(view.dtype, lanes)} *){target} = {value.spread(lanes)};")
            else:
                self.line(f"vstore{lanes}({value.spread(lanes)}, 0, {target});")

    def is_aligned(self, view: View, axis: int, lanes: int) -> bool:
        """Whether every vector along an axis starts at a multiple of its size. Some drivers split any other access."""
        if lanes * view.dtype.itemsize > ALIGNMENT or (self.device.borrows_inputs and view.buffer.role is Role.INPUT):
            return False
        others = (stride for other, stride in enumerate(view.strides) if other != axis)
        return all(number % lanes == 0 for number in (view.offset, view.shape[axis], *others))

    def _address(self, view: View, index: str, *, writes: bool = False) -> tuple[str, str]:
        """An address space, and a pointer into it."""
        if view.buffer in self._scratch:
            name, first = self._scratch[view.buffer]
            return "local", f"({name} + ({index} - {first}))"
        return "global", f"({self.start_of(view, writes=writes)} + ({index}))"

    def _moves(self, dimension: Dimension) -> bool:
        return not (isinstance(dimension, int) or dimension.symbols.isdisjoint(self._turns))

    def _factor(self, factor: Factor) -> str:
        if factor.kind == "symbol":
            return f"(long){self._turns[factor.name]}"
        function = "floor_divide" if factor.kind == "//" else factor.kind
        return f"{function}({', '.join(map(self.dimension, factor.operands))})"

    def _parameter(self, type: str, stem: str, argument: DevicePlace | Dimension) -> str:
        self.arguments[f"{type} {(name := self.name(stem))}"] = argument
        return name

    def _once(self, key: object, make: Callable[[], str]) -> str:
        if key not in self._names:
            self._names[key] = make()
        return self._names[key]
