from tflite_files import Layer, Tensor, constant, options

from cases import NUMBER_TYPES, Case, activation


def probabilities(dtype):
    return Tensor(dtype) if dtype == "float32" else Tensor(dtype, (), 1 / 256, -128 * (dtype == "int8"))


def cases():
    for dtype in NUMBER_TYPES:
        for variant, shape, axes, keep in [
            ("spatial", (2, 7, 7, 50), [1, 2], True),
            ("last", (30, 37), [-1], False),
            ("scattered", (3, 4, 5, 6), [3, 0, 0], False),
        ]:
            inputs = [activation(dtype, shape, 2, 21), constant(axes, "int32")]
            layer = Layer("MEAN", inputs, [activation(dtype, (), 0.8, 30)], options("Reducer", keepDims=keep))
            yield Case(f"mean_{variant}_{dtype}", [layer])
        for variant, shape, reach, beta in [("classes", (3, 301), 14, 1.0), ("short", (200, 2, 3), 3, 0.7)]:
            layer = Layer(
                "SOFTMAX",
                [activation(dtype, shape, reach)],
                [probabilities(dtype)],
                options("Softmax", beta=beta),
            )
            yield Case(f"softmax_{variant}_{dtype}", [layer])
