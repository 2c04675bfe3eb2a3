"""Operators that make a tensor from attributes and sizes."""

from __future__ import annotations

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import parameters, terms
from ulna.formats.onnx.file import dtype_of
from ulna.formats.onnx.rows.call import Call, row
from ulna.graph import Value, constant, require


@row("Constant")
def literal(call: Call) -> Value:
    require(len(call.node.attribute) == 1, "it must have exactly one attribute")
    name = call.node.attribute[0].name
    if "string" in name:
        raise UnsupportedError("strings are not supported")
    value = call.attribute(name)
    if name in ("value", "sparse_value"):
        return constant(call.scope.library.storage.array(value))
    return constant(np.array(value, np.float32 if "float" in name else np.int64))


@row("ConstantOfShape")
def constant_of_shape(call: Call) -> Value:
    tensor = call.attribute("value", None)
    value = np.zeros((), np.float32) if tensor is None else call.scope.library.storage.array(tensor)
    require(value.size == 1, "the value must be one number")
    return terms.filled(call.dimensions(0), value, value.dtype)


@row("Shape")
def shape(call: Call) -> Value:
    return call.sizes.of_shape(call[0].shape[call.attribute("start", 0) : call.attribute("end", None)])


@row("Size")
def size(call: Call) -> Value:
    return call.sizes.of_shape(call[0].type.size)


@row("Range")
def count_up(call: Call) -> Value:
    dtype = call[0].dtype
    call.choice("stash_type", {1: "float32"}, 1)
    require(
        all(value.dtype == dtype and value.type.size == 1 for value in call.operands), "it needs three like numbers"
    )
    return parameters.count_up(call.sizes, call[0], call[1], call[2], np.float64, may_be_backward=True)


def _diagonals(x: Value) -> Value:
    """For each place in x's matrices, its column less its row."""
    require(x.rank >= 2, f"{x.type} is not a matrix")
    return terms.subtract(terms.positions(x.shape[-1]), terms.along(terms.positions(x.shape[-2]), 0, 2))


@row("EyeLike")
def eye(call: Call) -> Value:
    require(call[0].rank == 2, f"{call[0].type} is not a matrix")
    code = call.attribute("dtype", None)
    return terms.cast(terms.equal(_diagonals(call[0]), call.attribute("k")), dtype_of(code) if code else call[0].dtype)


@row("Trilu")
def triangle(call: Call) -> Value:
    diagonals, offset = _diagonals(call[0]), call.optional(1) or 0
    require(not isinstance(offset, Value) or offset.type.size == 1, "the offset must be one number")
    kept = terms.at_most(offset, diagonals) if call.flag("upper") else terms.at_most(diagonals, offset)
    return terms.select(kept, call[0], 0)
