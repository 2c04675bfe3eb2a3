"""The kernels of `Convolution`, `Depthwise` and `MatrixProduct`.

A work item keeps a tile of sums in registers: a few pixels or rows, by a vector of channels or columns.
Neighbouring items take neighbouring vectors, so they read the same inputs and adjacent weights.
There is no local memory and no barrier: on a Mali, local memory is no faster than any other.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ulna.backends.opencl.kernels.kernel import (
    INT,
    Kernel,
    Span,
    Value,
    converted,
    is_aligned,
    lane_of,
    type_name,
    vector_of,
    weighted_sum,
)
from ulna.backends.opencl.kernels.render import Renderer
from ulna.backends.opencl.tiling import Tiling, static
from ulna.lowering.expression import Expression, load, rebuild, result, walk
from ulna.lowering.matrix_product import BLOCK_DEPTH, MatrixProduct
from ulna.lowering.primitives import Contraction, Convolution, Depthwise
from ulna.lowering.views import View

FLOAT = np.dtype(np.float32)
DEPTH_STEP = 4
"""The inputs of one row that are loaded as a vector."""
FLOAT16_STRETCH = 32
"""The products that are summed in float16 before they join a float32 sum."""
WIDEST_UNROLLED_WINDOW = 7


class Tile:
    """The sums of one work item."""

    def __init__(self, kernel: Kernel, span: Span, rows: int, scalar: str) -> None:
        """`scalar` is the type of the products: "int", "float" or "half"."""
        self.kernel, self.span, self.rows, self.scalar = kernel, span, rows, scalar
        self.dtype = INT if scalar == "int" else FLOAT
        self._sums = self._running = self._zeros(type_name(self.dtype), "sums")

    def operand(self, value: Value, zero_point: str = "", inside: str = "") -> str:
        """A loaded value in the products' type, less the zero point, and zero unless it is `inside` the image."""
        vector, text = vector_of(self.scalar, value.lanes), value.text
        if value.dtype == np.float16:
            text = f"as_{vector}({text})"
        elif type_name(value.dtype) != self.scalar:
            text = converted(text, self.scalar, value.lanes)
        text += f" - {zero_point}" * bool(zero_point)
        text = f"{inside} ? {text} : ({vector})0" if inside else text
        return text if text == value.text else self.kernel.declare(vector, text)

    def add(self, row: int, left: str, right: str) -> None:
        total, vector = f"{self._running}[{row}]", vector_of(self.scalar, self.span.lanes)
        if self.scalar == "int":
            self.kernel.line(f"{total} += {left} * {right};")
        else:
            self.kernel.line(f"{total} = mad(({vector}){left}, ({vector}){right}, {total});")

    @contextlib.contextmanager
    def stretch(self, *, apart: bool = False) -> Iterator[None]:
        """Holds calls of `add`. They have sums of their own in it if it stands `apart`, as float16 always does."""
        if self.scalar != "half" and not apart:
            yield
            return
        self._running = self._zeros(self.scalar, "stretch")
        yield
        for row in range(self.rows):
            self.kernel.line(
                f"{self._sums}[{row}] += {converted(f'{self._running}[{row}]', 'float', self.span.lanes)};"
            )
        self._running = self._sums

    def multiply(self, depth: int, left: Callable[[int, str, int], str], right: Callable[[str], str]) -> None:
        """For k below depth, add `left(row, k, count)`, a vector along the depth, times `right(k)`."""

        def steps(start: int | str, end: int | str, count: int, *, apart: bool = False) -> None:
            with self.stretch(apart=apart), self.kernel.loop("k", end, start, count) as k:
                inputs = [left(row, k, count) for row in range(self.rows)]
                for offset in range(count):
                    factors = right(f"({k} + {offset})")
                    for row, vector in enumerate(inputs):
                        self.add(row, lane_of(vector, count, offset), factors)

        whole = depth - depth % DEPTH_STEP
        block = {"half": FLOAT16_STRETCH, "float": BLOCK_DEPTH}.get(self.scalar, whole)
        if whole > block:
            with self.kernel.loop("start", whole, step=block) as start:
                steps(start, f"min({start} + {block}, {whole})", DEPTH_STEP, apart=True)
        elif whole:
            steps(0, whole, DEPTH_STEP)
        if whole < depth:
            steps(whole, depth, 1)

    def finish(
        self, output: View, expression: Expression, strip: str, extent: int, place: Callable[[str], Sequence[str]]
    ) -> None:
        """Store the rows that lie within `extent`. `place` gives a row's coordinates, but for the last."""
        kernel, span = self.kernel, self.span
        with kernel.loop("row", self.rows) as row:
            position = kernel.declare("int", f"{strip} * {self.rows} + {row}", "position")
            with kernel.block(f"if ({position} < {extent})" if extent % self.rows else ""):
                coordinates = [*place(position), span.first]
                sums = kernel.let(self.dtype, span.lanes, f"{self._sums}[{row}]")
                value = Renderer(kernel, coordinates, span, sums, passed=set(walk(expression)))(expression)
                kernel.store(output, coordinates, span, value)

    def positions(self, strip: str, extent: int) -> list[str]:
        """Of the rows. One past the end repeats the last."""
        texts = (f"{strip} * {self.rows} + {row}" for row in range(self.rows))
        limited = (f"min({text}, {extent - 1})" if extent % self.rows else text for text in texts)
        return [self.kernel.declare("int", text, "position") for text in limited]

    def _zeros(self, scalar: str, stem: str) -> str:
        vector, name = vector_of(scalar, self.span.lanes), self.kernel.name(stem)
        self.kernel.line(f"{vector} {name}[{self.rows}] = {{{', '.join([f'({vector})0'] * self.rows)}}};")
        return name


class _Layer:
    """What the two kinds of contraction share."""

    def __init__(self, kernel: Kernel, primitive: Contraction, span: Span, rows: int) -> None:
        self.kernel, self.primitive, self.span = kernel, primitive, span
        weights = primitive.weights
        if weights.dtype.kind != "f":
            scalar, stored = "int", "int8" if weights.min() >= -128 and weights.max() <= 127 else "int16"
        elif kernel.device.float16 and np.abs(weights).max() <= np.finfo(np.float16).max:
            scalar, stored = "half", "float16"
        else:
            scalar, stored = "float", "float32"
        self.tile = Tile(kernel, span, rows, scalar)
        firsts = np.minimum(np.arange(span.count) * span.lanes, span.extent - span.lanes)
        channels = (firsts[:, None] + np.arange(span.lanes)).reshape(-1)
        self._weights = View.of_array(weights.reshape(len(weights), -1)[channels].T.astype(stored))
        self._zero_point = kernel.number(primitive.zero_point) if scalar == "int" else ""
        self.has_input = 0 not in primitive.input.shape

    def weights(self, step: str) -> str:
        """The work item's channels at a step of [kernel height, kernel width, depth]."""
        index = f"({step}) * {self._weights.shape[1]} + {self.span.number} * {self.span.lanes}"
        return self.tile.operand(self.kernel.load(self._weights, index, self.span.lanes, aligned=True))

    def pixel(
        self, image: str, places: Sequence[str], taps: Sequence[str], *, may_overrun: bool = False
    ) -> tuple[str, str]:
        """The index of the input pixel at a tap of the window of an output pixel, and the test that it exists.

        In the padding the index is that of the first pixel, so a load needs no branch.
        """
        kernel, view, window = self.kernel, self.primitive.input, self.primitive.window
        coordinates, tests = [image], []
        for axis, (place, tap) in enumerate(zip(places, taps, strict=True)):
            before, after = static(window.padding[axis])
            text = f"{weighted_sum((place, tap), (window.strides[axis], window.dilations[axis]))} - {before}"
            coordinates.append(kernel.declare("int", text, "yx"[axis]))
            if before or after or (may_overrun and axis == 1):
                tests.append(f"(uint){coordinates[-1]} < {int(view.shape[axis + 1])}u")
        inside = kernel.declare("bool", " && ".join(tests), "inside") if tests else ""
        index = weighted_sum(coordinates, view.strides[:3])
        return kernel.declare("int", f"{inside} ? {index} : 0" if inside else index, "pixel"), inside

    def inputs(self, pixel: tuple[str, str], channel: str, lanes: int) -> str:
        (index, inside), view = pixel, self.primitive.input
        stride = int(view.strides[3])
        index += f" + {channel} * {stride}"
        value = self.kernel.load(view, index, lanes, stride, aligned=is_aligned(view, 3, lanes))
        return self.tile.operand(Value(value.spread(lanes), value.dtype, lanes), self._zero_point, inside)

    def epilogue(self) -> Expression:
        """From the bare sums."""
        primitive, shape = self.primitive, self.primitive.output.shape
        value = result(self.tile.dtype) + load(View.of_array(primitive.bias).broadcast(shape))
        if primitive.requantization:
            value = primitive.requantization.expression(value, shape)
        return rebuild(primitive.expression, lambda node: value if node.function == "result" else node)


def emit_convolution(kernel: Kernel, primitive: Convolution, tiling: Tiling) -> None:
    """A tile's pixels are consecutive in the whole batch, so narrow images waste none."""
    *space, channels = static(primitive.output.shape)
    _, height, width, depth = primitive.weights.shape
    count = math.prod(space)
    (strip,), span = kernel.split([-(-count // tiling.rows)], channels, tiling.lanes, 3)
    layer = _Layer(kernel, primitive, span, tiling.rows)
    places = [kernel.unravel(position, space) for position in layer.tile.positions(strip, count)]
    if layer.has_input:
        with kernel.loop("down", height) as down, kernel.loop("across", width) as across:
            pixels = [layer.pixel(image, place, (down, across)) for image, *place in places]
            layer.tile.multiply(
                depth,
                lambda row, k, lanes: layer.inputs(pixels[row], k, lanes),
                lambda k: layer.weights(f"({down} * {width} + {across}) * {depth} + {k}"),
            )
    layer.tile.finish(primitive.output, layer.epilogue(), strip, count, lambda at: kernel.unravel(at, space))


def emit_depthwise(kernel: Kernel, primitive: Depthwise, tiling: Tiling) -> None:
    """A tile's pixels are neighbours in a row. Their windows overlap, and each input is loaded once."""
    batch, rows, columns, channels = static(primitive.output.shape)
    (height, width), window = primitive.window.size, primitive.window
    (image, y, strip), span = kernel.split([batch, rows, -(-columns // tiling.rows)], channels, tiling.lanes, 3)
    layer = _Layer(kernel, primitive, span, tiling.rows)
    unrolled = width if width <= WIDEST_UNROLLED_WINDOW else 1
    if layer.has_input:
        with (
            kernel.loop("down", height) as down,
            layer.tile.stretch(),
            kernel.loop("across", width, step=unrolled) as across,
        ):
            inputs: dict[int, str] = {}
            for tap in range(unrolled):
                weights = layer.weights(f"{down} * {width} + {across} + {tap}")
                for row in range(tiling.rows):
                    column = row * window.strides[1] + tap * window.dilations[1]
                    if column not in inputs:
                        place, taps = (y, f"({strip} * {tiling.rows} + {row})"), (down, f"({across} + {tap})")
                        pixel = layer.pixel(image, place, taps, may_overrun=columns % tiling.rows != 0)
                        inputs[column] = layer.inputs(pixel, span.first, span.lanes)
                    layer.tile.add(row, inputs[column], weights)
    layer.tile.finish(primitive.output, layer.epilogue(), strip, columns, lambda x: (image, y, x))


def emit_matrix_product(kernel: Kernel, primitive: MatrixProduct, tiling: Tiling) -> None:
    """Always in float32: lowering also sends whole numbers here, whose sums must be exact."""
    *batch, rows, columns = static(primitive.output.shape)
    left, right, last = primitive.left, primitive.right, len(batch) + 1
    (*matrix, strip), span = kernel.split([*batch, -(-rows // tiling.rows)], columns, tiling.lanes, last)
    tile = Tile(kernel, span, tiling.rows, "float")
    positions = tile.positions(strip, rows)

    def along_rows(view: View, row: str, column: str, lanes: int) -> str:
        index, stride = weighted_sum((*matrix, row, column), view.strides), int(view.strides[last])
        return kernel.load(view, index, lanes, stride, aligned=is_aligned(view, last, lanes)).spread(lanes)

    tile.multiply(
        int(left.shape[-1]),
        lambda row, k, lanes: along_rows(left, positions[row], k, lanes),
        functools.partial(along_rows, right, column=span.first, lanes=span.lanes),
    )
    tile.finish(primitive.output, primitive.expression, strip, rows, lambda row: (*matrix, row))
