"""Max pooling that says where each maximum was, and its inverse.

An index counts the elements of one image [height, width, channels].
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulna import builder as nn
from ulna.builder import Tensor
from ulna.builder.steps import Widths, integers, pairs
from ulna.builder.tensor import Operand, value_of
from ulna.compute.kinds import require_kind
from ulna.graph import constant, require
from ulna.graph.rewrite import apply
from ulna.ops.indexing import ScatterElements
from ulna.ops.movement import Broadcast


def max_pool_with_indices(
    x: Operand, size: int | Sequence[int] = 2, *, strides: int | Sequence[int] | None = None, padding: Widths = 0
) -> tuple[Tensor, Tensor]:
    """`max_pool` of images, and the uint32 index of each window's first maximum, as `max_unpool` takes it."""
    images = _images(x)
    batch, height, width, channels = value_of(images).type.static_shape
    lines = []
    for extent, (taps, stride, before, after) in zip((height, width), _windows(size, strides, padding), strict=True):
        require(extent > 0 and taps <= extent + before + after, "the window is larger than the padded image")
        starts = np.arange(-before, extent + after - taps + 1, stride)
        lines.append(np.clip(starts[:, None] + np.arange(taps), 0, extent - 1))  # Padding repeats a tap.
    rows, columns = lines
    pixels = (rows[:, None, :, None] * width + columns[:, None]).reshape(len(rows), len(columns), -1).astype(np.int32)
    windows = nn.take(images.reshape(batch, height * width, channels), pixels, 1)
    first_taps = np.arange(0, pixels.size, pixels.shape[2], dtype=np.int32).reshape(*pixels.shape[:2], 1)
    winners = nn.take(pixels.ravel(), windows.argmax(3) + first_taps, 0)
    return windows.max(3), (winners * channels + np.arange(channels)).astype("uint32")


def max_unpool(
    x: Operand,
    indices: Operand,
    size: int | Sequence[int] = 2,
    *,
    strides: int | Sequence[int] | None = None,
    padding: Widths = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Images of zeros, with each element of x at its uint32 index. An index outside its image fails the run.

    The other parameters are the pooling's. Where that left out a last row or column, give the images' `output_size`.
    """
    images, places = _images(x), Tensor(value_of(indices))
    require_kind("the indices", places, "U32")
    require(places.shape == images.shape, f"the indices {list(places.shape)} do not fit {list(images.shape)}")
    batch, *space, channels = value_of(images).type.static_shape
    windows = zip(space, _windows(size, strides, padding), strict=True)
    extents = [(extent - 1) * stride + taps - before - after for extent, (taps, stride, before, after) in windows]
    extents = extents if output_size is None else list(integers(output_size, 2))
    require(len(extents) == 2 and min(extents) > 0, f"the result cannot have a size of {extents}")
    zero = constant(value_of(images).element.encode(0), images.quantization)
    zeros = apply(Broadcast((batch, math.prod(extents) * channels)), zero)
    flat = (value_of(tensor.reshape(batch, math.prod(space) * channels)) for tensor in (places, images))
    return Tensor(apply(ScatterElements(axis=1), zeros, *flat)).reshape(batch, *extents, channels)


def _images(x: Operand) -> Tensor:
    images = Tensor(value_of(x))
    require_kind("the images", images, "F32", "F16", "QASYMM8", "QASYMM8_SIGNED")
    require(images.ndim == 4, f"expected [batch, height, width, channels], not {list(images.shape)}")
    return images


def _windows(
    size: int | Sequence[int], strides: int | Sequence[int] | None, padding: Widths
) -> list[tuple[int, int, int, int]]:
    """For each of the two axes: the taps, the stride, and the padding before and after."""
    sizes, steps = integers(size, 2), integers(size if strides is None else strides, 2)
    require(len(sizes) == len(steps) == 2 and min(*sizes, *steps) > 0, "expected two positive sizes and strides")
    windows = [(taps, step, *pair) for taps, step, pair in zip(sizes, steps, pairs(padding, 2), strict=True)]
    require(
        all(0 <= pad < taps for taps, _, *pads in windows for pad in pads), "the padding must be less than a window"
    )
    return windows
