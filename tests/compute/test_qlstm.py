"""`qlstm` against the cell's equations in real numbers. The operator's tests hold its bits to LiteRT's."""

import numpy as np
import pytest

from ulna import Quantization, compute
from ulna import builder as nn
from ulna.compute import TensorInfo

X, HIDDEN, CELL, PRODUCT = (
    Quantization(1 / 64, 5),
    Quantization(1 / 100, -3),
    Quantization(2**-12),
    Quantization(1 / 128, 2),
)
BATCH, FEATURES, UNITS = 2, 6, 16


def real(codes, quantization):
    return (codes.astype(float) - quantization.zero_point) * quantization.scale


@pytest.mark.parametrize("is_full", [False, True], ids=["plain", "every option"])
def test_a_step(backend, is_full):
    random = np.random.default_rng(0)
    gates, width = ("fco", 5) if is_full else ("ifco", UNITS)

    def constants(names, dtype, reach, *shape):
        """For each gate, with a scale of its own: the constant, its real values, and that scale."""
        largest = np.iinfo(dtype).max
        codes = {name: random.integers(-largest, largest, shape) for name in names}
        scales = {name: reach * random.uniform(0.6, 1) / largest for name in names}
        tensors = [nn.constant(codes[name], dtype, Quantization(scales[name])) for name in names]
        return tensors, {name: codes[name] * scales[name] for name in names}, scales

    x, hidden = (random.integers(-99, 99, (BATCH, n), "i1") for n in (FEATURES, width))
    cell = random.integers(-9000, 9000, (BATCH, UNITS), "i2")
    weights, forward, weight_scales = constants(gates, "i1", 0.5, UNITS, FEATURES)
    recurrent, backward, _ = constants(gates, "i1", 0.5, UNITS, width)
    peepholes, peeps, _ = constants("fo", "i2", 0.5, UNITS)
    layer_norm, gains, gain_scales = constants(gates, "i2", 1, UNITS)
    (projection,), matrix, matrix_scale = constants("p", "i1", 0.4, width, UNITS)
    bias = {gate: random.uniform(-1, 1, UNITS) for gate in gates}
    steps = {gate: gain_scales[gate] / 1024 if is_full else weight_scales[gate] * X.scale for gate in gates}

    def gate(name, memory):
        sums = real(x, X) @ forward[name].T + real(hidden, HIDDEN) @ backward[name].T
        if is_full:
            sums += memory * peeps.get(name, 0)
            sums = (sums - sums.mean(1, keepdims=True)) / sums.std(1, keepdims=True) * gains[name]
        return np.tanh(sums + bias[name]) if name == "c" else 1 / (1 + np.exp(-sums - bias[name]))

    memory = real(cell, CELL)
    memory = gate("f", memory) * memory + (1 - gate("f", memory) if is_full else gate("i", memory)) * gate("c", memory)
    memory = memory.clip(-1, 1) if is_full else memory
    output, options = gate("o", memory) * np.tanh(memory), {}
    if is_full:
        output = output @ matrix["p"].T + 2000 * PRODUCT.scale * matrix_scale["p"]
        options = {
            "peepholes": peepholes,
            "layer_norm": layer_norm,
            "intermediate_scales": [2**-11] * 3,
            "cell_clip": 1,
        }
        options |= {"projection": projection, "projection_bias": np.full(width, 2000, "i4"), "product": PRODUCT}
    infos = [TensorInfo(array.shape, array.dtype, own) for array, own in [(x, X), (hidden, HIDDEN), (cell, CELL)]]
    biases = [np.round(bias[name] / steps[name]).astype("i4") for name in gates]
    step = compute.qlstm.configure(infos[0], weights, recurrent, biases, *infos[1:], gates=gates, **options, **backend)
    assert step.outputs == tuple(infos[1:])
    next_hidden, next_cell = step(x, hidden, cell)
    np.testing.assert_allclose(real(next_cell, CELL), memory, atol=0.002)
    np.testing.assert_allclose(real(next_hidden, HIDDEN), output, atol=HIDDEN.scale)


WEIGHTS = nn.constant(np.ones((4, 1), int), "int8", Quantization(0.5))
VALID = {
    "x": TensorInfo((1, 1), "int8", X),
    "weights": WEIGHTS,
    "recurrent_weights": WEIGHTS,
    "bias": np.zeros(4, "i4"),
    "hidden": TensorInfo((1, 1), "int8", HIDDEN),
    "cell": TensorInfo((1, 1), "int16", CELL),
}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"x": TensorInfo((1, 1))}, "must be quantized"),
        ({"x": TensorInfo((1, 1), "uint8", X)}, "must be int8"),
        ({"cell": TensorInfo((1, 1), "int16", Quantization(2**-8))}, "2**-9"),
        ({"weights": TensorInfo((4, 1), "int8", Quantization(1))}, "constants"),
        ({"weights": np.ones((4, 1), "i1")}, "weights"),
        ({"bias": np.zeros(4, "f")}, "int32"),
        ({"projection": WEIGHTS[:1]}, "product="),
        ({"layer_norm": nn.constant([1] * 4, "int16", Quantization(1))}, "positive scale"),
        ({"cell_clip": -1}, "positive"),
    ],
)
def test_refusals(change, reason):
    assert compute.qlstm.validate(**VALID)
    assert reason in compute.qlstm.validate(**VALID | change).reason
