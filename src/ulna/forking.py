"""Keeping a forked child from inheriting work half done, or a lock that a thread it lacks would have released."""

from __future__ import annotations

import contextlib
import logging  # noqa: F401  Hooks run newest first, and its own must not hold a lock while ours waits.
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_changed = threading.Condition()
_busy_threads: list[int] = []
_waiting_forks: list[int] = []


def new_lock() -> threading.Lock:
    """A lock that a child finds open. What it guards must be whole at every moment."""
    _locks.add(lock := threading.Lock())
    return lock


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Another thread's fork waits for the block, which may import modules and call libraries that have locks."""
    thread = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: not _waiting_forks or thread in _busy_threads)
        _busy_threads.append(thread)
    try:
        yield
    finally:
        with _changed:
            _busy_threads.remove(thread)
            _changed.notify_all()


def _before_fork() -> None:
    thread = threading.get_ident()
    _changed.acquire()
    _waiting_forks.append(thread)
    _changed.wait_for(lambda: set(_busy_threads) <= set(_waiting_forks))


def _in_parent() -> None:
    _waiting_forks.remove(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    _waiting_forks.clear()
    _busy_threads[:] = [thread for thread in _busy_threads if thread == threading.get_ident()]
    for lock in (_changed, *_locks):
        lock._at_fork_reinit()  # type: ignore[union-attr]


if hasattr(os, "register_at_fork"):  # Windows must get as far as the message that names it.
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)


class cached_property(Generic[Result]):
    """Like `functools.cached_property`, which in Python 3.11 computes under one lock for a whole class."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
