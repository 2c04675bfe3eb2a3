"""What every operator provides: attributes, type inference and a meaning in NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from ulna.errors import ModelError
from ulna.graph.types import Element, TensorType
from ulna.records import Array, Record

T = TypeVar("T")


def require(condition: object, problem: str) -> None:
    """Reject a node whose inputs or attributes break its operator's contract."""
    if not condition:
        raise ModelError(problem)


def required(item: T | None, problem: str) -> T:
    """Something optional that a node cannot do without."""
    if item is None:
        raise ModelError(problem)
    return item


@dataclass(frozen=True, eq=False)
class Tensor:
    """An operand of `Operator.evaluate`: stored values with their meaning. The array must not be written."""

    array: Array
    element: Element

    @property
    def type(self) -> TensorType:
        return self.element.of_shape(self.array.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def real(self) -> Array:
        return self.element.decode(self.array)

    def centered(self) -> Array:
        """Integer codes less their zero point, as int64."""
        return self.array.astype(np.int64) - self.element.zero_points(self.array.ndim)


class Operator(Record):
    """A frozen dataclass of attributes, from which printing, hashing and saving derive.

    Both methods take one argument for each input (None for an absent optional one), and return one result
    or a tuple of them.

    `infer(*types) -> TensorType` rejects, through `require`, everything that `evaluate` or a generated
    kernel could trip over: it is the only check between a damaged file and native code.

    `evaluate(*tensors) -> Array` is the operator's definition. It shares no arithmetic with generated code.
    """

    can_fold: ClassVar[bool] = True
    """Whether a node with constant inputs may be replaced by its result."""

    def infer(self, *types: Any, **_: Any) -> TensorType | tuple[TensorType, ...]:
        raise NotImplementedError

    def evaluate(self, *tensors: Any, **_: Any) -> Array | tuple[Array, ...]:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return type(self).__name__
