"""Finding a backend by name."""

from __future__ import annotations

import importlib

from ulna.backends import Backend, Options
from ulna.errors import Error

_BUILT_IN = {
    "cpu": ("ulna.backends.cpu.backend", "CpuBackend"),
    "opencl": ("ulna.backends.opencl", "OpenclBackend"),
    "reference": ("ulna.backends.reference", "ReferenceBackend"),
}


def create(name: str, options: Options) -> Backend:
    if name not in _BUILT_IN:
        from ulna.backends import plugins  # Reading every package's metadata takes longer than a warm start.

        if name not in (installed := plugins.names()):
            known = ", ".join(dict.fromkeys([*_BUILT_IN, *installed]))
            raise Error(f"there is no backend {name!r}; the backends are {known}")
        return plugins.create(name, options)
    module, class_name = _BUILT_IN[name]
    return getattr(importlib.import_module(module), class_name)(options)
