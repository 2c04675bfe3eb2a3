"""The disk cache of compiled models. Whatever goes wrong with it costs time, never a result."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from ulna import archive, system
from ulna.errors import ModelError
from ulna.records import Array, decode, encode

log = logging.getLogger("ulna")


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
    try:
        return decode(*archive.read(system.map_file(folder() / f"{name}.plan")))
    except FileNotFoundError:
        return None
    except (OSError, ModelError) as error:
        log.info("ignoring cache entry %s: %s", name, error)
        return None


def store(name: str, item: Any) -> None:
    arrays: list[Array] = []
    document = encode(item, arrays)
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        archive.write(folder() / f"{name}.plan", document, arrays, mode=0o600)
    except OSError as error:
        log.info("cannot write to the cache: %s", error)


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
