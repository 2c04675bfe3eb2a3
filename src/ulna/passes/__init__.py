"""Backend-neutral rewrites, one a module. Dead code needs none: a graph holds only what its results need."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ulna.graph import Graph
from ulna.passes.block_layers import block_layers
from ulna.passes.crop_afterwards import crop_afterwards
from ulna.passes.drop_identities import drop_identities
from ulna.passes.fold_activations import fold_activations
from ulna.passes.fold_affine import fold_affine
from ulna.passes.fold_constants import fold_constants
from ulna.passes.fold_pads import fold_pads
from ulna.passes.hoist_transposes import hoist_transposes
from ulna.passes.integer_layers import integer_layers
from ulna.passes.merge_clamps import merge_clamps
from ulna.passes.merge_duplicates import merge_duplicates
from ulna.passes.merge_reshapes import merge_reshapes
from ulna.passes.merge_tables import merge_tables
from ulna.passes.pack_embeddings import pack_embeddings
from ulna.passes.recognize_activations import recognize_activations
from ulna.passes.recognize_attention import recognize_attention
from ulna.passes.recognize_normalizations import recognize_normalizations
from ulna.passes.resize_transposed import resize_transposed
from ulna.passes.sink_reshapes import sink_reshapes
from ulna.passes.sink_transposes import sink_transposes
from ulna.passes.split_complex import split_complex
from ulna.passes.trim_kernels import trim_kernels
from ulna.passes.widen_floats import widen_floats

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    # Take away what stands between the operators that later passes look for.
    drop_identities,
    split_complex,
    pack_embeddings,
    block_layers,
    sink_transposes,
    hoist_transposes,
    resize_transposed,
    merge_reshapes,
    merge_duplicates,
    merge_clamps,
    # Weights must still be codes here, so constants are folded only afterwards.
    integer_layers,
    fold_constants,
    widen_floats,
    # Patterns are found before their constants are merged into their neighbours.
    recognize_normalizations,
    recognize_activations,
    recognize_attention,
    sink_reshapes,
    fold_affine,
    merge_reshapes,
    fold_pads,
    trim_kernels,
    fold_activations,
    merge_tables,
    crop_afterwards,
)


def optimize(graph: Graph, passes: Iterable[Callable[[Graph], Graph]] = PASSES) -> Graph:
    """Subgraphs are left as they are: each is optimized when it is compiled."""
    for run_pass in passes:
        graph = run_pass(graph)
    return graph
