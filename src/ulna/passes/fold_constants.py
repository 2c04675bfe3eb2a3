"""Compute at load what depends on no input."""

from __future__ import annotations

from ulna.graph import Graph
from ulna.graph.rewrite import folded, rewrite


def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, lambda node, _: folded(node))
