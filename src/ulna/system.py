"""Everything that Ulna asks of the operating system. Another platform changes this module alone."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import math
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ulna.errors import UnsupportedError

_CPUS = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")
_OTHER_SYSTEMS = {
    "darwin": "macOS: use a Linux container or virtual machine",
    "win32": "Windows: use WSL 2 or a Linux container",
}


def require_linux() -> None:
    """Ulna can be imported anywhere, so that this can say why it does nothing more."""
    if sys.platform not in ("linux", "android"):
        raise UnsupportedError(f"Ulna runs only on Linux, and this is {_OTHER_SYSTEMS.get(sys.platform, sys.platform)}")


def map_file(path: str | os.PathLike[str]) -> memoryview:
    """The file's bytes, read-only and paged in on demand."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size == 0:  # Empty files and pipes cannot be mapped.
            return memoryview(file.read())
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class Stamp(NamedTuple):
    """What the system says of a file. Any write changes it, but for the coarseness of the clock."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int


def file_stamp(file: str | os.PathLike[str] | int) -> Stamp:
    status = os.stat(file)
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def usable_cores() -> int:
    """The physical cores that this process may use, within its quota, and on big.LITTLE the big ones."""
    return max(1, math.ceil(min(len(set(map(_core_of, _big_processors()))), _quota())))


def _big_processors() -> list[Path]:
    """The folders of those that will run the work."""
    cpus = [_CPUS / f"cpu{index}" for index in os.sched_getaffinity(0)]
    capacities = [int(_read(cpu / "cpu_capacity") or 1) for cpu in cpus]
    # Efficiency cores rate under half of the largest; a middle cluster rates above that, and is worth using.
    return [cpu for cpu, capacity in zip(cpus, capacities, strict=True) if 2 * capacity > max(capacities)]


def _core_of(cpu: Path) -> str:
    """The same for the threads of one core."""
    return _read(cpu / "topology/thread_siblings_list") or cpu.name


def usable_processors() -> int:
    """All that this process may use within its quota: small cores and a core's second thread too."""
    return max(int(min(len(os.sched_getaffinity(0)), _quota())), 1)


def _quota() -> float:
    """The tightest cgroup limit on this process, in cores."""
    quotas = [math.inf]
    for folder in _control_groups():
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(folder / "cpu.max") or version_1).partition(" ")
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas)


def _control_groups() -> Iterator[Path]:
    """The folders of this process's cgroups, of either version, and of all that enclose them."""
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        yield from (_CGROUP / controllers / level for level in (group, *group.parents))


@functools.cache
def level_2_cache_bytes(usual: int = 256 << 10) -> int:
    """The least that a core which runs the work has, or its share where a cluster has one cache.

    Many boards do not report their caches, and get the `usual`.
    """
    shares = []
    for cpu in _big_processors():
        cache = cpu / "cache/index2"
        if (size := _read(cache / "size")).endswith("K"):
            threads, sharers = _count(cpu / "topology/thread_siblings"), _count(cache / "shared_cpu_map")
            shares.append((int(size[:-1]) << 10) * min(threads, sharers) // sharers)
    return min(shares, default=usual)


def _count(mask: Path) -> int:
    """The processors in a file of hexadecimal words."""
    return int(_read(mask).replace(",", "") or "1", 16).bit_count() or 1


def memory_bytes() -> int:
    """The most memory that this process can have: the machine's, or its container's limit if that is less."""
    limits = (_read(folder / name) for folder in _control_groups() for name in ("memory.max", "memory.limit_in_bytes"))
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *(int(limit) for limit in limits if limit.isdigit())])


def is_private(status: os.stat_result) -> bool:
    """Whether none but this user and the administrator can change a file or folder."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def peak_memory_bytes() -> int:
    """The most resident memory that this process has had."""
    lines = _read(Path("/proc/self/status")).splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def hardware_capabilities() -> tuple[int, int]:
    """The kernel's AT_HWCAP and AT_HWCAP2 words, which list an Arm core's extensions."""
    lookup = _libc().getauxval
    lookup.restype, lookup.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    return lookup(16), lookup(26)


def processor_identity() -> str:
    """Equal for machines that get the same code, and found without LLVM."""
    lines = {line for line in _processor_lines() if line.startswith(("vendor_id", "model", "flags", "Features", "CPU"))}
    return f"{architecture()} {hardware_capabilities()} {level_2_cache_bytes()} {sorted(lines)}"


def processor_flags() -> set[str]:
    """An x86 processor's extensions, by the kernel's names."""
    return {flag for line in _processor_lines() if line.startswith("flags") for flag in line.split()}


def _processor_lines() -> list[str]:
    """Of the first few processors. Describing each takes the kernel a while."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        return file.read(4096).splitlines()[:-1]
    return []


def architecture() -> str:
    """Of this process, which may be a 32-bit one under a 64-bit kernel."""
    machine = os.uname().machine
    return "armv7" if machine.startswith(("arm", "aarch64")) and sys.maxsize < 2**32 else machine


def function_address(name: str) -> int:
    """Of a function of Python, libc or libm."""
    for library in (_libc(), ctypes.pythonapi):
        if function := getattr(library, name, None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return ctypes.cast(getattr(ctypes.CDLL("libm.so.6"), name), ctypes.c_void_p).value or 0


class Pages:
    """A mapping, which `numpy.asarray` shows as bytes. Unlike Python's own, it holds no file open."""

    _HUGE_BYTES = 4 << 20

    def __init__(self, size: int, protection: int, flags: int, descriptor: int) -> None:
        self.address, self.size, self._unmap = 0, max(size, 1), _memory_calls().munmap
        self._is_writable = bool(protection & mmap.PROT_WRITE)
        self.address = self._checked(_memory_calls().mmap(None, self._fitting(size), protection, flags, descriptor, 0))

    @classmethod
    def blank(cls, size: int) -> Pages:
        """Zeros, which cost nothing until they are touched."""
        pages = cls(size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        pages._prefer_huge_pages()
        return pages

    @classmethod
    def of_file(cls, descriptor: int, size: int) -> Pages:
        return cls(size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)

    def resize(self, size: int) -> None:
        """The content stays and the address may change, without a copy. No array may be showing the pages."""
        self.address = self._checked(_memory_calls().mremap(self.address, self.size, self._fitting(size), 1))
        self.size = size
        self._prefer_huge_pages()

    def make_executable(self) -> None:
        """And no longer writable. On Arm, Linux then also brings the instruction cache up to date."""
        if _memory_calls().mprotect(self.address, self.size, mmap.PROT_READ | mmap.PROT_EXEC):
            raise UnsupportedError(f"this system will not run generated code: {os.strerror(ctypes.get_errno())}")
        self._is_writable = False

    def _prefer_huge_pages(self) -> None:
        if self.size >= self._HUGE_BYTES:
            _memory_calls().madvise(self.address, self.size, mmap.MADV_HUGEPAGE)

    @staticmethod
    def _fitting(size: int) -> int:
        if size > sys.maxsize:
            raise MemoryError
        return max(size, 1)

    @staticmethod
    def _checked(address: int) -> int:
        if address != ctypes.c_size_t(-1).value:
            return address
        number = ctypes.get_errno()
        raise MemoryError if number == errno.ENOMEM else OSError(number, os.strerror(number))

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"version": 3, "typestr": "|u1", "shape": (self.size,), "data": (self.address, not self._is_writable)}

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)


@functools.cache
def _memory_calls() -> ctypes.CDLL:
    library, size, integer = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes = ctypes.c_void_p, size, integer, integer, integer, ctypes.c_long
    library.mremap.argtypes = size, size, size, integer
    library.mmap.restype = library.mremap.restype = size
    library.munmap.argtypes = size, size
    library.mprotect.argtypes = library.madvise.argtypes = size, size, integer
    return library


MONOTONIC_CLOCK, COARSE_CLOCK = 1, 6  # Linux's numbers for them, on every architecture.
SEMAPHORE_BYTES = 32


def create_semaphore(address: int) -> None:
    """Make a semaphore with a count of zero in the SEMAPHORE_BYTES at address."""
    _libc().sem_init(ctypes.c_void_p(address), 0, 0)


def malloc_copy(data: bytes) -> int:
    """The address of a copy of data, for foreign code that will `free` it."""
    malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc()))
    return ctypes.memmove(malloc(len(data)), data, len(data))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _read(path: Path) -> str:
    """A kernel file's text; empty where this kernel or container does not have it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
