"""A model's kernels compiled on several threads, whatever becomes of those threads."""

import threading

import numpy as np
import pytest

import ulna
from ulna import builder as nn
from ulna import system
from ulna.backends.cpu import llvm, parallel, selection

SIZES = (3, 17, 40, 65, 90)


@pytest.fixture
def compilers(monkeypatch):
    """Shares out even the smallest model, among three threads, and lists the thread of each compilation."""
    selection.runnable("native")  # A self-check would be listed too.
    threads, compile_object = [], llvm.compile_object_unlocked

    def record(*arguments):
        threads.append(threading.current_thread())
        return compile_object(*arguments)

    monkeypatch.setattr(llvm, "compile_object_unlocked", record)
    monkeypatch.setattr(system, "usable_processors", lambda: 3)
    monkeypatch.setattr(parallel, "LEAST_INSTRUCTIONS", 1)
    return threads


def load_and_check():
    graph = nn.graph({f"y{size}": nn.input(f"x{size}", [size]) * float(size) for size in SIZES})
    inputs = {f"x{size}": np.arange(size, dtype=np.float32) for size in SIZES}
    results = ulna.load(graph, backends=["cpu"], threads=1).run(inputs)
    for size, result in zip(SIZES, results.values(), strict=True):
        np.testing.assert_array_equal(result, np.arange(size) * size)


def test_each_share_has_a_thread_that_ends_with_the_load(compilers):
    load_and_check()
    assert len(set(compilers)) == len(compilers) == 3
    assert [thread for thread in compilers if thread.is_alive()] == [threading.current_thread()]


def test_the_caller_compiles_all_if_the_system_refuses_threads(compilers, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    load_and_check()
    assert compilers == [threading.current_thread()] * 3


def test_a_failure_in_a_helper_reaches_the_caller(compilers, monkeypatch):
    compile_object = llvm.compile_object_unlocked

    def fail_but_for_the_first_share(*arguments):
        if compilers or threading.current_thread().name == "ulna compiler":
            raise MemoryError
        return compile_object(*arguments)

    monkeypatch.setattr(llvm, "compile_object_unlocked", fail_but_for_the_first_share)
    with pytest.raises(ulna.Error, match="memory"):
        load_and_check()
