import math

import numpy as np
from tflite_files import Layer, constant, options

from cases import NUMBER_TYPES, Case, activation, random_array, seeded

SAME, VALID = 0, 1
NONE, RELU, RELU6 = 0, 1, 3


def weighted_layer(name, operator, x, weight_shape, settings, *, axis=0, bias=True, offset=-20, gain=1.0):
    """Random weights of x's type, scaled so that few outputs saturate."""
    random, channels = seeded(name), weight_shape[axis]
    spread = gain / math.sqrt(math.prod(weight_shape) / channels)
    if x.dtype == "float32":
        weights = constant(random.uniform(-spread, spread, weight_shape), "float32")
        biases = constant(random.uniform(-1, 1, channels), "float32")
    else:
        per_channel = x.dtype == "int8"
        scale = np.float32(spread / 127 * random.uniform(0.5, 1.5, channels if per_channel else 1))
        codes = np.maximum(random_array(random, x.dtype, weight_shape).astype(int), -127)
        weights = constant(codes, x.dtype, scale=scale, zero_point=0 if per_channel else 109, axis=axis)
        biases = constant(random.integers(-3000, 3000, channels), "int32", scale=scale * np.float32(x.scale))
    y = activation(x.dtype, reach=2.3, offset=offset)
    return Layer(operator, [x, weights, biases if bias else None], [y], settings)


def convolution(
    name, x, channels, size, strides=(1, 1), dilations=(1, 1), padding=SAME, fused=NONE, *, groups=1, **rest
):
    """`channels=None` makes it depthwise, with `groups` as the depth multiplier."""
    fields = {
        "padding": padding,
        "fusedActivationFunction": fused,
        "strideH": strides[0],
        "strideW": strides[1],
    }
    fields |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    if channels is None:
        settings = options("DepthwiseConv2D", depthMultiplier=groups, **fields)
        return weighted_layer(name, "DEPTHWISE_CONV_2D", x, (1, *size, x.shape[3] * groups), settings, axis=3, **rest)
    return weighted_layer(
        name, "CONV_2D", x, (channels, *size, x.shape[3] // groups), options("Conv2D", **fields), **rest
    )


CONVOLUTIONS = {
    "pointwise": ((1, 13, 11, 24), 40, (1, 1), {}),
    "pointwise_strided": ((2, 9, 8, 7), 5, (1, 1), {"strides": (2, 3), "fused": RELU}),
    "first_layer": ((1, 24, 24, 3), 8, (3, 3), {"strides": (2, 2), "fused": RELU6}),
    "same_batch": ((3, 9, 7, 5), 19, (3, 3), {}),
    "valid_dilated": ((1, 12, 13, 4), 17, (3, 2), {"dilations": (2, 3), "padding": VALID}),
    "one_channel": ((1, 20, 10, 1), 33, (10, 4), {"strides": (2, 2)}),
    "one_pixel": ((1, 1, 1, 70), 101, (1, 1), {}),
    "grouped": ((1, 6, 6, 6), 9, (3, 3), {"groups": 3}),
    "large_ratio": ((1, 16, 16, 2), 16, (1, 1), {"gain": 200.0}),
    "depthwise": ((1, 14, 14, 40), None, (3, 3), {"fused": RELU6}),
    "depthwise_few_channels": ((1, 10, 12, 8), None, (3, 3), {}),
    "depthwise_strided": ((2, 11, 12, 19), None, (3, 3), {"strides": (2, 2)}),
    "depthwise_5x5": ((1, 9, 9, 16), None, (5, 5), {"fused": RELU}),
    "depthwise_multiplier": (
        (1, 11, 9, 3),
        None,
        (2, 3),
        {"groups": 3, "dilations": (2, 2), "padding": VALID},
    ),
}


def cases():
    for dtype in NUMBER_TYPES:
        for variant, (shape, channels, size, settings) in CONVOLUTIONS.items():
            name = f"convolution_{variant}_{dtype}"
            yield Case(name, [convolution(name, activation(dtype, shape, offset=37), channels, size, **settings)])
        for variant, shape, weights, fields, bias in [
            ("vector", (1, 130), (75, 130), {"fusedActivationFunction": RELU}, True),
            ("flattened", (37, 2, 3, 5), (21, 30), {}, True),
            ("keep_dimensions", (2, 5, 9), (3, 9), {"keepNumDims": True}, False),
        ]:
            name, x = f"dense_{variant}_{dtype}", activation(dtype, shape, offset=-9)
            yield Case(
                name,
                [weighted_layer(name, "FULLY_CONNECTED", x, weights, options("FullyConnected", **fields), bias=bias)],
            )
