"""Normalizations and softmax."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import terms
from ulna.formats.onnx.file import dtype_of
from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.rows.reduction import reduced
from ulna.graph import Value, require
from ulna.graph.dimensions import assume_equal, product
from ulna.graph.rewrite import apply
from ulna.graph.types import is_float
from ulna.ops.layouts import normalized_axis, reshape
from ulna.ops.normalization import LocalResponseNormalize, Normalize
from ulna.ops.ordering import ArgExtreme
from ulna.ops.reduction import Reduction
from ulna.ops.softmax import LogSoftmax, Softmax
from ulna.ops.unary import Function


def softmax_layout(x: Value, axis: int, opset: int) -> tuple[Value, int]:
    """Before opset 13, the axis and all that follow it count as one."""
    axis = normalized_axis(axis, x.rank)
    merges = opset < 13 and axis < x.rank - 1
    return reshape(x, (*x.shape[:axis], product(x.shape[axis:]))) if merges else x, axis


@row("Softmax", "LogSoftmax", "Hardmax")
def softmax(call: Call) -> Value:
    x, axis = softmax_layout(call[0], call.attribute("axis"), call.version)
    if call.name == "Hardmax":
        places = terms.along(terms.positions(x.shape[axis], np.int32), axis, x.rank)
        result = terms.cast(terms.equal(places, apply(ArgExtreme(axis), x)), x.dtype)
    else:
        result = apply(Softmax(axis) if call.name == "Softmax" else LogSoftmax(axis), x)
    return result if x is call[0] else reshape(result, call[0].shape)


@row("BatchNormalization")
def batch_normalization(call: Call) -> Value:
    """The mean goes first, since it may cancel most of x. After a layer, all three steps fold into that."""
    call.ignore("momentum")
    if call.flag("training_mode") or any(call.node.output[1:]):
        raise UnsupportedError("training is not supported")
    x, spatial = terms.widened(call[0]), call.flag("spatial", 1)
    wanted = (x.shape[1:2] or (1,)) if spatial else x.shape[1:]
    require(all(assume_equal(v.shape, wanted) for v in call.operands[1:]), f"its parameters must be {list(wanted)}")
    scale, bias, mean, variance = (terms.cast(value, x.dtype) for value in call.operands[1:])
    factor = terms.divide(scale, terms.unary(Function.SQRT, terms.add(variance, call.attribute("epsilon"))))
    moves = spatial and x.rank > 2
    centered = terms.subtract(terms.channels_last(x) if moves else x, mean)
    result = terms.add(terms.multiply(centered, factor), bias)
    return terms.cast(terms.channels_first(result) if moves else result, call[0].dtype)


@row("InstanceNormalization")
def instance_normalization(call: Call) -> Value:
    x = terms.channels_last(call[0])
    layer = Normalize(tuple(range(1, x.rank - 1)), call.attribute("epsilon"))
    return terms.channels_first(apply(layer, x, call[1], call[2]))


def _check_precision(call: Call) -> None:
    """Statistics are never taken in less than float32, nor in less than the input's own type."""
    call.choice("stash_type", dict.fromkeys((1, 10, 11, 16)), 1)


@row("GroupNormalization")
def group_normalization(call: Call) -> Value:
    _check_precision(call)
    x, groups = terms.move_axis(call[0], 1, -1), call.attribute("num_groups")
    require(groups > 0, "the number of groups must be positive")
    grouped = reshape(x, (x.shape[0], product(x.shape[1:-1]), groups, x.shape[-1] // groups))
    scale, bias = (reshape(term, (groups, -1)) for term in call.operands[1:])
    result = apply(Normalize((1, 3), call.attribute("epsilon")), grouped, scale, bias)
    return terms.channels_first(reshape(result, x.shape))


@row("LayerNormalization", "RMSNormalization")
def layer_normalization(call: Call) -> Value | Sequence[Value | None]:
    _check_precision(call)
    x, centers, epsilon = call[0], call.name == "LayerNormalization", call.attribute("epsilon")
    axes = tuple(range(normalized_axis(call.attribute("axis"), x.rank), x.rank))
    result = None if centers or x.dtype == call[1].dtype else call[1].element
    normalized = apply(Normalize(axes, epsilon, centers, result), x, *filter(None, call.inputs[1:]))
    if not (call.wants(1) or call.wants(2)):
        return normalized
    mean, _, variance = _moments(terms.widened(x), axes)
    statistics = mean, terms.unary(Function.RSQRT, terms.add(variance, epsilon))
    return normalized, *(terms.cast(value, dtype_of(call.attribute("stash_type"))) for value in statistics)


def _moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value, Value]:
    """The mean, x less that, and the variance. The standard's bodies take E[x^2] - E[x]^2, which cancels."""
    mean = reduced(Reduction.MEAN, x, axes)
    centered = terms.subtract(x, mean)
    return mean, centered, reduced(Reduction.MEAN, terms.unary(Function.SQUARE, centered), axes)


@row("MeanVarianceNormalization", unofficial=True)
def mean_variance_normalization(call: Call) -> Value:
    x = terms.widened(call[0])
    require(is_float(x.dtype), f"cannot normalize {x.type}")
    if call.schema:
        listed = call.attribute("axes") or range(x.rank)
    else:
        listed = [axis for axis in range(x.rank) if axis != 1 or call.flag("across_channels")]
    _, result, variance = _moments(x, tuple(sorted({normalized_axis(axis, x.rank) for axis in listed})))
    if call.flag("normalize_variance", 1):
        result = terms.divide(result, terms.add(terms.unary(Function.SQRT, variance), call.attribute("epsilon", 1e-9)))
    return terms.cast(result, call[0].dtype)


@row("LpNormalization")
def norm_scaling(call: Call) -> Value:
    x, function = terms.widened(call[0]), call.choice("p", {1: Function.ABS, 2: Function.SQUARE})
    total = reduced(Reduction.SUM, terms.unary(function, x), (normalized_axis(call.attribute("axis"), x.rank),))
    norm = terms.unary(Function.SQRT, total) if function is Function.SQUARE else total
    return terms.cast(terms.divide(x, terms.select(terms.equal(norm, 0), 1, norm)), call[0].dtype)


@row("LRN")
def local_response_normalization(call: Call) -> Value:
    x, size = terms.channels_last(call[0]), call.attribute("size")
    require(size > 0, "the size must be positive")
    reach = (*[(0, 0)] * (x.rank - 1), ((size - 1) // 2, size // 2))
    bias, alpha, beta = map(call.attribute, ("bias", "alpha", "beta"))
    return terms.channels_first(apply(LocalResponseNormalize(reach, bias, alpha / size, beta), x))
