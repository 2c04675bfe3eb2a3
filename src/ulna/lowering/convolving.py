"""Constant weights on their way into `Convolution` and `Depthwise` primitives, which have two spatial axes.

Layers that those would run badly as they stand are restated here, as others with the same sums.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator as arithmetic
from dataclasses import dataclass, replace

import numpy as np

from ulna.graph import Dimension, Shape
from ulna.graph.dimensions import maximum, product
from ulna.lowering import primitives
from ulna.lowering.context import Context
from ulna.lowering.expression import Expression, coordinate, literal, load, select
from ulna.lowering.quantized import Requantization
from ulna.lowering.sliding import Slide, split_axis
from ulna.lowering.views import View
from ulna.ops.linear import Convolution, SumOfProducts, TransposedConvolution
from ulna.ops.windows import Window
from ulna.records import Array

FULL_VECTOR = 16
"""Fewer output channels than this leave lanes empty on some processor."""


@dataclass(frozen=True)
class Filter:
    """All of a `primitives.Contraction` but its geometry."""

    kernel: Array
    """[outputs, *size, depth], with any number of spatial axes."""
    bias: Array
    groups: int
    zero_point: int
    requantization: Requantization | None
    expression: Expression

    def channels(self, chosen: slice | Array) -> Filter:
        scaling = self.requantization and replace(self.requantization, ratios=self.requantization.ratios[chosen])
        return replace(self, kernel=self.kernel[chosen], bias=self.bias[chosen], requantization=scaling)

    def emit(self, context: Context, slide: Slide) -> None:
        """With a depth of 1 and several groups, each output must have an input channel of its own."""
        kernel = self.kernel[
            :, *(slice(some.start, some.stop if some.step > 0 else None, some.step) for some in slide.taps)
        ]
        if len(slide.window.size) > 2:
            slide, kernel = self._unfolded(context, slide), np.moveaxis(kernel, (-3, -2), (1, 2))
        slide = slide.planar()
        whole = replace(self, kernel=kernel.reshape(len(kernel), *slide.window.size, -1))
        is_depthwise = whole.kernel.shape[-1] == 1 and self.groups > 1
        kind, groups = (primitives.Depthwise, 1) if is_depthwise else (primitives.Convolution, self.groups)
        width, depth = len(kernel) // groups, len(kernel) if is_depthwise else whole.kernel.shape[-1]
        for group in range(groups):
            own = whole.channels(slice(group * width, (group + 1) * width))
            image, output = slide.image.slice(3, group * depth, depth), slide.output.slice(3, group * width, width)
            context.emit(
                kind(
                    output,
                    own.expression,
                    image,
                    own.kernel,
                    own.bias,
                    slide.window,
                    own.zero_point,
                    own.requantization,
                )
            )

    def _unfolded(self, context: Context, slide: Slide) -> Slide:
        """With two spatial axes. The others join the batch, and their taps the channels of each group."""
        window, rank, extra = slide.window, slide.image.rank, len(slide.window.size) - 2
        padded = context.pad(
            slide.image, ((0, 0), *window.padding, (0, 0)), literal(self.zero_point, slide.image.dtype)
        )
        outer = Window.valid((*window.size[:extra], 1, 1), (*window.strides[:extra], 1, 1), window.dilations)
        windows = split_axis(padded.windows(outer), rank - 1, self.groups)
        windows = windows.transpose((*range(rank), *range(rank + 1, windows.rank), rank))
        images = product(slide.output.shape[:-3])
        image = context.reshape(windows, (images, *padded.shape[-3:-1], product(windows.shape[rank - 1 :])))
        inner = Window.valid(window.size[extra:], window.strides[extra:], window.dilations[extra:])
        return Slide(image, context.reshape(slide.output, (images, *slide.output.shape[-3:])), inner, ())


def merges_phases(operator: SumOfProducts, outputs: int) -> bool:
    """Whether `transposed_at_once` suits a layer: its phases would not fill vectors, or have too many axes."""
    if not isinstance(operator, TransposedConvolution) or operator.groups > 1 or max(operator.window.dilations) > 1:
        return False
    window = operator.window
    has_no_gaps = all(size >= stride for size, stride in zip(window.size, window.strides, strict=True))
    return has_no_gaps and (outputs < FULL_VECTOR or len(window.size) > 2)


def transposed_at_once(context: Context, weights: Filter, window: Window, x: View, shape: Shape) -> View:
    """A transposed convolution as one convolution with channels for every phase, which a copy deals out to pixels."""
    outputs, depth, rank, strides = len(weights.kernel), weights.kernel.shape[-1], len(window.size), window.strides
    sizes = [-(-size // stride) for size, stride in zip(window.size, strides, strict=True)]
    spare = [(0, taps * stride - size) for taps, stride, size in zip(sizes, strides, window.size, strict=True)]
    kernel = np.pad(weights.kernel, [(0, 0), *spare, (0, 0)])
    kernel = kernel.reshape(outputs, *itertools.chain(*zip(sizes, strides, strict=True)), depth)
    kernel = kernel.transpose(*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), -1).reshape(-1, *sizes, depth)
    # Repeated channels fill the last vector at no cost, where an odd number would be stored in pieces.
    count = len(kernel)
    order = np.arange(count + -count % (8 if count > 4 else count)) % count
    merged = replace(weights.channels(order % outputs), kernel=kernel[order])

    padding: list[tuple[Dimension, Dimension]] = []
    starts: list[Dimension] = []
    for axis, (taps, stride, (crop, _)) in enumerate(zip(sizes, strides, window.padding, strict=True), 1):
        before = max(taps - 1 - int(crop) // stride, 0)
        padding.append((before, maximum((crop + shape[axis] - 1) // stride + 1 - x.shape[axis], 0)))
        starts.append(crop - (taps - 1 - before) * stride)
    inner = replace(Window.valid(sizes), padding=tuple(padding))
    counts = inner.output_space(x.shape[1:-1])
    phases = View.allocate(weights.expression.dtype, (shape[0], *counts, len(order)))
    merged.emit(context, Slide(x, phases, inner, tuple(range(taps - 1, -1, -1) for taps in sizes)))

    channels = View.dense(phases.buffer, (*strides, outputs))
    phases = View(phases.buffer, phases.shape[:-1] + channels.shape, phases.strides[:-1] + channels.strides)
    pixels = phases.transpose((0, *(axis + half for axis in range(1, rank + 1) for half in (0, rank)), 2 * rank + 1))
    canvas = context.reshape(pixels, (shape[0], *map(arithmetic.mul, counts, strides), outputs))
    return canvas.region((0, *starts, 0), shape)


def is_mostly_padding(operator: SumOfProducts, x: Shape, output: Shape) -> bool:
    """Whether `tap_by_tap` pays, as it does where a dilation is a good part of the image."""
    if not isinstance(operator, Convolution) or not all(isinstance(n, int) for n in (*x[1:], *output[1:])):
        return False
    window = operator.window
    is_plain = operator.groups == 1 and window.strides == (1, 1) and max(window.dilations) > 1
    if not is_plain or math.prod(window.size) > 9 or x[-1] < 4 * FULL_VECTOR:
        return False
    useful = math.prod(sum(map(len, _reached(window, axis, x, output))) for axis in (0, 1))
    return 0 < useful <= 0.8 * math.prod(window.size) * int(product(output[1:3]))


def tap_by_tap(context: Context, weights: Filter, window: Window, x: View, shape: Shape) -> Expression:
    """A convolution's sums. Each tap is a 1x1 layer over just the outputs for which it meets the image."""
    x = x if x.strides[3] == 1 else context.map(x.shape, load(x))
    terms = []
    for (down, rows), (across, columns) in itertools.product(
        *(enumerate(_reached(window, a, x.shape, shape)) for a in (0, 1))
    ):
        if not (rows and columns):
            continue
        sums, corner = View.allocate(weights.expression.dtype, shape), (rows.start, columns.start)
        moved = (
            at + tap * gap - before
            for at, tap, gap, (before, _) in zip(corner, (down, across), window.dilations, window.padding, strict=True)
        )
        image = x.region((0, *moved, 0), (shape[0], len(rows), len(columns), x.shape[3]))
        part = sums.region((0, *corner, 0), (*image.shape[:3], shape[3]))
        weights.emit(
            context, Slide(image, part, Window.valid((1, 1)), (range(down, down + 1), range(across, across + 1)))
        )
        y, column = coordinate(1), coordinate(2)
        is_written = (y >= rows.start) & (y < rows.stop) & (column >= columns.start) & (column < columns.stop)
        terms.append(select(is_written, load(sums), 0))
    return functools.reduce(arithmetic.add, terms)


def _reached(window: Window, axis: int, x: Shape, output: Shape) -> list[range]:
    """For each tap along a spatial axis, the outputs for which it lies inside the image."""
    shifts = (int(window.padding[axis][0]) - tap * window.dilations[axis] for tap in range(window.size[axis]))
    return [range(max(shift, 0), min(int(x[axis + 1]) + shift, int(output[axis + 1]))) for shift in shifts]
