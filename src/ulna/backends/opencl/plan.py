"""A compiled partition as data: kernels, blocks of device memory, and the launches that join them."""

from __future__ import annotations

from dataclasses import dataclass, field

from ulna.backends.opencl.tuning_file import TunedTiling
from ulna.graph import Source, TensorType
from ulna.records import Array, Record

ALL_WELL = 2**32 - 1
"""The status word until a check fails. A kernel then lowers it to the problem's position in the plan."""


@dataclass(frozen=True, eq=False)
class DeviceBlock(Record):
    """An OpenCL buffer. One with content is constant and shared; each concurrent run has its own of the others."""

    size: int
    content: Array | None = None


@dataclass(frozen=True)
class DevicePlace(Record):
    """A number of bytes into a block, which is named by its position in the plan."""

    block: int
    offset: int = 0


@dataclass(frozen=True)
class Launch(Record):
    """A kernel over a number of work items. It ignores those that rounding up to whole groups adds."""

    kernel: str
    arguments: tuple[DevicePlace | int | str, ...]
    """The start of a block, a uint, or the name of an enclosing loop's index."""
    items: int
    group: int
    sources: tuple[Source, ...]
    description: str
    in_teams: bool = False
    """Whether the items of a group share one piece of work. Then smaller groups mean fewer items, not more groups."""


@dataclass(frozen=True)
class LaunchLoop(Record):
    index: str
    count: int
    body: tuple[Launch | LaunchLoop, ...]


@dataclass(frozen=True, eq=False)
class DevicePlan(Record):
    source: str
    blocks: tuple[DeviceBlock, ...]
    inputs: tuple[DevicePlace | None, ...]
    """None for a tensor that no kernel touches."""
    outputs: tuple[tuple[TensorType, DevicePlace | None], ...]
    launches: tuple[Launch | LaunchLoop, ...]
    status: DevicePlace | None
    problems: tuple[str, ...]
    binary: bytes = b""
    """What the driver made of the source, once it has."""
    tuned: dict[str, TunedTiling] = field(default_factory=dict)
    """What the tuner measured for this plan."""
