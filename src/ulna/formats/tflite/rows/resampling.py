"""Resizing and Fourier transforms."""

from __future__ import annotations

import tflite

from ulna.formats.tflite.rows.call import Call, row
from ulna.graph import Value, require
from ulna.graph.rewrite import apply
from ulna.ops.resize import Interpolation, Resize
from ulna.ops.spectral import RealFourierTransform

_RESIZES = {
    "RESIZE_BILINEAR": (Interpolation.LINEAR, tflite.ResizeBilinearOptions),
    "RESIZE_NEAREST_NEIGHBOR": (Interpolation.NEAREST, tflite.ResizeNearestNeighborOptions),
}


@row(*_RESIZES)
def resize(call: Call) -> Value:
    interpolation, table = _RESIZES[call.name]
    options, sizes = call.options(table), tuple(call.dimensions(1))
    require(call[0].rank == 4, f"{call[0].type} is not a batch of images")
    return apply(Resize.of_image(interpolation, sizes, options.AlignCorners, options.HalfPixelCenters), call[0])


@row("RFFT2D")
def real_fourier_transform(call: Call) -> Value:
    lengths = tuple(call.integers(1))
    require(len(lengths) == 2, "it needs two lengths")
    return apply(RealFourierTransform(lengths), call[0])
