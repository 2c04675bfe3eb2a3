"""The OpenCL device that tests run on."""

import pytest

from ulna.backends.opencl import devices

OPENCL = pytest.param("opencl", marks=pytest.mark.whole_table)
"""As a backend of a test that takes too long to run on it by default."""


def require_device():
    try:
        return devices.choose(None)
    except devices.NoDeviceError as error:
        pytest.skip(str(error))


@pytest.fixture
def device():
    """With all that it has."""
    return require_device()


@pytest.fixture
def baseline(monkeypatch):
    """Treated as a Mali: with no float64, with division that needs correcting, and with a GPU's tiles."""
    monkeypatch.setenv("ULNA_OPENCL_BASELINE", "1")
    return require_device()
