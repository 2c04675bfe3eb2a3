"""What a layer demands of data, where a size cannot say it."""

from __future__ import annotations

from dataclasses import dataclass

from ulna.errors import InputError
from ulna.graph import Operator, Tensor, TensorType, require
from ulna.graph.dimensions import assume_equal
from ulna.records import Array


@dataclass(frozen=True)
class Checked(Operator):
    """The first input. The run fails with `problem` unless the second, of the same shape, is true throughout."""

    problem: str

    def infer(self, x: TensorType, condition: TensorType) -> TensorType:
        require(condition.dtype == bool and assume_equal(condition.shape, x.shape), f"{condition} cannot check {x}")
        return x

    def evaluate(self, x: Tensor, condition: Tensor) -> Array:
        if not condition.array.all():
            raise InputError(self.problem)
        return x.array
