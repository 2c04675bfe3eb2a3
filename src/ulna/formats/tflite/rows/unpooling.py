"""MediaPipe's pooling that remembers where each maximum was, and the unpooling that puts values back there.

An index is a float: the number of the tap within its window, row by row, plus 0.1.
"""

from __future__ import annotations

import math
import struct
from types import SimpleNamespace

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats.tflite.rows.call import Call, activated, row
from ulna.graph import Value, constant, require
from ulna.graph.dimensions import assume_equal
from ulna.graph.rewrite import apply
from ulna.ops import layouts
from ulna.ops.logic import Compare, Relation, Select
from ulna.ops.movement import Pad, Slice
from ulna.ops.windows import Window

_OPTIONS = struct.Struct("<6i")
"""The head of a C structure: the padding, the strides and the window with widths first, and the activation."""
_SAME, _VALID = 1, 2
_MOST_TAPS = 256
_LOWEST = np.finfo(np.float32).min


@row("MaxPoolingWithArgmax2D")
def pool_with_indices(call: Call) -> list[Value]:
    """Of equal maxima, the first wins."""
    x, (window, padding, activation) = call[0], _options(call)
    window = window.padded_to_same(x.shape[1:-1]) if padding == _SAME else window
    shape = (x.shape[0], *window.output_space(x.shape[1:-1]), x.shape[-1])
    padded = apply(Pad(((0, 0), *window.padding, (0, 0)), float(_LOWEST)), x)
    largest, indices = constant(_LOWEST), constant(np.float32(0.1))
    for number, corner in enumerate(np.ndindex(window.size)):
        tap = apply(Slice((0, *corner, 0), shape, (1, *window.strides, 1)), padded)
        wins = apply(Compare(Relation.GREATER), tap, largest)
        largest = apply(Select(), wins, tap, largest)
        indices = apply(Select(), wins, constant(np.float32(number) + np.float32(0.1)), indices)
    return [activated(largest, SimpleNamespace(FusedActivationFunction=activation)), indices]


@row("MaxUnpooling2D")
def unpool(call: Call) -> Value:
    x, indices, (window, _, _) = call[0], call[1], _options(call)
    if window.strides != window.size or indices.dtype != np.float32:
        raise UnsupportedError("only float indices, and strides equal to the window, are supported")
    require(assume_equal(x.shape, indices.shape), f"the indices {indices.type} do not fit {x.type}")
    (batch, height, width, channels), (rows, columns) = x.shape, window.size
    x, indices = (layouts.reshape(value, (batch, height, 1, width, 1, channels)) for value in (x, indices))
    taps, zero = np.arange(rows * columns, dtype=np.float32).reshape(rows, 1, columns, 1), constant(np.float32(0))
    x = apply(Select(), apply(Compare(Relation.GREATER_EQUAL), indices, constant(taps)), x, zero)
    x = apply(Select(), apply(Compare(Relation.LESS), indices, constant(taps + 1)), x, zero)
    return layouts.reshape(x, (batch, height * rows, width * columns, channels))


def _options(call: Call) -> tuple[Window, int, int]:
    """The unpadded window, the padding and the activation."""
    require(call[0].rank == 4 and call[0].dtype == np.float32, f"it takes float32 images, not {call[0].type}")
    require(len(call.custom_bytes) >= _OPTIONS.size, "its options are cut short")
    padding, horizontal, vertical, width, height, activation = _OPTIONS.unpack_from(call.custom_bytes)
    require(padding in (_SAME, _VALID), "the padding is neither SAME nor VALID")
    window = Window.valid((height, width), (vertical, horizontal))
    if math.prod(window.size) > _MOST_TAPS:
        raise UnsupportedError(f"a window of more than {_MOST_TAPS} elements is not supported")
    return window, padding, activation
