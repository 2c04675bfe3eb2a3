import math

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType

from support.cases import NUMBER_TYPES, Case, activation, random_array, seeded
from support.tflite_files import Layer, Tensor, constant, options

SAME, VALID = 0, 1
NONE, RELU, RELU6 = 0, 1, 3


def weighted_layer(
    name,
    operator,
    x,
    weight_shape,
    settings,
    *,
    axis=0,
    bias=True,
    offset=-20,
    gain=1.0,
    weight_type=None,
    per_channel=True,
    bias_type=None,
):
    """Random weights, scaled so that few outputs saturate. Their types default to what converters choose."""
    random, channels = seeded(name), weight_shape[axis]
    spread = gain / math.sqrt(math.prod(weight_shape) / channels)
    weight_type = weight_type or ("int8" if x.dtype == "int16" else x.dtype)
    if weight_type == "float32":
        weights = constant(random.uniform(-spread, spread, weight_shape), "float32")
    else:
        signed, top = weight_type != "uint8", 32767 if weight_type == "int16" else 127
        scale = np.float32(spread / top * random.uniform(0.5, 1.5, channels if per_channel and signed else 1))
        codes = np.maximum(random_array(random, weight_type, weight_shape).astype(int), -top)
        weights = constant(codes, weight_type, scale=scale, zero_point=0 if signed else 109, axis=axis)
    if x.dtype == "float32":
        biases = constant(random.uniform(-1, 1, channels), "float32")
    else:
        reach, usual_type = (700_000, "int64") if x.dtype == "int16" else (3000, "int32")
        codes = random.integers(-reach, reach, channels)
        biases = constant(codes, bias_type or usual_type, scale=scale * np.float32(x.scale))
    y = activation(x.dtype, reach=2.3, offset=offset)
    return Layer(operator, [x, weights, biases if bias else None], [y], settings)


def dense(name, x, weight_shape, fields=None, **rest):
    settings = options("FullyConnected", **fields or {})
    return weighted_layer(name, "FULLY_CONNECTED", x, weight_shape, settings, **rest)


def transposed(name, x, output_shape, size, strides, padding=SAME, fused=NONE, **rest):
    settings = options(
        "TransposeConv", padding=padding, strideH=strides[0], strideW=strides[1], fusedActivationFunction=fused
    )
    layer = weighted_layer(name, "TRANSPOSE_CONV", x, (output_shape[-1], *size, x.shape[-1]), settings, **rest)
    return with_output_shape(layer, output_shape)


def with_output_shape(layer, shape):
    """The inputs in the order of a transposed convolution."""
    x, weights, bias = layer.inputs
    layer.inputs = [constant(shape, "int32"), weights, x, *[bias] * bool(bias)]
    return layer


def fed(name, layer, *positions):
    """A case in which some of the layer's constants arrive at run time."""
    arrays = {tensor: tensor.data for tensor in layer.inputs if tensor and tensor.data is not None}
    for position in positions:
        layer.inputs[position].data = None
    inputs = [tensor for tensor in layer.inputs if tensor and tensor.data is None]
    return Case(name, [layer], [arrays.get(t, random_array(seeded(name), t.dtype, t.shape)) for t in inputs])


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
    "many_channels": ((1, 9, 8, 18), 21, (3, 3), {"fused": RELU}),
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


TRANSPOSED = {
    "doubling": ((1, 7, 6, 5), (1, 14, 12, 19), (2, 2), (2, 2), {}),
    "overlapping": ((2, 5, 6, 3), (2, 10, 17, 9), (4, 5), (2, 3), {"fused": RELU}),
    "valid": ((1, 6, 5, 4), (1, 14, 7, 17), (3, 3), (2, 1), {"padding": VALID, "bias": False}),
    "gaps": ((1, 5, 5, 8), (1, 15, 9, 8), (2, 1), (3, 2), {}),
}

DYNAMIC_RANGE = {"per_channel": {"weight_type": "int8"}, "per_tensor": {"weight_type": "int8", "per_channel": False}}

SIXTEEN_BITS = {
    "bias64": {},
    "bias32": {"bias_type": "int32"},
    "per_tensor": {"per_channel": False},
    "no_bias": {"bias": False},
}


def cases():
    yield from convolution_cases()
    yield from transposed_cases()
    yield from volume_cases()
    yield from dense_cases()
    yield from matmul_cases()
    yield from four_bit_cases()


def convolution_case(variant, dtype, label="", **changes):
    shape, channels, size, settings = CONVOLUTIONS[variant]
    name = "_".join(filter(None, ["convolution", variant, dtype, label]))
    return Case(name, [convolution(name, activation(dtype, shape, offset=37), channels, size, **settings, **changes)])


def convolution_cases():
    for dtype in NUMBER_TYPES:
        for variant in CONVOLUTIONS:
            yield convolution_case(variant, dtype)
    for variant in ("same_batch", "depthwise_multiplier"):
        for dtype in (*NUMBER_TYPES, "int16"):
            case = convolution_case(variant, dtype, "fed")
            yield fed(case.name, case.layers[0], 1, 2)
        for label in ("bias64", "bias32"):
            if variant == "same_batch" or label == "bias64":
                yield convolution_case(variant, "int16", label, **SIXTEEN_BITS[label])
    for variant in ("same_batch", "pointwise_strided", "depthwise_strided", "depthwise_multiplier", "grouped"):
        yield convolution_case(variant, "float32", "dynamic_range", weight_type="int8")
    yield convolution_case("same_batch", "float32", "dynamic_range_per_tensor", **DYNAMIC_RANGE["per_tensor"])
    case = convolution_case("grouped", "int8", "fed")
    yield fed(case.name, case.layers[0], 1)
    name = "convolution_deep_int16"
    yield Case(name, [convolution(name, activation("int16", (1, 5, 5, 301)), 18, (3, 3))])


def transposed_cases():
    def case(variant, dtype, label="", **changes):
        shape, *geometry, settings = TRANSPOSED[variant]
        name = "_".join(filter(None, ["transposed_convolution", variant, dtype, label]))
        return Case(name, [transposed(name, activation(dtype, shape, offset=37), *geometry, **settings, **changes)])

    for variant in TRANSPOSED:
        for dtype in (*NUMBER_TYPES, "int16"):
            yield case(variant, dtype)
    yield case("doubling", "int16", "bias32", bias_type="int32")
    narrow = case("valid", "int16", "sums32")
    narrow.layers[0].options.quantizedBiasType = TensorType.INT32
    yield narrow
    for label, changes in DYNAMIC_RANGE.items():
        yield case("overlapping", "float32", f"dynamic_range_{label}", **changes)
    for dtype in ("float32", "int8"):
        overlapping = case("overlapping", dtype, "fed")
        yield fed(overlapping.name, overlapping.layers[0], 1)


def volume_cases():
    steps = {"strideD": 2, "strideH": 1, "strideW": 3, "dilationDFactor": 2, "dilationHFactor": 2, "dilationWFactor": 1}
    for label, padding, space in [("same", SAME, (3, 6, 3)), ("valid", VALID, (2, 2, 2))]:
        settings, name = options("Conv3D", padding=padding, fusedActivationFunction=RELU, **steps), f"volume_{label}"
        x = activation("float32", (2, 6, 6, 7, 3))
        yield Case(name, [weighted_layer(name, "CONV_3D", x, (2, 3, 4, 3, 5), settings, axis=4)])
        name, y = f"{name}_transposed", activation("float32", (2, *space, 5))
        layer = weighted_layer(name, "CONV_3D_TRANSPOSE", y, (2, 3, 4, 3, 5), settings, axis=3)
        yield Case(name, [with_output_shape(layer, x.shape)])


def dense_cases():
    for dtype in NUMBER_TYPES:
        for variant, shape, weights, fields, bias in [
            ("vector", (1, 130), (75, 130), {"fusedActivationFunction": RELU}, True),
            ("flattened", (37, 2, 3, 5), (21, 30), {}, True),
            ("keep_dimensions", (2, 5, 9), (3, 9), {"keepNumDims": True}, False),
        ]:
            name = f"dense_{variant}_{dtype}"
            yield Case(name, [dense(name, activation(dtype, shape, offset=-9), weights, fields, bias=bias)])
    for dtype in (*NUMBER_TYPES, "int16"):
        for label, positions in {"weights": [1], "bias": [2], "both": [1, 2]}.items():
            name = f"dense_fed_{label}_{dtype}"
            layer = dense(name, activation(dtype, (23, 45), offset=-9), (21, 45), {"fusedActivationFunction": RELU6})
            yield fed(name, layer, *positions)
    for label, changes in (SIXTEEN_BITS | {"wide_weights": {"weight_type": "int16", "per_channel": False}}).items():
        name = f"dense_int16_{label}"
        yield Case(name, [dense(name, activation("int16", (40, 33)), (35, 33), **changes)])
    for label, changes in DYNAMIC_RANGE.items():
        for asymmetric in (False, True):
            name = f"dense_dynamic_range_{label}_{'asymmetric' if asymmetric else 'symmetric'}"
            rows = random_array(seeded(name), "float32", (7, 50))
            # Rows of one sign, of zeros, and with a zero point that lies halfway between two codes.
            rows[1], rows[2], rows[3], rows[4, :2] = abs(rows[1]), -abs(rows[2]) / 9, 0, (-2, 2)
            fields = {"asymmetricQuantizeInputs": asymmetric}
            yield Case(name, [dense(name, activation("float32", rows.shape), (21, 50), fields, **changes)], [rows])
    layer = dense("mislabelled", activation("float32", (3, 20)), (9, 20), **DYNAMIC_RANGE["per_tensor"])
    layer.inputs[1].dtype = "uint8"
    yield Case("dense_dynamic_range_stored_as_uint8", [layer])


def matmul_cases():
    for dtype in ("float32", "int8", "int16"):
        for variant, left, right, fields in [
            ("broadcast", (2, 1, 13, 9), (3, 9, 35), {}),
            ("transposed", (2, 11, 7), (2, 19, 11), {"adjX": True, "adjY": True}),
            ("deep", (5, 600), (600, 3), {}),
        ]:
            name, settings = f"matmul_{variant}_{dtype}", options("BatchMatMul", **fields)
            x, y = activation(dtype, left, offset=11), activation(dtype, right, reach=0.3, offset=-50)
            yield Case(name, [Layer("BATCH_MATMUL", [x, y], [activation(dtype, reach=3.1, offset=5)], settings)])
    for dtype, weight_type, shape, asymmetric in [
        *((dtype, dtype, (1, 20, 18), False) for dtype in ("float32", "int8", "int16")),
        ("int16", "int8", (20, 18), False),
        ("float32", "int8", (20, 18), False),
        ("float32", "int8", (3, 20, 18), True),
    ]:
        name, x = f"matmul_constant_{dtype}_{weight_type}_{len(shape)}", activation(dtype, (3, 7, 20), offset=11)
        settings = options("BatchMatMul", asymmetricQuantizeInputs=asymmetric)
        layer = weighted_layer(name, "BATCH_MATMUL", x, shape, settings, weight_type=weight_type, per_channel=False)
        del layer.inputs[2]
        yield Case(name, [layer])
    x, y = (activation("int8", shape, offset=7) for shape in [(2, 5, 9), (9, 4)])
    yield Case("matmul_raw_sums", [Layer("BATCH_MATMUL", [x, y], [Tensor("int32", (), 1.0)], options("BatchMatMul"))])


def four_bit_cases():
    for name, layer in {
        "convolution_int4": convolution("int4", activation("int8", (1, 6, 7, 5), offset=9), 7, (3, 3)),
        "convolution_depthwise_int4": convolution("int4", activation("int8", (1, 6, 7, 9), offset=9), None, (3, 3)),
        "dense_int4": dense("int4", activation("int8", (9, 22), offset=9), (13, 22)),
        "dense_dynamic_range_int4": dense("int4", activation("float32", (9, 22)), (13, 22), weight_type="int8"),
    }.items():
        weights = layer.inputs[1]
        nibbles = np.append(weights.data.ravel() >> 4, [0] * (weights.data.size % 2)).astype(np.uint8) & 15
        weights.dtype, weights.data = "int4", nibbles[::2] | nibbles[1::2] << 4
        yield Case(name, [layer])
