"""Fourier transforms, against NumPy's in float64."""

import numpy as np
import pytest

import ulna
from support.opencl_devices import require_device
from ulna.graph import Element, Graph, Value
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply
from ulna.ops.cast import ComplexPart, Component
from ulna.ops.layouts import reshape, subscript, transpose
from ulna.ops.spectral import FourierTransform, Magnitude, RealFourierTransform, SlidingFrames

random = np.random.default_rng(0)


def loaded(build, shape, on="cpu", dtype="float32", **options):
    x = Value(Element(np.dtype(dtype)).of_shape(shape), name="x")
    model = ulna.load(Graph([x], [build(x)], ["y"]), backends=[on], **options)
    return lambda array: model.run({"x": array})["y"]


def expected(x, operator):
    numbers = x.astype(float) @ np.array([1, 1j])[: x.shape[-1]]
    if operator.one_sided and operator.inverse:
        return np.fft.irfft(numbers, operator.length, operator.axis)[..., None]
    spectrum = (np.fft.ifft if operator.inverse else np.fft.fft)(numbers, operator.length, operator.axis)
    if operator.one_sided:
        spectrum = spectrum.take(range(operator.length // 2 + 1), operator.axis)
    return np.stack([spectrum.real, spectrum.imag], -1)


def assert_accurate(got, wanted):
    """To a few of the type's last places, as a share of the whole spectrum's size."""
    assert got.shape == wanted.shape
    assert np.linalg.norm(got - wanted) <= 4 * np.finfo(got.dtype).eps * np.linalg.norm(wanted)


def check(shape, operator, on="cpu", dtype="float32", **options):
    x = random.normal(size=shape).astype(dtype)
    run = loaded(lambda x: apply(operator, x), shape, on, dtype, **options)
    assert_accurate(run(x), expected(x, operator))


@pytest.mark.parametrize("length", [1, 2, 7, 12, 19, 23, 64, 81, 143, 400, 8192])
def test_any_length(length):
    check((3, length, 2), FourierTransform(1, length))


@pytest.mark.parametrize("on", ["reference", "cpu", "opencl"])
def test_each_backend(on):
    if on == "opencl":
        require_device()
    check((2, 16, 5, 1), FourierTransform(1, 15, one_sided=True), on)


@pytest.mark.parametrize("on", ["reference", "cpu", pytest.param("opencl", marks=pytest.mark.whole_table)])
@pytest.mark.parametrize(
    ("shape", "operator", "dtype"),
    [
        ((2, 50, 1), FourierTransform(1, 60, one_sided=True), "float32"),
        ((29, 2), FourierTransform(0, 29, inverse=True), "float32"),
        ((2, 9, 2), FourierTransform(1, 16, True, True), "float32"),
        ((4, 3, 2), FourierTransform(0, 9, True, True), "float32"),
        ((5, 2, 1), FourierTransform(1, 2, one_sided=True), "float32"),
        ((46, 9, 1), FourierTransform(0, 46, one_sided=True), "float32"),
        ((24, 1), FourierTransform(0, 24, inverse=True), "float16"),
        ((2, 40, 1), FourierTransform(1, 40, one_sided=True), "float64"),
    ],
)
def test_other_forms_and_types(shape, operator, dtype, on):
    if on == "opencl":
        require_device()
    check(shape, operator, on, dtype)


def test_threads_share_one_long_transform():
    check((30_000, 2), FourierTransform(0, 30_000), threads=2)


def test_a_real_signal_has_exactly_real_ends():
    run = loaded(lambda x: apply(FourierTransform(1, 32, one_sided=True), x), (3, 32, 1))
    assert not run(random.normal(size=(3, 32, 1)).astype("f"))[:, [0, -1], 1].any()


def test_frames_of_open_sizes():
    operator = FourierTransform(2, 32, one_sided=True)
    run = loaded(lambda x: apply(operator, apply(SlidingFrames(32, 10), x)), (symbol("batch"), symbol("samples"), 1))
    for batch, samples in [(1, 32), (2, 141), (1, 9)]:
        x = random.normal(size=(batch, samples, 1)).astype("f")
        frames = x[:, np.arange(0, samples - 31, 10)[:, None] + np.arange(32)]
        assert_accurate(run(x), expected(frames, operator))


def test_an_open_axis_is_padded_or_cropped():
    operator = FourierTransform(0, 12)
    run = loaded(lambda x: apply(operator, x), (symbol("points"), symbol("columns"), 2))
    for shape in [(5, 1, 2), (20, 11, 2)]:
        x = random.normal(size=shape).astype("f")
        assert_accurate(run(x), expected(x, operator))


@pytest.mark.parametrize(
    ("component", "part"), [(Component.REAL, np.real), (Component.IMAGINARY, np.imag), (Component.MAGNITUDE, np.abs)]
)
def test_complex_values_between_a_transform_and_its_parts_need_no_fallback(component, part):
    def build(x):
        spectrum = transpose(reshape(apply(RealFourierTransform((4, 8)), x), (8, 5)), (1, 0))
        return apply(ComplexPart(component), subscript(spectrum, [slice(1, None)]))

    x = random.normal(size=(2, 3, 8)).astype("f")
    assert_accurate(loaded(build, x.shape)(x), part(np.fft.rfft2(x.astype(float), (4, 8)).reshape(8, 5).T[1:]))


def test_magnitudes_whose_squares_are_out_of_range():
    pairs = np.float32([[3e30, -4e30], [3e-30, 4e-30], [0, 0], [-np.inf, 1], [3, 4]])
    got = loaded(lambda x: apply(Magnitude(), x), pairs.shape)(pairs)
    np.testing.assert_allclose(got, [5e30, 5e-30, 0, np.inf, 5], rtol=3e-7)
