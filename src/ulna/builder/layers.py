"""Layers with weights or windows. Images are [batch, *space, channels], with any number of spatial axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ulna.builder.steps import Extent, Widths, dimensions, integers, named_step, one_of, pairs, result, step, warn
from ulna.builder.tensor import Operand, Tensor, stored, value_of
from ulna.graph import Element, Quantization, Shape, Value, require
from ulna.graph.rewrite import apply
from ulna.graph.types import FLOAT32, is_float
from ulna.ops.elementwise import Convert
from ulna.ops.linear import Convolution, Dense, Linear, TransposedConvolution, channel_scales
from ulna.ops.pooling import Pool, Pooling
from ulna.ops.resize import Interpolation, Resize
from ulna.ops.rounding import Rounding, product_rounding
from ulna.ops.windows import Window

_BIAS_SCALE_TOLERANCE = 1e-5
"""Relative: well above the rounding of a float32 product."""


def _window(
    size: Sequence[int],
    strides: int | Sequence[int],
    dilations: int | Sequence[int],
    padding: str | Widths,
    space: Shape,
) -> Window:
    count = len(size)
    window = Window.valid(size, integers(strides, count), integers(dilations, count))
    if not isinstance(padding, str):
        return replace(window, padding=pairs(padding, count))
    return window.padded_to_same(space) if one_of({"valid": False, "same": True}, padding) else window


def _image_and_kernel(x: Operand, weights: Operand) -> tuple[Value, Value]:
    image = value_of(x)
    kernel = value_of(weights, image)
    require(image.rank == kernel.rank > 2, f"cannot convolve {image.type} with {kernel.type}")
    return image, kernel


def _layer(layer: Linear, x: Value, weights: Value, bias: Operand | None, quantization: Quantization | None) -> Tensor:
    offsets = None if bias is None else _integer_bias(bias, x, weights) if x.element.quantization else value_of(bias, x)
    return Tensor(apply(replace(layer, result=result(x, quantization)), x, weights, offsets))


def _integer_bias(bias: Operand, x: Value, weights: Value) -> Value:
    """In steps of input scale * weight scale, which is how plain integers are taken."""
    scales = x.element.scale * channel_scales(weights.element).astype(np.float64)
    steps = Element(np.dtype(np.int64 if x.dtype == np.int16 else np.int32), Quantization(scales, 0, axis=0))
    value = value_of(bias)
    require(value.rank == 1, f"a bias has one number for each output channel, but this one is {value.type}")
    if declared := value.element.quantization:
        require(len({len(declared.scales), len(scales)} - {1}) < 2, "the bias and the weights differ in their scales")
        if np.allclose(declared.scales, scales, rtol=_BIAS_SCALE_TOLERANCE, atol=0) and not any(declared.zero_points):
            return value
        warn(
            f"the bias has {declared}, not input scale x weight scale, {steps.quantization}; "
            "it is rounded to that scale"
        )
        value = apply(Convert(FLOAT32), value)
    if is_float(value.dtype):
        return apply(Convert(steps), value)
    return value if value.data is None else stored(value.data, steps.dtype)


@step
def dense(
    x: Operand, weights: Operand, bias: Operand | None = None, *, quantization: Quantization | None = None
) -> Tensor:
    """x @ weights.T + bias, for weights of [outputs, inputs]."""
    rows = value_of(x)
    matrix = value_of(weights, rows)
    rounding = Rounding.SHORT if matrix.dtype == np.int16 else Rounding.FLOAT64
    return _layer(Dense(rounding=rounding), rows, matrix, bias, quantization)


@step
def conv(
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | Widths = "valid",
    dilations: int | Sequence[int] = 1,
    groups: int = 1,
    quantization: Quantization | None = None,
) -> Tensor:
    """Convolve with weights of [outputs, *size, channels / groups]. As many groups as channels is depthwise.

    The padding is "valid", "same", or widths for the spatial axes as in `pad`.
    """
    image, kernel = _image_and_kernel(x, weights)
    window = _window(kernel.type.static_shape[1:-1], strides, dilations, padding, image.shape[1:-1])
    layer = Convolution(window, operator.index(groups), rounding=product_rounding(image.dtype))
    return _layer(layer, image, kernel, bias, quantization)


@step
def conv_transpose(
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | Widths = "valid",
    quantization: Quantization | None = None,
) -> Tensor:
    """Spread each pixel over a window, by weights of [outputs, *size, channels].

    The padding is cut from the output. With "same", the output's extents are the input's times the strides.
    """
    image, kernel = _image_and_kernel(x, weights)
    space, size = image.shape[1:-1], kernel.type.static_shape[1:-1]
    steps = Window.valid(size, integers(strides, len(size))).strides
    enlarged = tuple(extent * stride for extent, stride in zip(space, steps, strict=True))
    layer = TransposedConvolution(_window(size, steps, 1, padding, enlarged), rounding=product_rounding(image.dtype))
    if isinstance(padding, str) and padding == "same":
        layer = layer.resized(space, enlarged)
    return _layer(layer, image, kernel, bias, quantization)


def _pooling(name: str, kind: Pooling, meaning: str) -> Callable[..., Tensor]:
    def pool(
        x: Operand,
        size: int | Sequence[int],
        *,
        strides: int | Sequence[int] | None = None,
        padding: str | Widths = "valid",
        ceil_mode: bool = False,
        count_padding: bool = False,
        quantization: Quantization | None = None,
    ) -> Tensor:
        image = value_of(x)
        require(image.rank > 2, f"expected [batch, *space, channels], not {image.type}")
        sizes = integers(size, image.rank - 2)
        layer = Pool(
            kind,
            _window(sizes, sizes if strides is None else strides, 1, padding, image.shape[1:-1]),
            counts_padding=bool(count_padding),
            ceiling=bool(ceil_mode),
            drops_outside=bool(ceil_mode),
            result=result(image, quantization, keeps_range=kind is not Pooling.ROOT_MEAN_SQUARE),
        )
        return Tensor(apply(layer, image))

    doc = f"""{meaning} of each window. The strides default to its size.

    `ceil_mode` keeps a last window that overhangs, and `count_padding` counts the padding in a mean, as zeros.
    """
    return named_step(name, pool, doc)


max_pool = _pooling("max_pool", Pooling.MAXIMUM, "The largest element")
average_pool = _pooling("average_pool", Pooling.AVERAGE, "The mean")
l2_pool = _pooling("l2_pool", Pooling.ROOT_MEAN_SQUARE, "The root mean square")


@step
def resize(
    x: Operand,
    size: Sequence[Extent],
    method: str = "bilinear",
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Tensor:
    """Resample [batch, height, width, channels] to a (height, width), by "bilinear" or "nearest"."""
    image = value_of(x)
    require(image.rank == 4, f"expected [batch, height, width, channels], not {image.type}")
    interpolation = one_of({"bilinear": Interpolation.LINEAR, "nearest": Interpolation.NEAREST}, method)
    layer = Resize.of_image(interpolation, dimensions(size), bool(align_corners), bool(half_pixel_centers))
    return Tensor(apply(layer, image))
