"""Finding the backends of other packages. This is imported only for a name that is not built in."""

from __future__ import annotations

from importlib import metadata

from ulna.backends import Backend, Options
from ulna.backends.plugins.adapter import Adapter

GROUP = "ulna.backends"


def names() -> list[str]:
    """Those that are installed. None of them is imported."""
    return sorted(metadata.entry_points(group=GROUP).names)


def create(name: str, options: Options) -> Backend:
    """An installed plug-in. If it is broken, the backend declines every layer with the reason."""
    entries = metadata.entry_points(group=GROUP, name=name)

    def load() -> object:
        first, *others = entries
        if others:
            raise ImportError(f"several packages have this name: {', '.join(sorted(e.value for e in entries))}")
        return first.load()

    return Adapter(name, load, options)
