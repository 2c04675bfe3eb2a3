from tflite_files import Layer, constant, options

from cases import NUMBER_TYPES, Case, activation


def cases():
    for dtype in NUMBER_TYPES:
        for name, operator, shape, parameters, settings in [
            ("reshape", "RESHAPE", (2, 3, 4), [[4, -1]], None),
            ("reshape_option", "RESHAPE", (2, 3, 4), [], options("Reshape", newShape=[24])),
            ("squeeze", "SQUEEZE", (1, 3, 1, 1), [], options("Squeeze", squeezeDims=[-1, 0])),
            ("squeeze_all", "SQUEEZE", (1, 3, 1, 2), [], options("Squeeze")),
            ("pad", "PAD", (2, 3, 4, 5), [[[1, 0], [2, 1], [0, 3], [1, 20]]], None),
        ]:
            inputs = [
                activation(dtype, shape, offset=7),
                *(constant(values, "int32") for values in parameters),
            ]
            yield Case(f"{name}_{dtype}", [Layer(operator, inputs, [activation(dtype, offset=7)], settings)])
