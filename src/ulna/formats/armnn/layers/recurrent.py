"""The four LSTM layers, and the last stage of a detector."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulna.formats.armnn.layers.call import Call, maps
from ulna.graph import Element, Quantization, Tensor, Value, constant, require
from ulna.graph.rewrite import apply, apply_many
from ulna.ops.detection import DetectionPostProcess
from ulna.ops.layouts import expand_dims, transpose
from ulna.ops.linear import channel_scales
from ulna.ops.movement import Broadcast
from ulna.ops.recurrent import LSTM, SIGMOID, TANH, Operands, stack_gates
from ulna.ops.unary import Function, Unary

_ACTIVATIONS = {
    0: Unary(Function.LINEAR, (1, 0)),
    1: Unary(Function.CLIP, (0, math.inf)),
    3: Unary(Function.CLIP, (0, 6)),
    4: TANH,
    6: SIGMOID,
}
_BIASES = {"Input": "InputGateBias", "Forget": "ForgetGateBias", "Cell": "CellBias", "Output": "OutputGateBias"}
_NORMALIZED_SCALE = 2.0**-10
"""Of a gate that an integer LSTM has normalized."""


def _sequence(call: Call, x: Value, hidden: Value, cell: Value) -> tuple[Value, ...]:
    """The outputs for each step of x, which is time-major, then the last hidden and cell states."""
    given = call.layer.descriptor
    gates = list(_BIASES)[bool(given.get("CifgEnabled")) :]
    normalized = given.get("LayerNormEnabled")

    def stacked(pattern: str, of: Sequence[str] = gates) -> Value | None:
        return stack_gates([call.member(pattern.format(gate)).tensor for gate in of])

    def bias(name: str, weights: str, scale: float) -> Tensor:
        """An integer LSTM's bias is in steps of the products that it joins, whatever scale it declares."""
        own = call.member(name).tensor
        if own.array.dtype != np.int32 or not x.element.quantization:
            return own
        return Tensor(
            own.array,
            Element(own.array.dtype, Quantization(channel_scales(call.member(weights).element) * scale, 0, 0)),
        )

    source, scale = ("{}LayerNormWeights", _NORMALIZED_SCALE) if normalized else ("InputTo{}Weights", x.element.scale)
    projection = call.member("ProjectionWeights") if given.get("ProjectionEnabled") else None
    projection_bias = None
    if projection and "ProjectionBias" in call.layer.members:
        hidden_scale = given.get("HiddenStateScale")
        own = call.member("ProjectionBias").tensor
        projection_bias = stack_gates(
            [bias("ProjectionBias", "ProjectionWeights", hidden_scale) if hidden_scale else own]
        )
    peeping = [gate for gate in gates if gate != "Cell" and given.get("PeepholeEnabled")]
    operands = Operands(
        x,
        stacked("InputTo{}Weights"),
        stacked("RecurrentTo{}Weights"),
        stack_gates([bias(_BIASES[gate], source.format(gate), scale) for gate in gates]),
        hidden,
        cell=cell,
        peepholes=stacked("CellTo{}Weights", peeping),
        gains=stacked("{}LayerNormWeights") if normalized else None,
        projection=projection,
        projection_bias=projection_bias,
    )
    number = given.get("ActivationFunc", 4)
    require(number in _ACTIVATIONS, f"there is no activation function {number}")
    cell_clip = given.get("ClippingThresCell", given.get("CellClip", 0))
    projection_clip = given.get("ClippingThresProj", given.get("ProjectionClip", 0))
    operator = LSTM(
        gates="ifco"[-len(gates) :],
        activation=_ACTIVATIONS[number],
        output_activation=_ACTIVATIONS[number],
        cell_clip=cell_clip if cell_clip > 0 else None,
        projection_clip=projection_clip if projection_clip > 0 else None,
    )
    return apply_many(operator, *operands)


def _step(call: Call, hidden: Value, cell: Value) -> tuple[Value, ...]:
    return _sequence(call, expand_dims(call[0], 0), hidden, cell)[1:]


@maps("Lstm")
def lstm(call: Call) -> list[Value]:
    """The first output is scratch memory, whose content Arm NN leaves to the backend."""
    hidden, cell = _step(call, call[1], call[2])
    shape = (cell.shape[0], cell.shape[1] * (3 if call.options.CifgEnabled else 4))
    scratch = apply(Broadcast(shape), constant(call.result.encode(0), call.result.quantization))
    return [scratch, hidden, cell, hidden]


@maps("QLstm")
def integer_lstm(call: Call) -> list[Value]:
    hidden, cell = _step(call, call[1], call[2])
    return [hidden, cell, hidden]


@maps("QuantizedLstm")
def quantized_lstm(call: Call) -> list[Value]:
    """Unlike the others, it has the cell state before the hidden one."""
    hidden, cell = _step(call, call[2], call[1])
    return [cell, hidden]


@maps("UnidirectionalSequenceLstm")
def sequence_lstm(call: Call) -> list[Value]:
    """At first the layer gave only the sequence."""
    order = (0, 1, 2) if call.options.TimeMajor else (1, 0, 2)
    sequence, hidden, cell = _sequence(call, transpose(call[0], order), call[1], call[2])
    return [hidden, cell, transpose(sequence, order)][-len(call.layer.outputs) :]


@maps("DetectionPostProcess")
def detection_post_process(call: Call) -> tuple[Value, ...]:
    options = call.options
    operator = DetectionPostProcess(
        options.NumClasses,
        options.MaxDetections,
        (options.ScaleY, options.ScaleX, options.ScaleH, options.ScaleW),
        options.NmsIouThreshold,
        options.NmsScoreThreshold,
        options.MaxClassesPerDetection,
        options.DetectionsPerClass if options.UseRegularNms else None,
    )
    return apply_many(operator, call[0], call[1], call.member("Anchors"))
