"""Finding the backends of other packages. This is imported only for a name that is not built in."""

from __future__ import annotations

from importlib import metadata

from ulna.backends import Backend, Options
from ulna.backends.plugins.adapter import Adapter
from ulna.errors import Error

GROUP = "ulna.backends"


def names() -> list[str]:
    """Those that are installed. None of them is imported."""
    return sorted(metadata.entry_points(group=GROUP).names)


def create(name: str, options: Options) -> Backend:
    """An installed plug-in. If it is broken, the backend declines every layer with the reason."""
    first, *others = entries = metadata.entry_points(group=GROUP, name=name)
    if others:
        rivals = ", ".join(sorted(entry.value for entry in entries))
        raise Error(f"several packages register the backend {name!r}, so uninstall all but one: {rivals}")
    return Adapter(name, first.load, options)
