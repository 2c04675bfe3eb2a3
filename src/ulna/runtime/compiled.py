"""`ulna.load_compiled`: running a file from `ulna.compile`, with nothing but NumPy."""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ulna import system
from ulna.errors import Error, ModelError, UnsupportedError
from ulna.runtime import artifact
from ulna.runtime.model import Model
from ulna.runtime.options import checked_seed, thread_count
from ulna.runtime.pipeline import Host
from ulna.version import __version__


def load_compiled(path: str | os.PathLike[str], *, threads: int | None = None, seed: int | None = None) -> Model:
    """Load a file that `ulna.compile` wrote. It holds machine code, so open only one that you would run as a program.

    Args:
        path: The file. It is mapped, so replace it if need be, but do not write into it while the model is loaded.
        threads: By default, as many as the cores that this process may use.
        seed: As for `load`.
    """
    system.require_linux()
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a compiled model is loaded from a path, not from {type(path).__name__}")
    count, seed = thread_count(threads), checked_seed(seed)
    try:
        with open(path, "rb") as file:
            compiled, constants = artifact.read(file, _require_runnable)
    except (OSError, ValueError, MemoryError) as error:
        raise ModelError(f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', error)}") from error
    except Error as error:
        raise type(error)(f"cannot load {os.fspath(path)}: {error}") from error
    return Model(
        compiled, Host(constants, count), CompiledFile(Path(path).absolute(), threads, seed, compiled.metadata), seed
    )


@functools.cache
def release() -> str:
    """Also tells apart two checkouts of one version whose runtimes differ."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return f"{__version__} ({zlib.crc32(b''.join(source.read_bytes() for source in sources)):08x})"


def label(target: str, architecture: str, features: Mapping[str, int | str]) -> dict[str, Any]:
    """What a file needs. A feature is a flag in /proc/cpuinfo, or on Arm a bit of AT_HWCAP and then AT_HWCAP2."""
    return {"release": release(), "target": target, "architecture": architecture, "features": dict(features)}


def _require_runnable(needs: Any) -> None:
    if not isinstance(needs, dict):
        raise ModelError("it is an entry of the cache, not a file from `ulna compile`")
    if needs["release"] != release():
        raise UnsupportedError(f"Ulna {needs['release']} compiled it, and this is {release()}: compile it again")
    remedy = "compile it again with a --target that this machine has"
    if needs["architecture"] != system.architecture():
        raise UnsupportedError(f"it is for {needs['target']}, and this machine is {system.architecture()}: {remedy}")
    first, second = system.hardware_capabilities()
    present = system.processor_flags() | {bit for bit in range(128) if (second << 64 | first) >> bit & 1}
    if missing := sorted(name for name, mark in needs["features"].items() if mark not in present):
        raise UnsupportedError(f"it is for {needs['target']}, and this processor lacks {', '.join(missing)}: {remedy}")


class CompiledFile(NamedTuple):
    path: Path
    threads: int | None
    seed: int | None
    metadata: str | None

    def reduce(self) -> tuple[Any, ...]:
        return functools.partial(load_compiled, threads=self.threads, seed=self.seed), (self.path,)

    def refit(self, shapes: object) -> None:
        return None
