"""Making and refining a detector's boxes. A box is (left, top, right, bottom), and a size is (height, width)."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from ulna import builder as nn
from ulna.builder import Tensor
from ulna.builder.steps import integers
from ulna.builder.tensor import Operand, value_of
from ulna.compute.kinds import EIGHTHS, real, require_eighths, require_kind, stored_like
from ulna.graph import require
from ulna.graph.rewrite import apply_many
from ulna.ops.detection import NonMaxSuppression

LARGEST_GROWTH = math.log(1000 / 16)
_SAME_RATIO = 1e-6


def bounding_box_transform(
    boxes: Operand,
    deltas: Operand,
    image_size: Sequence[float],
    *,
    scale: float = 1.0,
    apply_scale: bool = False,
    weights: Sequence[float] = (1, 1, 1, 1),
    correct_coordinates: bool = False,
    clip: float = LARGEST_GROWTH,
) -> Tensor:
    """Move and resize boxes [count, 4] by deltas [count, 4 * classes], and limit them to the image.

    A delta is (x, y, log width, log height) in units of its box, and is first divided by `weights`. The last two are at
    most `clip`. Boxes and the image are divided by `scale`, and with `apply_scale` the result is multiplied by it.
    `correct_coordinates` takes a pixel off the right and the bottom.
    """
    given, moves = Tensor(value_of(boxes)), Tensor(value_of(deltas))
    require_kind("the boxes", given, "F32", "F16", "QASYMM16")
    if given.quantization:
        require_eighths("the boxes", given, "QASYMM16")
        require_kind("the deltas", moves, "QASYMM8")
    else:
        require(moves.dtype == given.dtype, "float boxes and their deltas must have one type")
    require(given.ndim == 2 and given.shape[1] == 4, f"expected boxes of [count, 4], not {list(given.shape)}")
    count, width = value_of(moves).type.static_shape if moves.ndim == 2 else (-1, 0)
    require(count == given.shape[0] and width % 4 == 0, f"expected deltas of [count, 4 * classes], not {moves!r}")
    _require_positive("the scale", scale)
    require(len(weights) == 4 and all(weights), "expected four weights that are not zero")
    corners, steps = real(given)[:, None] / scale, real(moves).reshape(count, width // 4, 4)
    sides = _moved(
        [corners[..., side] for side in range(4)],
        [steps[..., side] / weight for side, weight in enumerate(weights)],
        [extent / scale for extent in _size("the image's size", image_size)],
        clip,
        float(bool(correct_coordinates)),
    )
    return stored_like(given, nn.stack(sides, -1).reshape(count, width) * (scale if apply_scale else 1))


def generate_proposals(
    scores: Operand,
    deltas: Operand,
    anchors: Operand,
    image_size: Sequence[float],
    *,
    image_scale: float = 1.0,
    spatial_scale: float = 1.0,
    pre_nms_count: int = 6000,
    post_nms_count: int = 300,
    nms_threshold: float = 0.7,
    min_size: float = 16.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The best regions of one image, from scores [1, height, width, A], deltas [1, height, width, 4 * A] and anchors
    [A, 4], which repeat every 1 / spatial_scale pixels.

    Gives regions [limit, 5] as `roi_align` takes them, their scores [limit], and how many are valid, as uint32 [1].
    The rest are zeros. The limit is the least of the two counts and the number of boxes. A region's score is positive,
    and its sides are at least min_size * image_scale.
    """
    ranks, moves, shapes = (Tensor(value_of(x)) for x in (scores, deltas, anchors))
    require_kind("the scores", ranks, "F32", "F16", "QASYMM8")
    alike = moves.dtype == ranks.dtype and bool(moves.quantization) == bool(ranks.quantization)
    require(alike, "the scores and the deltas must have one type")
    if ranks.quantization:
        require_eighths("the anchors", shapes, "QSYMM16")
    else:
        require(shapes.dtype == ranks.dtype, "float scores and the anchors must have one type")
    require(ranks.ndim == 4 and ranks.shape[0] == 1, f"expected the scores of one image, not {list(ranks.shape)}")
    _, height, width, count = value_of(ranks).type.static_shape
    require(
        (moves.shape, shapes.shape) == ((1, height, width, 4 * count), (count, 4)),
        f"the deltas {list(moves.shape)} and anchors {list(shapes.shape)} do not fit the scores {list(ranks.shape)}",
    )
    _require_positive("the scales", image_scale, spatial_scale)
    total = height * width * count
    limit = min(operator.index(pre_nms_count), operator.index(post_nms_count), total)
    require(limit > 0, "the counts must be positive, and there must be anchors")

    shifts = np.arange(width)[:, None] / spatial_scale, np.arange(height)[:, None, None] / spatial_scale
    corners = [nn.broadcast_to(real(shapes)[:, n] + shifts[n % 2], (height, width, count)) for n in range(4)]
    steps = real(moves).reshape(total, 4)
    sides = _moved(
        [corner.reshape(total) for corner in corners],
        [steps[:, side] for side in range(4)],
        _size("the image's size", image_size),
    )
    left, top, right, bottom = (real(x.quantize("uint16", EIGHTHS)) if ranks.quantization else x for x in sides)
    # A box includes its last pixel.
    is_large = nn.minimum(right - left, bottom - top) + 1 >= min_size * image_scale
    areas = nn.stack([left, top, right + 1, bottom + 1]).T[None]
    candidates = nn.where(is_large, real(ranks).reshape(total), 0)[None, None]
    suppression = NonMaxSuppression(limit, float(nms_threshold), score_threshold=0)
    indices, taken, valid = (Tensor(x)[0] for x in apply_many(suppression, value_of(areas), value_of(candidates)))
    is_valid = nn.constant(np.arange(limit), "int32") < valid
    chosen = nn.take(nn.stack([left, top, right, bottom]), indices[0], 1)
    regions = nn.pad(nn.where(is_valid, chosen, 0).T, [(0, 0), (1, 0)])
    regions = regions.quantize("uint16", EIGHTHS) if ranks.quantization else regions.astype(ranks.dtype)
    return regions, stored_like(ranks, taken[0]), valid.astype("uint32")


def prior_box(
    feature_size: Sequence[int],
    image_size: Sequence[float],
    min_sizes: Sequence[float],
    variances: Sequence[float],
    *,
    offset: float = 0.5,
    flip: bool = True,
    clip: bool = False,
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    steps: Sequence[float] = (0, 0),
) -> Tensor:
    """SSD's anchors as float32 [2, 4 * boxes]: their corners as shares of the image, and their variances.

    For each of `min_sizes`, a cell of the feature map has a square, one of side sqrt(min_size * max_size), and a box
    for each aspect ratio, followed with `flip` by its inverse. Centers are `steps` (down, across) apart, by default
    evenly over the image, and start `offset` steps in. There is one variance, or four. It takes no array.
    """
    (height, width), image = integers(feature_size, 2), _size("the image's size", image_size)
    _require_positive("the feature map's size", height, width)
    require(len(min_sizes) > 0, "a minimum size is needed")
    _require_positive("the sizes, ratios and variances", *min_sizes, *max_sizes, *aspect_ratios, *variances)
    require(len(variances) in (1, 4), f"expected one variance or four, not {len(variances)}")
    require(len(max_sizes) in (0, len(min_sizes)), "there must be a maximum size for each minimum size, or none")
    require(all(map(operator.le, min_sizes, max_sizes)), "a maximum size is less than its minimum size")
    require(len(steps) == 2 and min(steps) >= 0, "expected two steps that are not negative")
    down, across = steps if all(steps) else (image[0] / height, image[1] / width)

    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - other) >= _SAME_RATIO for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sizes = []
    for number, side in enumerate(min_sizes):
        sizes += [(side, side), *[(math.sqrt(side * largest),) * 2 for largest in max_sizes[number : number + 1]]]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    # First, since it refuses a result that is too large before any table is made.
    spreads = nn.broadcast_to(nn.constant(variances, "float32"), (height, width, len(sizes), 4))
    rows = nn.constant(np.outer((np.arange(height) + offset) * down, [0, 1, 0, 1]))[:, None, None]
    columns = nn.constant(np.outer((np.arange(width) + offset) * across, [1, 0, 1, 0]))[:, None]
    corners = (rows + columns + np.hstack([np.negative(sizes), sizes]) / 2) / np.tile(image[::-1], 2)
    return nn.stack([nn.clip(corners, 0, 1) if clip else corners, spreads]).reshape(2, -1)


def _moved(
    corners: Sequence[Tensor],
    deltas: Sequence[Tensor],
    image_size: Sequence[float],
    clip: float = LARGEST_GROWTH,
    shrink: float = 0,
) -> list[Tensor]:
    """The four sides of boxes that include their last pixel, from their four sides and four deltas."""
    lows, highs = [], []
    for axis, extent in enumerate(reversed(image_size)):
        length = corners[axis + 2] - corners[axis] + 1
        center = deltas[axis] * length + (corners[axis] + 0.5 * length)
        half = 0.5 * nn.exp(nn.minimum(deltas[axis + 2], clip)) * length
        last = max(math.floor(extent + 0.5) - 1, 0)
        lows.append(nn.clip(center - half, 0, last))
        highs.append(nn.clip(center + half - shrink, 0, last))
    return lows + highs


def _size(what: str, size: Sequence[float]) -> list[float]:
    require(len(size) == 2, f"{what} must be (height, width), not {size!r}")
    _require_positive(what, *size)
    return list(map(float, size))


def _require_positive(what: str, *numbers: float) -> None:
    require(all(0 < number < math.inf for number in numbers), f"{what} must be positive and finite")
