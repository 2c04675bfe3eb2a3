"""A compilation's kernels. Primitives that differ only in their arguments are emitted once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import fields, replace
from typing import NamedTuple

from ulna.backends.cpu.ir import Function
from ulna.backends.cpu.kernels.dispatch import emit_kernel
from ulna.backends.cpu.kernels.kernel import Argument, Extent, Location, Problem
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.graph import Dimension, Symbolic
from ulna.graph.dimensions import Factor, substitute, symbol
from ulna.lowering.expression import Access, Expression, walk
from ulna.lowering.primitives import Contraction, Primitive
from ulna.lowering.views import Buffer, Role, View
from ulna.runtime.abi import kernel_name


class Call(NamedTuple):
    """How to run a primitive."""

    kernel: int
    arguments: tuple[Argument, ...]
    extent: Extent


class Catalog:
    def __init__(self, recipes: Recipes, written: Callable[[str, Function], None]) -> None:
        """`written` is told of each new kernel."""
        self.kernels: dict[str, Function] = {}
        self._recipes, self._written = recipes, written
        self._numbers: dict[str, int] = {}
        self._calls: dict[Hashable, tuple[_Form, Call]] = {}

    def call(self, primitive: Primitive, *, by_rows: bool) -> Call:
        if isinstance(primitive, Contraction):  # Its weights are packed as it is emitted, and may shape its code.
            return self._emitted(primitive, by_rows)
        form = _Form(primitive)
        if known := self._calls.get(key := (form.key, by_rows)):
            return form.adopt(*known)
        call = self._emitted(primitive, by_rows)
        self._calls[key] = form, call
        return call

    def _emitted(self, primitive: Primitive, by_rows: bool) -> Call:
        kernel, extent = emit_kernel(primitive, self._recipes, by_rows=by_rows)
        number = self._numbers.setdefault(kernel.text("kernel"), len(self._numbers))
        if kernel_name(number) not in self.kernels:
            self.kernels[kernel_name(number)] = kernel
            self._written(kernel_name(number), kernel)
        call = Call(number, tuple(kernel.arguments), extent)
        kernel.forget_arguments()
        return call


class _Form:
    """All that an emitter may know of a primitive.

    That leaves out what a kernel gets as arguments: its buffers' contents, where in each buffer the first view starts,
    which sizes its symbols stand for, and the messages of its checks. Of a buffer's size, it has only a constant's.
    """

    def __init__(self, primitive: Primitive) -> None:
        self._starts: dict[Buffer, tuple[int, Dimension]] = {}
        """For each buffer its number, and the offset of its first view."""
        self._symbols: dict[str, int] = {}
        self._messages: dict[str, int] = {}
        self._nodes: dict[Expression, int] = {}
        self.key = (type(primitive), *[self._of(getattr(primitive, field.name)) for field in fields(primitive)])

    def adopt(self, other: _Form, call: Call) -> Call:
        """The call of a primitive with an equal key, moved to this one's operands and sizes."""
        buffers, messages = list(self._starts), dict(zip(other._messages, self._messages, strict=True))
        sizes = {old: symbol(new) for old, new in zip(other._symbols, self._symbols, strict=True) if old != new}

        def renamed(dimension: Dimension) -> Dimension:
            return substitute(dimension, sizes) if sizes else dimension

        def moved(argument: Argument) -> Argument:
            if isinstance(argument, Problem):
                return Problem(messages.get(argument.message, argument.message))
            if not isinstance(argument, Location):
                return renamed(argument)
            if argument.buffer not in other._starts:  # A table of the kernel's own.
                return Location(argument.buffer, renamed(argument.offset))
            number, start = other._starts[argument.buffer]
            return Location(buffers[number], self._starts[buffers[number]][1] + renamed(argument.offset - start))

        extent = replace(call.extent, rows=renamed(call.extent.rows), cycles=renamed(call.extent.cycles))
        return Call(call.kernel, tuple(map(moved, call.arguments)), extent)

    def _of(self, item: Hashable) -> Hashable:
        match item:
            case int() | None:
                return item
            case tuple():
                return tuple(map(self._of, item))
            case Symbolic():
                return Symbolic, self._of(item.terms)
            case Factor(kind="symbol"):
                return self._symbols.setdefault(item.name, len(self._symbols))
            case Factor():
                return item.kind, self._of(item.operands)
            case View(buffer=buffer):
                number, start = self._starts.setdefault(buffer, (len(self._starts), item.offset))
                size = buffer.size if buffer.role is Role.CONSTANT else None
                geometry = (size, item.offset - start, *item.shape, *item.strides)
                return number, buffer.dtype, buffer.role, self._of(geometry)
            case Access():
                return self._of((item.view, item.extents, item.steps))
            case Expression():
                return self._of_expression(item)
            case float():
                return item.hex()  # Zeros of both signs are equal, and no NaNs are.
        return item

    def _of_expression(self, root: Expression) -> Hashable:
        nodes, described = self._nodes, []
        for node in walk(root):
            if node not in nodes:
                nodes[node], operands = len(nodes), tuple([nodes[argument] for argument in node.arguments])
                if node.function == "check":
                    detail: Hashable = self._messages.setdefault(node.detail, len(self._messages))
                else:
                    detail = self._of(node.detail)
                described.append((node.function, node.dtype, operands, detail, node.known_range))
        return nodes[root], tuple(described)
