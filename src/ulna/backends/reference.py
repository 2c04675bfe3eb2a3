"""The backend that runs each operator's NumPy meaning. It takes every operator, and defines the results."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ulna.backends import Backend, Program, Support

if TYPE_CHECKING:
    from ulna.graph import Graph, Node


class ReferenceBackend(Backend):
    name = "reference"

    def supports(self, node: Node) -> Support:
        return Support()

    def compile(self, graph: Graph) -> Program:
        from ulna.backends.evaluating import ReferenceProgram  # A load from the cache seldom needs it.

        return ReferenceProgram(graph)
