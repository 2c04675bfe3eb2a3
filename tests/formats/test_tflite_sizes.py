"""TFLite's open axes, and parameters that are data. One graph serves all their values."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import ulna
from support.onnx_files import noise
from support.tflite_files import Layer, Subgraph, Tensor, build, constant, options, pack
from ulna.compiler.sources import import_graph
from ulna.ops.control import Opaque


def model_of(*layers, **signatures):
    model = build(Subgraph(list(layers)))
    for tensor in model.subgraphs[0].tensors:
        tensor.shapeSignature = signatures.get(tensor.name)
    return pack(model)


def graph_of(data):
    graph = import_graph(memoryview(data), None, {}, None, keeps_open=True)
    assert not any(isinstance(node.operator, Opaque) for node in graph.nodes)
    return graph


def assert_matches(data, *feeds):
    model = ulna.load(data)
    for feed in feeds:
        oracle = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        details = oracle.get_input_details()
        inputs = {detail["name"]: np.asarray(feed[detail["name"]], detail["dtype"]) for detail in details}
        for detail in details:
            oracle.resize_tensor_input(detail["index"], inputs[detail["name"]].shape)
        oracle.allocate_tensors()
        for detail in details:
            oracle.set_tensor(detail["index"], inputs[detail["name"]])
        oracle.invoke()
        expected = oracle.get_tensor(oracle.get_output_details()[0]["index"])
        np.testing.assert_array_equal(model.run(inputs)["y"], expected, strict=True)
    return model


X, Y = Tensor("float32", (4, 6), name="x"), Tensor("float32", name="y")


def indices(*shape):
    return Tensor("int32", shape, name="p")


def strided(begin, end, strides, **masks):
    lists = [entry if isinstance(entry, Tensor) else constant(entry, "int32") for entry in (begin, end, strides)]
    return Layer("STRIDED_SLICE", [X, *lists], [Y], options("StridedSlice", **masks))


@pytest.mark.parametrize(
    ("layer", "values"),
    [
        (Layer("RESHAPE", [X, indices(2)], [Y]), [[-1, 3], [2, 12]]),
        (Layer("TILE", [X, indices(2)], [Y]), [[2, 1], [1, 3]]),
        (Layer("PAD", [X, indices(2, 2)], [Y]), [[[1, 0], [2, 3]], [[0, 0], [0, 1]]]),
        (Layer("SLICE", [X, constant([1, 2], "int32"), indices(2)], [Y]), [[2, -1], [-1, 1]]),
        (Layer("SLICE", [X, indices(2), constant([-1, 2], "int32")], [Y]), [[1, 4], [3, 0]]),
        (strided(indices(2), [3, -1], [1, 2]), [[1, -5], [-9, 2]]),
        (strided([0, 0], indices(2), [1, -1], beginMask=2), [[2, 1], [9, -9]]),
        (strided([0, 0], [0, 0], indices(2), beginMask=3, endMask=3), [[2, -1], [-3, 4]]),
        (Layer("TOPK_V2", [X, indices()], [Y, Tensor("int32")]), [2, 5]),
        (
            Layer(
                "SPLIT_V", [X, indices(2), constant(1, "int32")], [Y, Tensor("float32")], options("SplitV", numSplits=2)
            ),
            [[2, -1], [-1, 1]],
        ),
        (Layer("SEGMENT_SUM", [X, indices(4)], [Y]), [[0, 1, 2, 3], [0, 0, 1, 1]]),
    ],
)
def test_a_parameter_may_be_data(layer, values):
    graph_of(data := model_of(layer))
    assert_matches(data, *({"x": noise(4, 6), "p": value} for value in values))


def test_thresholds_of_suppression_may_be_data():
    boxes, scores = Tensor("float32", (20, 4), name="boxes"), Tensor("float32", (20,), name="scores")
    settings = [Tensor("float32", name=name) for name in ("overlap", "score", "sigma")]
    results = [Tensor("int32", name="y"), Tensor("float32"), Tensor("int32")]
    graph_of(data := model_of(Layer("NON_MAX_SUPPRESSION_V5", [boxes, scores, indices(), *settings], results)))
    fixed = {"boxes": noise(20, 4), "scores": np.abs(noise(20))}
    choices = [(5, 0.2, 0.1, 0), (8, 0.9, 0.1, 0.5)]
    assert_matches(data, *(fixed | dict(zip(("p", "overlap", "score", "sigma"), row, strict=True)) for row in choices))


def test_an_image_of_any_size_has_one_graph_and_its_default_shape():
    def codes(*shape, name=""):
        return Tensor("int8", shape, 0.05, 3, name=name)

    x, sizes, doubled, resized = codes(1, 4, 4, 3, name="x"), Tensor("int32"), Tensor("int32"), codes()
    space, shape = Tensor("int32"), Tensor("int8", (), 0.02, -7, name="y")
    data = model_of(
        Layer("SHAPE", [x], [sizes], options("Shape", outType=2)),
        Layer("SLICE", [sizes, constant([1], "int32"), constant([2], "int32")], [space]),
        Layer("MUL", [space, constant(2, "int32")], [doubled]),
        Layer("RESIZE_BILINEAR", [x, doubled], [resized], options("ResizeBilinear", halfPixelCenters=True)),
        Layer("MEAN", [resized, constant([1, 2], "int32")], [shape]),
        x=[-1, -1, -1, 3],
    )
    graph = graph_of(data)
    assert [node.operator.name for node in graph.nodes] == ["Resize", "Reduce", "Reshape"]
    assert len(set(graph.inputs[0].shape)) == 4
    model = assert_matches(data, *({"x": noise(*size, 3, dtype=np.int8)} for size in [(1, 4, 4), (2, 3, 7), (1, 9, 1)]))
    assert (model.inputs[0].shape, model.inputs[0].open_axes, model.outputs[0].shape) == (
        (1, 4, 4, 3),
        (0, 1, 2),
        (1, 3),
    )


def test_open_axes_that_meet_share_a_symbol():
    first, second = (Tensor("float32", (1, 5), name=name) for name in "ab")
    data = model_of(Layer("ADD", [first, second], [Y]), a=[-1, -1], b=[-1, -1])
    assert len({value.shape for value in graph_of(data).inputs}) == 1
    assert_matches(data, {"a": noise(3, 2), "b": noise(3, 2, seed=1)})


def test_a_reshape_that_was_frozen_for_one_item_takes_any_batch():
    x = Tensor("float32", (1, 2, 3), name="x")
    data = model_of(Layer("RESHAPE", [x, constant([1, 6], "int32")], [Y]), x=[-1, 2, 3])
    assert not graph_of(data).outputs[0].type.is_static
    assert ulna.load(data).run(noise(4, 2, 3))["y"].shape == (4, 6)


def test_an_axis_that_a_constant_pins_keeps_its_default():
    x = Tensor("float32", (2, 3), name="x")
    data = model_of(Layer("RESHAPE", [x, constant([6], "int32")], [Y]), x=[-1, -1])
    assert graph_of(data).inputs[0].shape == (2, 3)
    assert_matches(data, {"x": noise(2, 3)}, {"x": noise(1, 6)})


def test_a_dense_layer_for_one_item_takes_any_batch():
    x, y = Tensor("int8", (1, 24), 0.05, 3, name="x"), Tensor("int8", (), 0.9, -7, name="y")
    weights = constant(noise(40, 24, dtype=np.int8).clip(-127), scale=0.01)
    data = model_of(Layer("FULLY_CONNECTED", [x, weights, None], [y], options("FullyConnected")), x=[-1, 24])
    assert_matches(data, *({"x": noise(batch, 24, dtype=np.int8)} for batch in (1, 2, 7)))
