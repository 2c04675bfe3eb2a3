"""The kernel of `BlockProduct`. The weights stay packed in memory, and each is decoded once for a tile's rows."""

from __future__ import annotations

import numpy as np

from ulna.backends.opencl.kernels.kernel import INT, Kernel, Value, converted, lane_of, vector_of
from ulna.backends.opencl.kernels.render import Renderer
from ulna.backends.opencl.kernels.tile import FLOAT, Strip, Tile
from ulna.backends.opencl.tiling import Tiling
from ulna.graph.dimensions import ceiling_divide
from ulna.lowering.block_product import PANEL, BlockProduct
from ulna.lowering.expression import load, result
from ulna.lowering.views import View


def emit_block_product(kernel: Kernel, primitive: BlockProduct, tiling: Tiling) -> None:
    """In float32. The lanes divide both the outputs and a panel, so a vector of words is one aligned load."""
    (rows, outputs), blocks, x, lanes = primitive.output.shape, primitive.blocks, primitive.input, tiling.lanes
    (number,), span = kernel.split([ceiling_divide(rows, tiling.rows)], outputs, lanes, 1)
    tile = Tile(kernel, Strip.of(kernel, number, tiling.rows, rows), span, "float")
    starts = [kernel.weighted_sum([position], x.strides[:1]) for position in tile.positions()]
    per_word, floats = 32 // blocks.bits, vector_of("float", lanes)
    words_in_block, words_in_row = blocks.size // per_word, int(x.shape[1]) // per_word
    levels = View.of_array(np.array(blocks.levels, np.float32))

    def entries(view: View, step: str) -> Value:
        index = f"({span.first} / {PANEL} * {view.shape[1]} + {step}) * {PANEL} + {span.first} % {PANEL}"
        return kernel.load(view, index, lanes, aligned=True)

    def numbers(view: View, block: str) -> str:
        stored = result(view.dtype)
        return Renderer(kernel, [], span, values={stored: entries(view, block)})(stored.cast(FLOAT)).text

    def decoded(words: Value, place: int, zero_point: str) -> str:
        if blocks.bits == 32:
            return f"as_{floats}({words.text})"
        codes = converted(f"({words.text} >> {place * blocks.bits} & {(1 << blocks.bits) - 1}u)", "int", lanes)
        if not blocks.levels:
            return kernel.declare(floats, f"{converted(codes, 'float', lanes)} - {zero_point}")
        code = result(INT, (0, len(blocks.levels) - 1))
        level = load(levels.index(0, 0).broadcast((rows, outputs)), (code, len(blocks.levels), 1))
        return Renderer(kernel, ["0", "0"], span, values={code: kernel.let(INT, lanes, codes)})(level).text

    with kernel.loop("block", blocks.count) as block:
        zero_point = numbers(primitive.zero_points, block) if primitive.zero_points else f"{blocks.middle}.0f"
        end = f"min(({block} + 1) * {words_in_block}, {words_in_row})"
        with (
            tile.stretch(apart=True, scale=numbers(primitive.scales, block)),
            kernel.loop("word", end, f"{block} * {words_in_block}") as word,
        ):
            words, aligned = entries(primitive.words, word), kernel.is_aligned(x, 1, per_word)
            inputs = [kernel.load(x, f"{start} + {word} * {per_word}", per_word, aligned=aligned) for start in starts]
            for place in range(per_word):
                weights = decoded(words, place, zero_point)
                for row, vector in enumerate(inputs):
                    tile.add(row, lane_of(vector.text, per_word, place), weights)
    tile.finish(primitive.output, primitive.expression, lambda row: (row,))
