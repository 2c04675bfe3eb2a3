"""A program that evaluates its graph in NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.backends import Program
from ulna.errors import InputError, ModelError, contained
from ulna.graph import Graph
from ulna.graph.dimensions import Sizes
from ulna.graph.evaluate import evaluate
from ulna.graph.footprint import check_limits
from ulna.graph.rewrite import specialize
from ulna.records import Array


class ReferenceProgram(Program):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        with contained("run"):
            graph = self._specialized(sizes) if sizes else self.graph
            return [np.array(array, order="C") for array in evaluate(graph, inputs)]

    def _specialized(self, sizes: Sizes) -> Graph:
        try:
            check_limits(graph := specialize(self.graph, sizes))
        except ModelError as error:
            raise InputError(f"the model does not take inputs of these sizes: {error}") from error
        return graph
