"""A part of the tests on Mesa's Rusticl, the open driver for Mali. With llvmpipe, its compiler runs on a CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

DRIVER = Path("/etc/OpenCL/vendors/rusticl.icd")


@pytest.mark.whole_table
@pytest.mark.skipif(not DRIVER.exists(), reason="install the Debian package mesa-opencl-icd")
def test_kernels_and_a_sample_of_the_table(tmp_path):
    (tmp_path / DRIVER.name).write_bytes(DRIVER.read_bytes())
    script = """
import sys, pytest
from ulna.backends.opencl import devices
assert devices.choose(None).platform == "rusticl"
sys.exit(pytest.main(sys.argv[1:]))
"""
    command = [sys.executable, "-c", script, "--quiet", "-p", "no:cacheprovider"]
    command += ["test_kernels.py", "test_sizes.py", "test_table.py"]
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "RUSTICL_ENABLE": "llvmpipe"}
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
