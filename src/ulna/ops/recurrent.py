"""Recurrent layers: a cell that is applied to each step of a sequence, with its state passed in and out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ulna.graph import Element, Operator, Quantization, Shape, Tensor, TensorType, Value, constant, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.types import FLOAT32
from ulna.ops.dynamic_range import DynamicRange
from ulna.ops.elementwise import is_real, require_one_scale
from ulna.ops.unary import Function, Unary
from ulna.records import Array

SIGMOID, TANH = Unary(Function.SIGMOID), Unary(Function.TANH)
NORMALIZATION_EPSILON = 1e-8

T = TypeVar("T")
Step: TypeAlias = Callable[..., tuple[Array, ...]]
"""From one step's input and the states, to the next states."""


class Operands(NamedTuple, Generic[T]):
    """The inputs of every recurrent operator, in order. Each operator has only some of the optional ones."""

    x: T
    """[steps, batch, features]."""
    weights: T
    """[gates * units, features]: a block of rows for each gate."""
    recurrent_weights: T
    """[gates * units, width]."""
    bias: T | None
    """[gates * units]."""
    hidden: T
    """[batch, width]: the output before the first step. The width is `units`, unless there is a projection."""
    lengths: T | None = None
    """[batch] integers. Past its length, a sequence gives zeros and keeps its state."""
    cell: T | None = None
    """`LSTM`: [batch, units]."""
    peepholes: T | None = None
    """`LSTM`: [(gates - 1) * units], or such a row for each sequence, by which all gates but "c" see the cell."""
    gains: T | None = None
    """`LSTM`: [gates * units]. Each gate is then normalized and multiplied by these, before it gets its bias."""
    projection: T | None = None
    """`LSTM`: [width, units]."""
    projection_bias: T | None = None
    recurrent_bias: T | None = None
    """`GRU`: [gates * units], added to the recurrent product."""

    @property
    def states(self) -> list[T]:
        return [self.hidden, self.cell] if self.cell else [self.hidden]


@dataclass(frozen=True, kw_only=True)
class Recurrent(Operator):
    """Takes `Operands`. Gives the hidden state after each step, [steps, batch, width], then the last states.

    Any float or quantized operand stands for its real values, and each output has its state's type.
    """

    optional: ClassVar[tuple[str, ...]] = ()
    """The operands that are particular to the cell."""

    reverse: bool = False
    """Whether the last step is taken first. Outputs stay at their inputs' positions."""
    activation: Unary = TANH
    """Of the candidate for the new state."""
    gate_clip: float | None = None
    """A bound on the magnitude of what each gate's activation takes."""
    dynamic_range: DynamicRange | None = None
    """How each row is rounded to int8 before a matrix multiplies it, if it is."""

    @property
    def gate_count(self) -> int:
        raise NotImplementedError

    def stepper(self, operands: Operands[Tensor]) -> Step:
        raise NotImplementedError

    def infer(self, *types: TensorType | None) -> tuple[TensorType, ...]:
        given: Operands[Any] = Operands(*types)
        x, weights, hidden = given.x, given.weights, given.hidden
        require(x and weights and given.recurrent_weights and hidden, "the input, weights and state are all needed")
        require((x.rank, weights.rank, hidden.rank) == (3, 2, 2), f"cannot run {weights} over {x} from {hidden}")
        (steps, batch, features), rows = x.shape, int(weights.shape[0])
        units = rows // self.gate_count
        width = int(hidden.shape[1]) if given.projection else units
        require(units and width and rows % self.gate_count == 0, f"{weights} is not {self.gate_count} gates' weights")
        own_rows = given.peepholes.shape[:-1] if given.peepholes else ()
        require(own_rows in ((), (1,), (batch,)), "the peepholes do not fit the batch")
        shapes: Operands[Shape] = Operands(
            x.shape,
            (rows, features),
            (rows, width),
            (rows,),
            (batch, width),
            lengths=(batch,),
            cell=(batch, units),
            peepholes=(*own_rows, rows - units),
            gains=(rows,),
            projection=(width, units),
            projection_bias=(width,),
            recurrent_bias=(rows,),
        )
        for position, (name, type, shape) in enumerate(zip(Operands._fields, given, shapes, strict=True)):
            if type and shape:
                what = f"the {name.replace('_', ' ')}"
                require(position <= 5 or name in self.optional, f"{self.name} has no use for {what}")
                require(assume_equal(type.shape, shape), f"{what} must be of shape {list(shape)}, not {type}")
                require(
                    type.dtype.kind in "iu" if name == "lengths" else is_real(type.element), f"{what} cannot be {type}"
                )
        require_one_scale(x, *given.states)
        require(not self.dynamic_range or x.dtype == np.float32, f"cannot quantize {x} dynamically")
        for setting in vars(self).values():
            if isinstance(setting, Unary):
                probe = FLOAT32.of_shape(())
                require(setting.infer(probe) == probe, f"{setting.function!r} is not an activation")
        require(self.gate_clip is None or self.gate_clip > 0, "a clip must be positive")
        return hidden.element.of_shape((steps, batch, width)), *given.states

    def evaluate(self, *tensors: Tensor | None) -> tuple[Array, ...]:
        given: Operands[Any] = Operands(*tensors)
        step, inputs = self.stepper(given), self.enter(given.x)
        states = [self.enter(state) for state in given.states]
        sequence = np.zeros((len(inputs), *given.hidden.shape), np.result_type(inputs, *states))
        for time in range(len(inputs))[:: -1 if self.reverse else 1]:
            following = step(inputs[time], *states)
            running = (time < given.lengths.array)[:, None] if given.lengths else True
            sequence[time] = np.where(running, following[0], 0)
            states = [np.where(running, new, old) for new, old in zip(following, states, strict=True)]
        return tuple(map(self.leave, (sequence, *states), (t.element for t in (given.hidden, *given.states))))

    def enter(self, tensor: Tensor) -> Array:
        """The input or a state, as the numbers that a step works with."""
        return tensor.real()

    def leave(self, numbers: Array, element: Element) -> Array:
        return element.encode(numbers)

    def affine(self, weights: Tensor, bias: Tensor | None, rows: slice = slice(None)) -> Callable[[Array], Array]:
        matrix, offsets = weights.real()[rows].T, bias.real()[rows] if bias else 0

        def multiply(x: Array) -> Array:
            steps, scale = self.dynamic_range.quantize(x, (1,)) if self.dynamic_range else (x, 1)
            return steps @ matrix * scale + offsets

        return multiply

    def gate(self, activation: Unary, sums: Array) -> Array:
        return _activate(activation, _clip(sums, self.gate_clip))


def _activate(activation: Unary, x: Array) -> Array:
    return activation.evaluate(Tensor(x, Element(x.dtype)))


def _clip(x: Array, bound: float | None) -> Array:
    return x if bound is None else np.clip(x, -bound, bound)


@dataclass(frozen=True)
class RNN(Recurrent):
    """hidden = activation(weights @ x + recurrent_weights @ hidden + bias)."""

    @property
    def gate_count(self) -> int:
        return 1

    def stepper(self, operands: Operands[Tensor]) -> Step:
        forward, backward = self.affine(operands.weights, operands.bias), self.affine(operands.recurrent_weights, None)
        return lambda x, hidden: (self.gate(self.activation, forward(x) + backward(hidden)),)


@dataclass(frozen=True)
class GRU(Recurrent):
    """The gates are update, reset and candidate, and hidden = update * hidden + (1 - update) * candidate."""

    optional = ("recurrent_bias",)

    gate_activation: Unary = SIGMOID
    resets_product: bool = False
    """Whether the reset gate scales the candidate's recurrent product, instead of the state that goes into it."""

    @property
    def gate_count(self) -> int:
        return 3

    def stepper(self, operands: Operands[Tensor]) -> Step:
        split = 2 * operands.hidden.shape[1]
        forward = self.affine(operands.weights, operands.bias)
        to_gates, to_candidate = (
            self.affine(operands.recurrent_weights, operands.recurrent_bias, rows)
            for rows in (slice(split), slice(split, None))
        )

        def step(x: Array, hidden: Array) -> tuple[Array]:
            sums = forward(x)
            update, reset = np.split(self.gate(self.gate_activation, sums[:, :split] + to_gates(hidden)), 2, axis=1)
            recalled = reset * to_candidate(hidden) if self.resets_product else to_candidate(reset * hidden)
            candidate = self.gate(self.activation, sums[:, split:] + recalled)
            return (update * hidden + (1 - update) * candidate,)

        return step


@dataclass(frozen=True)
class LSTM(Recurrent):
    """cell = f * cell + i * c, and hidden = projection @ (o * output_activation(cell))."""

    optional = ("cell", "peepholes", "gains", "projection", "projection_bias")

    gates: str = "ifco"
    """The order of the gates' blocks: input, forget, candidate, output, and "-" for one that is ignored.

    If "i" or "f" is absent, it is one minus the other.
    """
    gate_activation: Unary = SIGMOID
    output_activation: Unary = TANH
    cell_clip: float | None = None
    projection_clip: float | None = None

    @property
    def gate_count(self) -> int:
        return len(self.gates)

    def block(self, gate: str, units: int, *, of_peepholes: bool = False) -> slice:
        """Where a gate's rows are."""
        position = (self.gates.replace("c", "") if of_peepholes else self.gates).index(gate)
        return slice(position * units, (position + 1) * units)

    def infer(self, *types: TensorType | None) -> tuple[TensorType, ...]:
        given: Operands[Any] = Operands(*types)
        named = "".join(sorted(self.gates.replace("-", "")))
        require(named in ("cfio", "cfo", "cio"), f"{self.gates!r} are not the gates of an LSTM")
        require(given.cell, "the cell state is missing")
        require(given.projection or not given.projection_bias, "there is a projection bias, but no projection")
        require(all(c is None or c > 0 for c in (self.cell_clip, self.projection_clip)), "a clip must be positive")
        return super().infer(*types)

    def stepper(self, operands: Operands[Tensor]) -> Step:
        forward, backward = self.affine(operands.weights, None), self.affine(operands.recurrent_weights, None)
        project = self.affine(operands.projection, operands.projection_bias) if operands.projection else None
        bias, peepholes, gains = (t.real() if t else None for t in (operands.bias, operands.peepholes, operands.gains))

        def gate(name: str, all_sums: Array, cell: Array) -> Array:
            if name not in self.gates:
                return 1 - gate("f" if name == "i" else "i", all_sums, cell)
            rows = self.block(name, cell.shape[1])
            sums = all_sums[:, rows]
            if peepholes is not None and name != "c":
                sums = sums + cell * peepholes[..., self.block(name, cell.shape[1], of_peepholes=True)]
            if gains is not None:
                deviation = np.sqrt(sums.var(1, keepdims=True) + NORMALIZATION_EPSILON)
                sums = (sums - sums.mean(1, keepdims=True)) / deviation * gains[rows]
            activation = self.activation if name == "c" else self.gate_activation
            return self.gate(activation, sums if bias is None else sums + bias[rows])

        def step(x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
            sums = forward(x) + backward(hidden)
            cell = _clip(gate("f", sums, cell) * cell + gate("i", sums, cell) * gate("c", sums, cell), self.cell_clip)
            hidden = gate("o", sums, cell) * _activate(self.output_activation, cell)
            return _clip(project(hidden), self.projection_clip) if project else hidden, cell

        return step


def stack_gates(gates: Sequence[Tensor | None]) -> Value | None:
    """The blocks that are present, as one constant. Each row keeps its quantization."""
    blocks = [gate for gate in gates if gate]
    if not blocks:
        return None
    kinds = {(block.shape, block.array.dtype, bool(block.element.quantization)) for block in blocks}
    require(len(kinds) == 1 and blocks[0].shape, "the gates' weights differ in shape or type")
    data = np.concatenate([block.array for block in blocks])
    if not blocks[0].element.quantization:
        return constant(data)
    quantizations = [block.element.quantization for block in blocks]
    require(all(q and q.axis in (None, 0) for q in quantizations), "only a gate's rows may have scales of their own")
    scales = [np.broadcast_to(block.element.scales(1), len(block.array)) for block in blocks]
    zero_points = [np.broadcast_to(block.element.zero_points(1), len(block.array)) for block in blocks]
    return constant(data, Quantization(np.concatenate(scales), np.concatenate(zero_points), axis=0))
