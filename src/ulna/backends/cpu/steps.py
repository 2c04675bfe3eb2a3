"""A primitive once it has a kernel: what the kernel is called with, and how its work may be divided."""

from __future__ import annotations

from dataclasses import dataclass

from ulna.backends.cpu.kernels.kernel import Extent, Location
from ulna.graph import Dimension
from ulna.lowering.routine import Task
from ulna.lowering.views import Buffer

IMAGE = "@image"
"""The symbol that counts a step's images."""


@dataclass(frozen=True)
class Feed:
    """A buffer that one step writes row by row for the next step alone, which is what lets them run in bands.

    Each image has `top` rows of padding, the producer's rows, and `bottom` rows of padding. Each of the
    producer's rows has `left` bytes of padding, `width` bytes, and padding up to `pitch`.
    Output row r of the consumer reads `span` rows from row r * `stride`.
    """

    buffer: Buffer
    pitch: Dimension
    top: Dimension
    bottom: Dimension
    left: Dimension
    width: Dimension
    fill: int
    """Every byte of the padding."""
    stride: int
    span: int


@dataclass(frozen=True)
class Constant:
    """A kernel's argument: bytes into the model's constants."""

    offset: Dimension


@dataclass(frozen=True, eq=False)
class Step(Task):
    """For each image, a kernel over a range of rows and a range of panels. Any split of either is valid."""

    number: int
    kernel: int
    arguments: tuple[Location | Constant | Dimension, ...]
    images: Dimension
    extent: Extent
    output_bytes: Dimension
    """Of one image."""
    reads: Feed | None
    writes: Feed | None
