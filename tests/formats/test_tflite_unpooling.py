"""MediaPipe's pooling with indices, and its unpooling. LiteRT has neither, so plain loops are the oracle."""

import struct

import numpy as np
import pytest

import ulna
from support.tflite_files import Layer, Subgraph, Tensor, build, pack

SAME, VALID = 1, 2


def model(shape, size, strides, padding, unpools):
    stored = struct.pack("<6i", padding, *strides[::-1], *size[::-1], 0) + bytes(16)
    pooled, indices, y = (Tensor("float32", name=name) for name in ("pooled", "indices", "y"))
    layers = [Layer("MaxPoolingWithArgmax2D", [Tensor("float32", shape)], [pooled, indices], custom_options=stored)]
    layers += [Layer("MaxUnpooling2D", [pooled, indices], [y], custom_options=stored)] * unpools
    return pack(build(Subgraph(layers, outputs=[pooled, indices, *[y] * unpools])))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("size", "strides", "padding", "before", "space"),
    [
        ((2, 3), (2, 3), VALID, (0, 0), (2, 2)),
        ((2, 2), (2, 2), SAME, (0, 0), (3, 4)),
        ((3, 3), (2, 1), SAME, (1, 1), (3, 7)),
    ],
)
def test_pooling_and_unpooling(backend, size, strides, padding, before, space):
    x = np.random.default_rng(0).integers(-5, 0, (2, 5, 7, 3)).astype(np.float32)  # With ties, and below any padding.
    results = ulna.load(model(x.shape, size, strides, padding, size == strides), backends=[backend]).run(x)
    assert results["pooled"].shape == (2, *space, 3)
    spread = np.zeros((2, space[0] * size[0], space[1] * size[1], 3), np.float32)
    for item, row, column, channel in np.ndindex(results["pooled"].shape):
        top, left = row * strides[0] - before[0], column * strides[1] - before[1]
        taps = [(i, j) for i, j in np.ndindex(size) if 0 <= top + i < 5 and 0 <= left + j < 7]
        i, j = taps[np.argmax([x[item, top + i, left + j, channel] for i, j in taps])]
        assert results["pooled"][item, row, column, channel] == x[item, top + i, left + j, channel]
        assert results["indices"][item, row, column, channel] == pytest.approx(i * size[1] + j + 0.1)
        spread[item, row * size[0] + i, column * size[1] + j, channel] = x[item, top + i, left + j, channel]
    if size == strides:
        np.testing.assert_array_equal(results["y"], spread)


def test_unpooling_windows_that_overlap_is_refused():
    with pytest.raises(ulna.UnsupportedError, match="strides equal to the window"):
        ulna.load(model((1, 4, 4, 1), (3, 3), (2, 2), SAME, True))
