"""Fold constant scales and offsets, such as a batch normalization's, into the layer beside them or into each other."""

from __future__ import annotations

import numpy as np

from ulna.graph import Attribution, Graph, Node, Value, constant
from ulna.graph.rewrite import apply
from ulna.graph.types import is_float
from ulna.ops.elementwise import UNBOUNDED, Arithmetic, Binary
from ulna.ops.linear import Convolution, Linear, MatMul, TransposedConvolution
from ulna.ops.normalization import Normalize
from ulna.ops.unary import Unary
from ulna.passes.affine import Affine
from ulna.passes.inexact import rewrite_inexactly
from ulna.passes.matching import LARGEST_COPY, Uses, contains, is_private, operands, sources_between
from ulna.records import Array


def fold_affine(graph: Graph) -> Graph:
    return rewrite_inexactly(graph, _fold) if contains(graph, Binary, Unary) else graph


def _fold(node: Node, uses: Uses) -> Value | None:
    if isinstance(node.operator, Linear):
        return _into_reader(node, uses)
    run = Affine.ending_in(node.output, uses, offsets=1)
    if not run.length:
        return None
    if (producer := run.x.producer) and is_private(run.x, uses) and (terms := _terms_after(producer, run)):
        return Attribution(*sources_between(producer.operands, node.output)).of(
            apply(producer.operator, producer.inputs[0], *terms)
        )
    # Attention divides its scores, and a product is cheaper.
    divides_products = isinstance(run.x.operator, MatMul) and operands(node.output, Arithmetic.DIVIDE)
    if len(run.steps()) < run.length or (divides_products and run.is_moderate):
        return Attribution(*sources_between([run.x], node.output)).of(run.applied())
    return None


def _terms_after(producer: Node, run: Affine) -> tuple[Value, Value] | None:
    """The two constant inputs with which the producer would do the run's work too."""
    if isinstance(producer.operator, Normalize) and (terms := _constants(producer)):
        scale, bias = terms
        return _float32(scale * run.scale), _float32(bias * run.scale + run.offset)
    layer = producer.operator
    if not (isinstance(layer, Linear) and layer.bounds == UNBOUNDED and run.is_per_channel):
        return None
    if not (terms := _constants(producer)):
        return None
    (weights, bias), scale = terms, run.scale.astype(np.float32).ravel()
    new_bias = _float32(np.broadcast_to(bias * scale + run.offset.ravel(), len(weights)))
    if (scale == 1).all():
        return producer.operands[1], new_bias
    if not _may_copy(weights):
        return None
    return _float32(weights * scale.reshape(-1, *[1] * (weights.ndim - 1))), new_bias


def _into_reader(node: Node, uses: Uses) -> Value | None:
    """Only scales: the weights may magnify what an offset leaves of its input."""
    layer, x = node.operator, node.operands[0]
    run = Affine.ending_in(x, uses, offsets=0)
    if not (run.length and is_private(x, uses) and run.is_per_channel and run.is_moderate):
        return None
    if not (terms := _constants(node)) or not terms[0].size or not _may_copy(weights := terms[0]):
        return None
    groups = layer.groups if isinstance(layer, Convolution | TransposedConvolution) else 1
    grouped = weights.reshape(groups, len(weights) // groups, -1, weights.shape[-1])
    scale = np.broadcast_to(run.scale.astype(np.float32).ravel(), groups * weights.shape[-1])
    scaled = _float32((grouped * scale.reshape(groups, 1, 1, -1)).reshape(weights.shape))
    return Attribution(*sources_between([run.x], node.output)).of(apply(layer, run.x, scaled, *node.inputs[2:]))


def _may_copy(weights: Array) -> bool:
    """Beside large weights, a scale of its own costs next to nothing."""
    return weights.nbytes <= LARGEST_COPY


def _constants(node: Node) -> tuple[Array, Array] | None:
    """The multiplier and the bias of a float32 layer, if both are constant. They default to one and zero."""
    x, *terms = node.operands
    if x.dtype != np.float32 or any(v.data is None or not is_float(v.dtype) or v.dtype == np.float64 for v in terms):
        return None
    multiplier, bias, *_ = (*node.inputs[1:], None, None)
    return multiplier.tensor.array if multiplier else np.ones(()), bias.tensor.real() if bias else np.zeros(())


def _float32(array: Array) -> Value:
    return constant(np.array(array, np.float32, copy=None, order="C"))
