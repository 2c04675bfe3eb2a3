"""Compute at load what depends on no input."""

from __future__ import annotations

from ulna.graph import Graph
from ulna.graph.rewrite import folded
from ulna.passes.matching import simplify


def fold_constants(graph: Graph) -> Graph:
    return simplify(graph, lambda node, _: folded(node))
