"""The process's copy of the native runtime, and its pool of workers.

Workers are Python threads that never return from a native loop, so they hold no interpreter lock. All models
share them.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable

import numpy as np

from ulna import cache, system
from ulna.backends.cpu import job, llvm, targets
from ulna.backends.cpu.job import Mailbox, Pool
from ulna.lowering.memory import aligned_bytes

MOST_WORKERS = 255
_METH_FASTCALL = 0x80


def _immortal(item: object) -> None:
    """Workers outlive the interpreter's shutdown, so what they use must never be freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


@functools.cache
def runtime() -> llvm.Library:
    target = targets.proven(targets.host())
    key = cache.key("runtime", repr(target.machine), llvm.version())
    if not (code := cache.fetch(key)):
        from ulna.backends.cpu import binding, ir, recipes, walker

        functions = walker.runtime_functions(recipes.recipes_for(target)) | {job.CALL: binding.call_from_python()}
        code = llvm.compile_object(ir.module(functions), *target.machine)
        cache.store(key, code)
    _immortal(library := llvm.Library([code], job.ENTRY_POINTS))
    return library


@functools.cache
def native_call() -> Callable[..., int]:
    """`binding.call_from_python`, as a built-in function."""
    _immortal(name := ctypes.create_string_buffer(b"ulna_call"))
    fields = ctypes.addressof(name), runtime().address(job.CALL), _METH_FASTCALL, None
    _immortal(definition := (ctypes.c_void_p * 4)(*fields))  # A `PyMethodDef`.
    create = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    return create(definition, None, None)


class Workers:
    def __init__(self) -> None:
        self._words = aligned_bytes(8 * (Pool.MAILBOXES + MOST_WORKERS * Mailbox.WORDS)).view(np.int64)
        _immortal(self._words)
        self.address = self._words.ctypes.data
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        """A forked child has none of its parent's threads, and starts its own when it needs them."""
        self.count, self._lock = 0, threading.Lock()
        self._words[:] = 0
        self._words[[Pool.WAIT, Pool.POST, Pool.YIELD, Pool.CLOCK]] = system.native_functions()

    def hire(self, count: int) -> None:
        """Have at least that many. If the system refuses a thread, runs go on with fewer."""
        serve = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(runtime().address(job.SERVE))
        with self._lock:
            while self.count < min(count, MOST_WORKERS):
                mailbox = self.address + 8 * (Pool.MAILBOXES + self.count * Mailbox.WORDS)
                system.create_semaphore(mailbox + 8 * Mailbox.SEMAPHORE)
                try:
                    threading.Thread(target=serve, args=(self.address, mailbox), name="ulna", daemon=True).start()
                except RuntimeError:
                    return
                self.count += 1
                self._words[Pool.WORKERS] = self.count


_WORKERS = Workers()


def workers() -> Workers:
    return _WORKERS
