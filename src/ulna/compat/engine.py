"""What every drop-in needs of the engine: a choice of backends, cached loading, and its errors in other classes."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from ulna import cache, limits, loading
from ulna.backends import TUNING_LEVELS, Backend, Options
from ulna.backends.choosing import create
from ulna.compiler.sources import read_source
from ulna.entries import identity
from ulna.errors import Error
from ulna.graph import Graph
from ulna.guard import guarded
from ulna.options import backends_for
from ulna.runtime import Model

_Item = TypeVar("_Item")

BACKENDS = {"CpuRef": "reference", "CpuAcc": "cpu", "GpuAcc": "opencl"}
"""By Arm NN's names."""
ARMNN_NAMES = {own: name for name, own in BACKENDS.items()}


@dataclass(frozen=True)
class Settings:
    backends: tuple[str, ...] = ("cpu", "reference")
    threads: int | None = None
    tuning: str = "off"
    tuning_file: str | None = None

    def load(
        self, source: str | os.PathLike[str] | bytes | Graph, shapes: Mapping[str, Sequence[Any]] | None = None
    ) -> Model:
        return loading.load(source, shapes=shapes, **asdict(self))

    def create_backends(self) -> list[Backend]:
        return backends_for(asdict(self) | {"target": "native", "float16": False, "device": None})

    def load_part(self, data: bytes, part: object, translate: Callable[[], Graph]) -> Model:
        """Load a graph that is not the whole file. `data` and the `repr` of `part` must determine it."""
        backends = self.create_backends()
        key = cache.key(memoryview(data), repr((part, identity(backends), limits.in_force())))
        with guarded("load"):
            return loading.load_graph(key, translate, backends)


@guarded("load")
def remembered(data: bytes | memoryview, question: object, answer: Callable[[], _Item]) -> _Item:
    """An answer about a file, from the disk cache if it is there. Lists come back as tuples."""
    key = cache.key(memoryview(data), repr((question, limits.in_force())))
    if (item := cache.fetch(key)) is None:
        cache.store(key, item := answer())
    return item


def read_file(path: Any) -> bytes:
    return bytes(read_source(os.fsdecode(path))[0])


def is_present(armnn_name: str) -> bool:
    """Whether this machine has the backend that stands for one of Arm NN's."""
    try:
        return armnn_name in BACKENDS and bool(create(BACKENDS[armnn_name], Options()))
    except Error:
        return False


def present_backends(armnn_names: Iterable[str]) -> tuple[str, ...]:
    """Arm NN skips the backends that a machine lacks, unless that leaves none. Ulna's own names serve too."""
    names = [ARMNN_NAMES.get(name, name) for name in armnn_names]
    if not (chosen := tuple(BACKENDS[name] for name in names if is_present(name))):
        present = ", ".join(filter(is_present, BACKENDS))
        raise Error(f"none of the preferred backends {names} is present; this machine has {present}")
    return chosen


def tuning_level(number: object) -> str:
    levels = {str(level): name for level, name in enumerate(TUNING_LEVELS)}
    if str(number) not in levels:
        raise Error(f"a tuning level is 0 to {len(levels) - 1}, not {number!r}")
    return levels[str(number)]


def ignore_precision_hint(option: str) -> None:
    warnings.warn(f"{option} permits lower precision; Ulna ignores it and keeps full precision", stacklevel=3)


@contextlib.contextmanager
def raising(kind: type[Exception]) -> Iterator[None]:
    """Ulna's errors leave the block in the class that the other engine's users catch."""
    try:
        yield
    except Error as error:
        raise kind(str(error)) from error
