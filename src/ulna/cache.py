"""The disk cache of compiled models. Whatever goes wrong with it costs time, never a result."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from ulna import archive, system
from ulna.errors import ModelError
from ulna.limits import Limit
from ulna.records import Array, decode, encode

log = logging.getLogger("ulna")

CAPACITY = Limit("ULNA_CACHE_BYTES", 2 << 30)
"""Zero turns the cache off."""
MOST_ENTRIES = 1000
"""Each store lists the folder, which this keeps quick."""
_USE_RESOLUTION_SECONDS = 3600
_ABANDONED_SECONDS = 600
_FILE_NAME = r"[0-9a-f]{40}\.plan|\.[0-9a-f]{40}\.plan\.[0-9a-f]+\.partial"


def folder() -> Path:
    if chosen := os.environ.get("ULNA_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("ulna")


def key(*parts: str | memoryview) -> str:
    """A name for what `parts` determine, given this version of Ulna's own code."""
    digest = hashlib.sha256(_code_version())
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:40]


def fetch(name: str) -> Any:
    """What `store` last saved under name, with its arrays mapped from the file; or None."""
    path = folder() / f"{name}.plan"
    try:
        if not (CAPACITY.value and _is_trusted(path.parent) and system.is_private(status := path.stat())):
            return None
        item = decode(*archive.read(system.map_file(path)))
    except FileNotFoundError:
        return None
    except (OSError, ModelError, LookupError, TypeError, ValueError) as error:
        log.info("ignoring cache entry %s: %s", name, error)
        return None
    # Small devices seldom record when a file was read, and their storage should not be written at every start.
    if time.time() - status.st_mtime > _USE_RESOLUTION_SECONDS:
        with contextlib.suppress(OSError):
            os.utime(path)
    return item


def store(name: str, item: Any) -> None:
    if not (capacity := CAPACITY.value):
        return
    path = folder() / f"{name}.plan"
    try:
        arrays: list[Array] = []
        document = encode(item, arrays)
        if (size := sum(array.nbytes for array in arrays)) > capacity:
            log.info("not caching %d bytes, which is more than %s allows", size, CAPACITY.variable)
            return
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_trusted(path.parent):
            try:
                archive.write(path, document, arrays, mode=0o600)
            finally:
                _trim(capacity)
    except (OSError, MemoryError) as error:
        log.info("cannot write to the cache: %s", error)


class File(NamedTuple):
    """An entry, or the start of one that is being written or was abandoned."""

    path: str
    size: int
    last_used: float

    @property
    def is_partial(self) -> bool:
        return self.path.endswith(".partial")


def files() -> list[File]:
    """The most recently used first. Whatever else the folder holds is not the cache's, and is never touched."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(folder()) as listing:
        for entry in listing:
            if re.fullmatch(_FILE_NAME, entry.name):
                with contextlib.suppress(FileNotFoundError):  # Another process has removed it.
                    status = entry.stat()
                    found.append(File(entry.path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda file: -file.last_used)


def remove(file: File) -> None:
    """Safe at any time: a model that has the file mapped keeps it, and a writer merely fails to store."""
    Path(file.path).unlink(missing_ok=True)


def _trim(capacity: int) -> None:
    total = 0
    for count, file in enumerate(files()):
        abandoned = file.is_partial and time.time() - file.last_used > _ABANDONED_SECONDS
        total += 0 if abandoned else file.size
        if abandoned or total > capacity or count >= MOST_ENTRIES:
            remove(file)


def _is_trusted(path: Path) -> bool:
    """Entries hold native code, so whoever can write the folder can run code as its user."""
    if not (private := system.is_private(path.stat())):
        _warn_of(path)
    return private


@functools.cache
def _warn_of(path: Path) -> None:
    log.warning("Ulna is not using the cache at %s, because other users can write to it", path)


@functools.cache
def _code_version() -> bytes:
    """Changes whenever a source file does, so that an edited checkout never meets its own stale code."""
    stamps = [
        (name, (status := os.stat(os.path.join(root, name))).st_size, status.st_mtime_ns)
        for root, _, names in os.walk(Path(__file__).parent)
        for name in names
        if name.endswith(".py")
    ]
    return repr(sorted(stamps)).encode()
