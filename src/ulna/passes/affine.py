"""Arithmetic with constants, seen as x * scale + offset."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.graph import Value, constant
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.unary import Function, Unary
from ulna.passes.matching import Uses, is_private
from ulna.records import Array

_LONGEST_RUN = 4
_WIDEST_SCALE = 2.0**40
"""Beyond this factor either way, an intermediate result might leave float32's range in one order and not another."""


@dataclass(frozen=True, eq=False)
class Affine:
    """`scale` and `offset` are float64, and broadcast to x."""

    x: Value
    scale: Array
    offset: Array
    length: int
    """The number of nodes that it stands for."""

    @classmethod
    def of_producer(cls, value: Value) -> Affine | None:
        """The one float32 node that made the value, if it is of this form."""
        if not (value.producer and isinstance(value.operator, Binary | Unary)):
            return None
        if any(v.dtype != np.float32 for v in (value, *value.producer.operands)):
            return None
        x, *others = sorted(value.producer.operands, key=lambda operand: operand.data is not None)
        if x.shape != value.shape or x.type.size == 0 or any(other.data is None for other in others):
            return None
        match value.operator:
            case Unary(function=Function.LINEAR, parameters=(scale, offset)):
                return cls._checked(x, scale, offset)
            case Binary(function=Arithmetic.ADD):
                return cls._checked(x, 1, others[0].data)
            case Binary(function=Arithmetic.MULTIPLY):
                return cls._checked(x, others[0].data, 0)
            case Binary(function=Arithmetic.SUBTRACT):
                sign = 1 if x is value.producer.operands[0] else -1
                return cls._checked(x, sign, -sign * others[0].tensor.array)
            case Binary(function=Arithmetic.DIVIDE) if x is value.producer.operands[0]:
                divisor = others[0].tensor.array.astype(np.float64)
                return cls._checked(x, 1 / divisor, 0) if divisor.all() else None
        return None

    @classmethod
    def _checked(cls, x: Value, scale: object, offset: object) -> Affine | None:
        step = cls(x, np.asarray(scale, np.float64), np.asarray(offset, np.float64), 1)
        return step if np.abs(step.scale).max() < _WIDEST_SCALE and np.isfinite(step.offset).all() else None

    @classmethod
    def ending_in(cls, value: Value, uses: Uses, *, offsets: int = _LONGEST_RUN) -> Affine:
        """The run of such nodes that leads to the value, with no other reader on the way. It may be empty.

        Only its last `offsets` nodes may add anything. An offset of any size may be there to cancel most of x,
        which must happen before x is rounded again, so a rewrite must not merge one with what comes after it.
        """
        run = cls(value, np.ones(()), np.zeros(()), 0)
        while run.length < _LONGEST_RUN and (not run.length or is_private(run.x, uses)):
            if not (step := cls.of_producer(run.x)) or (run.length >= offsets and step.offset.any()):
                break
            longer = cls(step.x, step.scale * run.scale, step.offset * run.scale + run.offset, run.length + 1)
            if run.length and not (longer.is_moderate and run.is_moderate):
                break
            run = longer
        return run

    @property
    def is_moderate(self) -> bool:
        """Whether the scale may be applied in another order, and stay within float32's range."""
        magnitudes = np.abs(self.scale[self.scale != 0])
        return bool(((magnitudes > 1 / _WIDEST_SCALE) & (magnitudes < _WIDEST_SCALE)).all())

    @property
    def is_scalar(self) -> bool:
        return self.scale.size == self.offset.size == 1

    @property
    def is_per_channel(self) -> bool:
        """Whether the constants vary along the last axis at most."""
        return all(term.size == 1 or term.size == term.shape[-1] for term in (self.scale, self.offset))

    def steps(self) -> list[tuple[Arithmetic, Array]]:
        """The least arithmetic that does the same."""
        scale, offset = self.scale.astype(np.float32), self.offset.astype(np.float32)
        scaling = [(Arithmetic.MULTIPLY, scale)] if (scale != 1).any() else []
        return [*scaling, (Arithmetic.ADD, offset)] if offset.any() else scaling

    def applied(self) -> Value:
        x = self.x
        for function, term in self.steps():
            x = apply(Binary(function), x, constant(term))
        return x
