"""A model's kernels compiled on several threads, whatever becomes of those threads."""

import threading

import numpy as np
import pytest

import ulna
from ulna import builder as nn
from ulna import system
from ulna.backends.cpu import llvm, objects

SIZES = (3, 17, 40, 65, 90)


def load_and_check():
    graph = nn.graph({f"y{size}": nn.input(f"x{size}", [size]) * float(size) for size in SIZES})
    inputs = {f"x{size}": np.arange(size, dtype=np.float32) for size in SIZES}
    results = ulna.load(graph, backends=["cpu"], threads=1).run(inputs)
    for size, result in zip(SIZES, results.values(), strict=True):
        np.testing.assert_array_equal(result, np.arange(size) * size)


@pytest.fixture
def compilers(monkeypatch):
    """Makes each kernel a batch, with three threads for them, and lists the thread of each compilation."""
    load_and_check()  # The interpreter and a self-check would be listed too.
    threads, start = [], llvm.Generator.start

    def record(*arguments):
        threads.append(threading.current_thread())
        return start(*arguments)

    monkeypatch.setattr(llvm.Generator, "start", record)
    monkeypatch.setattr(system, "usable_processors", lambda: 3)
    monkeypatch.setattr(objects, "BATCH_INSTRUCTIONS", 1)
    return threads


def test_helpers_take_part_and_end_with_the_load(compilers):
    load_and_check()
    helpers = set(compilers) - {threading.current_thread()}
    assert len(compilers) == len(SIZES) and 1 <= len(helpers) <= 2
    assert not any(helper.is_alive() for helper in helpers)


def test_the_caller_compiles_all_if_the_system_refuses_threads(compilers, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    load_and_check()
    assert compilers == [threading.current_thread()] * len(SIZES)


@pytest.mark.parametrize("everywhere", [False, True])
def test_what_a_helper_fails_at_is_left_to_the_caller(compilers, monkeypatch, everywhere):
    start = llvm.Generator.start

    def failing(*arguments):
        if everywhere or threading.current_thread().name == "ulna compiler":
            raise MemoryError
        return start(*arguments)

    monkeypatch.setattr(llvm.Generator, "start", failing)
    if everywhere:
        with pytest.raises(ulna.Error, match="memory"):
            load_and_check()
    else:
        load_and_check()
