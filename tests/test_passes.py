"""Each pass makes the rewrite that it is for, leaves its near neighbours alone, and keeps LiteRT's results."""

import numpy as np
import pytest
from cases import NUMBER_TYPES, Case, activation
from cases.linear import RELU6, VALID, convolution
from tflite_files import Layer, Subgraph, Tensor, constant, litert, options

import ulna
from ulna.graph.evaluate import evaluate
from ulna.passes import optimize
from ulna.runtime.loading import import_graph


def optimized(*layers, outputs=None):
    """The operators that remain, after checking what they compute."""
    case = Case("passes", [Subgraph(list(layers), outputs=outputs)])
    graph = optimize(import_graph(memoryview(case.model()), None, {}, None))
    results = evaluate(graph, list(case.feed().values()))
    case.assert_matches(dict(zip(graph.output_names, results, strict=True)), litert(case.model())(case.feed()))
    return [node.operator.name for node in graph.nodes]


def padded_convolution(dtype, amounts, value=None, **settings):
    x = activation(dtype, (1, 5, 6, 3), offset=30)
    padded = activation(dtype, tuple(np.sum(amounts, 1) + x.shape), offset=30)
    inputs = [x, constant(amounts, "int32")] + ([] if value is None else [constant(value, dtype)])
    pad = Layer("PAD" if value is None else "PADV2", inputs, [padded])
    return pad, convolution("passes", padded, 4, (3, 3), (2, 2), **settings)


SPATIAL = [[0, 0], [2, 1], [0, 3], [0, 0]]


def test_constants_are_folded():
    x, product, stored = Tensor("float32", (3,)), Tensor("float32"), Tensor("float32")
    assert optimized(
        Layer("DEQUANTIZE", [constant([1, 2, 3], "int8", scale=0.5)], [stored]),
        Layer("MUL", [stored, constant([4, 5, 6], "float32")], [product]),
        Layer("ADD", [x, product], [Tensor("float32")]),
    ) == ["Binary"]


def test_dead_code_is_dropped():
    x, y = Tensor("float32", (1, 3)), Tensor("float32")
    unread = Layer("SOFTMAX", [x], [Tensor("float32")], options("Softmax", beta=1.0))
    assert optimized(unread, Layer("ADD", [x, x], [y])) == ["Binary"]


@pytest.mark.parametrize("dtype", NUMBER_TYPES)
@pytest.mark.parametrize("settings", [{"padding": VALID}, {"fused": RELU6}])
def test_a_pad_and_an_activation_join_their_convolution(dtype, settings):
    assert optimized(*padded_convolution(dtype, SPATIAL, **settings)) == ["Convolution"]


def test_other_pads_stay():
    assert optimized(*padded_convolution("float32", SPATIAL, 1.5)) == ["Pad", "Convolution"]
    assert optimized(*padded_convolution("int8", [[0, 0], [1, 1], [1, 1], [0, 2]])) == ["Pad", "Convolution"]
    pad, _ = padded_convolution("float32", SPATIAL)
    settings = options("Pool2D", padding=VALID, filterHeight=2, filterWidth=2, strideH=1, strideW=1)
    assert optimized(pad, Layer("AVERAGE_POOL_2D", pad.outputs, [Tensor("float32")], settings))[0] == "Pad"


def test_an_activation_stays_apart_if_its_input_is_wanted_too():
    layer = convolution("passes", activation("float32", (1, 4, 4, 3)), 4, (3, 3))
    relu = Layer("RELU", layer.outputs, [Tensor("float32")])
    assert optimized(layer, relu) == ["Convolution"]
    assert optimized(layer, relu, outputs=layer.outputs + relu.outputs) == ["Convolution", "Clamp"]


@pytest.mark.parametrize(("last", "expected"), [([3, 2], ["Reshape"]), ([2, 3], [])])
def test_reshapes_merge(last, expected):
    x, flat = Tensor("float32", (2, 3)), Tensor("float32")
    assert expected == optimized(
        Layer("RESHAPE", [x, constant([6], "int32")], [flat]),
        Layer("RESHAPE", [flat, constant(last, "int32")], [Tensor("float32")]),
    )


def test_folded_layers_keep_their_place_in_the_report():
    model = ulna.load(Case("passes", list(padded_convolution("int8", SPATIAL))).model(), backends=["reference"])
    assert [entry.operator for entry in model.placement] == ["PAD", "CONV_2D"]
