"""The kernels of `Convolution`, `Depthwise` and `MatrixProduct`.

A work item sums one `Tile`. Neighbouring items take neighbouring vectors, so they read the same inputs and adjacent
weights. Operands do not pass through local memory: on a Mali, that is no faster than any other.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ulna.backends.opencl.kernels.kernel import Kernel, Span, Value, lane_of, type_name
from ulna.backends.opencl.kernels.tile import Strip, Tile
from ulna.backends.opencl.tiling import Tiling
from ulna.graph.dimensions import ceiling_divide, product
from ulna.graph.types import code_range
from ulna.lowering.expression import Expression, load, rebuild, result
from ulna.lowering.matrix_product import MatrixProduct
from ulna.lowering.primitives import Contraction, Convolution, Depthwise
from ulna.lowering.views import View
from ulna.records import Array

WIDEST_UNROLLED_WINDOW = 7

_Pixel: TypeAlias = tuple[str, str]
"""The index of an input pixel, and the test that it exists, which is empty if it always does."""


class _Layer:
    """What the two kinds of contraction share."""

    def __init__(self, kernel: Kernel, primitive: Contraction, strip: Strip, span: Span) -> None:
        self.kernel, self.primitive, self.span, self.bias = kernel, primitive, span, primitive.bias
        weights = primitive.weights
        if weights.dtype.kind != "f":
            scalar, self._stored = "int", "int8" if weights.min() >= -128 and weights.max() <= 127 else "int16"
        elif kernel.device.float16 and np.abs(weights).max() <= np.finfo(np.float16).max:
            scalar, self._stored = "half", "float16"
        else:
            scalar, self._stored = "float", "float32"
        self.tile = Tile(kernel, strip, span, scalar)
        self._zero_point = kernel.number(primitive.zero_point) if scalar == "int" else ""

    def by_spans(self, matrix: Array) -> View:
        """[channels, steps] as [steps, the lanes of each span in turn]."""
        span = self.span
        firsts = np.minimum(np.arange(int(span.count)) * span.lanes, int(span.extent) - span.lanes)
        return View.of_array(matrix[(firsts[:, None] + np.arange(span.lanes)).reshape(-1)].T)

    def own_lanes(self, table: View, step: str) -> Value:
        """Of a table that `by_spans` has made."""
        index = f"({step}) * {table.shape[1]} + {self.span.number} * {self.span.lanes}"
        return self.kernel.load(table, index, self.span.lanes, aligned=True)

    @functools.cached_property
    def _weights(self) -> View:
        weights = self.primitive.weights
        return self.by_spans(weights.reshape(len(weights), -1).astype(self._stored, copy=False))

    def weights(self, step: str) -> str:
        """The work item's channels at a step of [kernel height, kernel width, depth]."""
        return self.tile.operand(self.own_lanes(self._weights, step))

    def if_input(self) -> contextlib.AbstractContextManager[None]:
        """Padding gives even an empty image outputs."""
        size, padding = product(self.primitive.input.shape), self.primitive.window.padding
        may_be_empty = size == 0 or (not isinstance(size, int) and padding != ((0, 0), (0, 0)))
        return self.kernel.block(f"if ({self.kernel.size(size)})") if may_be_empty else contextlib.nullcontext()

    def pixel(self, image: str, places: Sequence[str], taps: Sequence[str], *, may_overrun: bool = False) -> _Pixel:
        """The input pixel at a tap of the window of an output pixel.

        In the padding the index is that of the first pixel, so a load needs no branch.
        """
        kernel, view, window = self.kernel, self.primitive.input, self.primitive.window
        coordinates, tests = [image], []
        for axis, (place, tap) in enumerate(zip(places, taps, strict=True)):
            moved = kernel.weighted_sum((place, tap), (window.strides[axis], window.dilations[axis]))
            coordinates.append(kernel.declare("int", f"{moved} - {kernel.size(window.padding[axis][0])}", "yx"[axis]))
            if window.padding[axis] != (0, 0) or (may_overrun and axis == 1):
                tests.append(f"(uint){coordinates[-1]} < (uint){kernel.size(view.shape[axis + 1])}")
        inside = kernel.declare("bool", " && ".join(tests), "inside") if tests else ""
        index = kernel.weighted_sum(coordinates, view.strides[:3])
        return kernel.declare("int", f"{inside} ? {index} : 0" if inside else index, "pixel"), inside

    def stored_inputs(self, pixel: _Pixel, channel: str, lanes: int) -> Value:
        kernel, view = self.kernel, self.primitive.input
        index = f"{pixel[0]} + {kernel.weighted_sum([channel], view.strides[3:])}"
        value = kernel.load(view, index, lanes, view.strides[3], aligned=kernel.is_aligned(view, 3, lanes))
        return Value(value.spread(lanes), value.dtype, lanes)

    def inputs(self, pixel: _Pixel, channel: str, lanes: int) -> str:
        return self.tile.operand(self.stored_inputs(pixel, channel, lanes), self._zero_point, pixel[1])

    def add_tap(self, pixels: Sequence[_Pixel], tap: str) -> None:
        """A convolution's products for one place in the window."""
        depth = self.primitive.weights.shape[3]
        self.tile.multiply(
            depth,
            lambda row, k, lanes: self.inputs(pixels[row], k, lanes),
            lambda k: self.weights(f"({tap}) * {depth} + {k}"),
        )

    def epilogue(self) -> Expression:
        """From the bare sums."""
        primitive, shape = self.primitive, self.primitive.output.shape
        value = result(self.tile.dtype) + load(View.of_array(self.bias).broadcast(shape))
        if primitive.requantization:
            value = primitive.requantization.expression(value, shape)
        return rebuild(primitive.expression, lambda node: value if node.function == "result" else node)


class _ByteLayer(_Layer):
    """A convolution by dot products of four signed bytes. Every step is exact, so the sums are the same.

    Unsigned inputs lose 128, the padding holds the zero point, and the bias takes the zero point's share. A channel
    whose weights do not fit a signed byte is moved by a number, and gets that number times the sum of its inputs.
    """

    @staticmethod
    def suits(primitive: Convolution) -> bool:
        weights, dtype = primitive.weights.reshape(len(primitive.weights), -1), primitive.input.dtype
        if dtype not in (np.int8, np.uint8) or not code_range(dtype)[0] <= primitive.zero_point <= code_range(dtype)[1]:
            return False
        return weights.shape[1] > 0 and bool((weights.max(1).astype(np.int32) - weights.min(1) <= 255).all())

    def __init__(self, kernel: Kernel, primitive: Convolution, strip: Strip, span: Span) -> None:
        super().__init__(kernel, primitive, strip, span)
        outputs, *_, depth = primitive.weights.shape
        weights = primitive.weights.reshape(outputs, -1, depth)
        lowest, highest = weights.min((1, 2)).astype(np.int16), weights.max((1, 2))
        shifts = np.where((lowest < -128) | (highest > 127), lowest + 128, 0)
        signed = np.pad((weights - shifts[:, None, None]).astype(np.int8), ((0, 0), (0, 0), (0, -depth % 4)))
        self._words = self.by_spans(signed.reshape(outputs, -1).view(np.uint32))
        self._shifts = self.own_lanes(self.by_spans(shifts[:, None].astype(np.int32)), "0") if shifts.any() else None
        self._is_unsigned = primitive.input.dtype == np.uint8
        zero_point = primitive.zero_point - 128 * self._is_unsigned
        self.bias = (primitive.bias - zero_point * weights.sum((1, 2), np.int64)).astype(np.int32)

    def add_tap(self, pixels: Sequence[_Pixel], tap: str) -> None:
        kernel, tile, lanes = self.kernel, self.tile, self.span.lanes
        whole, rest = divmod(self.primitive.weights.shape[3], 4)
        totals = [kernel.declare("int", "0", "total") for _ in pixels] if self._shifts else []

        def step(word: str, count: int) -> None:
            weights = self.own_lanes(self._words, f"({tap}) * {whole + bool(rest)} + {word}")
            ones = "0x" + "01" * count + "u"
            for row, pixel in enumerate(pixels):
                inputs, sums = self._bytes(pixel, word, count), f"{tile.sums}[{row}]"
                for lane in range(lanes):
                    total = lane_of(sums, lanes, lane)
                    kernel.line(f"{total} = dot_add({inputs}, {weights.lane(lane)}, {total});")
                if totals:
                    kernel.line(f"{totals[row]} = dot_add({inputs}, {ones}, {totals[row]});")

        if whole:
            with kernel.loop("word", whole) as word:
                step(word, 4)
        if rest:
            step(str(whole), rest)
        for row, total in enumerate(totals):
            assert self._shifts
            tile.add(row, self._shifts.text, total)

    def _bytes(self, pixel: _Pixel, word: str, count: int) -> str:
        """`count` inputs in a uint. Its other bytes mean nothing."""
        if count == 4:
            parts = [self.stored_inputs(pixel, f"({word} * 4)", 4).text]
        else:
            parts = [self.stored_inputs(pixel, f"({word} * 4 + {n})", 1).text for n in range(count)]
            parts += ["0"] * (4 - count)
        text = f"as_uint(({type_name(self.primitive.input.dtype, 4)})({', '.join(parts)}))"
        text = f"({pixel[1]} ? {text} : ((uint){self._zero_point} & 255) * 0x01010101u)" if pixel[1] else text
        return self.kernel.declare("uint", text + " ^ 0x80808080u" * self._is_unsigned, "bytes")


def emit_convolution(kernel: Kernel, primitive: Convolution, tiling: Tiling) -> None:
    """A tile's pixels are consecutive in the whole batch, so narrow images waste none."""
    count, channels = product(primitive.output.shape[:3]), primitive.output.shape[3]
    (number,), span = kernel.split([ceiling_divide(count, tiling.rows)], channels, tiling.lanes, 3)
    convolve(kernel, primitive, Strip.of(kernel, number, tiling.rows, count), span)


def convolve(kernel: Kernel, primitive: Convolution, strip: Strip, span: Span) -> None:
    space, (height, width) = primitive.output.shape[:3], primitive.window.size
    in_bytes = bool(kernel.device.dot_product) and _ByteLayer.suits(primitive)
    layer = _ByteLayer(kernel, primitive, strip, span) if in_bytes else _Layer(kernel, primitive, strip, span)
    places = [kernel.unravel(position, space) for position in layer.tile.positions()]
    if in_bytes or 0 not in primitive.input.shape:
        with layer.if_input(), kernel.loop("down", height) as down, kernel.loop("across", width) as across:
            pixels = [layer.pixel(image, place, (down, across)) for image, *place in places]
            layer.add_tap(pixels, f"{down} * {width} + {across}")
    layer.tile.finish(primitive.output, layer.epilogue(), lambda at: kernel.unravel(at, space))


def emit_depthwise(kernel: Kernel, primitive: Depthwise, tiling: Tiling) -> None:
    batch, rows, columns, channels = primitive.output.shape
    strips = ceiling_divide(columns, tiling.rows)
    (image, y, number), span = kernel.split([batch, rows, strips], channels, tiling.lanes, 3)
    filter_channels(kernel, primitive, image, y, Strip.of(kernel, number, tiling.rows, columns), span)


def filter_channels(kernel: Kernel, primitive: Depthwise, image: str, y: str, strip: Strip, span: Span) -> None:
    """A tile's pixels are neighbours in a row. Their windows overlap, and each input is loaded once."""
    (height, width), window = primitive.window.size, primitive.window
    layer = _Layer(kernel, primitive, strip, span)
    unrolled = width if width <= WIDEST_UNROLLED_WINDOW else 1
    if 0 not in primitive.input.shape:
        with (
            layer.if_input(),
            kernel.loop("down", height) as down,
            layer.tile.stretch(),
            kernel.loop("across", width, step=unrolled) as across,
        ):
            inputs: dict[int, str] = {}
            for tap in range(unrolled):
                weights = layer.weights(f"{down} * {width} + {across} + {tap}")
                for row in range(strip.rows):
                    column = row * window.strides[1] + tap * window.dilations[1]
                    if column not in inputs:
                        place, taps = (y, f"({strip.first} + {row})"), (down, f"({across} + {tap})")
                        pixel = layer.pixel(image, place, taps, may_overrun=bool(strip.end))
                        inputs[column] = layer.inputs(pixel, span.first, span.lanes)
                    layer.tile.add(row, inputs[column], weights)
    layer.tile.finish(primitive.output, layer.epilogue(), lambda x: (image, y, x))


def emit_matrix_product(kernel: Kernel, primitive: MatrixProduct, tiling: Tiling) -> None:
    """Always in float32: lowering also sends whole numbers here, whose sums must be exact."""
    *batch, rows, columns = primitive.output.shape
    left, right, last = primitive.left, primitive.right, len(batch) + 1
    (*matrix, number), span = kernel.split([*batch, ceiling_divide(rows, tiling.rows)], columns, tiling.lanes, last)
    tile = Tile(kernel, Strip.of(kernel, number, tiling.rows, rows), span, "float")
    positions = tile.positions()

    def along_rows(view: View, row: str, column: str, lanes: int) -> str:
        index, aligned = kernel.weighted_sum((*matrix, row, column), view.strides), kernel.is_aligned(view, last, lanes)
        return kernel.load(view, index, lanes, view.strides[last], aligned=aligned).spread(lanes)

    tile.multiply(
        left.shape[-1],
        lambda row, k, lanes: along_rows(left, positions[row], k, lanes),
        functools.partial(along_rows, right, column=span.first, lanes=span.lanes),
    )
    tile.finish(primitive.output, primitive.expression, lambda row: (*matrix, row))
