"""Graphs and attributes survive the stored form that the cache uses."""

import json
import math

import numpy as np
import pytest

from ulna import ModelError, Quantization, archive
from ulna.graph import Attribution, Element, Graph, Source, State, constant, placeholder
from ulna.graph.dimensions import maximum, symbol
from ulna.graph.evaluate import evaluate
from ulna.graph.rewrite import apply, apply_many
from ulna.ops.control import If
from ulna.ops.elementwise import Arithmetic, Binary, Clamp
from ulna.records import as_dtype, decode, encode


@pytest.fixture
def restored(tmp_path):
    def through_a_file(item):
        arrays = []
        archive.write(tmp_path / "file", json.loads(json.dumps(encode(item, arrays), allow_nan=False)), arrays)
        return decode(*archive.read(memoryview((tmp_path / "file").read_bytes())))

    return through_a_file


@pytest.mark.parametrize(
    "item",
    [
        (None, True, 2**63, 0.1, -math.inf, '\n"é\udc80', b"\0\xff", {"@": 1, (2, 3): ()}),
        Clamp((0, math.inf)),
        Binary(Arithmetic.MULTIPLY, Element("uint8", Quantization(0.1, 3))),
        Element("int8", Quantization([0.1, 0.2], 0, axis=1)).of_shape((maximum(symbol("n") // 3 + 1, 2), 2)),
        Element("bfloat16"),
    ],
)
def test_attributes(restored, item):
    assert restored(item) == item


def test_arrays(restored):
    grid = np.arange(6).reshape(2, 3)
    arrays = [np.array(True), grid.T, np.empty((0, 2), np.float16), grid.astype(as_dtype("bfloat16")), np.int8([1])]
    for array, twin in zip(arrays, restored(arrays), strict=True):
        np.testing.assert_array_equal(twin, array, strict=True)


def test_a_graph_with_symbols_subgraphs_and_state(restored):
    vector, pair = Element("float32").of_shape((symbol("n"),)), Element("float32").of_shape((2,))
    x, inner, before = placeholder(vector, "x"), placeholder(vector), placeholder(pair)
    flag = placeholder(Element("bool").of_shape(()), "flag")
    branches = Graph([inner], [apply(Clamp((0, 1)), inner)]), Graph([inner], [inner])
    (y,) = Attribution(Source("choice", "IF", 7)).of(apply_many(If(*branches), flag, x))
    after = apply(Binary(Arithmetic.ADD), before, constant(np.float32([1, 2])))
    graph = restored(Graph([x, flag], [y, y, x], ["a", "b", "c"], [State(before, after, np.float32([5, 6]))]))

    assert ([value.name for value in graph.inputs], graph.output_names) == (["x", "flag"], ("a", "b", "c"))
    assert [value.type for value in graph.outputs] == [vector] * 3
    assert graph.nodes[0].sources == (Source("choice", "IF", 7),)
    results = evaluate(graph, [np.float32([-1, 0.5, 3]), np.array(True), graph.states[0].initial])
    assert [array.tolist() for array in results] == [[0, 0.5, 1], [0, 0.5, 1], [-1, 0.5, 3], [6, 8]]


def test_a_graph_reads_only_its_inputs():
    stray = placeholder(Element("float32").of_shape((2,)), "stray")
    with pytest.raises(ModelError, match="stray"):
        Graph([], [apply(Clamp((0, 1)), stray)])
