"""The process's copy of the native interpreter, and its pool of workers.

Workers are Python threads that never return from a native loop, so they hold no interpreter lock. All models
share them.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ulna import system
from ulna.runtime.abi import MOST_THREADS, Mailbox, Pool
from ulna.runtime.image import Image, Library

_METH_FASTCALL = 0x80


def _immortal(item: object) -> None:
    """Workers outlive the interpreter's shutdown, so what they use must never be freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


class Machine:
    """The interpreter of programs, from an image whose entry points are `abi.CALL` and `abi.SERVE`."""

    def __init__(self, image: Image) -> None:
        self._library, self._name = Library(image), ctypes.create_string_buffer(b"ulna_call")
        call, serve = self._library.addresses
        self._definition = (ctypes.c_void_p * 4)(ctypes.addressof(self._name), call, _METH_FASTCALL, None)
        self.serve = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(serve)
        _immortal(self)

    def bound_to(self, context: tuple[Any, ...]) -> Callable[..., Any]:
        """`abi.CALL` as a built-in function."""
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        return signature(("PyCFunction_NewEx", ctypes.pythonapi))(self._definition, context, None)


_machines: dict[bytes, Machine] = {}


def machine(image: Image) -> Machine:
    """Every model for one target brings the same image."""
    if (code := image.code.tobytes()) not in _machines:
        _machines[code] = Machine(image)
    return _machines[code]


class Workers:
    def __init__(self) -> None:
        self._words = np.asarray(system.Pages.blank(8 * (Pool.MAILBOXES + MOST_THREADS * Mailbox.WORDS))).view(np.int64)
        _immortal(self._words)
        self.address = self._words.ctypes.data
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        """A forked child has none of its parent's threads, and starts its own when it needs them."""
        self.count, self._lock = 0, threading.Lock()
        self._words[: Pool.MAILBOXES] = 0
        functions = ("sem_wait", "sem_post", "sched_yield", "clock_gettime")
        self._words[[Pool.WAIT, Pool.POST, Pool.YIELD, Pool.CLOCK]] = list(map(system.function_address, functions))

    def start(self, count: int, machine: Machine) -> None:
        """Have at least that many. If the system refuses a thread, runs go on with fewer."""
        with self._lock:
            while self.count < count:
                self._words[(word := Pool.MAILBOXES + self.count * Mailbox.WORDS) + Mailbox.STATE] = Mailbox.SPINNING
                mailbox = self.address + 8 * word
                system.create_semaphore(mailbox + 8 * Mailbox.SEMAPHORE)
                try:
                    threading.Thread(
                        target=machine.serve, args=(self.address, mailbox), name="ulna", daemon=True
                    ).start()
                except RuntimeError:
                    return
                self.count += 1
                self._words[Pool.WORKERS] = self.count


_pool: dict[None, Workers] = {}


def workers() -> Workers:
    """Made on first use, since Ulna can be imported on systems that it does not run on."""
    return _pool.get(None) or _pool.setdefault(None, Workers())
