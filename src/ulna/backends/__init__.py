"""The backend interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from ulna.errors import Error
from ulna.graph.dimensions import Sizes
from ulna.records import Array, Record

if TYPE_CHECKING:
    from ulna.graph import Graph, Node

TUNING_LEVELS = ("off", "rapid", "normal", "exhaustive")


@dataclass(frozen=True)
class Options:
    """The choices made at load. Its `repr` is part of the cache's key."""

    threads: int = field(default=1, repr=False)
    target: str = "native"
    """The name of the processor to generate code for."""
    float16: bool = False
    """Whether float32 layers may compute in float16, where the device has such arithmetic."""
    device: int | str | None = None
    """Which device to use, for a backend that has several: its number, or a part of its name."""
    tuning: str = "off"
    """How long to search for the fastest form of each kernel: one of `TUNING_LEVELS`."""
    tuning_file: str | None = None
    """Where the results of such searches are kept."""


@dataclass(frozen=True)
class Support:
    """A backend's answer about a node: true, or false with a reason."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


class BackendError(Error):
    """A plug-in is at fault. If `compile` raises this, the backend declines every node from then on."""


class Program(ABC):
    """A compiled graph. It is immutable to its callers, and many threads may run it at once."""

    @abstractmethod
    def run(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        """Inputs have the graph's types, any strides, and the extents that `sizes` gives its symbols.

        The results are new C-contiguous arrays that share memory with nothing.
        """

    def save(self) -> Record | None:
        """What `Backend.restore` needs, for the cache. With None, a later load compiles again."""
        return None


class Backend(ABC):
    name: ClassVar[str]
    has_own_memory: ClassVar[bool] = False
    """Whether tensors are copied at the borders of its partitions. It is then spared those too small to pay."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def supports(self, node: Node) -> Support:
        """Whether `compile` takes graphs with this node."""

    @abstractmethod
    def compile(self, graph: Graph) -> Program:
        """Compile a stateless graph of supported nodes.

        After an `UndecidableError` from here or from `supports`, each run's sizes get a static graph of their own.
        """

    def restore(self, saved: Record) -> Program:
        raise NotImplementedError

    def fingerprint(self) -> str | None:
        """What a saved program depends on besides its graph and the options: the device, the compiler.

        With None, every load asks it again what it takes, and has it compile that.
        """
        return ""
