"""What a model receives for an image file."""

import numpy as np
import pytest
from PIL import Image

from support.command_line import ulna_command, write_echo
from support.tflite_files import Tensor
from ulna import InputError, TensorSpec
from ulna.cli.images import Imaging

PIXELS = np.arange(60, dtype=np.uint8).reshape(4, 5, 3) * 4
GREY = PIXELS[..., 0]


@pytest.fixture
def fed(tmp_path):
    def run(image, shape, dtype="uint8", *options, quantization=(), file="image.png", **saving):
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(tmp_path / file, **saving)
        model = write_echo(tmp_path, Tensor(dtype, shape, *quantization, name="x"))
        outcome = ulna_command(
            "run", model, tmp_path / file, "-o", tmp_path / "out.npz", "--backends=reference", *options
        )
        assert outcome.status == 0, outcome.err
        with np.load(tmp_path / "out.npz") as saved:
            return saved["x out"]

    return run


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (PIXELS, PIXELS[None]),
        (PIXELS, PIXELS),
        (PIXELS, PIXELS.transpose(2, 0, 1)[None]),
        (PIXELS, PIXELS.transpose(2, 0, 1)),
        (PIXELS, np.dstack([PIXELS, np.full_like(GREY, 255)])[None]),
        (GREY, np.dstack([GREY] * 3)[None]),
        (np.dstack([GREY] * 3), GREY[None, ..., None]),
        (GREY, GREY[None, None]),
        (GREY, GREY[None]),
        (GREY, GREY),
        (GREY.astype(np.uint16) * 257, np.dstack([GREY] * 3)[None]),
        (GREY > 100, 255 * (GREY > 100)[None, ..., None]),
    ],
)
def test_channels_and_layout(fed, image, expected):
    np.testing.assert_array_equal(fed(image, expected.shape), expected)


def test_a_layout_settles_an_ambiguous_shape(fed):
    square = PIXELS[:3, :3]
    np.testing.assert_array_equal(fed(square, (1, 3, 3, 3))[0], square)
    np.testing.assert_array_equal(fed(square, (1, 3, 3, 3), "uint8", "--layout", "NCHW")[0], square.transpose(2, 0, 1))


def test_palette(fed):
    image = Image.fromarray(np.uint8([[0, 1], [2, 1]]))
    image.putpalette([10, 20, 30, 40, 50, 60, 0, 0, 0])
    assert fed(image, (2, 2, 3), transparency=2).tolist() == [[[10, 20, 30], [40, 50, 60]], [[255] * 3, [40, 50, 60]]]


def test_transparency_is_laid_over_white(fed):
    image = np.uint8([[[0, 0, 0, 0], [9, 8, 7, 255]], [[0, 0, 0, 51], [0, 0, 0, 255]]])
    assert fed(image, (2, 2, 3)).tolist() == [[[255] * 3, [9, 8, 7]], [[204] * 3, [0] * 3]]
    np.testing.assert_array_equal(fed(image, (2, 2, 4)), image)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_exif_rotation(fed, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    np.testing.assert_array_equal(fed(np.rot90(PIXELS, turns), (4, 5, 3), exif=exif), PIXELS)


def test_stretching_and_cropping(fed):
    stripes = np.repeat(np.uint8([[0, 100, 200]]), 40, axis=1).repeat(20, axis=0)
    assert fed(stripes, (2, 9))[0, 1::3].tolist() == pytest.approx([0, 100, 200], abs=2)
    assert fed(stripes, (8, 8), "uint8", "--crop").tolist() == [[100] * 8] * 8


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--normalize signed", PIXELS / 127.5 - 1),
        ("--normalize unit", PIXELS / 255),
        ("--normalize raw --bgr", PIXELS[..., ::-1]),
        ("--normalize imagenet", (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("--normalize imagenet --bgr", ((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[..., ::-1]),
        ("--mean 1,2,3 --std 2", (PIXELS - [1.0, 2, 3]) / 2),
    ],
)
def test_normalization(fed, options, expected):
    np.testing.assert_allclose(fed(PIXELS, (4, 5, 3), "float32", *options.split()), expected, atol=1e-6)


def test_quantized_inputs(fed):
    np.testing.assert_array_equal(fed(PIXELS, (4, 5, 3), "int8", quantization=(0.0187, -14)), PIXELS.astype(int) - 128)
    np.testing.assert_array_equal(fed(PIXELS, (4, 5, 3), "uint8", quantization=(1 / 128, 128)), PIXELS)
    normalized = fed(PIXELS, (4, 5, 3), "int8", "--mean", "100", "--std", "4", quantization=(0.5, 3))
    np.testing.assert_array_equal(normalized, PIXELS.astype(int) // 2 - 47)


def test_sizes_that_vary_stay_the_images_own(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "image.png")
    array = Imaging().read(tmp_path / "image.png", TensorSpec("x", np.dtype("uint8"), ("n", 3, "h", "w")))
    np.testing.assert_array_equal(array, PIXELS.transpose(2, 0, 1)[None])
    with pytest.raises(InputError, match="--layout"):
        Imaging().read(tmp_path / "image.png", TensorSpec("x", np.dtype("uint8"), ("n", "a", "b", "c")))


def test_refusals(tmp_path):
    image, model = tmp_path / "image.png", write_echo(tmp_path, Tensor("float32", (1, 4, 5, 3), name="x"))
    Image.fromarray(PIXELS).save(image)
    ulna_command("run", model, image).assert_refused("--normalize signed", "unit", "raw", "imagenet", status=2)
    ulna_command("run", model, image, "--mean", "1,2").assert_refused("3 channel(s)")
    ulna_command("run", model, model).assert_refused("is not an image")
    ulna_command("run", write_echo(tmp_path, Tensor("float32", (1, 640), name="x")), image).assert_refused("[1, 640]")
    image.write_bytes(image.read_bytes()[:50])
    model = write_echo(tmp_path, Tensor("uint8", (4, 5), name="x"))
    ulna_command("run", model, image).assert_refused("cannot read the image")
