"""The experimental operators that opset 10 dropped, and that ONNX Runtime still runs."""

from __future__ import annotations

import numpy as np

from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.graph import Value, constant, require
from ulna.graph.dimensions import assume_at_least, assume_equal
from ulna.ops.layouts import slice_axes
from ulna.ops.unary import Function

SCALED_FUNCTIONS = {"ScaledTanh": Function.TANH, "ParametricSoftplus": Function.SOFTPLUS}


def scaled_function(name: str, x: Value, alpha: float, beta: float) -> Value:
    """alpha * f(beta * x)."""
    inner = terms.unary(SCALED_FUNCTIONS[name], terms.multiply(terms.widened(x), beta))
    return terms.cast(terms.multiply(inner, alpha), x.dtype)


@row(*SCALED_FUNCTIONS, unofficial=True)
def scaled(call: Call) -> Value:
    return scaled_function(call.name, call[0], call.attribute("alpha"), call.attribute("beta"))


@row("Affine", unofficial=True)
def affine(call: Call) -> Value:
    return terms.unary(Function.LINEAR, call[0], call.attribute("alpha", 1.0), call.attribute("beta", 0.0))


@row("Scale", unofficial=True)
def scale(call: Call) -> Value:
    return terms.unary(Function.LINEAR, call[0], call.attribute("scale", 1.0), 0.0)


@row("ImageScaler", unofficial=True)
def scale_image(call: Call) -> Value:
    x, bias = terms.widened(call[0]), call.attribute("bias", None)
    require(x.rank == 4, f"{x.type} is not [batch, channels, height, width]")
    x = terms.multiply(x, call.attribute("scale", 1.0))
    if bias is not None:
        require(assume_equal(x.shape[1], len(bias)), f"{x.shape[1]} channels cannot take {len(bias)} biases")
        x = terms.add(x, terms.along(constant(np.array(bias, x.dtype)), 1, 4))
    return terms.cast(x, call[0].dtype)


@row("Crop", unofficial=True)
def crop(call: Call) -> Value:
    x, (left, top, right, bottom) = call[0], call.attribute("border")
    require(x.rank == 4, f"{x.type} is not [batch, channels, height, width]")
    height, width = call.attribute("scale", None) or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    margins = left, top, right, bottom, height, width, x.shape[2] - top - height, x.shape[3] - left - width
    require(all(assume_at_least(margin, 0) for margin in margins), f"the part to keep does not lie within {x.type}")
    return slice_axes(x, {2: (top, height, 1), 3: (left, width, 1)})
