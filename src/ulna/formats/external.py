"""Files that a model reads besides its own. They must lie in its folder, and the cache depends on their content."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

from ulna import system
from ulna.errors import ModelError

_digests: ContextVar[dict[str, str] | None] = ContextVar("digests", default=None)


def read(folder: Path | None, location: str) -> memoryview:
    """The content of a file that a model names. Neither `..` nor a link may lead out of the folder."""
    if folder is None:
        raise ModelError(f"the model keeps data in the file {location!r}, so load it from a path, not from bytes")
    try:
        path = (folder / location).resolve()
        if Path(location).is_absolute() or not path.is_relative_to(folder.resolve()):
            raise ModelError(f"the external data {location!r} lies outside the model's folder")
        if not path.is_file():
            raise ModelError(f"the external data {location!r} is not a file in {folder}")
        data = system.map_file(path)
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot read the external data {location!r}: {error}") from error
    if (digests := _digests.get()) is not None:
        digests[location] = hashlib.sha256(data).hexdigest()
    return data


@contextlib.contextmanager
def recording() -> Iterator[dict[str, str]]:
    """Gather a digest of each file that is read in the block, by its location."""
    digests: dict[str, str] = {}
    token = _digests.set(digests)
    try:
        yield digests
    finally:
        _digests.reset(token)


def unchanged(folder: Path | None, recorded: Mapping[str, str]) -> bool:
    with recording() as digests:
        for location in recorded:
            read(folder, location)
    return digests == recorded
