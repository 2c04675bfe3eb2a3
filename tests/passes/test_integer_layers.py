"""Dequantize, compute, quantize: on codes for ONNX, and in floats for everything else."""

import numpy as np
import pytest

from support.onnx_files import BACKENDS, assert_matches, build, imported, noise
from ulna.graph import Element, Graph, Node, Quantization, constant, placeholder
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Arithmetic, Binary, Convert
from ulna.ops.linear import Dense
from ulna.passes import optimize

# Powers of two make ONNX Runtime's float arithmetic exact, so codes must be equal, and ties are common.
CHANNEL_SCALES = [2.0**-7, 2.0**-8, 2.0**-6, 2.0**-7]
CONSTANTS = {
    "s": 2.0**-4,
    "z": np.uint8(120),
    "coarse": 2.0**-3,
    "other": np.uint8(77),
    "ws": CHANNEL_SCALES,
    "wz": np.zeros(4, np.int8),
    "bs": np.multiply(CHANNEL_SCALES, 2.0**-4),
    "kernel": noise(4, 4, 3, 3, dtype=np.int8) // 4,
    "depthwise": noise(4, 1, 3, 3, dtype=np.int8),
    "rows": noise(4, 6, dtype=np.int8),
    "columns": noise(6, 4, dtype=np.int8),
    "bias_codes": noise(4, dtype=np.int32) * 10,
    "low": -0.3125,
    "high": 1.0625,
    "pads": [0, 0, 1, 1, 0, 0, 1, 1],
    "flat": [-1, 6],
}
WEIGHTS = """
    a = DequantizeLinear (x, s, z)
    w = DequantizeLinear <axis=0> (kernel, ws, wz)
    dw = DequantizeLinear <axis=0> (depthwise, ws, wz)
    r = DequantizeLinear <axis=0> (rows, ws, wz)
    c = DequantizeLinear <axis=1> (columns, ws, wz)
    b = DequantizeLinear <axis=0> (bias_codes, bs)
"""


def quantized(body, **constants):
    return build(
        "uint8[2, 4, 6, 6] x", f"{WEIGHTS} {body} y = QuantizeLinear (f, coarse, other)", **CONSTANTS | constants
    )


def work(model):
    """The operators that are more than a view, each with the type that it reads."""
    nodes = optimize(imported(model)).nodes
    views = ("Reinterpret", "Transpose", "Reshape")
    return ", ".join(f"{n.operator.name} {n.operands[0].dtype}" for n in nodes if n.operator.name not in views)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("f = Conv <pads=[1, 1, 1, 1]> (a, w, b)", "Convolution uint8"),
        ("p = Pad (a, pads) g = Conv <group=4> (p, dw) f = Relu (g)", "Convolution uint8"),
        ("g = Conv (a, w, b) f = Clip (g, low, high)", "Convolution uint8"),
        ("g = Conv (a, w) h = Relu (g) f = MaxPool <kernel_shape=[2, 2]> (h)", "Convolution uint8, Pool uint8"),
        ("g = MaxPool <kernel_shape=[3, 3], pads=[1, 1, 1, 1]> (a) f = Conv (g, w)", "Pool uint8, Convolution uint8"),
        ("g = Reshape (a, flat) f = Gemm <transB=1> (g, r, b)", "Dense uint8"),
        ("g = MatMul (a, c) f = Add (g, b)", "Dense uint8"),
        ("t = Transpose (r) f = MatMul (a, t)", "Dense uint8"),
        ("t = Transpose <perm=[0, 1, 3, 2]> (a) f = MatMul (a, t)", "MatMul uint8"),
        ("t = Transpose <perm=[0, 1, 3, 2]> (a) g = Add (a, t) f = Relu (g)", "Binary uint8, Clamp uint8"),
        ("t = Transpose <perm=[0, 1, 3, 2]> (a) f = Mul (a, t)", "Binary uint8"),
        ("f = Sigmoid (a)", "LookUp uint8"),
        (
            "g = Conv <pads=[1, 1, 1, 1]> (a, w) f = Concat <axis=1> (g, a)",
            "Convolution uint8, LookUp uint8, Concatenate uint8",
        ),
        (
            "g = Conv (a, w, b) q = QuantizeLinear (g, s, z) d = DequantizeLinear (q, s, z) h = Flatten (d) "
            "p = QuantizeLinear (h, s, z) f = DequantizeLinear (p, s, z)",
            "Convolution uint8, LookUp uint8",
        ),
        (
            "g = Conv (a, w, b) f = Abs (g)",
            "Convolution uint8, Cast int32, Binary float32, Binary float32, Unary float32, Convert float32",
        ),
        ("f = AveragePool <kernel_shape=[2, 2]> (a)", "Convert uint8, Pool float32, Convert float32"),
    ],
)
def test_layers_run_on_codes(body, expected):
    model = quantized(body)
    for backends in BACKENDS:
        assert_matches(model, backends=backends)
    assert work(model) == expected


def test_a_bias_that_the_sums_cannot_hold_is_added_in_floats():
    constants = {
        "s": 1.0,
        "ws": [1.0] * 4,
        "fractions": [0.5, 0.25, -0.375, 0.125],
        "rows": np.eye(4, 6, dtype=np.int8),
    }
    model = quantized("g = Reshape (a, flat) f = Gemm <transB=1> (g, r, fractions)", **constants)
    assert_matches(model, {"x": 115 + noise(2, 4, 6, 6, dtype=np.uint8) % 16})
    assert work(model).startswith("Dense uint8, Cast int32")


def test_weights_with_a_scale_for_each_input_stay_in_floats():
    model = quantized("v = DequantizeLinear <axis=1> (kernel, ws, wz) f = Conv (a, v)")
    assert_matches(model)
    assert "Convolution float32" in work(model)


def test_floats_before_a_quantize_with_ties_away_are_untouched():
    real, codes = Element(np.dtype(np.float32)), Element(np.dtype(np.int8), Quantization(0.1, 3))
    x = placeholder(codes.of_shape((2, 4)), "x")
    weights = Node(Convert(real), [constant(noise(4, 4, dtype=np.int8), Quantization(0.01))]).output

    def scaled(value):
        for factor in (0.3, 0.7):
            value = apply(Binary(Arithmetic.MULTIPLY), value, constant(np.float32(factor)))
        return value

    y = scaled(apply(Dense(), scaled(apply(Convert(real), x)), weights))
    graph = optimize(Graph([x], [apply(Convert(codes), y)]))
    assert [node.operator.name for node in graph.nodes] == [
        "Convert",
        "Binary",
        "Binary",
        "Dense",
        "Binary",
        "Binary",
        "Convert",
    ]
