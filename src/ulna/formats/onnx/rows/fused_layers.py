"""The convolutions and matrix products into which ONNX Runtime's optimizer has merged their neighbours."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.rows.elementwise import FUNCTIONS
from ulna.formats.onnx.rows.experimental import SCALED_FUNCTIONS, scaled_function
from ulna.formats.onnx.rows.linear import convolution, gemm
from ulna.graph import Element, Value, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Clamp
from ulna.ops.linear import MatMul, matmul, transpose_matrices

_PLAIN = ("Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh")
_ACTIVATIONS = {
    **{name: FUNCTIONS[name][1] for name in (*_PLAIN, "ThresholdedRelu")},
    **dict.fromkeys(SCALED_FUNCTIONS, ("alpha", "beta")),
    "": (),
    "Relu": (),
    "Clip": ("min", "max"),
}
"""Each with the names of its parameters."""


def _activated(x: Value, name: str, parameters: Sequence[float]) -> Value:
    if name in ("Relu", "Clip"):
        low, high = parameters or (0, math.inf)
        return apply(Clamp((low, high)), x)
    if name in SCALED_FUNCTIONS:
        return scaled_function(name, x, *parameters)
    return terms.unary(FUNCTIONS[name][0], x, *parameters) if name else x


@row("com.microsoft.FusedConv")
def fused_convolution(call: Call) -> Value:
    names, parameters = call.choice("activation", _ACTIVATIONS, ""), call.attribute("activation_params", [])
    require(not names or len(parameters) == len(names), f"its activation takes {len(names)} parameter(s)")
    result = convolution(call)
    if residual := call.optional(3):
        require(assume_equal(residual.shape, result.shape), f"cannot add {residual.type} to {result.type}")
        result = terms.add(result, residual)
    return _activated(result, call.attribute("activation", ""), parameters if names else ())


@row("com.microsoft.FusedGemm")
def fused_gemm(call: Call) -> Value:
    parameters = [call.attribute(f"activation_{name}") for name in call.choice("activation", _ACTIVATIONS, "")]
    call.ignore("activation_alpha", "activation_beta", "activation_gamma")  # Those that this activation lacks.
    return _activated(gemm(call), call.attribute("activation", ""), parameters)


@row("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matrix_product(call: Call) -> Value:
    def operand(x: Value, side: str) -> Value:
        if call.flag(f"transBatch{side}"):
            require(x.rank >= 3, f"{x.type} has no batch to transpose")
            x = terms.move_axis(x, 0, -2)
        return transpose_matrices(x) if call.flag(f"trans{side}") and x.rank > 1 else x

    left, right, alpha = operand(call[0], "A"), operand(call[1], "B"), call.attribute("alpha", 1)
    if alpha == 1:
        return matmul(left, right)
    product = matmul(left, right, MatMul(result=Element(terms.working_type(left.dtype))))
    return terms.cast(terms.multiply(product, alpha), left.dtype)
