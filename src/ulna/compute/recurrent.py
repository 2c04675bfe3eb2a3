"""One step of the LSTM in integer arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from ulna.builder import Tensor
from ulna.builder.tensor import Operand, stored, value_of
from ulna.graph import Quantization, Value, require
from ulna.graph.rewrite import apply_many
from ulna.ops.fixed_point_lstm import FixedPointLSTM
from ulna.ops.layouts import expand_dims
from ulna.ops.recurrent import Operands, stack_gates

Gates: TypeAlias = "Operand | Sequence[Operand]"


def qlstm(
    x: Operand,
    weights: Gates,
    recurrent_weights: Gates,
    bias: Gates,
    hidden: Operand,
    cell: Operand,
    *,
    gates: str = "ifco",
    peepholes: Gates | None = None,
    layer_norm: Gates | None = None,
    intermediate_scales: Sequence[float] = (),
    projection: Operand | None = None,
    projection_bias: Operand | None = None,
    product: Quantization | None = None,
    cell_clip: float = 0,
    projection_clip: float = 0,
) -> tuple[Tensor, Tensor]:
    """One step of a fixed-point LSTM on int8 [batch, features]. Gives the next hidden and cell states.

    What the gates have is a list of constants, one for each gate, or one constant that stacks them as `lstm` takes it.

    Args:
        weights: Symmetric int8 [units, features]. `recurrent_weights` are [units, width].
        bias: int32 [units], in steps of x times the weights, or with `layer_norm` of that over 1024.
        hidden: int8 [batch, width]. `cell` is int16 [batch, units], with a power of two from 2**-15 to 2**-9 as scale.
        gates: Their order: input, forget, candidate, output. Without "i", that gate is 1 - forget.
        peepholes: Symmetric int16 [units], for each gate but the candidate. `layer_norm` is the same for all gates.
        intermediate_scales: Of each gate's sums before `layer_norm`. Without that, the sums have a scale of 2**-12.
        projection: Symmetric int8 [width, units]. Its bias is int32 [width], in steps of `product` times it.
        product: Of the int8 output * tanh(cell) that is projected. Without a projection it is the hidden state's.
        cell_clip: A bound on the cell's magnitude, or 0 for none. Likewise `projection_clip`.
    """
    step, state, memory = map(value_of, (x, hidden, cell))
    require(step.rank == 2, f"expected [batch, features], not {step.type}")
    require(isinstance(gates, str), f"{gates!r} are not the gates of an LSTM")
    require(all(v.element.quantization for v in (step, state, memory)), "the input and the states must be quantized")
    if projection is None:
        require(product in (None, state.element.quantization), "without a projection, `product` is the hidden state's")
        product = state.element.quantization
    require(isinstance(product, Quantization), "a projection needs the quantization of its input as `product=`")
    assert product
    operands = Operands(
        expand_dims(step, 0),
        _stacked(weights),
        _stacked(recurrent_weights),
        _steps(_stacked(bias)),
        state,
        cell=memory,
        peepholes=_stacked(peepholes),
        gains=_stacked(layer_norm),
        projection=_stacked(projection),
        projection_bias=_steps(_stacked(projection_bias)),
    )
    layer = FixedPointLSTM(
        gates=gates,
        product=product,
        gate_scales=tuple(map(float, intermediate_scales)) if operands.gains else (),
        cell_clip=float(cell_clip) or None,
        projection_clip=float(projection_clip) or None,
    )
    _, next_hidden, next_cell = apply_many(layer, *operands)
    return Tensor(next_hidden), Tensor(next_cell)


def _stacked(given: Gates | None) -> Value | None:
    if given is None:
        return None
    blocks = [value_of(block) for block in given] if isinstance(given, list | tuple) else [value_of(given)]  # type: ignore[arg-type]
    require(all(block.data is not None for block in blocks), "weights and biases must be constants")
    return stack_gates([block.tensor for block in blocks])


def _steps(bias: Value | None) -> Value | None:
    """The cell reads a bias's codes, so a plain int32 may get any scale."""
    if bias is None or bias.element.quantization:
        return bias
    require(bias.dtype == "int32", f"a bias must be int32, not {bias.dtype}")
    return stored(bias.tensor.array, bias.dtype, Quantization(1))
