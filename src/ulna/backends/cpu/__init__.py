"""The backend that writes vector code for the processor at hand."""

from __future__ import annotations

from ulna.backends import Backend, Program, Support
from ulna.graph import Graph, Node


class CpuBackend(Backend):
    name = "cpu"

    def supports(self, node: Node) -> Support:
        return Support("there is no kernel")

    def compile(self, graph: Graph) -> Program:
        raise NotImplementedError
