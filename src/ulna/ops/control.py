"""Operators that run subgraphs, and the two that stand for layers which an importer could not translate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from ulna.errors import UnsupportedError
from ulna.graph import Dimension, Graph, Operator, Symbolic, Tensor, TensorType, Value, require
from ulna.graph.dimensions import assume_equal, symbol
from ulna.graph.evaluate import evaluate
from ulna.graph.rewrite import apply_many
from ulna.records import Array

Runner: TypeAlias = Callable[[Graph, Sequence[Array]], Sequence[Array]]


class ControlFlow(Operator):
    """An operator that only decides which of its subgraphs run. The runtime compiles those on any backend."""

    def direct(self, run: Runner, arrays: Sequence[Array]) -> Sequence[Array]:
        raise NotImplementedError

    def evaluate(self, *tensors: Tensor) -> tuple[Array, ...]:
        return tuple(self.direct(evaluate, [tensor.array for tensor in tensors]))


def _require_types(given: Sequence[TensorType], declared: Sequence[Value], what: str) -> None:
    """`declared` holds a subgraph's values. Their symbols may stand for another size on each call."""
    require(
        len(given) == len(declared)
        and all(
            type.element == value.element
            and type.rank == value.rank
            and all(assume_equal(a, b) for a, b in zip(type.shape, value.shape, strict=True) if isinstance(b, int))
            for type, value in zip(given, declared, strict=True)
        ),
        f"{what} are {', '.join(str(value.type) for value in declared)}, not {', '.join(map(str, given))}",
    )


def _require_condition(type: TensorType) -> None:
    require(type.dtype == bool and assume_equal(type.size, 1), f"a condition must be one bool, not {type}")


@dataclass(frozen=True)
class If(ControlFlow):
    """Takes a condition, then the inputs of either branch. Only the chosen branch runs."""

    then: Graph
    otherwise: Graph
    types: tuple[TensorType, ...] | None = None
    """The outputs' types, if they are not those of both branches. `conditional` works them out."""

    def infer(self, condition: TensorType, *inputs: TensorType) -> tuple[TensorType, ...]:
        _require_condition(condition)
        for branch in (self.then, self.otherwise):
            _require_types(inputs, branch.inputs, "a branch's inputs")
        types = self.types or tuple(value.type for value in self.then.outputs)
        for branch in (self.then, self.otherwise):
            _require_types([value.type for value in branch.outputs], list(map(Value, types)), "the branches' outputs")
        require(
            self.types or types == tuple(value.type for value in self.otherwise.outputs), "the branches' shapes differ"
        )
        return types

    def direct(self, run: Runner, arrays: Sequence[Array]) -> Sequence[Array]:
        return run(self.then if arrays[0].item() else self.otherwise, arrays[1:])


def conditional(condition: Value, then: Graph, otherwise: Graph, inputs: Sequence[Value]) -> tuple[Value, ...]:
    """Apply `If`. An extent that the branches disagree on, or that only they know, becomes a size of its own."""
    require(len(then.outputs) == len(otherwise.outputs), "the branches differ in their number of outputs")
    extents = [extent for value in inputs for extent in value.shape]
    outer = {name for extent in extents if isinstance(extent, Symbolic) for name in extent.symbols}

    def joined(one: Dimension, other: Dimension) -> Dimension:
        return one if one == other and (isinstance(one, int) or one.symbols <= outer) else symbol()

    types = []
    for one, other in zip(then.outputs, otherwise.outputs, strict=True):
        if one.rank != other.rank:
            raise UnsupportedError(f"the branches give {one.type} and {other.type}, which differ in rank")
        types.append(one.type.with_shape(map(joined, one.shape, other.shape)))
    return apply_many(If(then, otherwise, tuple(types)), condition, *inputs)


@dataclass(frozen=True)
class While(ControlFlow):
    """Replaces its inputs by the body's outputs for as long as the condition holds of them."""

    condition: Graph
    body: Graph

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        require(len(self.condition.outputs) == 1, "a loop's condition must have one output")
        _require_condition(self.condition.outputs[0].type)
        _require_types(inputs, self.condition.inputs, "the condition's inputs")
        _require_types(inputs, self.body.inputs, "the body's inputs")
        _require_types([value.type for value in self.body.outputs], self.body.inputs, "the body's inputs")
        return tuple(value.type for value in self.body.inputs)

    def direct(self, run: Runner, arrays: Sequence[Array]) -> Sequence[Array]:
        while run(self.condition, arrays)[0].item():
            arrays = run(self.body, arrays)
        return arrays


@dataclass(frozen=True)
class Opaque(Operator):
    """A layer that Ulna cannot run. No backend takes it, so loading reports it with all the others."""

    can_fold: ClassVar[bool] = False
    reason: str
    types: tuple[TensorType, ...]

    def infer(self, *inputs: TensorType | None) -> tuple[TensorType, ...]:
        return self.types

    def evaluate(self, *tensors: Tensor | None) -> tuple[Array, ...]:
        raise UnsupportedError(self.reason)


@dataclass(frozen=True, eq=False)
class Deferred(Opaque):
    """Layers that cannot be translated until run time, because a parameter or a size is not known before.

    The runtime hands them back to their importer with the real inputs, and keeps the compiled result for
    the shapes and for the values that the importer looked at. `types` has only what the file declares.
    """

    format: str
    excerpt: bytes
    """Enough of the file for the importer to go on from."""
    bookmark: Any
    """The importer's note of where that is."""
