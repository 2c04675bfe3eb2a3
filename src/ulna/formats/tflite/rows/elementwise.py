"""Elementwise arithmetic and changes of type."""

from __future__ import annotations

import tflite

from ulna.formats.tflite.rows.call import Call, activated, row
from ulna.graph import Value
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Arithmetic, Binary, Convert

_ARITHMETIC = {
    "ADD": (Arithmetic.ADD, tflite.AddOptions),
    "SUB": (Arithmetic.SUBTRACT, tflite.SubOptions),
    "MUL": (Arithmetic.MULTIPLY, tflite.MulOptions),
}


@row(*_ARITHMETIC)
def arithmetic(call: Call) -> Value:
    function, schema_table = _ARITHMETIC[call.name]
    return activated(apply(Binary(function, call.result), call[0], call[1]), call.options(schema_table))


@row("QUANTIZE", "DEQUANTIZE")
def convert(call: Call) -> Value:
    return apply(Convert(call.result), call[0])
