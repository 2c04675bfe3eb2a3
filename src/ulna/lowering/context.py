"""What a lowering rule works with, and the table of rules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ulna.errors import UnsupportedError
from ulna.graph import Dimension, Node, Operator, Shape, Source, Symbolic, Value
from ulna.graph.conditions import Conditions
from ulna.graph.dimensions import bounds, product, symbol
from ulna.lowering import quantized
from ulna.lowering.expression import Expression, load, result
from ulna.lowering.primitives import Combiner, Map, Primitive, Reduce
from ulna.lowering.routine import Assign, Check, Repeat, Routine, Task
from ulna.lowering.views import Role, View
from ulna.ops.windows import Padding
from ulna.registry import Registry


class Context:
    """Collects the primitives of a graph, and knows the view that holds each of its values."""

    def __init__(self, defined: Iterable[str] = (), results: Container[Value] = (), *, checked: bool = True) -> None:
        self.routine: Routine = []
        self.views: dict[Value, View] = {}
        self.sources: tuple[Source, ...] = ()
        self.defined = set(defined)
        """The symbols that have a value at this point."""
        self.results = results
        """The outputs of the whole graph."""
        self._conditions = Conditions() if checked else None

    def lower(self, node: Node) -> None:
        """Emit a node's primitives, between checks of what its operator needs of its sizes."""
        operator = node.operator
        decline_unless(type(operator) in RULES, f"there is no kernel for {operator.name}")
        decline_unless(
            all(v.dtype.kind != "c" for v in (*node.operands, *node.outputs)), "there are no complex kernels"
        )
        self.sources = node.sources
        margins = self._conditions.of(node) if self._conditions and not node.subgraphs else ()
        problem = f"{operator.name} does not take inputs of these sizes"
        awaited = [margin for margin in margins if not margin.symbols <= self.defined]
        for margin in margins:
            if margin.symbols <= self.defined:
                self.require(margin, problem)
        views = RULES[type(operator)](self, node, operator)
        for margin in awaited:
            self.require(margin, problem)
        for value, view in zip(node.outputs, [views] if isinstance(views, View) else views, strict=True):
            assert (view.dtype, view.shape) == (value.dtype, value.shape), f"{operator} lowered to {view}"
            self.views[value] = view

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

    def require(self, margin: Dimension, problem: str = "it does not take inputs of these sizes") -> None:
        """The run fails here if the margin is negative."""
        if bounds(margin)[0] < 0:
            self.routine.append(Check(margin, problem, self.sources))

    def require_equal(self, left: Dimension, right: Dimension, *problem: str) -> None:
        if left != right:
            self.require(left - right, *problem)
            self.require(right - left, *problem)

    def assign(self, name: str, value: Dimension | View, most: Dimension | None = None) -> Symbolic:
        self.routine.append(Assign(name, value, self.sources, most))
        self.defined.add(name)
        return symbol(name)

    def measure(self, size: Dimension, view: View, most: Dimension | None = None) -> Symbolic:
        """Give a symbol the value of a view's one integer, which is at most `most` if that is given."""
        number = View.allocate(np.dtype(np.int64), (), Role.KEPT)
        self.write(number, load(View(view.buffer, (), (), view.offset)).cast(np.int64))
        return self.assign(str(size), number, most)

    @contextlib.contextmanager
    def block(self) -> Iterator[Routine]:
        """Collects what the block emits, as the body of a statement. The symbols that it defines are its own."""
        outer, defined = self.routine, set(self.defined)
        self.routine = []
        yield self.routine
        self.routine, self.defined = outer, defined

    @contextlib.contextmanager
    def repeat(self, count: Dimension) -> Iterator[Symbolic]:
        """What the block emits runs `count` times, with the yielded symbol counting from zero."""
        with self.block() as body:
            self.defined.add(str(index := symbol()))
            yield index
        self.routine.append(Repeat(str(index), count, body))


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
