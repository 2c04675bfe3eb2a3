from support.cases import NUMBER_TYPES, Case, activation
from support.tflite_files import Layer, Tensor, options


def spanning(dtype, scale, zero_point):
    """An output whose quantization the kernel dictates. The zero point is that of int8."""
    if dtype == "float32":
        return Tensor(dtype)
    return (
        Tensor(dtype, (), 1 / 32768)
        if dtype == "int16"
        else Tensor(dtype, (), scale, zero_point + 128 * (dtype == "uint8"))
    )


def cases():
    for variant, shape, reach, beta in [("classes", (3, 301), 14, 1.0), ("short", (400, 2, 3), 3, 0.7)]:
        for dtype in (*NUMBER_TYPES, "int16"):
            x, y = activation(dtype, shape, reach), spanning(dtype, 1 / 256, -128)
            yield Case(f"softmax_{variant}_{dtype}", [Layer("SOFTMAX", [x], [y], options("Softmax", beta=beta))])
        for dtype in NUMBER_TYPES:
            x = activation(dtype, shape, reach, 6)
            yield Case(f"log_softmax_{variant}_{dtype}", [Layer("LOG_SOFTMAX", [x], [spanning(dtype, 1 / 16, 127)])])
            layer = Layer("L2_NORMALIZATION", [x], [spanning(dtype, 1 / 128, 0)], options("L2Norm"))
            yield Case(f"l2_normalization_{variant}_{dtype}", [layer])
    # LiteRT's reference kernel is right only if the window holds every channel.
    settings = options("LocalResponseNormalization", radius=20, bias=1.5, alpha=0.1, beta=0.75)
    x, y = Tensor("float32", (1, 3, 2, 19)), Tensor("float32")
    yield Case("local_response_normalization", [Layer("LOCAL_RESPONSE_NORMALIZATION", [x], [y], settings)])
