"""Everything that Ulna asks of the operating system. Another platform changes this module alone."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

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


def native_functions() -> list[int]:
    """The addresses of POSIX's `sem_wait`, `sem_post`, `sched_yield` and `clock_gettime`, or their like."""
    names = ("sem_wait", "sem_post", "sched_yield", "clock_gettime")
    return [ctypes.cast(getattr(_libc(), name), ctypes.c_void_p).value or 0 for name in names]


MONOTONIC_CLOCK = 1  # Linux's number for it, on every architecture.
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
