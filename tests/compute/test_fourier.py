"""`fft1d` and `fft2d`. The kernels have their tests with the operator."""

import runpy

import numpy as np
import pytest

from support import ROOT
from ulna import compute
from ulna.compute import TensorInfo

X = np.random.default_rng(0).normal(size=(2, 6, 10, 2)).astype(np.float32)
NUMBERS = X.astype(float) @ [1, 1j]


def test_a_real_signal_along_an_inner_axis(backend):
    got = compute.fft1d(X[..., :1], -2, **backend)
    np.testing.assert_allclose(got @ [1, 1j], np.fft.fft(NUMBERS.real, axis=1), atol=2e-6)


def test_the_real_part_of_an_inverse_in_float16(backend):
    halves = X.astype(np.float16)
    got = compute.fft2d(halves, direction="inverse", real=True, **backend)
    assert got.dtype == np.float16
    np.testing.assert_allclose(got, np.fft.ifft2(halves.astype(float) @ [1, 1j]).real[..., None], 2**-11, 1e-7)


@pytest.mark.parametrize(
    ("info", "parameters", "reason"),
    [
        (TensorInfo((4, 4, 2), "int16"), {}, "expected floats"),
        (TensorInfo((4, 4, 3)), {}, "last axis of 2"),
        (TensorInfo((4, 4, 1)), {"real": True}, "both be real"),
        (TensorInfo((4, 0, 2)), {}, "must be positive"),
        (TensorInfo((4, 4, 2)), {"axes": (1, -1)}, "must differ"),
        (TensorInfo((4, 4, 2)), {"axes": (0, 2)}, "axis"),
        (TensorInfo((4, 4, 2)), {"direction": "back"}, "'inverse'"),
    ],
)
def test_refusals(info, parameters, reason):
    assert reason in compute.fft2d.validate(info, **parameters).reason


@pytest.mark.parametrize("name", ["rfft", "fft2"])
def test_the_benchmarks_contenders_agree(name):
    own, peer = runpy.run_path(str(ROOT / "benchmarks/fourier.py"))["contenders"](name, (4, 8))
    np.testing.assert_allclose(own(), peer(), atol=1e-5, strict=True)
