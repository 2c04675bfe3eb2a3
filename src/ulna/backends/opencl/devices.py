"""The OpenCL devices of this machine, and what each can do."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ulna.errors import Error, UnsupportedError

if TYPE_CHECKING:
    import pyopencl


ARM_DOT, ARM_ACCUMULATING_DOT = "cl_arm_integer_dot_product_int8", "cl_arm_integer_dot_product_accumulate_int8"
KHRONOS_DOT = "cl_khr_integer_dot_product"
LARGEST_INDEX = 2**31 - 1
"""Kernels compute positions in `int`."""
_CACHED_SCRATCH = 16 << 10
"""Where local memory is only cached memory, as on a Mali. Every device offers twice as much."""
_POCL = "Portable Computing Language"


class NoDeviceError(UnsupportedError):
    """Its message says what to install."""


@dataclass(frozen=True)
class Device:
    """Its `repr` is part of the cache's key."""

    name: str
    kind: str
    """One of "GPU", "CPU" and "accelerator"."""
    platform: str
    driver: str
    compute_units: int
    memory_bytes: int = field(repr=False)
    largest_buffer_bytes: int = field(repr=False)
    largest_group: int
    scratch_bytes: int
    """The local memory that a group may take, without crowding out the other groups of its compute unit."""
    float64: bool
    float16: bool
    exact_division: bool
    """Whether the driver can round float32 quotients and square roots correctly."""
    dot_product: str | None
    """Its best extension for the dot product of four bytes."""
    shares_memory: bool
    """Whether its memory is the host's, so that an output can be mapped in place of a copy."""
    borrows_inputs: bool
    """Whether it also reads any array of the host in place. The drivers of phones' GPUs would make a hidden copy."""
    handle: pyopencl.Device = field(repr=False)

    @property
    def language(self) -> str:
        """Compilers declare Khronos's dot product only in the later versions."""
        is_needed = self.dot_product == KHRONOS_DOT and self.handle.version.startswith("OpenCL 3.")
        return "CL3.0" if is_needed else "CL1.2"

    @property
    def largest_block(self) -> int:
        return min(self.largest_buffer_bytes, LARGEST_INDEX)


def listed() -> list[Device]:
    """GPUs first, so that the first device is the default. Raises `NoDeviceError` if there is none."""
    # PoCL would compile each kernel twice: for the program's binary, and again for the size of its first launch.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    try:
        import pyopencl as cl
    except ImportError as error:
        raise NoDeviceError("the opencl backend needs pyopencl: pip install pyopencl") from error
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # How the loader says that no driver is registered.
        platforms = []
    faults = {handle: _fault(handle) for platform in platforms for handle in platform.get_devices() if handle.available}
    found = [_described(handle) for handle, fault in faults.items() if not fault]
    if faults and not found:
        raise NoDeviceError(f"there is no OpenCL device that works: {next(iter(faults.values()))}")
    if not found and any(p.name == "rusticl" for p in platforms) and not os.environ.get("RUSTICL_ENABLE"):
        raise NoDeviceError(
            "there is no OpenCL device, because Mesa's Rusticl offers none until RUSTICL_ENABLE names your GPU's "
            "driver: set it to panfrost for Mali, v3d for a Raspberry Pi, iris for Intel or radeonsi for AMD"
        )
    if not found:
        raise NoDeviceError(
            "there is no OpenCL device: install your GPU's OpenCL driver (libmali or mesa-opencl-icd for Mali), "
            "or for a device that runs on the CPU, pip install 'pyopencl[pocl]', which needs binutils"
        )
    return sorted(found, key=lambda device: device.kind != "GPU")


def choose(wanted: int | str | None) -> Device:
    """By its position in `listed`, or by a part of its name, its platform's name or its kind."""
    found = listed()
    if wanted is None:
        return found[0]
    text = str(wanted).lower()
    for position, device in enumerate(found):
        names = f"{device.name}\n{device.platform}\n{device.kind}".lower()
        if text == str(position) if text.isdigit() else text in names:
            return device
    choices = "; ".join(f"{position}: {device.name}" for position, device in enumerate(found))
    raise Error(f"there is no OpenCL device {wanted!r}; the devices are {choices}")


def _fault(handle: pyopencl.Device) -> str | None:
    """Why a driver would crash the process or refuse every kernel, with the remedy."""
    if handle.platform.name != _POCL:
        return None
    # The version ends in the processor that it compiles for. To its LLVM a Zen 5 is "generic", and a Zen 4 is a Zen 3,
    # whose calling convention does not suit the library for AVX-512 that PoCL links in. No setting changes either.
    processor, has_avx512 = handle.version.rpartition("-")[2], handle.native_vector_width_float == 16
    is_misnamed = "x86_64" in handle.version and (processor == "generic" or (processor == "znver3" and has_avx512))
    if handle.driver_version.startswith("3.") and is_misnamed:
        return (
            "PoCL 3 cannot compile for a processor as new as this one. Install a newer one, as with "
            "`micromamba create -p DIR -c conda-forge pocl-cpu`, and set OCL_ICD_VENDORS to DIR/etc/OpenCL/vendors"
        )
    return None if shutil.which("ld") else "PoCL links each kernel with the system's linker, so install binutils"


def _described(handle: pyopencl.Device) -> Device:
    import pyopencl as cl

    kinds = {"GPU": cl.device_type.GPU, "CPU": cl.device_type.CPU}
    extensions = handle.extensions.split()
    kind = next((kind for kind, bit in kinds.items() if handle.type & bit), "accelerator")
    is_cached = handle.local_mem_type == cl.device_local_mem_type.GLOBAL
    dots = [ARM_ACCUMULATING_DOT, ARM_DOT, *[KHRONOS_DOT] * handle.version.startswith("OpenCL 3.")]
    device = Device(
        name=handle.name.strip(),
        kind=kind,
        platform=handle.platform.name,
        driver=handle.driver_version,
        compute_units=handle.max_compute_units,
        memory_bytes=handle.global_mem_size,
        largest_buffer_bytes=handle.max_mem_alloc_size,
        largest_group=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        scratch_bytes=_CACHED_SCRATCH if is_cached else handle.local_mem_size // 8,
        float64="cl_khr_fp64" in extensions,
        float16="cl_khr_fp16" in extensions,
        exact_division=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        dot_product=next((name for name in dots if name in extensions), None),
        shares_memory=bool(handle.host_unified_memory),
        borrows_inputs=bool(handle.host_unified_memory) and (kind == "CPU" or "Intel" in handle.vendor),
        handle=handle,
    )
    if os.environ.get("ULNA_OPENCL_BASELINE"):  # Any device then gets the code that a Mali gets.
        device = replace(device, scratch_bytes=_CACHED_SCRATCH)
        return replace(device, kind="GPU", float64=False, exact_division=False, borrows_inputs=False)
    return device
