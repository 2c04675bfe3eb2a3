"""What a lowering rule works with, and the table of rules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from ulna.errors import UnsupportedError
from ulna.graph import Dimension, Node, Operator, Shape, Source, Symbolic, Value
from ulna.graph.dimensions import product, symbol
from ulna.lowering import quantized
from ulna.lowering.expression import Expression, load, result
from ulna.lowering.primitives import Combiner, Map, Primitive, Reduce, Repeat, Routine, Task
from ulna.lowering.views import View
from ulna.ops.windows import Padding
from ulna.registry import Registry


class Context:
    """Collects the primitives of a graph, and knows the view that holds each of its values."""

    def __init__(self) -> None:
        self.routine: Routine = []
        self.views: dict[Value, View] = {}
        self.sources: tuple[Source, ...] = ()

    def view(self, value: Value) -> View:
        """The value with whatever strides it has."""
        if value not in self.views:
            self.views[value] = View.of_array(value.tensor.array)
        return self.views[value]

    def stored(self, value: Value, shape: Shape) -> Expression:
        """The value's stored elements, broadcast to the shape that is iterated over."""
        return load(self.view(value).broadcast(shape))

    def real(self, value: Value, shape: Shape) -> Expression:
        """The numbers that the value stands for."""
        return quantized.decode(self.stored(value, shape), value.element, shape)

    def centered(self, value: Value, shape: Shape) -> Expression:
        """The value's codes less its zero point, as int32."""
        return quantized.centered(self.stored(value, shape), value.element, shape)

    def emit(self, primitive: Primitive) -> View:
        if product(primitive.output.shape) != 0:
            self.routine.append(Task(primitive, self.sources))
        return primitive.output

    def write(self, output: View, expression: Expression) -> View:
        assert output.dtype == expression.dtype, f"storing {expression.dtype} in {output.dtype}"
        return self.emit(Map(output, expression))

    def map(self, shape: Shape, expression: Expression) -> View:
        """A new buffer that holds the expression. Fusion removes it if it is read once."""
        return self.write(View.allocate(expression.dtype, shape), expression)

    def reduce(
        self,
        shape: Shape,
        extents: Shape,
        operand: Expression,
        combiner: Combiner,
        finish: Callable[[Expression], Expression] = lambda total: total,
    ) -> View:
        """A new buffer of `shape`, from an operand over [*shape, *extents]."""
        expression = finish(result(operand.dtype))
        return self.emit(Reduce(View.allocate(expression.dtype, shape), expression, operand, extents, combiner))

    def reshape(self, view: View, shape: Shape) -> View:
        """Copies only if the strides make that necessary."""
        return view.reshape(shape) or View.dense(self.map(view.shape, load(view)).buffer, shape)

    def pad(self, view: View, padding: Padding, fill: Expression) -> View:
        """A copy with a border of a literal. Fusion lets the view's producer write the inside directly."""
        if all(pair == (0, 0) for pair in padding):
            return view
        pairs = list(zip(view.shape, padding, strict=True))
        inside = padded = View.allocate(view.dtype, [before + n + after for n, (before, after) in pairs])
        for axis, (extent, (before, after)) in enumerate(pairs):
            self.write(inside.slice(axis, 0, before), fill)
            self.write(inside.slice(axis, before + extent, after), fill)
            inside = inside.slice(axis, before, extent)
        self.write(inside, load(view))
        return padded

    @contextlib.contextmanager
    def repeat(self, count: Dimension) -> Iterator[Symbolic]:
        """What the block emits runs `count` times, with the yielded symbol counting from zero."""
        outer, self.routine, index = self.routine, [], symbol()
        yield index
        outer.append(Repeat(str(index), count, self.routine))
        self.routine = outer


Rule: TypeAlias = Callable[[Context, Node, Any], View | Sequence[View]]
RULES: Registry[type[Operator], Rule] = Registry()
_Rule = TypeVar("_Rule", bound=Rule)


def lowers(*operators: type[Operator]) -> Callable[[_Rule], _Rule]:
    """Register `rule(context, node, operator)`, which returns a view for each of the node's outputs."""

    def register(rule: _Rule) -> _Rule:
        RULES.add(rule, *operators)
        return rule

    return register


def decline_unless(condition: object, reason: str) -> None:
    """A rule's way to leave a node to the next backend."""
    if not condition:
        raise UnsupportedError(reason)
