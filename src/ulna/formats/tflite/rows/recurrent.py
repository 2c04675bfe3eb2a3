"""Recurrent layers. Their states are variable tensors, which they read and then replace."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import tflite

from ulna.errors import UnsupportedError
from ulna.formats.tflite.file import enumeration
from ulna.formats.tflite.rows.call import CLAMPS, Call, row
from ulna.formats.translation import known
from ulna.graph import Element, Quantization, Tensor, Value, constant, require, required
from ulna.graph.rewrite import apply, apply_many
from ulna.ops.dynamic_range import DynamicRange
from ulna.ops.fixed_point_lstm import FixedPointLSTM
from ulna.ops.layouts import concatenate, expand_dims, reshape, slice_axes, transpose
from ulna.ops.linear import Convolution, Dense
from ulna.ops.movement import Reinterpret
from ulna.ops.recurrent import LSTM, RNN, SIGMOID, TANH, Operands, Recurrent, stack_gates
from ulna.ops.unary import Function, Unary
from ulna.ops.windows import Window

_ACTIVATIONS = {"NONE": Unary(Function.LINEAR, (1, 0)), "TANH": TANH, "SIGMOID": SIGMOID} | {
    name: Unary(Function.CLIP, bounds) for name, bounds in CLAMPS.items()
}
_ACTIVATION_NAMES = enumeration(tflite.ActivationFunctionType)


@row("LSTM")
def lstm(call: Call) -> Value:
    options = call.options(tflite.LSTMOptions)
    if options.KernelType != tflite.LSTMKernelType.FULL:
        raise UnsupportedError("the basic LSTM kernel is not supported")
    return _only_step(_lstm(call, options, expand_dims(call[0], 0), weights=1, states=18, gains=range(20, 24)))


@row("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence_lstm(call: Call) -> Value:
    options = call.options(tflite.UnidirectionalSequenceLSTMOptions)
    if options.DiagonalRecurrentTensors:
        raise UnsupportedError("diagonal recurrent weights are not supported")
    x = _swap_time(call[0], options)
    return _swap_time(_lstm(call, options, x, weights=1, states=18, gains=range(20, 24)), options)


@row("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(call: Call) -> Sequence[Value]:
    options = call.options(tflite.BidirectionalSequenceLSTMOptions)
    forward, backward = _directions(call, options, auxiliary=39)
    return _merged(
        options,
        _lstm(call, options, forward, weights=1, states=35, auxiliary=range(40, 44)),
        _lstm(call, options, backward, weights=18, states=37, auxiliary=range(44, 48), reverse=True),
    )


@row("RNN")
def rnn(call: Call) -> Value:
    return _only_step(_rnn(call, call.options(tflite.RNNOptions), expand_dims(call[0], 0), weights=1))


@row("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(call: Call) -> Value:
    options = call.options(tflite.SequenceRNNOptions)
    return _swap_time(_rnn(call, options, _swap_time(call[0], options), weights=1), options)


@row("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(call: Call) -> Sequence[Value]:
    options = call.options(tflite.BidirectionalSequenceRNNOptions)
    forward, backward = _directions(call, options, auxiliary=9)
    return _merged(
        options,
        _rnn(call, options, forward, weights=1, auxiliary=[10]),
        _rnn(call, options, backward, weights=5, auxiliary=[11], reverse=True),
    )


@row("SVDF")
def svdf(call: Call) -> Value:
    """Each filter remembers its last responses to the input; a unit weighs those of `Rank` filters."""
    x, features, times, options = call[0], call[1], call[2], call.options(tflite.SVDFOptions)
    require(x.rank == times.rank == 2, f"cannot filter {x.type} by {times.type}")
    batch, (filters, memory), rank = x.shape[0], times.type.static_shape, options.Rank
    require(rank > 0 and memory > 0 and filters % rank == 0, f"{times.type} are not filters of rank {rank}")
    units, state = filters // rank, call[4].element
    dense = Dense(result=state, dynamic_range=_dynamic_range(x, features, options))
    responses = expand_dims(_in_float32_ratio(dense, x, features, None), 2)
    older = slice_axes(reshape(call[4], (batch, filters, memory)), {2: (1, memory - 1, 1)})
    remembered = concatenate([older, responses], 2)
    call.write(4, reshape(remembered, call[4].shape))
    image = transpose(reshape(remembered, (batch, 1, units, rank * memory)), (0, 1, 3, 2))
    weigh = Convolution(Window.valid((1, rank * memory)), groups=units, result=call.result)
    sums = _in_float32_ratio(weigh, image, reshape(times, (units, 1, rank * memory, 1)), call.optional(3))
    output = reshape(sums, (batch, units))
    # The integer kernel leaves its activation to the output's range.
    return output if x.element.quantization else apply(_activation(options), output)


def _in_float32_ratio(operator: Dense | Convolution, x: Value, weights: Value, bias: Value | None) -> Value:
    """Apply the operator, with its ratio of scales worked out in float32 instead of float64."""
    if not (x.element.quantization and operator.result and operator.result.quantization):
        return apply(operator, x, weights, bias)
    scale = operator.result.scale
    ratio = np.float32(x.element.scale) * np.float32(weights.element.scale) / np.float32(scale)
    x = apply(Reinterpret(Quantization(scale, x.element.zero_point)), x)
    return apply(operator, x, apply(Reinterpret(Quantization(ratio)), weights), bias)


def _activation(options: SimpleNamespace) -> Unary:
    name = _ACTIVATION_NAMES.get(options.FusedActivationFunction, "unknown")
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name} is not supported")
    return _ACTIVATIONS[name]


def _dynamic_range(x: Value, weights: Value, options: SimpleNamespace) -> DynamicRange | None:
    if weights.dtype == np.uint8:
        raise UnsupportedError("uint8 weights are not supported")
    if x.element.quantization or not weights.element.quantization:
        return None
    return DynamicRange.ASYMMETRIC if options.AsymmetricQuantizeInputs else DynamicRange.SYMMETRIC


def _only_step(sequence: Value) -> Value:
    return reshape(sequence, sequence.shape[1:])


def _swap_time(x: Value, options: SimpleNamespace) -> Value:
    """From the file's order of axes to time first, or back."""
    return x if options.TimeMajor else transpose(x, (1, 0, 2))


def _directions(call: Call, options: SimpleNamespace, auxiliary: int) -> list[Value]:
    """What each direction reads. An auxiliary input extends both, or without weights is the backward one's."""
    inputs = [call[0], _present(call, auxiliary) or call[0]]
    if any(_present(call, position) for position in range(auxiliary + 1, len(call.inputs))):
        inputs = [concatenate([call[0], call[auxiliary]], 2)] * 2
    return [_swap_time(x, options) for x in inputs]


def _merged(options: SimpleNamespace, *sequences: Value) -> Sequence[Value]:
    outputs = [_swap_time(sequence, options) for sequence in sequences]
    return [concatenate(outputs, 2)] if options.MergeOutputs else outputs


def _present(call: Call, position: int) -> Value | None:
    """Some converters write an empty tensor for an absent one."""
    value = call.optional(position)
    return value if value and value.type.size != 0 else None


def _stacked(call: Call, positions: Sequence[int]) -> Value | None:
    gates = [value for position in positions if (value := _present(call, position))]
    if gates and not any(gate.element.quantization for gate in gates):
        require(len({gate.type for gate in gates}) == 1, "the gates' weights differ in shape or type")
        return concatenate(gates, 0)
    return stack_gates([Tensor(known(gate), gate.element) for gate in gates])


def _input_weights(call: Call, positions: Sequence[int], auxiliary: Sequence[int]) -> Value:
    weights, more = required(_stacked(call, positions), "the weights are missing"), _stacked(call, auxiliary)
    if more and more.element.quantization:
        raise UnsupportedError("quantized weights for an auxiliary input are not supported")
    return concatenate([weights, more], 1) if more else weights


def _run(call: Call, operator: Recurrent, operands: Operands[Any], states: int) -> Value:
    """The file may keep a state in any shape that has the right size."""
    sequence, *last = apply_many(operator, *operands)
    for position, state in enumerate(last, states):
        call.write(position, reshape(state, call[position].shape))
    return sequence


def _state(call: Call, position: int, x: Value) -> Value:
    require(x.rank == 3, "the input has too few or too many axes")
    return reshape(call[position], (x.shape[1], -1))


def _rnn(
    call: Call, options: SimpleNamespace, x: Value, weights: int, auxiliary: Sequence[int] = (), reverse: bool = False
) -> Value:
    """`weights` is the position of the first of: weights, recurrent weights, bias and state."""
    matrix, state = _input_weights(call, [weights], auxiliary), _state(call, weights + 3, x)
    operator = RNN(reverse=reverse, activation=_activation(options), dynamic_range=_dynamic_range(x, matrix, options))
    return _run(call, operator, Operands(x, matrix, call[weights + 1], call[weights + 2], state), weights + 3)


def _lstm(
    call: Call,
    options: SimpleNamespace,
    x: Value,
    weights: int,
    states: int,
    gains: Sequence[int] = (),
    auxiliary: Sequence[int] = (),
    reverse: bool = False,
) -> Value:
    """`weights` and `states` are the first positions of the 17 parameters and the two states."""
    parameters = range(weights, weights + 17)
    coupled = not _present(call, parameters[0])
    first = int(coupled)  # Without an input gate, whatever else the file has for it is ignored.
    matrix, projection = _input_weights(call, parameters[:4], auxiliary), _present(call, parameters[15])
    operands = Operands(
        x,
        matrix,
        _stacked(call, parameters[4:8][first:]),
        _stacked(call, parameters[11:15][first:]),
        _state(call, states, x),
        cell=_state(call, states + 1, x),
        peepholes=_stacked(call, parameters[8:11][first:]),
        gains=_stacked(call, gains[first:]),
        projection=projection,
        projection_bias=projection and _present(call, parameters[16]),
    )
    settings: dict[str, Any] = {
        "gates": "ifco"[first:],
        "reverse": reverse,
        "cell_clip": options.CellClip or None,
        "projection_clip": options.ProjClip or None,
    }
    if x.element.quantization:
        if operands.peepholes and projection:
            together = getattr(options, "TimeMajor", True)
            operands = operands._replace(peepholes=_misplaced_peepholes(operands, 3 - first, together))
        scales = _intermediates(call)
        gate_scales = tuple(element.scale for element in scales[first:4]) if operands.gains else ()
        # Before a projection, LiteRT negates the product's zero point. That shows only where the product saturates.
        product = Quantization(scales[4].scale, -scales[4].zero_point if projection else scales[4].zero_point)
        return _run(call, FixedPointLSTM(product=product, gate_scales=gate_scales, **settings), operands, states)
    activation, dynamic_range = _activation(options), _dynamic_range(x, matrix, options)
    operator = LSTM(activation=activation, output_activation=activation, dynamic_range=dynamic_range, **settings)
    return _run(call, operator, operands, states)


def _misplaced_peepholes(operands: Operands[Any], gates: int, together: bool) -> Value:
    """The peepholes that LiteRT's integer kernel applies, which takes the projection's width for the units' number.

    It uses that many weights of a gate, and lays them end to end once for each sequence that it runs together.
    """
    assert operands.peepholes and operands.cell
    weights, element = known(operands.peepholes), operands.peepholes.element
    (batch, units), width = operands.cell.shape, int(operands.hidden.shape[1])
    require(
        weights.shape == (gates * units,) and element.quantization, f"the peepholes cannot be {operands.peepholes.type}"
    )
    if width > units:
        raise UnsupportedError("integer peepholes with a projection that widens are not supported")
    count = int(batch) if together else 1
    laid = np.pad(np.tile(weights.reshape(gates, -1)[:, :width], count), ((0, 0), (0, count * (units - width))))
    rows = laid.reshape(gates, count, -1).swapaxes(0, 1).reshape(count, -1)
    return constant(rows, Quantization(element.scales(1), element.zero_points(1), axis=1))


def _intermediates(call: Call) -> list[Element]:
    """The types of the four gates' sums, and of the product before the projection."""
    if call[0].dtype != np.int8 or len(call.intermediates) != 5:
        raise UnsupportedError("of the integer LSTMs, only the one with int8 inputs and int16 gates is supported")
    require(call.intermediates[4].quantization, "the hidden product has no quantization")
    return call.intermediates
