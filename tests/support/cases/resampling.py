from support.cases import NUMBER_TYPES, Case, activation
from support.tflite_files import Layer, Tensor, constant, options

MODES = {
    "plain": ((2, 5, 7, 19), (12, 3), {}),
    "corners": ((1, 9, 4, 21), (33, 10), {"alignCorners": True}),
    "half_pixel": ((1, 6, 11, 8), (12, 25), {"halfPixelCenters": True}),
}


def resize(operator, table, dtype, shape, size, flags):
    inputs = [activation(dtype, shape, 2, 5), constant(size, "int32")]
    return [Layer(operator, inputs, [activation(dtype, (), 2, 5)], options(table, **flags))]


def cases():
    for variant, mode in MODES.items():
        for dtype in (*NUMBER_TYPES, "int16"):
            yield Case(f"resize_bilinear_{variant}_{dtype}", resize("RESIZE_BILINEAR", "ResizeBilinear", dtype, *mode))
    both = ((1, 7, 3, 1), (4, 29), {"alignCorners": True, "halfPixelCenters": True})
    for (variant, mode), dtype in zip({**MODES, "both": both}.items(), (*NUMBER_TYPES, "int16"), strict=True):
        layers = resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", dtype, *mode)
        yield Case(f"resize_nearest_{variant}_{dtype}", layers)
    inputs = [Tensor("float32", (2, 7, 19)), constant([8, 16], "int32")]
    yield Case("rfft2d", [Layer("RFFT2D", inputs, [Tensor("complex64")])], falls_back=True)
    spectrum, rows = Tensor("complex64", (3, 1, 129)), Tensor("complex64", (3, 129))
    layers = [
        Layer("RFFT2D", [Tensor("float32", (3, 1, 200)), constant([1, 256], "int32")], [spectrum]),
        Layer("RESHAPE", [spectrum, constant([3, 129], "int32")], [rows]),
        Layer("COMPLEX_ABS", [rows], [Tensor("float32")]),
    ]
    yield Case("spectrogram", layers)
