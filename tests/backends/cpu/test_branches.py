"""Branches in a native program."""

import numpy as np

import ulna
from ulna.graph import Element, Graph, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply
from ulna.ops.control import conditional
from ulna.ops.indexing import nonzero
from ulna.ops.movement import Concatenate


def test_each_arm_has_the_sizes_that_it_derives_from_a_measured_one():
    x = placeholder(Element("float32").of_shape([symbol("n")]), "x")
    condition, found = placeholder(Element("bool").of_shape([]), "condition"), nonzero(x)

    def repeating(times):
        given = placeholder(found.type)
        return Graph([given], [apply(Concatenate(0), *[given] * times)])

    graph = Graph([x, condition], conditional(condition, repeating(2), repeating(3), [found]), ["y"])
    model = ulna.load(graph, backends=["cpu"], threads=1)
    for chosen, times in ((False, 3), (True, 2)):
        got = model.run({"x": np.float32([0, 1, 0, 2]), "condition": np.array(chosen)})["y"]
        assert got.ravel().tolist() == [1, 3] * times
