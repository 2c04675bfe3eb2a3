"""A compiled partition as data: kernels, blocks of device memory, and the launches that join them.

Sizes are formulas, so one plan serves all inputs.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ulna.backends.opencl.tuning_file import TunedTiling
from ulna.graph import Dimension, Source, TensorType
from ulna.records import Array, Record

ALL_WELL = 2**32 - 1
"""The status word until a check fails. A kernel then lowers it to the problem's position in the plan."""
TURNS_IN_A_LAUNCH = 1024
"""A longer loop is cut into several launches, since a GPU's watchdog ends a kernel that runs for seconds."""


@dataclass(frozen=True, eq=False)
class DeviceBlock(Record):
    """An OpenCL buffer. One with content is constant and shared; each concurrent run has its own of the others."""

    sizes: tuple[Dimension, ...]
    """In bytes, of the tensors that it holds in turn."""
    content: Array | None = None

    @property
    def is_open(self) -> bool:
        return not all(isinstance(size, int) for size in self.sizes)


@dataclass(frozen=True)
class DevicePlace(Record):
    """A number of bytes into a block, which is named by its position in the plan."""

    block: int
    offset: int = 0


@dataclass(frozen=True)
class Launch(Record):
    """A kernel over a number of work items. It ignores those that rounding up to whole groups adds."""

    kernel: str
    arguments: tuple[DevicePlace | Dimension, ...]
    """The start of a block, a uint, or a formula that is passed as a long."""
    items: Dimension
    group: int
    sources: tuple[Source, ...]
    description: str
    in_teams: bool = False
    """Whether `items` counts groups, whose members share one piece of work however many the driver allows."""
    turns: Dimension | None = None
    """Of a kernel that is a loop. It runs `TURNS_IN_A_LAUNCH` of them, from its first argument on."""


@dataclass(frozen=True)
class Requirement(Record):
    """The sizes are refused if the margin is negative and the count is not zero."""

    margin: Dimension
    problem: str
    count: Dimension = 1


@dataclass(frozen=True, eq=False)
class DevicePlan(Record):
    source: str
    blocks: tuple[DeviceBlock, ...]
    inputs: tuple[int | None, ...]
    """The block of each, which holds nothing else. None for a tensor that no kernel touches."""
    outputs: tuple[tuple[TensorType, int | None], ...]
    launches: tuple[Launch, ...]
    status: int | None
    problems: tuple[str, ...]
    requirements: tuple[Requirement, ...] = ()
    binary: bytes = b""
    """What the driver made of the source, once it has."""
    tuned: dict[str, TunedTiling] = field(default_factory=dict)
    """What the tuner measured for this plan."""
