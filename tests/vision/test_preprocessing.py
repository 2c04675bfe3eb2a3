"""`ulna.preprocess`, against OpenCV."""

import cv2
import numpy as np
import pytest

import ulna
from support.float_networks import classifier, pictures
from support.opencl_devices import require_device
from ulna import builder as nn

SHAPES = [(54, 96), (2, 2), (40, 14), (6, 300)]
CONVERSIONS = {
    "rgb": cv2.COLOR_BGR2RGB,
    "grey": cv2.COLOR_GRAY2BGR,
    "nv12": cv2.COLOR_YUV2BGR_NV12,
}


def echo(shape, dtype="uint8", quantization=None):
    return nn.graph(nn.input("x", shape, dtype, quantization).reshape(shape))


def frame_of(colours, height, width):
    """NV12 is smooth and far from saturating, where it matters whether colours are converted first or last."""
    random = np.random.default_rng(height)
    if colours != "nv12":
        return random.integers(0, 256, (height, width, 3)[: 2 if colours == "grey" else 3], np.uint8)
    rows, columns = np.indices((height // 2, width // 2)) / 2
    chroma = np.dstack([110 + rows, 140 - columns / 2]).reshape(-1, width)
    return np.vstack([random.integers(90, 170, (height, width)), chroma]).astype(np.uint8)


def by_opencv(frame, colours, size, fit, grey):
    """As BGR."""
    image = cv2.cvtColor(frame, CONVERSIONS[colours]) if colours in CONVERSIONS else frame
    ratios = np.divide(size, image.shape[:2])
    scales = {"stretch": ratios, "crop": ratios.max(), "letterbox": ratios.min()}[fit]
    height, width = np.maximum(np.floor(scales * np.array(image.shape[:2]) + 0.5), 1).astype(int)
    image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    top, left = abs(size[0] - height) // 2, abs(size[1] - width) // 2
    if fit == "letterbox":
        image = np.pad(image, ((top, size[0]), (left, size[1]), (0, 0)), constant_values=114)[: size[0], : size[1]]
    else:
        image = image[top : top + size[0], left : left + size[1]]
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None] if grey else image


@pytest.mark.parametrize(
    ("colours", "fit", "channels"),
    [
        ("rgb", "stretch", 3),
        ("bgr", "letterbox", 3),
        ("grey", "crop", 3),
        ("nv12", "letterbox", 3),
        ("rgb", "crop", 1),
        ("bgr", "stretch", 1),
        ("grey", "letterbox", 1),
        ("nv12", "crop", 1),
    ],
)
def test_frames_of_any_size_match_opencv(colours, fit, channels):
    graph = ulna.preprocess(echo([1, 20, 23, channels]), colours, fit=fit, bgr=True)
    native, reference = (ulna.load(graph, backends=[backend], threads=2) for backend in ("cpu", "reference"))
    for shape in SHAPES + [(1, 1), (7, 1)] * (colours != "nv12"):
        frame = frame_of(colours, *shape)
        pixels = native.run(frame)["output"]
        np.testing.assert_array_equal(pixels, reference.run(frame)["output"])
        wanted = by_opencv(frame, colours, (20, 23), fit, channels == 1)
        np.testing.assert_allclose(pixels[0].astype(int), wanted, atol=4 if colours == "nv12" else 2)


@pytest.mark.parametrize("layout", [(1, 3, 4, 40), (1, 4, 40, 3)])
def test_a_wide_input_is_normalized_within_the_kernel(layout):
    graph, frame = ulna.preprocess(echo(layout, "float32"), normalize="imagenet"), frame_of("rgb", 4, 40)
    result = ulna.load(graph, backends=["cpu"]).run(frame)["output"][0]
    wanted = (frame / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(result, wanted if layout[3] == 3 else wanted.transpose(2, 0, 1), atol=1e-5)


def test_opencl_gives_the_same_pixels(thorough):
    if not thorough:
        pytest.skip("PoCL takes seconds to compile it, so it runs only with --thorough")
    require_device()
    graph, frame = ulna.preprocess(echo([1, 20, 23, 3]), "nv12", fit="letterbox"), frame_of("nv12", 54, 96)
    device, reference = (ulna.load(graph, backends=[backend]).run(frame) for backend in ("opencl", "reference"))
    np.testing.assert_array_equal(device["output"], reference["output"])


@pytest.mark.parametrize(
    ("model", "options", "wanted"),
    [
        (echo([1, 4, 5, 3], "float32"), {"normalize": "signed"}, lambda x: x[None] / 127.5 - 1),
        (
            echo(["n", 3, 4, 5], "float16"),
            {"mean": [1, 2, 3], "std": 4},
            lambda x: ((x - [1, 2, 3]) / 4).transpose(2, 0, 1)[None],
        ),
        (echo([3, 4, 5], "float32"), {"normalize": "raw", "layout": "nchw"}, lambda x: x.transpose(2, 0, 1)),
        (echo([1, 4, 5, 3], "int8", ulna.Quantization(0.3, 5)), {}, lambda x: x[None] - 128),
        (echo([1, 4, 5, 3], "int16", ulna.Quantization(0.5)), {"normalize": "raw"}, lambda x: x[None] * 2),
        (echo([1, 4, 5, 3], "int32"), {}, lambda x: x[None]),
        (
            echo([1, 4, 5, 3], "float32"),
            {"normalize": "imagenet", "bgr": True},
            lambda x: ((x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[None, ..., ::-1],
        ),
    ],
)
def test_pixels_take_the_form_of_the_input(model, options, wanted):
    frame = frame_of("rgb", 4, 5)
    result = ulna.load(ulna.preprocess(model, **options), backends=["cpu"]).run(frame)["output"]
    assert result.dtype == model.inputs[0].dtype
    np.testing.assert_allclose(result, wanted(frame.astype(float)), atol=1e-5)


def test_it_fuses_with_a_quantized_model_and_is_saved(tmp_path):
    quantized = ulna.quantize(classifier(), pictures(8))
    ulna.save(ulna.preprocess(quantized, "bgr", normalize="unit"), tmp_path / "model.ulna")
    model, frame = ulna.load(tmp_path / "model.ulna", backends=["cpu"]), frame_of("bgr", 12, 12)
    pixels = (frame[None, ..., ::-1] * np.float32(1 / 255)).astype(np.float32)
    wanted = ulna.load(quantized, backends=["reference"]).run(pixels)
    np.testing.assert_allclose(model.run(frame)["scores"], wanted["scores"], atol=1e-4)
    with pytest.raises(ulna.InputError, match="takes frames already"):
        ulna.preprocess(tmp_path / "model.ulna")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_frame_that_cannot_be_nv12_is_refused(backend):
    model = ulna.load(ulna.preprocess(echo([1, 4, 5, 3]), "nv12"), backends=[backend])
    for shape in [(4, 4), (6, 5), (0, 4)]:
        with pytest.raises(ulna.Error):
            model.run(np.zeros(shape, np.uint8))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (echo([1, 4, 5, 3], "float32"), {}, "does not say how to scale pixels"),
        (echo([1, 4, 5, 3], "float32"), {"mean": [1, 2]}, "for 3 channel"),
        (echo([1, 4, 5, 3], "float32"), {"std": 0}, "cannot be normalized"),
        (echo([1, 4, 5, 3]), {"normalize": "unit"}, "has no scale"),
        (echo([1, 4, 5, 3]), {"frame": "yuyv"}, "frame must be one of rgb, bgr, grey, nv12"),
        (echo([1, 4, 5, 3]), {"input": "y"}, "there is no input 'y'"),
        (echo([1, 4, 5, 3]), {"fill": 256}, "fill must be"),
        (echo([1, "h", "w", 3]), {}, "no size of its own"),
        (echo([1, 10]), {}, "no input has the shape of an image"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ulna.Error, match=message):
        ulna.preprocess(model, **options)
