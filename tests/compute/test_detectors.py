"""Boxes, regions and unpooling, each against its definition in plain loops."""

import itertools
import math

import numpy as np
import pytest

import ulna
from ulna import Quantization, compute
from ulna.compute import TensorInfo

EIGHTHS, CODES = Quantization(0.125), Quantization(0.25, 100)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def info(array, quantization=None):
    return TensorInfo(array.shape, array.dtype, quantization)


def real(codes, quantization):
    return (codes.astype(float) - quantization.zero_point) * quantization.scale


def some_boxes(random, count, reach):
    corners = random.uniform(0, reach, (count, 2))
    return np.hstack([corners, corners + random.uniform(0, reach, (count, 2))])


def moved(box, delta, size, clip=math.log(62.5), shrink=0):  # noqa: B008
    width, height = box[2] - box[0] + 1, box[3] - box[1] + 1
    x, y = box[0] + width / 2 + delta[0] * width, box[1] + height / 2 + delta[1] * height
    width, height = width * math.exp(min(delta[2], clip)), height * math.exp(min(delta[3], clip))
    sides = [x - width / 2, y - height / 2, x + width / 2 - shrink, y + height / 2 - shrink]
    return np.clip(sides, 0, [size[1] - 1, size[0] - 1] * 2)


def test_bounding_box_transform(backend, random):
    boxes, deltas = some_boxes(random, 9, 60).astype("f"), random.normal(size=(9, 12)).astype("f")
    settings = {"scale": 2, "apply_scale": True, "weights": (4, 5, 2, 1), "correct_coordinates": True, "clip": 0.5}
    got = compute.bounding_box_transform(boxes, deltas, (91, 120), **settings, **backend)
    expected = [
        [2 * moved(box / 2, delta / [4, 5, 2, 1], (46, 60), 0.5, 1) for delta in row.reshape(3, 4)]
        for box, row in zip(boxes, deltas, strict=True)
    ]
    np.testing.assert_allclose(got, np.reshape(expected, (9, 12)), atol=1e-4)


def test_a_quantized_bounding_box_transform(backend, random):
    boxes, deltas = (8 * some_boxes(random, 9, 60)).astype("u2"), random.integers(96, 104, (9, 4), "u1")
    transform = compute.bounding_box_transform.configure(info(boxes, EIGHTHS), info(deltas, CODES), (90, 99), **backend)
    assert transform.outputs == (info(boxes, EIGHTHS),)
    expected = [moved(box / 8, delta, (90, 99)) for box, delta in zip(boxes, real(deltas, CODES), strict=True)]
    np.testing.assert_allclose(transform(boxes, deltas), 8 * np.array(expected), atol=0.501)


def proposals(scores, deltas, anchors, limit, rounded):
    """For an image of 60 by 80, anchors 16 apart, sides of at least 12, and overlaps of at most 0.3."""
    candidates, kept = [], []
    for _, y, x, n in np.ndindex(scores.shape):
        box = rounded(moved(anchors[n] + 16 * np.array([x, y, x, y]), deltas[0, y, x, 4 * n :], (60, 80)))
        if scores[0, y, x, n] > 0 and min(box[2:] - box[:2]) + 1 >= 12:
            candidates.append((scores[0, y, x, n], box))

    def overlap(a, b):
        shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + 1, 0))
        return shared / (np.prod(a[2:] - a[:2] + 1) + np.prod(b[2:] - b[:2] + 1) - shared)

    for score, box in sorted(candidates, key=lambda candidate: -candidate[0]):
        if len(kept) < limit and all(overlap(box, other[2:]) <= 0.3 for other in kept):
            kept.append(np.array([score, 0, *box]))
    table = np.vstack([kept, np.zeros((limit - len(kept), 6))])
    return table[:, 1:], table[:, 0], len(kept)


@pytest.mark.parametrize(("is_quantized", "limit"), [(False, 50), (True, 5)])
def test_generate_proposals(backend, random, is_quantized, limit):
    codes = random.integers(60, 256, (1, 4, 5, 3), "u1"), random.integers(97, 104, (1, 4, 5, 12), "u1")
    anchors = np.int16([[-8, -8, 23, 23], [0, -16, 15, 31], [2, 2, 13, 13]])
    numbers = [*(real(array, CODES).astype("f") for array in codes), anchors.astype("f")]
    arrays = [*codes, 8 * anchors] if is_quantized else numbers
    infos = map(info, arrays, [CODES, CODES, EIGHTHS] if is_quantized else [None] * 3)
    settings = {"spatial_scale": 1 / 16, "image_scale": 2, "min_size": 6, "nms_threshold": 0.3, "post_nms_count": limit}
    regions, scores, count = compute.generate_proposals.configure(*infos, (60, 80), **settings, **backend)(*arrays)
    expected = proposals(*numbers, limit, (lambda box: np.floor(8 * box + 0.5) / 8) if is_quantized else np.array)
    assert (count.dtype, count.tolist()) == (np.uint32, [expected[2]])
    assert is_quantized or 5 < expected[2] < limit
    np.testing.assert_allclose(regions / 8 if is_quantized else regions, expected[0], atol=1e-4)
    np.testing.assert_array_equal(real(scores, CODES) if is_quantized else scores, expected[1])


@pytest.mark.parametrize(("clip", "steps", "variances"), [(False, (0, 0), [0.1]), (True, (7, 9), [1, 2, 3, 4])])
def test_prior_box(backend, clip, steps, variances):
    settings = {"max_sizes": [16, 25], "aspect_ratios": [4, 1, 0.25], "offset": 0.25, "clip": clip, "steps": steps}
    got = compute.prior_box((2, 3), (20, 36), [4, 16], variances, **settings, **backend)
    down, across = steps if clip else (10, 12)
    sizes, expected = [(4, 4), (8, 8), (8, 2), (2, 8), (16, 16), (20, 20), (32, 8), (8, 32)], []
    for row, column, (width, height) in itertools.product(range(2), range(3), sizes):
        x, y = (column + 0.25) * across, (row + 0.25) * down
        expected += [(x - width / 2) / 36, (y - height / 2) / 20, (x + width / 2) / 36, (y + height / 2) / 20]
    np.testing.assert_allclose(got, [np.clip(expected, 0, 1) if clip else expected, np.resize(variances, 192)], 1e-6)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_roi_pool(backend, random, is_quantized):
    codes = random.integers(0, 256, (2, 9, 11, 5), "u1")
    pixels = real(codes, CODES).astype("f")
    regions = np.uint16(
        [[0, 0, 0, 21, 17], [1, 5, 3, 14, 12], [1, 9, 9, 9, 4], [0, 15, 11, 60, 40], [1, 99, 0, 120, 9]]
    )
    expected = np.zeros((5, 2, 4, 5))
    for n, row, column in np.ndindex(5, 2, 4):
        image, left, top, right, bottom = regions[n].tolist()
        x, y, width, height = (math.floor(v / 2 + 0.5) for v in (left, top, right - left, bottom - top))
        rows = [y + edge * max(height, 1) // 2 for edge in (row, row + 1)]
        columns = [x + edge * max(width, 1) // 4 for edge in (column, column + 1)]
        cell = pixels[image, slice(*rows), slice(*columns)]
        expected[n, row, column] = cell.max((0, 1)) if cell.size else 0
    x, own = (codes, CODES) if is_quantized else (pixels, None)
    got = compute.roi_pool.configure(info(x, own), info(regions), (2, 4), scale=0.5, **backend)(x, regions)
    np.testing.assert_array_equal(real(got, CODES) if is_quantized else got, expected)


def test_a_quantized_roi_align_of_planes_gives_their_values_at_the_cells_centers(backend):
    def planes(image, y, x):
        return np.stack([3 * y - 2 * x + 40 * image, x + y - 50 + 0 * image], -1)

    codes, own, output = planes(*np.indices((2, 9, 11))).astype("i1"), Quantization(0.5, -3), Quantization(0.4, 7)
    regions = np.uint16([[1, 5, 9, 70, 60], [0, 16, 3, 41, 33]])
    align = compute.roi_align.configure(
        info(codes, own), info(regions, EIGHTHS), (2, 3), quantization=output, **backend
    )
    got = align(codes, regions)
    for n, row, column in np.ndindex(2, 2, 3):
        left, top, right, bottom = regions[n, 1:] / 8
        center = top + (bottom - top) * (row + 0.5) / 2, left + (right - left) * (column + 0.5) / 3
        expected = real(planes(int(regions[n, 0]), *center), own) / 0.4 + 7
        np.testing.assert_allclose(got[n, row, column], expected, atol=0.501)


@pytest.mark.parametrize(("method", "dtype"), [("bilinear", "u1"), ("nearest", "f2")])
def test_crop_resize(backend, random, method, dtype):
    x, images = random.integers(0, 256, (2, 9, 13, 3)).astype(dtype), np.int32([1, 0, 1, 0])
    boxes = np.float32([[0, 0, 1, 1], [0.9, 0.2, 0.3, 0.6], [-0.3, 1.2, 0.4, 0.7], [0.5, 0.5, 0.5, 0.5]])
    got = compute.crop_resize(x, boxes, images, (4, 8), method=method, extrapolation=-7, **backend)
    assert got.dtype == np.float32
    padded = np.pad(x.astype(float), [(0, 0), (9, 9), (9, 9), (0, 0)], constant_values=-7)
    for box, image, resized in zip(boxes, images, got, strict=True):
        top, left, bottom, right = np.floor(box * [8, 12, 8, 12] + 0.5).astype(int) + 9
        rows, columns = (
            np.linspace(a, b, abs(b - a) + 1).round().astype(int) for a, b in [(top, bottom), (left, right)]
        )
        crop = np.pad(padded[image][np.ix_(rows, columns)], [(0, 1), (0, 1), (0, 0)], constant_values=-7)
        for row, column in np.ndindex(4, 8):
            (y, down), (at, across) = divmod(row * len(rows), 4), divmod(column * len(columns), 8)
            weights = np.outer([4 - down, down], [8 - across, across])[..., None] / 32
            blend = (crop[y : y + 2, at : at + 2] * weights).sum((0, 1))
            np.testing.assert_allclose(resized[row, column], blend if method == "bilinear" else crop[y, at], atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "own", "size", "stride", "pad"),
    [("f", None, 2, 2, 0), ("u1", CODES, 3, 2, 1)],
    ids=["2x2", "overlapping"],
)
def test_pooling_with_indices_and_unpooling(backend, random, dtype, own, size, stride, pad):
    x = random.integers(90, 99, (2, 4 + pad, 6 + pad, 3)).astype(dtype)
    window = {"strides": stride, "padding": pad, **backend}
    pooled, indices = compute.max_pool_with_indices.configure(info(x, own), size, **window)(x)
    expected = np.full_like(x, 100 if own else 0)
    for image, row, column, channel in np.ndindex(pooled.shape):
        rows, columns = (range(max(n * stride - pad, 0), n * stride - pad + size) for n in (row, column))
        places = [(image, y, at, channel) for y in rows for at in columns if y < x.shape[1] and at < x.shape[2]]
        best = max(places, key=x.__getitem__)
        assert pooled[image, row, column, channel] == x[best]
        assert indices[image, row, column, channel] == np.ravel_multi_index(best[1:], x.shape[1:])
        expected[best] = x[best]
    unpool = compute.max_unpool.configure(info(pooled, own), info(indices), size, **window)
    np.testing.assert_array_equal(unpool(pooled, indices), expected, strict=True)


def test_an_index_out_of_range_fails_the_run(backend):
    x = np.ones((1, 1, 1, 1), "f")
    with pytest.raises(ulna.InputError):
        compute.max_unpool(x, np.full(x.shape, 4, "u4"), **backend)
    with pytest.raises(ulna.InputError):
        compute.roi_pool(x, np.uint16([[1, 0, 0, 1, 1]]), 1, **backend)
    with pytest.raises(ulna.InputError):
        compute.crop_resize(x, np.float32([[0, 0, 1, 1]]), np.int32([-1]), 1, method="nearest", **backend)


IMAGES, BOXES, BYTES = TensorInfo((1, 4, 4, 2)), TensorInfo((2, 4)), TensorInfo((1, 4, 4, 2), "uint8", CODES)
DELTAS, INDICES = TensorInfo((1, 4, 4, 8)), TensorInfo((2,), "int32")


@pytest.mark.parametrize(
    ("name", "arguments", "parameters", "reason"),
    [
        ("bounding_box_transform", [BOXES, TensorInfo((2, 6)), (9, 9)], {}, "4 * classes"),
        ("bounding_box_transform", [BOXES, TensorInfo((3, 4)), (9, 9)], {}, "4 * classes"),
        ("bounding_box_transform", [BOXES, TensorInfo((2, 4), "float16"), (9, 9)], {}, "one type"),
        ("bounding_box_transform", [BOXES, BOXES, (9, 9)], {"scale": 0}, "positive"),
        ("bounding_box_transform", [TensorInfo((2, 4), "uint16", CODES), BOXES, (9, 9)], {}, "0.125"),
        ("generate_proposals", [TensorInfo((2, 4, 4, 2)), DELTAS, BOXES, (9, 9)], {}, "one image"),
        ("generate_proposals", [IMAGES, IMAGES, BOXES, (9, 9)], {}, "do not fit"),
        ("generate_proposals", [BYTES, BYTES, BOXES, (9, 9)], {}, "QSYMM16"),
        ("generate_proposals", [IMAGES, DELTAS, BOXES, (9, 9)], {"post_nms_count": 0}, "positive"),
        ("prior_box", [2, (9, 9), [4], [1, 2]], {}, "one variance or four"),
        ("prior_box", [2, (9, 9), [4], [1]], {"max_sizes": [3]}, "less than"),
        ("prior_box", [2, (9, 9), [4], [1]], {"max_sizes": [5, 6]}, "for each minimum"),
        ("prior_box", [2, (9, 9), [4], [1]], {"steps": (-1, 1)}, "not negative"),
        ("prior_box", [10**10, (9, 9), [4], [1]], {}, "too large"),
        ("crop_resize", [IMAGES, BOXES, INDICES, 10**10], {}, "too large"),
        ("roi_align", [BYTES, TensorInfo((2, 5)), 2], {}, "QASYMM16"),
        ("roi_align", [IMAGES, TensorInfo((2, 5)), 2], {"quantization": CODES}, "quantized input"),
        ("roi_pool", [IMAGES, TensorInfo((2, 5)), 2], {}, "U16"),
        ("roi_pool", [IMAGES, TensorInfo((2, 4), "uint16"), 2], {}, "[count, 5]"),
        ("roi_pool", [IMAGES, TensorInfo((2, 5), "uint16"), (0, 2)], {}, "positive"),
        ("crop_resize", [BYTES, BOXES, INDICES, 2], {}, "QASYMM8 is none of"),
        ("crop_resize", [IMAGES, TensorInfo((3, 4)), INDICES, 2], {}, "for each index"),
        ("crop_resize", [IMAGES, BOXES, INDICES, 2], {"method": "area"}, "'bilinear', 'nearest'"),
        ("max_unpool", [IMAGES, IMAGES], {}, "U32"),
        ("max_unpool", [IMAGES, TensorInfo((1, 4, 4, 1), "uint32")], {}, "do not fit"),
        ("max_pool_with_indices", [IMAGES], {"padding": 2}, "less than a window"),
    ],
)
def test_refusals(name, arguments, parameters, reason):
    assert reason in getattr(compute, name).validate(*arguments, **parameters).reason
