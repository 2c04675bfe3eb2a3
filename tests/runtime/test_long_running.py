"""A process that keeps models for long: threads, forks, interrupts, idleness and leaks."""

import ctypes
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ulna
from support import ROOT, onnx_files
from support.tflite_files import Layer, Tensor, constant, litert, options, write
from ulna import builder as nn
from ulna import forking
from ulna.runtime import workers as pool

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
DIGITS = ROOT / "examples/digits.tflite"
PATIENCE = 120
"""Seconds until a child counts as stuck. It only turns a hang into a failure."""


@pytest.fixture(scope="module")
def network():
    """A file with enough work to share between threads, and eight inputs with LiteRT's outputs."""
    random = np.random.default_rng(0)
    x, layers = Tensor("int8", (1, 40, 40, 16), 0.05, name="x"), []
    for name in ("a", "y"):
        weights = constant(random.integers(-127, 128, (16, 3, 3, 16)), "int8", scale=0.002)
        operands = [x, weights, constant(np.zeros(16), "int32", scale=1e-4)]
        x = Tensor("int8", (1, 40, 40, 16), 0.05, name=name)
        layers.append(Layer("CONV_2D", operands, [x], options("Conv2D", strideH=1, strideW=1)))
    data, images = write(*layers), random.integers(-128, 128, (8, 1, 40, 40, 16), np.int8)
    oracle = litert(data)
    return data, [(image, oracle({"x": image})["y"]) for image in images]


def is_right(model, image, expected, runs=1):
    return all(np.array_equal(model.run(image)["y"], expected) for _ in range(runs))


def in_a_fork(check):
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(0 if check() else 1))
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("threads", [1, 2, 4 * os.cpu_count()])
def test_eight_threads_on_one_model(network, threads):
    data, pairs = network
    model = ulna.load(data, threads=threads)
    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(lambda pair: is_right(model, *pair, runs=40), pairs))


def test_eight_threads_make_the_first_load_of_a_process():
    script = """if True:
        import sys, ulna, numpy as np, concurrent.futures as futures
        x = np.arange(64, dtype=np.float32).reshape(1, 8, 8, 1) / 64
        def run(_):
            model = ulna.load(sys.argv[1])
            return b"".join(y.tobytes() for y in model.run(x.astype(model.inputs[0].dtype)).values())
        assert len(set(futures.ThreadPoolExecutor(8).map(run, range(40)))) == 1
    """
    subprocess.run([sys.executable, "-c", script, DIGITS], check=True, timeout=PATIENCE)


def test_a_run_waits_for_no_worker(network, monkeypatch):
    """Which is why more threads than cores cost little: here the workers never get a core at all."""
    data, pairs = network
    model = ulna.load(data, threads=16)

    def check():
        monkeypatch.setattr(threading.Thread, "start", lambda _: None)
        return is_right(model, *pairs[0], runs=5) and pool.workers().count > 0

    assert in_a_fork(check)


def test_idle_workers_sleep(network):
    data, pairs = network
    assert is_right(ulna.load(data, threads=3), *pairs[0])
    workers = [thread.native_id for thread in threading.enumerate() if thread.name == "ulna"]
    assert workers

    def nanoseconds_used():
        return [time.clock_gettime_ns(~worker << 3 | 6) for worker in workers]  # Linux's clock of a thread.

    for _ in range(10 * PATIENCE):
        before = nanoseconds_used()
        time.sleep(0.1)
        states = {Path(f"/proc/self/task/{worker}/stat").read_text().rsplit(") ")[-1][0] for worker in workers}
        if states == {"S"} and nanoseconds_used() == before:
            return
    pytest.fail("a worker keeps running")


def test_a_forked_child_runs_with_workers_of_its_own(network):
    data, pairs = network
    model = ulna.load(data, threads=2)
    assert is_right(model, *pairs[0])
    assert in_a_fork(lambda: is_right(model, *pairs[1], runs=20) and pool.workers().count == 1)
    assert is_right(model, *pairs[2])


def test_forks_while_other_threads_run_and_compile(network, thorough):
    data, pairs = network
    model, stop = ulna.load(data, threads=2), threading.Event()

    def compiles(factor):
        return ulna.load(nn.graph({"y": nn.input("x", [1]) * factor})).run([2.0])["y"] == 2 * factor

    def keep_on(check):
        while not stop.is_set():
            assert check()

    with ThreadPoolExecutor(2) as others:
        jobs = [others.submit(keep_on, check) for check in (lambda: is_right(model, *pairs[0]), lambda: compiles(3.0))]
        try:
            for _ in range(20 if thorough else 3):
                assert in_a_fork(lambda: is_right(model, *pairs[1]) and compiles(5.0))
        finally:
            stop.set()
    assert [job.result() for job in jobs] == [None, None]


def test_a_child_does_not_inherit_a_held_lock(network):
    lock, model = forking.new_lock(), ulna.load(network[0])
    with lock, model._lock:
        assert in_a_fork(lambda: not lock.locked() and not model._lock.locked())


def test_ctrl_c_stops_an_endless_loop(tmp_path):
    body = "body = step (int64 i, bool go, float[2] a) => (bool on, float[2] b) { on = Identity(go) b = Neg(a) }"
    loop = onnx_files.build("float[2] x, bool start", f'y = Loop<{body}>("", start, x)')
    model = ulna.load(loop.SerializeToString())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            model.run({"x": [1, 2], "start": True})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert model.run({"x": [1, 2], "start": False})["y"].tolist() == [1, 2]


class _Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def resources():
    """Bytes that malloc has handed out, Python's own small blocks, mappings, threads and open files."""
    gc.collect()
    sys._clear_type_cache()  # It keeps up to 4,096 names of attributes alive.
    heap = ctypes.CDLL(None).mallinfo2
    heap.restype = _Heap
    counts, process = heap().counts, Path("/proc/self")
    mappings = (process / "maps").read_text().count("\n")
    listed = [len(os.listdir(process / name)) for name in ("task", "fd")]
    return np.array([counts[4] + counts[7], sys.getallocatedblocks(), mappings, *listed])


def assert_no_leak(action, count, bytes_each):
    for _ in range(48):
        action()
    before = resources()
    for _ in range(count):
        action()
    heap, blocks, mappings, threads, files = resources() - before
    assert heap < (64 << 10) + bytes_each * count
    assert blocks < 100 + count // 4
    assert mappings < 10
    assert (threads, files) <= (0, 0)


def test_runs_leak_nothing(network, thorough):
    small, image = ulna.load(DIGITS), np.zeros((1, 8, 8, 1))
    image = image.astype(small.inputs[0].dtype)
    assert_no_leak(lambda: small.run(image), 100_000 if thorough else 10_000, 0)
    shared = ulna.load(network[0], threads=2)
    assert_no_leak(lambda: shared.run(network[1][0][0]), 10_000 if thorough else 1000, 0)


def test_loads_and_releases_leak_nothing(network, thorough):
    data, pairs = network
    assert_no_leak(lambda: ulna.load(data, threads=2).run(pairs[0][0]), 1008 if thorough else 96, 100)
