import numpy as np

from support.cases import Case, activation
from support.tflite_files import Layer, Tensor, constant, options

TYPES = ("float32", "int8", "uint8", "int16", "int32")

REARRANGEMENTS = [
    ("reshape", "RESHAPE", (2, 3, 4), [[4, -1]], None),
    ("reshape_option", "RESHAPE", (2, 3, 4), [], options("Reshape", newShape=[24])),
    ("squeeze", "SQUEEZE", (1, 3, 1, 1), [], options("Squeeze", squeezeDims=[-1, 0])),
    ("squeeze_all", "SQUEEZE", (1, 3, 1, 2), [], options("Squeeze")),
    ("expand_dims", "EXPAND_DIMS", (3, 2), [-2], None),
    ("transpose", "TRANSPOSE", (2, 19, 3, 10), [[2, -1, 0, 1]], None),
    ("pad", "PAD", (2, 3, 4, 5), [[[1, 0], [2, 1], [0, 3], [1, 20]]], None),
    ("reflect", "MIRROR_PAD", (3, 4, 19), [[[0, 2], [3, 1], [18, 2]]], options("MirrorPad", mode=0)),
    ("symmetric", "MIRROR_PAD", (3, 4, 19), [[[3, 0], [0, 0], [1, 19]]], options("MirrorPad", mode=1)),
    ("slice", "SLICE", (4, 5, 21), [[1, 0, 2], [2, -1, -1]], None),
    ("reverse", "REVERSE_V2", (3, 4, 21), [[1, 2]], None),
    ("tile", "TILE", (2, 3, 5), [[2, 1, 4]], None),
    ("broadcast", "BROADCAST_TO", (3, 1), [[2, 3, 9]], None),
    ("space_to_batch", "SPACE_TO_BATCH_ND", (2, 5, 4, 3), [[2, 3], [[1, 0], [0, 2]]], None),
    ("batch_to_space", "BATCH_TO_SPACE_ND", (12, 3, 2, 3), [[2, 3], [[1, 0], [0, 2]]], None),
]

STRIDED_SLICES = {
    "backwards": ([-1, 9, 20], [-9, 0, -30], [-1, -2, -3], {}),
    "empty": ([2, 0, 0], [1, 5, 21], [1, 1, 1], {}),
    "masks": ([1, 1, 1], [2, 2, 2], [1, -1, 2], {"beginMask": 0b011, "endMask": 0b110}),
    "shrink": ([-1, 0, 3], [0, 4, 4], [1, 2, 1], {"shrinkAxisMask": 0b101}),
    "ellipsis": ([0, 3], [0, 17], [1, 2], {"ellipsisMask": 0b01}),
    "new_axis": ([1, 0, 2], [3, 0, 4], [1, 1, 1], {"newAxisMask": 0b010}),
    "offset": ([1, -3, 4], [2, 2, 9], [1, 1, 1], {"offset": True}),
}


def integers(*parameters):
    return [constant(values, "int32") for values in parameters]


def tensor(dtype, shape=()):
    return activation(dtype, shape, offset=7)


def cases():
    # These only move codes, so the types take turns. tests/ops/test_movement.py has every type.
    for index, (name, operator, shape, parameters, settings) in enumerate(REARRANGEMENTS):
        for dtype in ("float32", TYPES[1 + index % 4]):
            inputs = [tensor(dtype, shape), *integers(*parameters)]
            yield Case(f"{name}_{dtype}", [Layer(operator, inputs, [tensor(dtype)], settings)])
    for name, (*parameters, masks) in STRIDED_SLICES.items():
        inputs = [Tensor("float32", (4, 5, 21)), *integers(*parameters)]
        layer = Layer("STRIDED_SLICE", inputs, [Tensor("float32")], options("StridedSlice", **masks))
        yield Case(f"strided_slice_{name}", [layer])
    for operator, table in ("SPACE_TO_DEPTH", "SpaceToDepth"), ("DEPTH_TO_SPACE", "DepthToSpace"):
        layer = Layer(operator, [tensor("int8", (2, 3, 6, 18))], [tensor("int8")], options(table, blockSize=3))
        yield Case(operator.lower(), [layer])
    yield from joins()
    yield from fills()
    yield from late_parameters()


def joins():
    for dtype in ("float32", "int8"):
        parts = [tensor(dtype, (2, 3, n)) for n in (5, 0, 18)]
        joined = options("Concatenation", axis=-1)
        yield Case(f"concatenate_{dtype}", [Layer("CONCATENATION", parts, [tensor(dtype)], joined)])
    parts = [Tensor("uint8", (256,), scale, zero) for scale, zero in ((0.05, 3), (0.025, 128), (0.0371, 200), (0.3, 9))]
    layer = Layer("CONCATENATION", parts, [Tensor("uint8", (), 0.05, 100)], options("Concatenation"))
    yield Case("concatenate_rescaled", [layer], [np.arange(256)] * 4)

    def three(shape=()):
        return [Tensor("float32", shape) for _ in range(3)]

    yield Case("pack", [Layer("PACK", three((2, 5)), [Tensor("float32")], options("Pack", valuesCount=3, axis=-2))])
    x = Tensor("float32", (2, 3, 12))
    yield Case("unpack", [Layer("UNPACK", [x], three(), options("Unpack", num=3, axis=1))])
    yield Case("split", [Layer("SPLIT", [*integers(-1), x], three(), options("Split", numSplits=3))])
    yield Case("split_v", [Layer("SPLIT_V", [x, *integers([1, -1, 4], 2)], three(), options("SplitV", numSplits=3))])


def fills():
    widths = [[1, 0], [2, 3]]
    code = constant(-100, "int8", scale=2 / 127, zero_point=7)
    for name, fill in ("constant", code), ("input", tensor("int8")):
        layer = Layer("PADV2", [tensor("int8", (2, 3)), *integers(widths), fill], [tensor("int8")])
        yield Case(f"pad_with_{name}", [layer])
    yield Case("fill", [Layer("FILL", [*integers([3, 11]), Tensor("float32")], [Tensor("float32")])])
    x = Tensor("float32", (3, 0, 2))
    yield Case("shape", [Layer("SHAPE", [x], [Tensor("int64")], options("Shape", outType=4))])
    yield Case("rank", [Layer("RANK", [x], [Tensor("int32")])])


def late_parameters():
    """Parameters that are inputs of the model."""
    x, y = Tensor("float32", (4, 6)), Tensor("float32")
    for name, operator, parameters, values, settings in [
        ("reshape", "RESHAPE", [None], [[3, -1]], None),
        ("transpose", "TRANSPOSE", [None], [[1, 0]], None),
        ("slice_start", "SLICE", [None, [2, 3]], [[2, 1]], None),
        ("slice_rest", "SLICE", [None, [2, -1]], [[2, 1]], None),
        ("slice_size", "SLICE", [[1, 1], None], [[2, 4]], None),
        ("row", "STRIDED_SLICE", [None, None, [1, 1]], [[-2, 0], [-1, 0]], (0b01, 0b10)),
        ("row_part", "STRIDED_SLICE", [None, None, [1, 1]], [[2, 1], [3, 4]], (0b01, 0)),
    ]:
        inputs = [Tensor("int32", (2,)) if values is None else constant(values, "int32") for values in parameters]
        if settings:
            settings = options("StridedSlice", shrinkAxisMask=settings[0], beginMask=settings[1], endMask=settings[1])
        feed = [np.arange(24).reshape(4, 6), *values]
        yield Case(f"late_{name}", [Layer(operator, [x, *inputs], [y], settings)], feed)
    shapes = [Tensor("int32", (3,)), Tensor("int32", (2,))]
    yield Case("broadcast_args", [Layer("BROADCAST_ARGS", shapes, [Tensor("int32")])], [[2, 1, 4], [3, 1]])
