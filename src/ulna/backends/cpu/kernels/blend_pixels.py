"""The kernel of `BlendPixels`: one load for each pixel of the output brings every channel of both its taps."""

from __future__ import annotations

import numpy as np

from ulna.backends.cpu.ir import Index, Pointer, Value
from ulna.backends.cpu.kernels.elementwise import emit_map
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.graph import Dimension
from ulna.lowering.blend_pixels import SLACK, BlendPixels, slots
from ulna.lowering.expression import walk
from ulna.ops.frames import FRACTION_BITS

PIXELS = 16
_CYCLES_A_PIXEL = 4


def emit_blend_pixels(kernel: Kernel, primitive: BlendPixels, *, by_rows: bool) -> Extent:
    _, height, width, channels = primitive.output.shape
    if not _runs_along_rows(primitive):
        return emit_map(kernel, primitive.as_map(), by_rows=by_rows)
    source, count = primitive.input, len(primitive.channels)
    with kernel.loop(kernel.first_row, kernel.end_row) as y:
        row = _limited(kernel, kernel.start_of(primitive.rows) + y, source.shape[0] - 1)
        line = kernel.start_of(source) + row * kernel.size(source.strides[0])
        for stretch in kernel.sweep(kernel.size(width), PIXELS):
            results = _blended(kernel, primitive, line, stretch.start)
            for first in range(0, PIXELS * count, PIXELS):
                place = {1: y, 2: stretch.start, 3: first}
                position = Position(kernel, place, 3 if count > 1 else 2, PIXELS)
                part = results.shuffle(range(first, first + PIXELS))
                position.store(primitive.output, Renderer(position, part)(primitive.expression))
    return Extent(height, height * width * (_CYCLES_A_PIXEL + channels), "blend pixels")


def _runs_along_rows(primitive: BlendPixels) -> bool:
    """Whether a vector may go on from one pixel's channels into the next one's, in every view of the epilogue."""
    _, _, width, channels = primitive.output.shape
    nodes = list(walk(primitive.expression))
    views = [primitive.output, *(node.detail.view for node in nodes if node.function == "load")]
    merges = channels == 1 or all(view.strides[2] == view.strides[3] * channels for view in views)
    return merges and int(width) >= PIXELS and all(node.function != "coordinate" for node in nodes)


def _limited(kernel: Kernel, index: Pointer, last: Dimension) -> Value:
    return index.to(np.uint32).load().minimum(kernel.index(kernel.size(last)).cast(np.uint32)).cast(kernel.index_type)


def _blended(kernel: Kernel, primitive: BlendPixels, line: Pointer, x: Index) -> Value:
    """The output's channels for `PIXELS` pixels, interleaved."""
    lanes = slots(primitive.depth)
    word, half = np.dtype(f"uint{16 * lanes}"), np.dtype(f"uint{8 * lanes}")
    table, last = kernel.start_of(primitive.offsets) + x, primitive.input.shape[1] - SLACK
    words = kernel.gather([(line + _limited(kernel, table + pixel, last)).to(word).load() for pixel in range(PIXELS)])
    near, far = (each.cast(half).bitcast(np.uint8).cast(np.uint16) for each in (words, words >> 8 * primitive.depth))
    weights = (kernel.start_of(primitive.weights) + x * lanes).load(PIXELS * lanes)
    total = (near << FRACTION_BITS) + (far - near) * weights + (1 << (FRACTION_BITS - 1))
    order = [pixel * lanes + channel for pixel in range(PIXELS) for channel in primitive.channels]
    return (total >> FRACTION_BITS).cast(np.uint8).shuffle(order)
