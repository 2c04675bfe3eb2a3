"""Keeping PoCL, the OpenCL device that runs on a CPU, in working order."""

from __future__ import annotations

import contextlib
import itertools
import os
import struct
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyopencl

PLATFORM = "Portable Computing Language"

_TRIPLE = b"x86_64-"
_STAND_INS = {(b"generic\0", 16): b"skx\0", (b"generic\0", 8): b"haswell\0", (b"znver3\0", 16): b"skx\0"}
"""By the name that PoCL found and the lanes of the processor's vectors. None is longer than the name it replaces."""
_RECORD = struct.Struct("128P")
"""The start of PoCL 3's record of a device, which has the triple and then the processor's name."""


def correct_processor(handle: pyopencl.Device) -> None:
    """Make PoCL 3, the only release with a wheel, compile for a processor that is newer than its LLVM.

    It calls a Zen 5 "generic", and then refuses every kernel. It calls a Zen 4 a Zen 3 yet links its library for
    AVX-512, and crashes on wide vectors. No setting changes the name, so it is overwritten where the driver keeps it.
    That is done through a file, where a word that is no pointer gives an error and not a fault.
    """
    if handle.platform.name != PLATFORM or not handle.driver_version.startswith("3."):
        return
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as file:
        memory = file.fileno()
        for triple, name in itertools.pairwise(_RECORD.unpack(os.pread(memory, _RECORD.size, handle.int_ptr))):
            for (found, lanes), stand_in in _STAND_INS.items():
                is_name = _holds(memory, triple, _TRIPLE) and _holds(memory, name, found)
                if is_name and lanes == handle.native_vector_width_float:
                    os.pwrite(memory, stand_in, name)
                    return


def _holds(memory: int, address: int, text: bytes) -> bool:
    try:
        return os.pread(memory, len(text), address) == text
    except (OSError, OverflowError):
        return False
