"""The default number of threads and limit on memory, on made-up machines."""

import os
import subprocess
import sys

import pytest

import ulna
from support.tflite_files import Layer, Tensor, write
from ulna import system
from ulna.backends import choosing

CPU = "/sys/devices/system/cpu/cpu"
VERSION_2 = {"/proc/self/cgroup": "0::/outer/inner"}


def capacities(*values):
    return {f"{CPU}{index}/cpu_capacity": str(value) for index, value in enumerate(values)}


@pytest.mark.parametrize(
    ("allowed", "files", "expected"),
    [
        (range(8), {}, 8),
        ([2, 5, 6], {}, 3),
        (range(8), {f"{CPU}{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}, 4),
        (range(6), capacities(400, 400, 400, 400, 1024, 1024), 2),
        (range(4), capacities(400, 400, 400, 400, 1024, 1024), 4),
        (range(8), capacities(300, 300, 300, 300, 850, 850, 850, 1024), 4),
        (range(8), VERSION_2 | {"/sys/fs/cgroup/outer/inner/cpu.max": "max 100000"}, 8),
        (range(8), VERSION_2 | {"/sys/fs/cgroup/outer/cpu.max": "250000 100000"}, 3),
        (range(8), VERSION_2 | {"/sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        (
            range(8),
            {
                "/proc/self/cgroup": "5:memory:/job\n4:cpu,cpuacct:/job",
                "/sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "200000",
                "/sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
            },
            2,
        ),
    ],
)
def test_usable_cores(monkeypatch, allowed, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(system, "_read", lambda path: files.get(str(path), ""))
    assert system.usable_cores() == expected


def caches(*clusters):
    """The files of clusters, each as its processors, their capacity, their cache's size and mask, and a core's mask."""
    files = {}
    for cpus, capacity, size, shared, threads in clusters:
        for cpu in cpus:
            own = {"cpu_capacity": capacity, "cache/index2/size": size, "cache/index2/shared_cpu_map": shared}
            own["topology/thread_siblings"] = threads
            files |= {f"/sys/devices/system/cpu/cpu{cpu}/{name}": text for name, text in own.items()}
    return files


RK3588 = caches((range(4), "414", "128K", "01", "01"), (range(4, 8), "1024", "512K", "10", "10"))


@pytest.mark.parametrize(
    ("allowed", "files", "kib"),
    [
        (range(8), RK3588, 512),
        (range(4), RK3588, 128),
        (range(4), caches((range(4), "1024", "1024K", "f", "1")), 256),
        (range(2), caches((range(2), "", "1024K", "00000001,00000001", "00000001,00000001")), 1024),
        (range(4), {}, 384),
    ],
    ids=["big cores", "confined to little ones", "one cache for a cluster", "two threads a core", "not reported"],
)
def test_the_cache_is_that_of_the_cores_that_work(monkeypatch, allowed, files, kib):
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(system, "_read", lambda path: files.get(str(path), ""))
    assert system.level_2_cache_bytes.__wrapped__(384 << 10) == kib << 10


def test_backends_get_the_usable_cores_unless_told_otherwise(monkeypatch):
    counts, create = [], choosing.create
    monkeypatch.setattr(
        choosing, "create", lambda name, options: counts.append(options.threads) or create(name, options)
    )
    monkeypatch.setattr(system, "usable_cores", lambda: 5)
    for threads in (None, 3):
        ulna.load(
            write(Layer("RELU", [Tensor("float32")], [Tensor("float32")])), backends=["reference"], threads=threads
        )
    assert counts == [5, 3]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (VERSION_2 | {"/sys/fs/cgroup/outer/inner/memory.max": "max"}, 1 << 30),
        (
            VERSION_2 | {"/sys/fs/cgroup/outer/inner/memory.max": "9000", "/sys/fs/cgroup/outer/memory.max": "7000"},
            7000,
        ),
        (VERSION_2 | {"/sys/fs/cgroup/memory.max": "5000"}, 5000),
        ({"/proc/self/cgroup": "5:memory:/job", "/sys/fs/cgroup/memory/job/memory.limit_in_bytes": "6000"}, 6000),
        ({"/proc/self/cgroup": "5:memory:/job", "/sys/fs/cgroup/memory/memory.limit_in_bytes": str(2**63)}, 1 << 30),
    ],
)
def test_memory_is_the_least_of_the_machine_and_its_containers(monkeypatch, files, expected):
    monkeypatch.setattr(os, "sysconf", lambda _: (1 << 30) // system.mmap.PAGESIZE)
    monkeypatch.setattr(system, "_read", lambda path: files.get(str(path), ""))
    assert system.memory_bytes() == expected


@pytest.mark.parametrize(("platform", "name"), [("darwin", "macOS"), ("win32", "Windows")])
def test_another_system_is_named(monkeypatch, platform, name):
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(ulna.UnsupportedError, match=f"only on Linux, and this is {name}"):
        ulna.load(b"")


def test_importing_needs_nothing_that_windows_lacks():
    program = "import logging, os, random, time; del os.sysconf, os.register_at_fork, time.CLOCK_MONOTONIC; import ulna"
    subprocess.run([sys.executable, "-c", program], check=True)
