"""The primitives. Each computes one element of its output view at each position, and ends in an expression."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, TypeAlias

from ulna.forking import cached_property
from ulna.graph import Shape
from ulna.graph.types import DType, code_range
from ulna.lowering.expression import Expression, rebuild, walk
from ulna.lowering.quantized import Requantization
from ulna.lowering.views import View
from ulna.ops.windows import Window
from ulna.records import Array

Combiner: TypeAlias = Literal["add", "multiply", "minimum", "maximum"]


@dataclass(frozen=True, eq=False)
class Primitive:
    """A primitive never reads the elements that it writes, so its positions may run in any order, or twice.

    The exceptions are in `procedures`.
    """

    takes_epilogue: ClassVar[bool] = True
    output: View
    expression: Expression
    """The stored element, from the primitive's own "result" and loads of the output's shape."""

    def reads(self) -> Sequence[View]:
        return self._reads

    @cached_property
    def _reads(self) -> tuple[View, ...]:
        views = []
        for name, member in self.members():
            if isinstance(member, Expression):
                views += [node.detail.view for node in walk(member) if node.function == "load"]
            elif name != "output":
                views.append(member)
        return tuple(views)

    def members(self) -> Iterator[tuple[str, Any]]:
        members = ((field.name, getattr(self, field.name)) for field in fields(self))
        return ((name, member) for name, member in members if isinstance(member, (View, Expression)))


@dataclass(frozen=True, eq=False)
class Map(Primitive):
    """The expression alone. Copies, transposes, fills, gathers, tables and resizing are all maps."""


@dataclass(frozen=True, eq=False)
class Reduce(Primitive):
    """The result combines `operand` over trailing axes: it is iterated over [*output.shape, *extents].

    The order is unspecified. A maximum or minimum of floats is NaN if any operand is.
    """

    operand: Expression
    extents: Shape
    combiner: Combiner


@dataclass(frozen=True, eq=False)
class RaggedReduce(Primitive):
    """A `Reduce` over one more axis whose extent is computed. No view moves along it: `operand` has its coordinate."""

    operand: Expression
    length: Expression
    """int32, over the output's shape."""
    combiner: Combiner


@dataclass(frozen=True, eq=False)
class Contraction(Primitive):
    """Constant weights slid over an input of [batch, height, width, channels].

    Floats are float32. Integer sums are int32: the input less `zero_point`, by weights of at most 9 bits
    whose own zero point is already removed. The result is the sum with the bias, after `requantization`
    if there is one. Padding adds nothing to a sum.
    """

    input: View
    weights: Array
    """[output channels, kernel height, kernel width, depth], in float32 or int16. A dense layer may also have int8."""
    bias: Array
    """[output channels], in float32 or int32."""
    window: Window
    zero_point: int = 0
    requantization: Requantization | None = None
    origin: DType | None = None
    """The integer type that the input had, if a backend has widened it."""

    @property
    def is_large_and_dense(self) -> bool:
        """Whether it is a dense layer with more weights than a level 1 cache holds."""
        return self.output.shape[2] == 1 and self.window.size == (1, 1) and self.weights.size >= 32 << 10

    @property
    def largest_input(self) -> int:
        """A bound on the magnitude of an integer input less its zero point."""
        lowest, highest = code_range(self.origin or self.input.dtype)
        return highest - lowest


@dataclass(frozen=True, eq=False)
class Convolution(Contraction):
    """Each output channel sums over all input channels. A dense layer is one with a 1x1 kernel."""


@dataclass(frozen=True, eq=False)
class Depthwise(Contraction):
    """Each output channel sums over the input channel of the same index; the weights' depth is 1."""


def with_views(expression: Expression, change: Callable[[View], View]) -> Expression:
    """The expression, with another view in each load."""

    def changed(node: Expression) -> Expression:
        if node.function != "load":
            return node
        return replace(node, detail=replace(node.detail, view=change(node.detail.view)))

    return rebuild(expression, changed)
