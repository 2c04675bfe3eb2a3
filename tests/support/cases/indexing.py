import numpy as np

from support.cases import Case, activation, random_array, seeded
from support.tflite_files import Layer, Tensor, constant, options


def case(name, operator, inputs, output, settings=None, **more):
    """An input is a tensor, or a pair of a type and the values to feed it with."""
    tensors = [item if isinstance(item, Tensor) else Tensor(item[0], np.shape(item[1])) for item in inputs]
    feed = [
        random_array(seeded(name), item.dtype, item.shape) if isinstance(item, Tensor) else item[1]
        for item in inputs
        if not isinstance(item, Tensor) or item.data is None
    ]
    return Case(name, [Layer(operator, tensors, [output], settings)], feed, **more)


def cases():
    for dtype, index_type in ("float32", "int32"), ("int8", "int64"), ("bool", "int32"):
        x, y = activation(dtype, (2, 5, 19)), activation(dtype)
        for name, indices, settings in [
            ("rows", [[4, 0], [2, 2]], {"axis": 1}),
            ("columns", [18, 0, 7, 7, 1, 2, 3, 4, 5], {"axis": -1}),
            ("batched", [[1, 18, 3], [0, 0, 9]], {"axis": 2, "batchDims": 1}),
        ]:
            yield case(f"gather_{name}_{dtype}", "GATHER", [x, (index_type, indices)], y, options("Gather", **settings))
        yield case(f"gather_nd_{dtype}", "GATHER_ND", [x, (index_type, [[[1, 4]], [[0, 2]]])], y)
        places, shape = ("int32", [[3], [0], [3]]), constant([5, 19], "int32")
        yield case(f"scatter_nd_{dtype}", "SCATTER_ND", [places, activation(dtype, (3, 19)), shape], y)
        update = [x, activation(dtype, (2, 2, 4)), ("int32", [-1, 9, 3])]
        yield case(f"update_slice_{dtype}", "DYNAMIC_UPDATE_SLICE", update, y)

    x, y = Tensor("float32", (3, 5, 2)), Tensor("float32")
    axes = options("ReverseSequence", seqDim=1, batchDim=2)
    yield case("reverse_sequence", "REVERSE_SEQUENCE", [x, ("int32", [5, 3])], y, axes)
    hot = [("int32", [[0, 10], [-1, 11]]), constant(11, "int32"), *(constant(n, "float32") for n in (5, -1))]
    for axis in (1, -1):
        yield case(f"one_hot_axis_{axis}", "ONE_HOT", hot, y, options("OneHot", axis=axis))
    for dtype, numbers in ("float32", (0.5, 3, 0.3)), ("int32", (9, -8, -4)), ("int64", (2**40, 2**40 + 9, 2)):
        yield case(f"range_{dtype}", "RANGE", [(dtype, number) for number in numbers], Tensor(dtype))
    yield case("where", "WHERE", [Tensor("bool", (3, 4, 2))], Tensor("int64"))

    for name, places, shape, values in [
        ("one", 3, [5], 7),
        ("vector", [4, 0, 2], [6], 7),
        ("matrix", [[1, 2], [0, 0], [2, 3]], [3, 4], [7, -8, 9]),
    ]:
        inputs = [("int32", places), constant(shape, "int32"), ("float32", values), ("float32", -1)]
        yield case(f"sparse_to_dense_{name}", "SPARSE_TO_DENSE", inputs, y, options("SparseToDense"))

    codes, ids = np.arange(-60, 60).reshape(6, 20), ("int32", [5, 0, 5, 2])
    for name, table, output in [
        ("float32", constant(codes, "float32"), y),
        ("int8", constant(codes, "int8", scale=0.5), Tensor("int8", (), 0.5)),
        ("dequantized", constant(codes, "int8", scale=0.013), y),
        ("dequantized_uint8", constant(codes.astype(np.uint8), scale=0.013), y),
        ("dequantized_by_row", constant(codes, "int8", scale=np.linspace(0.01, 0.3, 6)), y),
        ("dequantized_int4", Tensor("int4", (6, 40), 0.3, data=codes.astype(np.int8)), y),
    ]:
        yield case(f"embedding_lookup_{name}", "EMBEDDING_LOOKUP", [ids, table], output)
