"""The disk cache of compiled models. Whatever goes wrong with it costs time, never a result."""

from __future__ import annotations

import contextlib
import functools
import marshal
import os
import re
import time
from _blake2 import blake2b  # What hashlib exports, without the time that it takes to load OpenSSL.
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ulna import archive, system
from ulna.errors import ModelError, logger
from ulna.limits import Limit
from ulna.runtime import artifact
from ulna.runtime.artifact import Artifact, ConstantPool

CAPACITY = Limit("ULNA_CACHE_BYTES", 2 << 30)
"""Zero turns the cache off."""
MOST_ENTRIES = 1000
"""Each store lists the folder, which this keeps quick."""
_USE_RESOLUTION_SECONDS = 3600
_ABANDONED_SECONDS = 600
_FRESH_SECONDS = 3
"""FAT keeps times to two seconds."""
_NOT_COMPILER = {"__pycache__", "builder", "cli", "compute", "insight", "plugin", "quantization", "vision"}
"""Folders whose code has no part in making an entry. Every start looks at each file of the others."""
_STAMPS, _STAMP_NAME = "stamps", r"[0-9a-f]{40}|\.[0-9a-f]{40}\.[0-9a-f]+\.partial"
_FILE_NAME = r"[0-9a-f]{40}\.plan|\.[0-9a-f]{40}\.plan\.[0-9a-f]+\.partial"


def folder() -> Path:
    if chosen := os.environ.get("ULNA_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("ulna")


def key(*parts: str | memoryview) -> str:
    """A name for what `parts` determine, given this version of Ulna's own code."""
    digest = blake2b(digest_size=20)
    for part in (_code_version(), *parts):
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def content_digest(*paths: str | os.PathLike[str]) -> str:
    """Of some files' content. It is remembered under their stamps, so files that have not changed are not read.

    A stamp is the device, the inode, the size and both times. No program can set the second time, but its clock is
    coarse, so the stamp of a file that has just changed is not trusted.
    """
    stamps = list(map(system.file_stamp, paths))
    memo = folder() / _STAMPS / blake2b(marshal.dumps(list(map(tuple, stamps)), 2), digest_size=20).hexdigest()
    with contextlib.suppress(OSError):
        if _is_in_use() and system.is_private(memo.stat()) and len(known := memo.read_bytes()) == 32:
            return known.hex()
    import hashlib

    is_settled = all(time.time() - max(stamp.changed, stamp.modified) / 1e9 > _FRESH_SECONDS for stamp in stamps)
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    if is_settled and stamps == list(map(system.file_stamp, paths)):
        with contextlib.suppress(OSError):
            _remember(memo, digest.digest())
    return digest.hexdigest()


def bytes_digest(data: bytes) -> str:
    """As `content_digest` of a file that holds them."""
    import hashlib

    return hashlib.sha256(hashlib.sha256(data).digest()).hexdigest()


def _remember(memo: Path, digest: bytes) -> None:
    if _prepare_folder():
        memo.parent.mkdir(mode=0o700, exist_ok=True)
        for old in _stamp_files()[MOST_ENTRIES - 1 :]:
            old.unlink(missing_ok=True)
        with archive.replacing(memo, 0o600, durable=False) as file:
            file.write(digest)


def _stamp_files() -> list[Path]:
    """The newest first."""
    found = [path for path in (folder() / _STAMPS).glob("*") if re.fullmatch(_STAMP_NAME, path.name)]
    return sorted(found, key=lambda path: -path.stat().st_mtime) if len(found) >= MOST_ENTRIES else found


def fetch(name: str) -> Any:
    """What `store` last saved under name, with its arrays mapped from the file; or None."""
    return (found := open_entry(name)) and found.item


def store(name: str, item: Any) -> None:
    build(name, lambda _: item)


def open_entry(name: str) -> Artifact | None:
    path = folder() / f"{name}.plan"
    try:
        if not _is_in_use():
            return None
        with open(path, "rb") as file:
            if not system.is_private(status := os.fstat(file.fileno())):
                return None
            found = artifact.read(file)
    except FileNotFoundError:
        return None
    except (OSError, ModelError, LookupError, TypeError, ValueError) as error:
        logger().info("ignoring cache entry %s: %s", name, error)
        return None
    # Small devices seldom record when a file was read, and their storage should not be written at every start.
    if time.time() - status.st_mtime > _USE_RESOLUTION_SECONDS:
        with contextlib.suppress(OSError):
            os.utime(path)
    return found


def build(name: str, make: Callable[[ConstantPool], Any], is_current: Callable[[], bool] = lambda: True) -> Artifact:
    """The item that `make` gives, whose arrays go to the disk as it adds them. It is kept if it is still current.

    If the disk fails, `make` is called again to work in memory.
    """
    built = None
    try:
        if _prepare_folder():
            with contextlib.suppress(_NotKeptError):
                with archive.replacing(folder() / f"{name}.plan", 0o600, durable=False) as file:
                    pool = ConstantPool(file)
                    built = pool.finish(make(pool))
                    if pool.size > CAPACITY.value:
                        _warn_of_size(name, pool.size)
                    if pool.size > CAPACITY.value or not is_current():
                        raise _NotKeptError  # The mapping outlives the file's name.
                _trim(CAPACITY.value)
    except OSError as error:
        logger().info("cannot write to the cache: %s", error)
    return built or artifact.in_memory(make)


class _NotKeptError(Exception):
    pass


def _is_in_use() -> bool:
    return bool(CAPACITY.value) and _is_trusted(folder())


def _prepare_folder() -> bool:
    if CAPACITY.value:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return _is_in_use()


@functools.cache
def _warn_of_size(name: str, size: int) -> None:
    advice = f"raise {CAPACITY.variable}, or use `ulna compile`"
    logger().warning(
        "a model of %s bytes is too large for the cache, so every load compiles it: %s", f"{size:,}", advice
    )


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


def clear() -> list[File]:
    """Gives what it removed."""
    for path in _stamp_files():
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        (folder() / _STAMPS).rmdir()
    for file in (removed := files()):
        remove(file)
    return removed


def _trim(capacity: int) -> None:
    """What is still being written may yet prove too large to keep, so nothing is evicted for it."""
    total = count = 0
    for file in files():
        if not file.is_partial:
            total, count = total + file.size, count + 1
        is_abandoned = time.time() - file.last_used > _ABANDONED_SECONDS
        if is_abandoned if file.is_partial else total > capacity or count > MOST_ENTRIES:
            remove(file)


def _is_trusted(path: Path) -> bool:
    """Entries hold native code, so whoever can write the folder can run code as its user."""
    if not (private := system.is_private(path.stat())):
        _warn_of(path)
    return private


@functools.cache
def _warn_of(path: Path) -> None:
    logger().warning("Ulna is not using the cache at %s, because other users can write to it", path)


@functools.cache
def _code_version() -> str:
    """Changes whenever a source file of the compiler does, so that an edited checkout never meets stale code."""
    sources, folders = [], [os.path.dirname(__file__)]
    for parent in folders:
        for name in os.listdir(parent):
            if name.endswith(".py"):
                sources.append(f"{parent}/{name}")
            elif name not in _NOT_COMPILER and os.path.isdir(inner := f"{parent}/{name}"):
                folders.append(inner)
    return content_digest(*sorted(sources))
