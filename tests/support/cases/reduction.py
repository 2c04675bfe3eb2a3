import numpy as np

from support.cases import NUMBER_TYPES, Case, activation, seeded
from support.tflite_files import Layer, Tensor, constant, options

AXES = {
    "spatial": ((2, 7, 7, 50), [1, 2], True),
    "last": ((30, 37), [-1], False),
    "scattered": ((3, 4, 5, 6), [3, 0, 0], False),
}


def reducer(operator, x, axes, y, keep=False):
    return [Layer(operator, [x, constant(axes, "int32")], [y], options("Reducer", keepDims=keep))]


def reductions():
    for dtype in (*NUMBER_TYPES, "int16", "int32"):
        for variant, (shape, axes, keep) in AXES.items():
            layers = reducer("MEAN", activation(dtype, shape, 2, 21), axes, activation(dtype, (), 0.8, 30), keep)
            yield Case(f"mean_{variant}_{dtype}", layers)
        x = activation(dtype, (40, 5, 19), 2, -7)
        yield Case(f"sum_{dtype}", reducer("SUM", x, [1], activation(dtype, (), 7, 9)))
        for operator, axes in [("REDUCE_MAX", [1]), ("REDUCE_MIN", [0, -1])]:
            yield Case(f"{operator.lower()}_{dtype}", reducer(operator, x, axes, activation(dtype, (), 2, -7)))
    for dtype in ("float32", "int8", "int16"):
        x, y = activation(dtype, (2, 40, 2, 19), 2, 5), activation(dtype, (), 6, -3)
        yield Case(f"reduce_prod_{dtype}", reducer("REDUCE_PROD", x, [0, 2], y))
    yield Case("reduce_prod_int32", reducer("REDUCE_PROD", Tensor("int32", (2, 21)), [0], Tensor("int32")))
    yield Case("sum_no_axes", reducer("SUM", Tensor("float32", (2, 3)), [], Tensor("float32")))
    for operator in ("REDUCE_ANY", "REDUCE_ALL"):
        yield Case(operator.lower(), reducer(operator, Tensor("bool", (9, 2, 35)), [1], Tensor("bool")))


def orderings():
    for operator, dtype, axis, index_type, code in [
        ("Max", "float32", -1, "int64", 4),
        ("Max", "uint8", 0, "int32", 2),
        ("Max", "bool", 1, "int32", 2),
        ("Min", "int8", 2, "int32", 2),
        ("Min", "int32", 1, "int64", 4),
    ]:
        inputs = [activation(dtype, (50, 3, 70)), constant([axis], "int32")]
        layer = Layer(
            f"ARG_{operator.upper()}", inputs, [Tensor(index_type)], options(f"Arg{operator}", outputType=code)
        )
        yield Case(f"arg_{operator.lower()}_{dtype}", [layer])
    for dtype in ("float32", "int8", "int32"):
        inputs, outputs = [activation(dtype, (3, 200)), constant(9, "int32")], [activation(dtype), Tensor("int32")]
        yield Case(f"topk_v2_{dtype}", [Layer("TOPK_V2", inputs, outputs)])


def accumulations():
    for dtype, axis, exclusive, reverse in [
        ("float32", 1, True, True),
        ("int32", -1, True, False),
        ("int64", 0, False, True),
    ]:
        inputs, settings = (
            [Tensor(dtype, (3, 6, 19)), constant(axis, "int32")],
            options("Cumsum", exclusive=exclusive, reverse=reverse),
        )
        yield Case(f"cumsum_{dtype}", [Layer("CUMSUM", inputs, [Tensor(dtype)], settings)])
    x, y = Tensor("float32", (6, 5)), Tensor("float32")
    yield Case("segment_sum", [Layer("SEGMENT_SUM", [x, constant([0, 0, 1, 2, 2, 2], "int32")], [y])])
    for kind in ("SUM", "PROD", "MAX", "MIN"):
        layer = Layer(f"UNSORTED_SEGMENT_{kind}", [x, Tensor("int32", (6,)), constant([4], "int32")], [y])
        inputs = [seeded(kind).uniform(-2, 2, x.shape), np.array([3, 0, -1, 3, 1, 0])]
        yield Case(f"unsorted_segment_{kind.lower()}", [layer], inputs)


def cases():
    return [*reductions(), *orderings(), *accumulations()]
