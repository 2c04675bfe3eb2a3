"""Resizing in the modes that ONNX adds, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import ulna
from support.single_operators import assert_stores, compiled, element, on_both_backends, real, run, sample
from ulna.graph import Element
from ulna.graph.dimensions import symbol
from ulna.ops.resize import Coordinates, Interpolation, Nearest, Resize

FLOAT = element("float32")
COORDINATES = {
    Coordinates.ASYMMETRIC: "asymmetric",
    Coordinates.HALF_PIXEL: "half_pixel",
    Coordinates.HALF_PIXEL_OR_ORIGIN: "pytorch_half_pixel",
    Coordinates.HALF_PIXEL_SYMMETRIC: "half_pixel_symmetric",
    Coordinates.ALIGN_CORNERS: "align_corners",
    Coordinates.REGION: "tf_crop_and_resize",
}
NEAREST = {
    Nearest.FLOOR: "floor",
    Nearest.CEILING: "ceil",
    Nearest.HALF_UP: "round_prefer_ceil",
    Nearest.HALF_DOWN: "round_prefer_floor",
}


def onnx_runtime(resize, x, sizes):
    """For the last two of four axes."""
    starts, ends = zip(*resize.region or [(0, 1)] * 2, strict=True)
    target = np.float32([1, 1, *resize.scales]) if resize.scales else np.int64([*x.shape[:2], *sizes])
    node = helper.make_node(
        "Resize",
        ["x", "region", "target"] if resize.scales else ["x", "region", "", "target"],
        ["y"],
        mode=resize.interpolation.name.lower(),
        coordinate_transformation_mode=COORDINATES[resize.coordinates],
        nearest_mode=NEAREST[resize.nearest],
        cubic_coeff_a=resize.cubic_coefficient,
        exclude_outside=int(resize.excludes_outside),
        antialias=int(resize.antialias),
        extrapolation_value=resize.fill,
    )
    constants = {"region": np.float32([0, 0, *starts, 1, 1, *ends]), "target": target}
    given, wanted = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4)] for name in "xy")
    graph = helper.make_graph([node], "g", given, wanted, [numpy_helper.from_array(a, n) for n, a in constants.items()])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def planes(interpolation, sizes, coordinates, **others):
    return Resize(Interpolation[interpolation], (2, 3), sizes, Coordinates[coordinates], divides=True, **others)


@on_both_backends
@pytest.mark.parametrize(
    "resize",
    [
        *(planes("NEAREST", (12, 4), "ASYMMETRIC", nearest=nearest) for nearest in Nearest),
        planes("LINEAR", (1, 19), "HALF_PIXEL_OR_ORIGIN"),
        planes("LINEAR", (13, 4), "HALF_PIXEL_SYMMETRIC", scales=(2.3, 0.6)),
        planes("LINEAR", (2, 3), "HALF_PIXEL", antialias=True, excludes_outside=True),
        planes("CUBIC", (11, 5), "ALIGN_CORNERS"),
        planes("CUBIC", (9, 20), "HALF_PIXEL", cubic_coefficient=-0.5, excludes_outside=True),
    ],
)
def test_matches_onnx_runtime(resize, backend):
    x = sample(FLOAT, (1, 2, 6, 8))
    np.testing.assert_allclose(run(resize, backend, x), onnx_runtime(resize, x, resize.sizes), atol=1e-5)


@on_both_backends
def test_a_region_is_filled_where_it_leaves_the_input(backend):
    resize = planes("LINEAR", (4, 5), "REGION", region=((0.25, 1.5), (-0.25, 0.5)), fill=7.0)
    x = sample(FLOAT, (1, 2, 6, 8))
    np.testing.assert_allclose(run(resize, backend, x), onnx_runtime(resize, x, resize.sizes), atol=1e-5)


@on_both_backends
@pytest.mark.parametrize(
    ("interpolation", "coordinates", "others"),
    [
        ("NEAREST", "ASYMMETRIC", {"scales": (2.0, 2.0)}),
        ("NEAREST", "ASYMMETRIC", {"nearest": Nearest.HALF_UP}),
        ("LINEAR", "HALF_PIXEL", {}),
        ("LINEAR", "ALIGN_CORNERS", {}),
        ("CUBIC", "HALF_PIXEL", {}),
    ],
)
def test_doubles_the_size_of_each_run(interpolation, coordinates, others, backend):
    height, width = symbol("height"), symbol("width")
    resize = planes(interpolation, (2 * height, 2 * width), coordinates, **others)
    doubled = compiled(resize, backend, FLOAT.of_shape((1, 2, height, width)))
    for space in [(1, 3), (5, 9)]:
        x = sample(FLOAT, (1, 2, *space))
        np.testing.assert_allclose(doubled(x), onnx_runtime(resize, x, np.multiply(space, 2)), atol=1e-5)


def open_planes(resize, backend, dtype=FLOAT):
    """The layer from any height and width, to its own sizes."""
    return compiled(resize, backend, dtype.of_shape((1, 2, symbol("height"), symbol("width"))))


@on_both_backends
@pytest.mark.parametrize(
    "resize",
    [
        planes("CUBIC", (5, 7), "HALF_PIXEL", excludes_outside=True),
        planes("CUBIC", (5, 7), "HALF_PIXEL", antialias=True, excludes_outside=True),
        planes("LINEAR", (3, 4), "HALF_PIXEL", antialias=True, excludes_outside=True),
        planes("LINEAR", (4, 5), "REGION", region=((0.25, 1.5), (-0.25, 0.5)), fill=7.0),
    ],
)
def test_any_size_comes_to_one(resize, backend):
    resized = open_planes(resize, backend)
    for space in [(2, 3), (9, 6), (41, 70)]:
        x = sample(FLOAT, (1, 2, *space))
        np.testing.assert_allclose(resized(x), onnx_runtime(resize, x, resize.sizes), atol=1e-4)


@on_both_backends
@pytest.mark.parametrize("nearest", [Nearest.HALF_UP, Nearest.HALF_DOWN])
def test_a_tie_falls_as_in_onnx_runtime_though_the_scale_is_rounded(nearest, backend):
    resize = planes("NEAREST", (39, 31), "HALF_PIXEL", nearest=nearest)
    resized = open_planes(resize, backend)
    for extent in range(2, 60, 2):
        x = np.arange(2 * extent * extent, dtype=np.float32).reshape(1, 2, extent, extent)
        np.testing.assert_array_equal(resized(x), onnx_runtime(resize, x, resize.sizes))


@pytest.mark.parametrize("name", ["uint8", "int8", "int16"])
@pytest.mark.parametrize(("aligned", "centered"), [(False, False), (True, False), (False, True)])
def test_codes_of_any_size_equal_those_of_a_fixed_one(name, aligned, centered):
    resize, codes = Resize.of_image(Interpolation.LINEAR, (5, 9), aligned, centered), element(name)
    resized = compiled(resize, "cpu", codes.of_shape((1, symbol("height"), symbol("width"), 3)))
    for space in [(1, 1), (3, 4), (17, 23)]:
        x = sample(codes, (1, *space, 3))
        np.testing.assert_array_equal(resized(x), run(resize, "reference", x, codes))


@pytest.mark.parametrize("sizes", [(3, 4), (12, 16)])
def test_plain_pixels_are_rounded_to_the_nearest(sizes):
    resize = Resize(Interpolation.LINEAR, (1, 2), sizes, Coordinates.HALF_PIXEL, divides=True)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 6, 8, 3), np.uint8)
    exact = onnx_runtime(planes("LINEAR", sizes, "HALF_PIXEL"), np.float32(pixels.transpose(0, 3, 1, 2)), sizes)
    resized = run(resize, "cpu", pixels, Element(pixels.dtype))
    np.testing.assert_array_equal(resized, np.floor(exact + 0.5).transpose(0, 2, 3, 1))


@on_both_backends
@pytest.mark.parametrize("name", ["float16", "uint8", "int16"])
@pytest.mark.parametrize("interpolation", ["NEAREST", "LINEAR"])
def test_resizes_real_values_to_another_scale(interpolation, name, backend):
    given, wanted = element(name), element(name, 1.5)
    x = sample(given, (1, 2, 6, 8))
    resize = planes(interpolation, (12, 4), "ASYMMETRIC", result=wanted, on_real_values=True)
    expected = onnx_runtime(resize, real(x, given).astype(np.float32), resize.sizes)
    assert_stores(run(resize, backend, x, given), wanted, expected)


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((1, 1, 0, 2), (3, 3)), ((1, 1, 2, 2), (3, -1)), ((1, 1, 2, 2), (3,)), ((1, 1, 2, 2), (3, 2**30))],
)
def test_refuses_impossible_sizes(shape, sizes):
    with pytest.raises(ulna.Error, match=r"cannot resize|as many sizes|cannot tell"):
        planes("LINEAR", sizes, "HALF_PIXEL").infer(FLOAT.of_shape(shape))
