"""Choosing the target for code that runs in this process."""

from __future__ import annotations

import functools
import logging

from ulna import cache
from ulna.backends.cpu import llvm, targets
from ulna.backends.cpu.targets import NATIVE, UNPROVEN, Target
from ulna.errors import UnsupportedError

log = logging.getLogger("ulna")


def runnable(name: str) -> Target:
    """The target of that name, or an error if its code would not run correctly here."""
    if name == NATIVE:
        if reason := targets.obstacle(targets.host()):
            raise UnsupportedError(f"the cpu backend needs SSE4.2, and {reason}; only the reference backend runs here")
        return _best(targets.host())
    target = targets.named(name)
    if reason := targets.obstacle(target):
        raise UnsupportedError(f"code for {name} cannot run here: {reason}. `ulna compile` is for other machines")
    if not _trusted(target):
        raise UnsupportedError(f"code for {name} gives wrong results on this machine; please report that")
    return target


def _best(target: Target) -> Target:
    for features in UNPROVEN:
        if _trusted(target):
            break
        log.info("code that uses %s fails its self-check here", ", ".join(sorted(target.features)))
        target = target.without(features)
    return target


@functools.cache
def _trusted(target: Target) -> bool:
    """Whether the tests have run such code, or else it has passed a self-check on this kind of processor."""
    if target == targets.proven(target):
        return True
    key = cache.key("self-check", repr(target.machine), llvm.host()[1], llvm.version())
    if (passed := cache.fetch(key)) is None:
        from ulna.backends.cpu import self_check

        cache.store(key, passed := self_check.passes(target))
    return bool(passed)
