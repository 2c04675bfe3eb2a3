"""From IR to linked images. LLVM's part is most of a first load, so other cores do it while kernels are written."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Self

from ulna import forking, system
from ulna.backends.cpu import arithmetic, ir, llvm, machine
from ulna.backends.cpu.linker import link
from ulna.backends.cpu.machine import binding, sharing
from ulna.backends.cpu.recipes import recipes_for
from ulna.backends.cpu.targets import Target, proven
from ulna.runtime.abi import CALL, SERVE
from ulna.runtime.image import Image

BATCH_INSTRUCTIONS = 1500
"""LLVM takes about a twentieth of a second over so many."""
MOST_THREADS = 8
_machines: dict[tuple[str, str, str], Image] = {}


def image_of(functions: Mapping[str, ir.Function], target: Target) -> Image:
    """Its entry points are the functions, in order."""
    return _linked([llvm.compile_object(ir.module(functions), *target.machine)], list(functions), target)


def _linked(objects: list[bytes], entry_points: list[str], target: Target) -> Image:
    if missing := arithmetic.definitions_for(b"".join(objects), linkage="hidden"):
        objects = [*objects, llvm.compile_object(missing, *target.machine)]
    return link(objects, entry_points)


class _Batch:
    def __init__(self, functions: Mapping[str, ir.Function], target: Target) -> None:
        self.module, self.target = llvm.Module(ir.module(functions), *target.machine), target
        self.fetch: Callable[[], bytes] | None = None
        self.code = b""

    def collect(self) -> None:
        if self.fetch and not self.code:
            with self.module:
                self.code = self.fetch()


class Builder(contextlib.ExitStack):
    """Helpers make only the long call into LLVM. Any other would have them queue for the interpreter lock."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target
        self._names: list[str] = []
        self._pending: dict[str, ir.Function] = {}
        self._batches: list[_Batch] = []
        self._machine: _Batch | None = None
        self._waiting: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()
        self._helpers: list[threading.Thread] = []
        self._most_helpers = min(system.usable_processors(), MOST_THREADS) - 1

    def __enter__(self) -> Self:
        self.enter_context(forking.postponed())
        self.callback(self._stop_helpers)
        if (key := (target := proven(self._target)).machine) not in _machines:
            recipes = recipes_for(target)
            entries = {CALL: binding.call_from_python(recipes.index_type), SERVE: sharing.serve(recipes)}
            if key == self._target.machine:
                self._machine = self._submit(machine.functions(recipes) | entries)
            else:
                code = llvm.compile_object(ir.module(machine.functions(recipes) | entries), *key)
                _machines[key] = _linked([code], [CALL, SERVE], target)
        return self

    def add(self, name: str, kernel: ir.Function) -> None:
        self._names.append(name)
        self._pending[name] = kernel
        if sum(kernel.length for kernel in self._pending.values()) >= BATCH_INSTRUCTIONS:
            self._submit(self._pending)
            self._pending = {}

    def finish(self) -> tuple[Image, Image]:
        """The kernels, with an entry point for each in order, and the interpreter."""
        if self._pending:
            self._batches.append(_Batch(self._pending, self._target))
        self._work_here(self._batches[-1:] if self._pending else [])
        with contextlib.suppress(queue.Empty):
            while batch := self._waiting.get_nowait():
                self._work_here([batch])
        self._stop_helpers()
        self._work_here([batch for batch in self._batches if not batch.fetch])  # Its helper has failed.
        for batch in self._batches:
            batch.collect()
        if self._machine:
            _machines[self._target.machine] = _linked([self._machine.code], [CALL, SERVE], self._target)
        objects = [batch.code for batch in self._batches if batch is not self._machine]
        return _linked(objects, self._names, self._target), _machines[proven(self._target).machine]

    def _work_here(self, batches: list[_Batch]) -> None:
        for batch in batches:
            batch.fetch = self._generator.start(batch.module)

    @forking.cached_property
    def _generator(self) -> llvm.Generator:
        return llvm.Generator(*self._target.machine)

    def _submit(self, functions: Mapping[str, ir.Function]) -> _Batch:
        for earlier in self._batches:
            earlier.collect()
        self._batches.append(batch := _Batch(functions, self._target))
        self.callback(batch.module.close)
        self.callback(self._stop_helpers)
        self._waiting.put(batch)
        # Not an executor, whose hook for forks would wait for ours, and which takes no work once the main thread ends.
        if len(self._helpers) < min(self._most_helpers, sum(not batch.fetch for batch in self._batches)):
            helper = threading.Thread(
                target=self._help, args=(llvm.Generator(*self._target.machine),), name="ulna compiler"
            )
            with contextlib.suppress(RuntimeError):
                helper.start()
                self._helpers.append(helper)
        return batch

    def _help(self, generator: llvm.Generator) -> None:
        with contextlib.suppress(Exception):
            while batch := self._waiting.get():
                batch.fetch = generator.start(batch.module)

    def _stop_helpers(self) -> None:
        """After a failure, what they have not begun is dropped."""
        with contextlib.suppress(queue.Empty):
            while True:
                self._waiting.get_nowait()
        for _ in self._helpers:
            self._waiting.put(None)
        while self._helpers:
            self._helpers[-1].join()
            self._helpers.pop()
