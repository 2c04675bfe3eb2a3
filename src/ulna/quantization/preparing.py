"""The float graph that is calibrated: as it would run, and in float32."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulna.graph import Element, Graph, Node, Operator, Value, constant
from ulna.graph.rewrite import apply, copy_nodes, rewrite
from ulna.graph.types import FLOAT32
from ulna.ops.elementwise import Convert
from ulna.ops.linear import Linear
from ulna.ops.pooling import Pool
from ulna.ops.resize import Resize
from ulna.passes import PASSES, optimize
from ulna.passes.pack_embeddings import pack_embeddings
from ulna.records import transform

_FLOAT16 = Element(np.dtype(np.float16))


def prepared(graph: Graph) -> Graph:
    """Optimizing folds normalizations and activations into the layers, which is what their ranges must be of."""
    passes = [each for each in PASSES if each is not pack_embeddings]  # It would hide a dense layer.
    return rewrite(optimize(_widened(graph), passes), lambda node, _: _for_any_type(node))


def _for_any_type(node: Node) -> Value | None:
    """An operator that names its input's type as its result could not be given codes instead."""
    if isinstance(node.operator, Pool | Resize) and node.operator.result == node.operands[0].element:
        return apply(replace(node.operator, result=None), *node.inputs)
    return None


def _widened(graph: Graph) -> Graph:
    """Its inputs and outputs keep their types. One with state or control flow stays as it is."""
    is_narrow = any(isinstance(node.operator, Linear) and node.output.element == _FLOAT16 for node in graph.nodes)
    if not is_narrow or graph.states or any(node.subgraphs for node in graph.nodes):
        return graph

    def wider(operator: Operator) -> Operator:
        return transform(operator, Element, lambda element: FLOAT32 if element == _FLOAT16 else element)

    copies: dict[Value | None, Value] = {}
    for value in graph.uses:
        if value.element == _FLOAT16 and not value.producer:
            is_constant = value.data is not None
            copies[value] = (
                constant(value.tensor.real(), name=value.name) if is_constant else apply(Convert(FLOAT32), value)
            )
    copy_nodes(graph.nodes, copies, wider)
    outputs = [copies.get(value, value) for value in graph.outputs]
    pairs = zip(outputs, graph.outputs, strict=True)
    outputs = [new if new.element == old.element else apply(Convert(old.element), new) for new, old in pairs]
    return Graph(graph.inputs, outputs, graph.output_names)
