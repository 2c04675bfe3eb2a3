"""A compiled partition as data: code, constants, and the steps that call the kernels.

It depends on neither the sizes nor the thread count. `schedule` turns it into a table of calls for those.
"""

from __future__ import annotations

from dataclasses import dataclass

from ulna.graph import Dimension, Source, TensorType
from ulna.records import Array, Record

ARENA, CONSTANTS, SCRATCH, FIRST_INPUT = range(4)
"""The addresses that a run supplies. The inputs' are followed by the outputs'. Each thread has its own scratch."""

IMAGE = "@image"
"""The symbol that counts a step's images."""

SLACK_BYTES = 64
"""Free after the arena and each scratch buffer. An integer dot product may read that far, with zero weights."""


@dataclass(frozen=True)
class Storage(Record):
    """A buffer. One in the arena has a size, and gets its offset from the schedule; any other has an offset."""

    base: int
    offset: int = 0
    size: Dimension = 0


@dataclass(frozen=True)
class Address(Record):
    """A kernel's argument: a number of bytes into a buffer, which is named by its position in the plan."""

    buffer: int
    offset: Dimension


@dataclass(frozen=True)
class Feed(Record):
    """A buffer that one step writes row by row for the next step alone, which is what lets them run in bands.

    Each image has `top` rows of padding, the producer's rows, and `bottom` rows of padding. Each of the
    producer's rows has `left` bytes of padding, `width` bytes, and padding up to `pitch`.
    Output row r of the consumer reads `span` rows from row r * `stride`.
    """

    buffer: int
    pitch: Dimension
    top: Dimension
    bottom: Dimension
    left: Dimension
    width: Dimension
    fill: int
    """Every byte of the padding."""
    stride: int
    span: int


@dataclass(frozen=True, eq=False)
class Step(Record):
    """For each image, a kernel over a range of rows and a range of panels. Any split of either is valid."""

    kernel: int
    arguments: tuple[Address | Dimension, ...]
    images: Dimension
    rows: Dimension
    grain: int
    """A range of rows wastes no work if it is a multiple of this."""
    panels: int
    cycles: Dimension
    """A rough cost of one image, zero if there is nothing to compute."""
    weight_bytes: int
    output_bytes: Dimension
    """Of one image."""
    feed: Feed | None
    sources: tuple[Source, ...]
    description: str


@dataclass(frozen=True)
class StepLoop(Record):
    index: str
    count: Dimension
    body: tuple[Step | StepLoop, ...]


@dataclass(frozen=True, eq=False)
class Plan(Record):
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    code: tuple[bytes, ...]
    """Object files that between them define `kernel_name(n)` for each kernel."""
    kernel_count: int
    constants: Array
    buffers: tuple[Storage, ...]
    steps: tuple[Step | StepLoop, ...]
    problems: tuple[str, ...]
    """What a kernel's status means, counting from 1."""


def kernel_name(number: int) -> str:
    return f"kernel{number}"
