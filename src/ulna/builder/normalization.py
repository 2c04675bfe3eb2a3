"""Layers that scale elements by statistics. Channels are last."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from ulna.builder.arithmetic import rsqrt
from ulna.builder.ends import constant
from ulna.builder.steps import axis_of, integers, result, step
from ulna.builder.tensor import Operand, Tensor, value_of
from ulna.graph import Quantization, require
from ulna.graph.rewrite import apply
from ulna.graph.types import code_range
from ulna.ops.elementwise import Convert
from ulna.ops.normalization import L2Normalize, LocalResponseNormalize, Normalize
from ulna.ops.softmax import LogSoftmax, Softmax


def _real(x: Operand) -> Tensor:
    if not isinstance(x, Tensor):
        return constant(x, "float32")
    return x if x.dtype == "float32" else x.dequantize()


@step
def softmax(x: Operand, axis: int = -1, *, beta: float = 1.0, quantization: Quantization | None = None) -> Tensor:
    """exp(beta * x), normalized along an axis. By default a quantized result spans [0, 1)."""
    logits = value_of(x)
    if logits.element.quantization and quantization is None:
        low, high = code_range(logits.dtype)
        low = low if logits.dtype.itemsize == 1 else 0  # Wider types are symmetric.
        quantization = Quantization(1 / (high - low + 1), low)
    return Tensor(apply(Softmax(axis_of(logits, axis), float(beta), result(logits, quantization)), logits))


@step
def log_softmax(x: Operand, axis: int = -1, *, beta: float = 1.0, quantization: Quantization | None = None) -> Tensor:
    """The logarithm of `softmax`."""
    logits = value_of(x)
    return Tensor(apply(LogSoftmax(axis_of(logits, axis), float(beta), result(logits, quantization)), logits))


@step
def batch_norm(
    x: Operand,
    mean: Operand,
    variance: Operand,
    scale: Operand = 1.0,
    bias: Operand = 0.0,
    *,
    epsilon: float = 1e-5,
    quantization: Quantization | None = None,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, with statistics that were measured in training."""
    output = result(value_of(x), quantization)
    factor = _real(scale) * rsqrt(_real(variance) + float(epsilon))
    normal = _real(x) * factor + (_real(bias) - _real(mean) * factor)
    require(normal.shape == _real(x).shape, f"the statistics do not fit {value_of(x).type}")
    return normal if output == value_of(normal).element else Tensor(apply(Convert(output), value_of(normal)))


@step
def instance_norm(
    x: Operand,
    scale: Operand = 1.0,
    bias: Operand = 0.0,
    *,
    epsilon: float = 1e-5,
    quantization: Quantization | None = None,
) -> Tensor:
    """As `batch_norm`, with the mean and the variance of each channel of each image."""
    image = value_of(x)
    require(image.rank > 2, f"expected [batch, *space, channels], not {image.type}")
    layer = Normalize(tuple(range(1, image.rank - 1)), float(epsilon), result=result(image, quantization))
    return Tensor(apply(layer, image, value_of(_real(scale)), value_of(_real(bias))))


@step
def l2_normalize(
    x: Operand, axis: int = -1, *, epsilon: float = 1e-12, quantization: Quantization | None = None
) -> Tensor:
    """x / sqrt(max(sum of squares, epsilon)) along an axis."""
    source = value_of(x)
    return Tensor(apply(L2Normalize(axis_of(source, axis), float(epsilon), result(source, quantization)), source))


@step
def local_response_norm(
    x: Operand,
    radius: int,
    axis: int | Sequence[int] = -1,
    *,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    quantization: Quantization | None = None,
) -> Tensor:
    """x * (bias + alpha * the sum of squares within a radius along the axes) ** -beta."""
    source = value_of(x)
    axes = [axis_of(source, index) for index in integers(axis)]
    radii = [operator.index(radius) * (index in axes) for index in range(source.rank)]
    reach = tuple(zip(radii, radii, strict=True))
    layer = LocalResponseNormalize(reach, float(bias), float(alpha), float(beta), result(source, quantization))
    return Tensor(apply(layer, source))
