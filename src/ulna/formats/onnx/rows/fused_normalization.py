"""ONNX Runtime's layer normalizations, which take in the sum before them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.rows.quantization import Scaling
from ulna.formats.onnx.rows.reduction import reduced
from ulna.graph import Value, require
from ulna.graph.rewrite import apply
from ulna.ops.indexing import Gather
from ulna.ops.layouts import normalized_axis, reshape
from ulna.ops.normalization import Normalize
from ulna.ops.reduction import Reduction

_EPSILON = 1e-12
"""The default of the operators in `com.microsoft`."""


def _refuse_statistics(call: Call, **positions: int) -> None:
    for name, position in positions.items():
        if call.wants(position):
            raise UnsupportedError(f"the output {name!r} is not supported: it is for training")


@row("SimplifiedLayerNormalization")
def simplified_layer_normalization(call: Call) -> Value:
    """RMS normalization, which ONNX Runtime put into the standard's domain before the standard had it."""
    _refuse_statistics(call, inv_std_var=1)
    call.choice("stash_type", dict.fromkeys((1, 10, 11, 16)), 1)  # Statistics are never taken in less than float32.
    x, scale = call[0], call[1]
    axes = tuple(range(normalized_axis(call.attribute("axis", -1), x.rank), x.rank))
    result = scale.element if scale.dtype != x.dtype else None
    return apply(Normalize(axes, call.attribute("epsilon", 1e-5), centers=False, result=result), x, scale)


@row("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_layer_normalization(call: Call) -> Sequence[Value | None]:
    _refuse_statistics(call, mean=1, inv_std_var=2)
    centers = call.name == "SkipLayerNormalization"
    shift, bias = (call.optional(3), call.optional(4)) if centers else (None, call.optional(3))
    # The bias comes first, so that it can fold into the product before it.
    total = functools.reduce(terms.add, [terms.widened(term) for term in (call[0], bias, call[1]) if term])
    layer = Normalize((total.rank - 1,), call.attribute("epsilon", _EPSILON), centers)
    result = apply(layer, total, call[2], *filter(None, [shift]))
    return terms.cast(result, call[0].dtype), None, None, terms.cast(total, call[0].dtype)


@row("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
def embed_layer_normalization(call: Call) -> Sequence[Value]:
    call.ignore("mask_index_type")  # It only guides shape inference.
    words, quantized = call[0], call.name.startswith("Q")
    require(words.rank == 2, f"the words must be [batch, positions], not {words.type}")
    require(bool(call.optional(1)) == bool(call.optional(4)), "segments and their embedding must be given together")

    def real(position: int, stored: Value) -> Value:
        scaling = Scaling(call[position + 6], call[position + 11]) if quantized else None
        return scaling.dequantize(stored) if scaling else terms.widened(stored)

    places = (None if quantized else call.optional(8)) or terms.positions(words.shape[1], np.int32)
    indices = {2: words, 3: places, 4: call.optional(1)}
    total = functools.reduce(terms.add, [real(n, apply(Gather(0), call[n], at)) for n, at in indices.items() if at])
    result = apply(Normalize((2,), call.attribute("epsilon", _EPSILON)), total, real(5, call[5]), real(6, call[6]))
    if mask := call.optional(7):
        lengths = reshape(reduced(Reduction.SUM, terms.cast(terms.equal(mask, 1), np.int32), (1,)), mask.shape[:1])
    else:
        lengths = terms.filled(words.shape[:1], 0, np.int32)
    dtype = total.dtype if quantized else call[2].dtype
    return terms.cast(result, dtype), lengths, terms.cast(total, dtype)
