"""Suppression over several images and classes, and the parts of detection that LiteRT leaves undefined."""

import numpy as np
import pytest

import ulna
from ulna.errors import ModelError
from ulna.graph import Element, Graph, constant, placeholder
from ulna.graph.dimensions import minimum, symbol
from ulna.graph.rewrite import apply, apply_many
from ulna.ops.detection import DetectionPostProcess, ListSelections, NonMaxSuppression

FLOAT32 = Element(np.dtype(np.float32))
BACKENDS = pytest.mark.parametrize("backend", ["reference", "cpu"])
# As center and size. The second box has an overlap of exactly a half with the first; the third is apart.
BOXES = np.array([[1, 1, 2, 2], [0.5, 1, 1, 2], [9, 9, 2, 2]], np.float32)


@BACKENDS
@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        (0.5, [[0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 2], [1, 1, 2]]),
        (0.4, [[0, 0, 0], [0, 0, 2], [0, 1, 1], [0, 1, 2], [1, 1, 2]]),
    ],
)
def test_selections_are_listed_by_image_and_class(overlap, expected, backend):
    count = symbol("count")
    boxes, scores = placeholder(FLOAT32.of_shape((2, count, 4)), "b"), placeholder(FLOAT32.of_shape((2, 2, count)), "s")
    suppression = NonMaxSuppression(minimum(2, count), overlap, score_threshold=0, centered=True)
    indices, _, counts = apply_many(suppression, boxes, scores)
    graph = Graph([boxes, scores], [apply(ListSelections(symbol()), indices, counts)], ["rows"])
    model = ulna.load(graph, backends=list(dict.fromkeys([backend, "reference"])))
    assert model.placement[0].backend == backend
    feed = {"b": np.stack([BOXES] * 2), "s": np.array([[[3, 2, 1], [1, 2, 2]], [[0, -1, np.nan], [0, 0, 5]]], "f")}
    assert model.run(feed)["rows"].tolist() == expected
    assert model.run({"b": feed["b"][:, :0], "s": feed["s"][..., :0]})["rows"].shape == (0, 3)


@BACKENDS
def test_unused_rows_are_zero(backend):
    encodings, scores = placeholder(FLOAT32.of_shape((2, 3, 4)), "e"), placeholder(FLOAT32.of_shape((2, 3, 2)), "s")
    operator = DetectionPostProcess(2, 2, (1, 1, 1, 1), overlap_threshold=0.4, score_threshold=2, classes_per_box=3)
    graph = Graph([encodings, scores], apply_many(operator, encodings, scores, constant(BOXES)), "bcsn")
    feed = {"e": np.zeros((2, 3, 4), "f"), "s": np.array([[[1, 4], [3, 0], [1, 1]], [[0, 0]] * 3], "f")}
    outputs = ulna.load(graph, backends=[backend]).run(feed)
    assert outputs["n"].tolist() == [1, 0]
    assert outputs["c"].tolist() == [[1, 0, 0, 0, 0, 0], [0] * 6]
    assert outputs["s"].tolist() == [[4, 1, 0, 0, 0, 0], [0] * 6]
    assert outputs["b"].tolist() == [[[0, 0, 2, 2]] * 2 + [[0] * 4] * 4, [[0] * 4] * 6]


@pytest.mark.parametrize(
    ("shapes", "problem"),
    [
        ([(1, 3, 3), (1, 3, 2), (3, 4)], "do not fit"),
        ([(1, 3, 4), (1, 3, 2), (2, 4)], "do not fit"),
        ([(1, 3, 4), (1, 3, 1), (3, 4)], "does not score 2 classes"),
    ],
)
def test_inputs_that_do_not_fit_are_named(shapes, problem):
    with pytest.raises(ModelError, match=problem):
        DetectionPostProcess(2, 2, (1, 1, 1, 1), 0.5, 0.5).infer(*map(FLOAT32.of_shape, shapes))
