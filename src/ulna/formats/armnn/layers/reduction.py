"""Layers in which an output depends on a neighbourhood: reductions, pooling, normalization and resizing."""

from __future__ import annotations

from ulna.errors import UnsupportedError
from ulna.formats.armnn.layers.call import CHANNELS_FIRST, Call, maps
from ulna.graph import Value, require
from ulna.graph.rewrite import apply
from ulna.graph.types import FLOAT32
from ulna.ops.layouts import normalized_axis, reshape
from ulna.ops.normalization import L2Normalize, LocalResponseNormalize, Normalize
from ulna.ops.ordering import ArgExtreme
from ulna.ops.pooling import Pool, Pooling
from ulna.ops.reduction import Reduce, Reduction, without_axes
from ulna.ops.resize import Interpolation, Resize
from ulna.ops.softmax import LogSoftmax, Softmax
from ulna.ops.unary import Function, Unary
from ulna.ops.windows import Window

_REDUCTIONS = {
    "Sum": Reduction.SUM,
    "Max": Reduction.MAXIMUM,
    "Mean": Reduction.MEAN,
    "Min": Reduction.MINIMUM,
    "Prod": Reduction.PRODUCT,
}
_POOLINGS = {"Max": Pooling.MAXIMUM, "Average": Pooling.AVERAGE, "L2": Pooling.ROOT_MEAN_SQUARE}


def _image(call: Call, rank: int = 4) -> Value:
    require(call[0].rank == rank, f"it needs an input of rank {rank}, not {call[0].type}")
    return call.image


@maps("Reduce", "Mean")
def reduce(call: Call) -> Value:
    x, options = call[0], call.options
    name, listed = ("Mean", options.Axis) if call.layer.type == "Mean" else (options.ReduceOperation, options.vAxis)
    axes = tuple(sorted({normalized_axis(axis, x.rank) for axis in listed or range(x.rank)}))
    reduced = apply(Reduce(_REDUCTIONS[name], axes, call.result, on_real_values=True), x)
    return reduced if options.KeepDims else without_axes(reduced, axes)


@maps("ArgMinMax")
def arg_extreme(call: Call) -> Value:
    axis = normalized_axis(call.options.Axis, call[0].rank)
    return without_axes(apply(ArgExtreme(axis, call.options.Function == "Max", call.result.dtype), call[0]), [axis])


@maps("Softmax", "LogSoftmax")
def softmax(call: Call) -> Value:
    kind = Softmax if call.layer.type == "Softmax" else LogSoftmax
    axis = normalized_axis(call.options.Axis, call[0].rank)
    return apply(kind(axis, call.options.Beta, call.result, on_real_values=True), call[0])


@maps("Pooling2d", "Pooling3d")
def pooling(call: Call) -> Value:
    options, given = call.options, call.layer.descriptor
    axes = [("Depth", "Z"), ("Height", "Y"), ("Width", "X")][call.layer.type == "Pooling2d" :]
    x, size = _image(call, len(axes) + 2), [given[f"Pool{name}"] for name, _ in axes]
    is_global = not any(given[f"Stride{letter}"] for _, letter in axes)
    operator = Pool(
        _POOLINGS[options.PoolType],
        _global_window(call, x, size) if is_global else call.window(size),
        counts_padding=options.PaddingMethod == "IgnoreValue",
        ceiling=options.OutputShapeRounding == "Ceiling" and not is_global,
        drops_outside=True,
        empty_is_zero=True,
        result=call.result,
        on_real_values=True,
    )
    return call.in_layout(apply(operator, x))


def _global_window(call: Call, x: Value, size: list[int]) -> Window:
    """Strides of zero ask for one window, which is the whole image unless it has a smaller size."""
    space = list(map(int, x.shape[1:-1]))
    axes = list(zip(space, call.window(space, space).padding, strict=True))
    require(all(max(pair) <= extent for extent, pair in axes), "its padding is larger than the image")
    padded = [extent + int(before + after) for extent, (before, after) in axes]
    return call.window([min(own or whole, whole) for own, whole in zip(size, padded, strict=True)], padded)


@maps("Resize")
def resize(call: Call) -> Value:
    options = call.options
    require(not (options.AlignCorners and options.HalfPixelCenters), "aligned corners exclude half-pixel centers")
    operator = Resize.of_image(
        Interpolation.LINEAR if options.Method == "Bilinear" else Interpolation.NEAREST,
        (options.TargetHeight, options.TargetWidth),
        options.AlignCorners,
        options.HalfPixelCenters,
        result=call.result,
        on_real_values=True,
    )
    return call.in_layout(apply(operator, _image(call)))


@maps("InstanceNormalization")
def instance_normalization(call: Call) -> Value:
    options = call.options
    normal = apply(Normalize((1, 2), options.Eps, result=FLOAT32), _image(call))
    return call.in_layout(apply(Unary(Function.LINEAR, (options.Gamma, options.Beta), call.result), normal))


@maps("L2Normalization")
def l2_normalization(call: Call) -> Value:
    """An input with fewer than four axes lacks the leading ones."""
    x = call[0]
    image = reshape(x, (1,) * (4 - x.rank) + x.shape)
    axis = 1 if call.options.DataLayout in CHANNELS_FIRST else image.rank - 1
    return reshape(apply(L2Normalize(axis, call.options.Eps, call.result, on_real_values=True), image), x.shape)


@maps("Normalization")
def local_response_normalization(call: Call) -> Value:
    options = call.options
    if options.NormMethodType != "LocalBrightness":
        raise UnsupportedError("Arm NN declares local contrast normalization, but never defined it on any backend")
    axes = (3,) if options.NormChannelType == "Across" else (1, 2)
    radii = [options.NormSize // 2 * (axis in axes) for axis in range(4)]
    reach = tuple(zip(radii, radii, strict=True))
    operator = LocalResponseNormalize(reach, options.K, options.Alpha, options.Beta, call.result)
    return call.in_layout(apply(operator, _image(call)))
