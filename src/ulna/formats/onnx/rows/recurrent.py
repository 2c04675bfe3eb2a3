"""RNN, GRU and LSTM. Each direction is a layer of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ulna.errors import UnsupportedError
from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.graph import Value, require
from ulna.graph.rewrite import apply_many
from ulna.ops import layouts
from ulna.ops.recurrent import GRU, LSTM, RNN, Operands, Recurrent
from ulna.ops.unary import Function, Unary

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS: dict[str, tuple[Function, tuple[float, ...]]] = {
    "relu": (Function.THRESHOLDED_RELU, ()),
    "tanh": (Function.TANH, ()),
    "sigmoid": (Function.SIGMOID, ()),
    "softsign": (Function.SOFTSIGN, ()),
    "softplus": (Function.SOFTPLUS, ()),
    "affine": (Function.LINEAR, (1.0, 0.0)),
    "leakyrelu": (Function.LEAKY_RELU, (0.01,)),
    "thresholdedrelu": (Function.THRESHOLDED_RELU, (1.0,)),
    "scaledtanh": (Function.SCALED_TANH, (1.0, 1.0)),
    "hardsigmoid": (Function.HARD_SIGMOID, (0.2, 0.5)),
    "elu": (Function.ELU, (1.0,)),
}
"""Each function, with the defaults for the alpha and the beta that it takes from the node's lists."""
_ROLES = {
    "RNN": {"activation": "tanh"},
    "GRU": {"gate_activation": "sigmoid", "activation": "tanh"},
    "LSTM": {"gate_activation": "sigmoid", "activation": "tanh", "output_activation": "tanh"},
}


def _activations(call: Call, directions: int) -> list[dict[str, Any]]:
    roles = _ROLES[call.name]
    names = call.attribute("activations", [*roles.values()] * directions)
    require(len(names) in (len(roles) * directions, len(roles) * 2), f"it cannot use {len(names)} activations")
    supplies = [iter(call.attribute(name, ())) for name in ("activation_alpha", "activation_beta")]
    functions = []
    for name in map(str.lower, names):
        if name not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name]
        functions.append(Unary(function, (0.0,) if name == "relu" else tuple(map(next, supplies, defaults))))
    return [dict(zip(roles, functions[direction * len(roles) :], strict=False)) for direction in range(directions)]


def _layer(call: Call, **settings: Any) -> Recurrent:
    settings["gate_clip"] = call.attribute("clip", None)
    if call.name == "LSTM":
        return LSTM(gates="io-c" if call.flag("input_forget") else "iofc", **settings)
    return GRU(resets_product=call.flag("linear_before_reset"), **settings) if call.name == "GRU" else RNN(**settings)


@row("RNN", "GRU", "LSTM")
def recurrent(call: Call) -> Sequence[Value]:
    reversals, batch_first = call.choice("direction", _DIRECTIONS), int(call.flag("layout"))
    require(call[0].rank == call[1].rank == call[2].rank == 3, "the input and the weights must have three axes")
    x, width = terms.move_axis(call[0], batch_first, 0), call[2].shape[2]
    require(call.attribute("hidden_size", width) == width, f"the weights are for a hidden size of {width}")

    def part(position: int, direction: int, axis: int = 0) -> Value | None:
        if not (whole := call.optional(position)):
            return None
        return layouts.squeeze(layouts.split(whole, [1] * len(reversals), axis)[direction], [axis])

    results = []
    for direction, (reverse, activations) in enumerate(zip(reversals, _activations(call, len(reversals)), strict=True)):
        zeros = terms.filled((x.shape[1], width), 0, x.dtype)
        biases = part(3, direction)
        bias, recurrent_bias = layouts.split(biases, 2, 0) if biases else (None, None)
        if bias and recurrent_bias and call.name != "GRU":
            bias, recurrent_bias = terms.add(bias, recurrent_bias), None
        operands = Operands(
            x,
            part(1, direction),
            part(2, direction),
            bias,
            part(5, direction, batch_first) or zeros,
            lengths=call.optional(4),
            cell=(part(6, direction, batch_first) or zeros) if call.name == "LSTM" else None,
            peepholes=part(7, direction),
            recurrent_bias=recurrent_bias,
        )
        results.append(apply_many(_layer(call, reverse=reverse, **activations), *operands))
    sequences, *states = zip(*results, strict=True)
    sequence = layouts.stack(sequences, 1)
    return terms.move_axis(sequence, 2, 0) if batch_first else sequence, *(
        layouts.stack(s, batch_first) for s in states
    )
