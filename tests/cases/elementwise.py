import numpy as np
from tflite_files import Layer, Tensor, options

from cases import NUMBER_TYPES, Case, activation
from cases.linear import RELU

SHAPES = {"same": ((1, 50, 41), (1, 50, 41), 0), "broadcast_fused": ((2, 1, 7, 19), (5, 7, 1), RELU)}


def cases():
    for dtype in NUMBER_TYPES:
        for operator in ("Add", "Sub", "Mul"):
            for variant, (left, right, fused) in SHAPES.items():
                inputs = [activation(dtype, left, 2, 13), activation(dtype, right, 1.3, -40)]
                settings = options(operator, fusedActivationFunction=fused)
                layer = Layer(operator.upper(), inputs, [activation(dtype, (), 2.9, 5)], settings)
                yield Case(f"{operator.lower()}_{variant}_{dtype}", [layer])
    for dtype in ("int8", "uint8"):
        ties = np.arange(-600, 600) / 16
        layer = Layer("QUANTIZE", [Tensor("float32", ties.shape)], [Tensor(dtype, (), 0.25, 3)])
        yield Case(f"quantize_ties_{dtype}", [layer], [ties])
        yield Case(
            f"dequantize_{dtype}",
            [Layer("DEQUANTIZE", [activation(dtype, (3, 70), 2, 9)], [Tensor("float32")])],
        )
        for other in ("int8", "uint8"):
            for reach in (0.7, 2, 3.1):
                layer = Layer("QUANTIZE", [activation(dtype, (999,), 2, 9)], [activation(other, (), reach, -4)])
                yield Case(f"requantize_{dtype}_to_{other}_{reach}", [layer])
