"""Backend-neutral rewrites, one a module. Dead code needs none: a graph holds only what its results need."""

from __future__ import annotations

from collections.abc import Callable

from ulna.graph import Graph
from ulna.passes.fold_activations import fold_activations
from ulna.passes.fold_constants import fold_constants
from ulna.passes.fold_pads import fold_pads
from ulna.passes.merge_reshapes import merge_reshapes
from ulna.passes.merge_tables import merge_tables

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    fold_constants,
    merge_reshapes,
    fold_pads,
    fold_activations,
    merge_tables,
)


def optimize(graph: Graph) -> Graph:
    """Subgraphs are left as they are: each is optimized when it is compiled."""
    for run_pass in PASSES:
        graph = run_pass(graph)
    return graph
