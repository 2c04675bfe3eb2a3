from support.cases import NUMBER_TYPES, Case, activation
from support.cases.linear import RELU6, SAME, VALID
from support.tflite_files import Layer, options

WINDOWS = {
    "same": ((2, 9, 10, 19), (3, 4), (2, 3), SAME, 0),
    "valid_fused": ((1, 8, 8, 32), (2, 2), (2, 2), VALID, RELU6),
    "global": ((1, 6, 4, 70), (6, 4), (1, 1), VALID, 0),
}


def cases():
    for operator in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"):
        for dtype in ["float32"] if operator == "L2_POOL_2D" else [*NUMBER_TYPES, "int16"]:
            for variant, (shape, size, strides, padding, fused) in WINDOWS.items():
                settings = options("Pool2D", padding=padding, fusedActivationFunction=fused)
                (settings.filterHeight, settings.filterWidth), (settings.strideH, settings.strideW) = size, strides
                x, y = activation(dtype, shape, 8, -11), activation(dtype, (), 8, -11)
                yield Case(f"{operator.lower()}_{variant}_{dtype}", [Layer(operator, [x], [y], settings)])
