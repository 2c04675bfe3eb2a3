"""The functions that the builder spells as methods, or does not have."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ulna import builder as nn
from ulna.builder import Tensor
from ulna.builder.steps import element, integers, one_of, result
from ulna.builder.tensor import Axes, Operand, value_of, values_of
from ulna.graph import Quantization, require
from ulna.graph.rewrite import apply, apply_many
from ulna.ops import layouts
from ulna.ops.indexing import Range
from ulna.ops.normalization import Normalize
from ulna.ops.recurrent import RNN, SIGMOID, TANH, Operands
from ulna.ops.unary import Function, Unary

_REDUCTIONS = {"sum": Tensor.sum, "prod": Tensor.prod, "mean": Tensor.mean, "min": Tensor.min, "max": Tensor.max}
_CELL_ACTIVATIONS = {"tanh": TANH, "logistic": SIGMOID, "relu": Unary(Function.CLIP, (0.0, np.inf))}


def _tensor(x: Operand) -> Tensor:
    return Tensor(value_of(x))


def copy(x: Operand) -> Tensor:
    """The same values."""
    return _tensor(x)


def fill(shape: Sequence[int], value: float, dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of one value. It takes no array."""
    return nn.broadcast_to(nn.constant(value, dtype), integers(shape))


def arange(start: float, stop: float, step: float = 1, dtype: DTypeLike = "float32") -> Tensor:
    """start, start + step and so on, short of stop. It takes no array."""
    require(step != 0, "the step is zero")
    count, type = max(int(np.ceil((stop - start) / step)), 0), element(dtype)
    if type.dtype.kind in "iu":
        require(start % 1 == step % 1 == 0, f"{type} needs a whole start and step")
        start, step = int(start), int(step)
        nn.constant([start, start + step * max(count - 1, 0)], dtype)  # Refuses values that do not fit.
    return Tensor(apply(Range(start, count, step, type.dtype)))


def reshape(x: Operand, shape: Sequence[int]) -> Tensor:
    """As `numpy.reshape`."""
    return _tensor(x).reshape(shape)


def flatten(x: Operand) -> Tensor:
    """[batch, ...] as [batch, the rest]."""
    value = value_of(x)
    require(value.rank, "a scalar has no batch")
    return Tensor(value).reshape(int(value.shape[0]), int(np.prod(value.type.static_shape[1:])))


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """Axis i of the result is `axes[i]`. By default the last two axes change places."""
    tensor = _tensor(x)
    return tensor.transpose([*range(tensor.ndim - 2), -1, -2] if axes is None else axes)


def reverse(x: Operand, axes: int | Sequence[int]) -> Tensor:
    """As `numpy.flip`."""
    value = value_of(x)
    return Tensor(layouts.reverse(value, [layouts.normalized_axis(axis, value.rank) for axis in integers(axes)]))


def slice(x: Operand, key: Any) -> Tensor:
    """x[key], by NumPy's basic indexing. Write the key as `numpy.s_[1:, ::2]`."""
    return _tensor(x)[key]


def unstack(x: Operand, axis: int = 0) -> list[Tensor]:
    """The slices along an axis, without that axis."""
    value = value_of(x)
    return list(map(Tensor, layouts.unstack(value, layouts.normalized_axis(operator.index(axis), value.rank))))


def reduce(
    x: Operand, operation: str, axis: Axes = None, *, keepdims: bool = False, quantization: Quantization | None = None
) -> Tensor:
    """The "sum", "prod", "mean", "min" or "max" along axes, by default all."""
    return one_of(_REDUCTIONS, operation)(_tensor(x), axis, keepdims=keepdims, quantization=quantization)


def argmax(x: Operand, axis: int, *, keepdims: bool = False, dtype: DTypeLike = "int32") -> Tensor:
    """The index of the first largest element along an axis."""
    return _tensor(x).argmax(axis, keepdims=keepdims, dtype=dtype)


def argmin(x: Operand, axis: int, *, keepdims: bool = False, dtype: DTypeLike = "int32") -> Tensor:
    """The index of the first smallest element along an axis."""
    return _tensor(x).argmin(axis, keepdims=keepdims, dtype=dtype)


def mean_std_norm(x: Operand, *, epsilon: float = 1e-8, quantization: Quantization | None = None) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) along the last axis."""
    value = value_of(x)
    return Tensor(apply(Normalize((value.rank - 1,), float(epsilon), result=result(value, quantization)), value))


def rnn(
    x: Operand,
    weights: Operand,
    recurrent_weights: Operand,
    bias: Operand,
    hidden: Operand,
    *,
    activation: str = "tanh",
) -> Tensor:
    """One step: the "tanh", "logistic" or "relu" of x @ weights.T + hidden @ recurrent_weights.T + bias."""
    step, *others = values_of(x, weights, recurrent_weights, bias, hidden)
    cell = RNN(activation=one_of(_CELL_ACTIVATIONS, activation))
    return Tensor(apply_many(cell, *Operands(layouts.expand_dims(step, 0), *others))[1])
