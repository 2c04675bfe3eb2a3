"""The default number of threads, on made-up machines."""

import os

import pytest

import ulna
from support.tflite_files import Layer, Tensor, write
from ulna import backends, system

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


def test_backends_get_the_usable_cores_unless_told_otherwise(monkeypatch):
    counts, create = [], backends.create
    monkeypatch.setattr(
        backends, "create", lambda name, options: counts.append(options.threads) or create(name, options)
    )
    monkeypatch.setattr(system, "usable_cores", lambda: 5)
    for threads in (None, 3):
        ulna.load(
            write(Layer("RELU", [Tensor("float32")], [Tensor("float32")])), backends=["reference"], threads=threads
        )
    assert counts == [5, 3]
