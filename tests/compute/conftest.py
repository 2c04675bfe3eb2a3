import pytest

from support.opencl_devices import require_device


@pytest.fixture(params=["reference", "cpu", pytest.param("opencl", marks=pytest.mark.whole_table)])
def backend(request):
    """Options that leave a function no other backend to fall back to."""
    if request.param == "opencl":
        require_device()
    return {"backends": [request.param], "threads": 1}
