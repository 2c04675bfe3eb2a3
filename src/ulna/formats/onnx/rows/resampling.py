"""Resizing, and sampling at positions that another tensor gives."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.rows.movement import distinct_axes
from ulna.formats.onnx.rows.windows import explicit_window
from ulna.graph import Dimension, Symbolic, Value, constant, require
from ulna.graph.dimensions import maximum, minimum, product
from ulna.graph.rewrite import apply
from ulna.ops.indexing import Gather, Range
from ulna.ops.layouts import expand_dims, reshape, stack, transpose, unstack
from ulna.ops.linear import Convolution
from ulna.ops.regions import RegionAlign
from ulna.ops.resize import Coordinates, DynamicResize, Interpolation, Nearest, Resize
from ulna.ops.unary import Function
from ulna.ops.windows import Window

_INTERPOLATIONS = {
    prefix + kind.name.lower(): kind
    for kind in Interpolation
    for prefix in (("",) if kind is Interpolation.NEAREST else ("", "bi"))
}
_COORDINATES = {
    "asymmetric": Coordinates.ASYMMETRIC,
    "tf_half_pixel_for_nn": Coordinates.CENTERS,
    "half_pixel": Coordinates.HALF_PIXEL,
    "pytorch_half_pixel": Coordinates.HALF_PIXEL_OR_ORIGIN,
    "half_pixel_symmetric": Coordinates.HALF_PIXEL_SYMMETRIC,
    "align_corners": Coordinates.ALIGN_CORNERS,
    "tf_crop_and_resize": Coordinates.REGION,
}
_NEAREST = {
    "floor": Nearest.FLOOR,
    "ceil": Nearest.CEILING,
    "round_prefer_ceil": Nearest.HALF_UP,
    "round_prefer_floor": Nearest.HALF_DOWN,
}


_Number: TypeAlias = "float | Value"
"""Data is a float32 scalar."""
_POLICIES = {"stretch": None, "not_larger": (min, terms.smaller), "not_smaller": (max, terms.larger)}


def _single(number: _Number | Dimension) -> Value:
    return terms.like(constant(np.float32(0)), number)


def _scaled(call: Call, extent: Dimension, scale: _Number) -> Dimension:
    """The floor of the float32 product, which is a formula in the extent where that product is exact."""
    if not isinstance(scale, Value):
        require(0 < scale < 2**30, "scales must be positive and finite")
        if (ratio := Fraction(scale)).denominator <= 64:
            return extent * ratio.numerator // ratio.denominator
    return _floor(call, terms.multiply(_single(extent), scale))


def _floor(call: Call, number: Value) -> Dimension:
    return call.sizes.measured(terms.cast(terms.unary(Function.FLOOR, number), np.int64))


def _floats(call: Call, position: int) -> list[_Number]:
    value = call.optional(position)
    numbers = call.sizes.numbers(value) if value and value.type.size != 0 else []
    return [terms.cast(_single(n), np.float32) if isinstance(n, Value | Symbolic) else float(n) for n in numbers]


def _targets(call: Call, extents: Sequence[Dimension]) -> tuple[Sequence[Dimension], Sequence[_Number]]:
    """The new extents, and the scales if those come first."""
    scales = call.attribute("scales", None) or _floats(call, 1 if call.version < 11 else 2)
    sizes = call.dimensions(3) if call.optional(3) else []
    policy = call.choice("keep_aspect_ratio_policy", _POLICIES, "stretch")
    require(sorted((len(scales), len(sizes))) == [0, len(extents)], f"it needs {len(extents)} scales or sizes")
    if scales:
        return [_scaled(call, extent, scale) for extent, scale in zip(extents, scales, strict=True)], scales
    if not policy:
        return sizes, []
    if all(isinstance(n, int) for n in (*sizes, *extents)):
        scale = policy[0](int(size) / int(extent) for size, extent in zip(sizes, extents, strict=True))
        return [math.floor(scale * int(extent) + 0.5) for extent in extents], [scale] * len(extents)
    ratio = functools.reduce(policy[1], map(terms.divide, map(_single, sizes), extents))
    return [_floor(call, terms.add(terms.multiply(ratio, n), 0.5)) for n in extents], [ratio] * len(extents)


def _known_or_data(numbers: Sequence[_Number], shape: tuple[int, ...]) -> tuple[list[float], Value | None]:
    """The numbers, or else placeholders and a tensor."""
    known = [number for number in numbers if not isinstance(number, Value)]
    if len(known) == len(numbers):
        return known, None
    return [1.0] * len(numbers), reshape(stack(list(map(_single, numbers)), 0), shape)


@row("Resize", "Upsample")
def resize(call: Call) -> Value:
    x = call[0]
    axes = distinct_axes(call.attribute("axes", None) or range(x.rank), x.rank)
    sizes, scales = _targets(call, [x.shape[axis] for axis in axes])
    coordinates = call.choice("coordinate_transformation_mode", _COORDINATES, "asymmetric")
    corners = (_floats(call, 1) or [0.0] * len(axes) + [1.0] * len(axes)) if coordinates is Coordinates.REGION else []
    require(len(corners) in (0, 2 * len(axes)), f"the region needs {2 * len(axes)} numbers")
    region = list(zip(corners, corners[len(axes) :], strict=False))
    changed = [
        which
        for which, axis in sorted(enumerate(axes), key=lambda pair: pair[1])
        if sizes[which] != x.shape[axis] or (scales and scales[which] != 1) or (region and region[which] != (0, 1))
    ]
    is_image = x.rank > 2 and all(axes[which] > 1 for which in changed)
    interpolation = call.choice("mode", _INTERPOLATIONS)
    # In opset 10, the direction of a scale decides how the nearest neighbour is found.
    directions = call.array(1).ravel().tolist() if (call.version, interpolation) == (10, Interpolation.NEAREST) else []
    if directions and min(directions) < 1 < max(directions):
        raise UnsupportedError("in opset 10, nearest neighbours cannot shrink one axis and enlarge another")
    used_scales = [scales[which] for which in changed if scales and coordinates is not Coordinates.ALIGN_CORNERS]
    factors, given_scales = _known_or_data(used_scales, (-1,))
    ends, given_region = _known_or_data([end for which in changed if region for end in region[which]], (-1, 2))
    layer = Resize(
        interpolation,
        tuple(axes[which] - is_image for which in changed),
        tuple(sizes[which] for which in changed),
        coordinates,
        call.choice("nearest_mode", _NEAREST, "ceil" if min(directions, default=1) < 1 else "floor"),
        divides=True,
        scales=tuple(factors),
        region=tuple(zip(ends[::2], ends[1::2], strict=True)),
        fill=call.attribute("extrapolation_value", 0.0),
        cubic_coefficient=call.attribute("cubic_coeff_a", -0.75),
        excludes_outside=call.flag("exclude_outside"),
        antialias=call.flag("antialias"),
    )
    if not changed:
        return x
    x = terms.channels_last(x) if is_image else x
    y = apply(DynamicResize(layer), x, given_scales, given_region) if given_scales or given_region else apply(layer, x)
    return terms.channels_first(y) if is_image else y


@row("RoiAlign")
def region_align(call: Call) -> Value:
    layer = RegionAlign(
        (call.attribute("output_height"), call.attribute("output_width")),
        call.attribute("spatial_scale"),
        call.attribute("sampling_ratio"),
        call.choice(
            "coordinate_transformation_mode", {"half_pixel": True, "output_half_pixel": False}, "output_half_pixel"
        ),
        call.choice("mode", {"avg": False, "max": True}),
    )
    return terms.channels_first(apply(layer, terms.channels_last(call[0]), call[1], call[2]))


def _taps(position: Value, interpolation: Interpolation) -> list[tuple[Value, Value]]:
    """The whole positions around a position, with their weights."""
    if interpolation is Interpolation.NEAREST:
        return [(terms.unary(Function.ROUND, position), terms.like(position, 1))]
    low = terms.unary(Function.FLOOR, position)
    after = terms.subtract(position, low)
    before = terms.subtract(1, after)
    weights = {0: before, 1: after}
    if interpolation is Interpolation.CUBIC:
        weights = {}
        for near, far, t, rest in ((0, -1, after, before), (1, 2, before, after)):
            weights[far] = terms.multiply(terms.multiply(t, -0.75), terms.multiply(rest, rest))
            weights[near] = terms.add(
                terms.multiply(terms.add(terms.multiply(t, 1.25), -2.25), terms.multiply(t, t)), 1
            )
    return [(terms.add(low, offset), weight) for offset, weight in weights.items()]


def _reflected(position: Value, extent: Dimension, aligned: bool) -> Value:
    low, span = (0, extent - 1) if aligned else (-0.5, extent)
    phase = terms.modulo(terms.subtract(position, low), terms.larger(terms.like(position, 2 * span), 1e-30))
    return terms.add(terms.smaller(phase, terms.subtract(2 * span, phase)), low)


def _sampled(
    x: Value, positions: Sequence[Value], interpolation: Interpolation, padding: str = "zeros", aligned: bool = False
) -> Value:
    """[batch, ..., channels] from a channels-last x, and for each spatial axis pixel positions [batch, ...].

    It is a weighted sum of gathers, one for each combination of a tap along each axis.
    """
    space, axes = x.shape[1:-1], []
    for axis, (extent, position) in enumerate(zip(space, positions, strict=True)):
        if padding == "reflection" and interpolation is not Interpolation.CUBIC:
            position = _reflected(position, extent, aligned)
        taps = []
        for whole, weight in _taps(position, interpolation):
            whole = _reflected(whole, extent, aligned) if padding == "reflection" else whole
            inside = terms.select(terms.less(0, whole), terms.smaller(whole, extent - 1), 0)  # NaN becomes 0.
            weight = terms.select(terms.equal(whole, inside), weight, 0) if padding == "zeros" else weight
            taps.append((terms.multiply(terms.cast(inside, np.int64), product(space[axis + 1 :])), weight))
        axes.append(taps)
    pixels, samples = reshape(x, (x.shape[0], product(space), x.shape[-1])), []
    dtype = np.result_type(terms.widened(x).dtype, positions[0].dtype)
    for corner in itertools.product(*axes):
        offsets, weights = zip(*corner, strict=True)
        picked = apply(Gather(1, batch_rank=1), pixels, functools.reduce(terms.add, offsets))
        weight = terms.broadcast_to(functools.reduce(terms.multiply, weights), positions[0].shape)
        samples.append(terms.multiply(terms.cast(picked, dtype), terms.cast(expand_dims(weight, -1), dtype)))
    return terms.cast(functools.reduce(terms.add, samples), x.dtype)


@row("GridSample")
def grid_sample(call: Call) -> Value:
    x, grid, aligned = terms.channels_last(call[0]), terms.widened(call[1]), call.flag("align_corners")
    padding = call.choice("padding_mode", {name: name for name in ("zeros", "border", "reflection")})
    require(grid.rank == x.rank and int(grid.shape[-1]) == x.rank - 2, f"{grid.type} is no grid for {call[0].type}")
    positions = [
        terms.multiply(terms.add(terms.multiply(relative, extent - aligned), extent - 1), 0.5)
        for extent, relative in zip(x.shape[1:-1], reversed(unstack(grid, -1)), strict=True)
    ]
    return terms.channels_first(_sampled(x, positions, call.choice("mode", _INTERPOLATIONS), padding, aligned))


@row("AffineGrid")
def affine_grid(call: Call) -> Value:
    """Each position is its matrix times the pixel's own coordinates, from -1 to 1 with the last axis first."""
    (_, _, *space), matrices, aligned = call.dimensions(1), terms.widened(call[0]), call.flag("align_corners")
    rank = len(space)
    grid = unstack(reshape(matrices, (matrices.shape[0], *[1] * rank, rank, rank + 1)), -1)
    for axis, extent in enumerate(space):
        doubled = terms.subtract(terms.multiply(terms.positions(extent, matrices.dtype), 2), extent - 1)
        if aligned:  # A lone pixel lies at -1.
            doubled = terms.subtract(doubled, 1 - minimum(maximum(extent - 1, 0), 1))
        own = terms.along(terms.divide(doubled, maximum(extent - aligned, 1)), 1 + axis, rank + 2)
        grid[-1] = terms.add(grid[-1], terms.multiply(own, grid[rank - 1 - axis]))
    return terms.cast(grid[-1], call[0].dtype)


@row("DeformConv")
def deformable_convolution(call: Call) -> Value:
    """Samples each window at its displaced taps, and convolves the rows that this gives."""
    (batch, channels, *space), (outputs, depth, *size) = call[0].shape, call[1].type.static_shape
    window, sets, taps = explicit_window(call, size), call.attribute("offset_group"), math.prod(size)
    require(sets > 0, "the number of offset groups must be positive")
    counts = window.output_space(tuple(space))
    require(call[2].rank == call[0].rank, f"the offsets {call[2].type} do not fit {call[0].type}")
    offsets = unstack(reshape(terms.widened(call[2]), (batch * sets, taps, len(size), *counts)), 2)
    positions = []
    for axis, (offset, tap) in enumerate(zip(offsets, np.indices(size), strict=True)):
        within = constant((tap.ravel() * window.dilations[axis]).astype(offset.dtype))
        starts = apply(Range(-window.padding[axis][0], counts[axis], window.strides[axis], offset.dtype))
        regular = terms.add(terms.along(within, 1, offset.rank), terms.along(starts, 2 + axis, offset.rank))
        positions.append(terms.add(regular, offset))
    images = terms.channels_last(reshape(call[0], (batch * sets, channels // sets, *space)))
    samples = _sampled(images, positions, Interpolation.LINEAR)
    if mask := call.optional(4):
        samples = terms.multiply(samples, reshape(mask, (*samples.shape[:-1], 1)))
    rows = transpose(reshape(samples, (batch, sets, taps, product(counts), channels // sets)), (0, 3, 2, 1, 4))
    result = apply(
        Convolution(Window.valid((1, taps)), call.attribute("group")),
        reshape(rows, (batch, product(counts), taps, channels)),
        reshape(terms.channels_last(call[1]), (outputs, 1, taps, depth)),
        call.optional(3),
    )
    return terms.channels_first(reshape(result, (batch, *counts, outputs)))
