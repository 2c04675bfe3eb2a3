"""The format of a program's code, which is an array of int32. Unless a note says otherwise, a field names a register.

Constants are registers too, whose values the program brings with it.
"""

from __future__ import annotations

import enum


class Opcode(enum.IntEnum):
    """An instruction is an opcode and three fields, here called x, a and b."""

    ADD = 0
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    """Stops the run if the product is beyond `LARGEST_PRODUCT`, so that no formula of sizes can wrap."""
    DIVIDE = enum.auto()
    """Rounds down. Dividing by zero gives zero."""
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    READ = enum.auto()
    """x = the int64 at offset a of the arena."""
    CHECK = enum.auto()
    """Stop with the number x as the status if a is negative."""
    SKIP = enum.auto()
    """Go on at position x unless a is positive."""
    REPEAT = enum.auto()
    """Go back to position x."""
    RESERVE = enum.auto()
    """The heap starts at offset a, and is empty. The inputs and outputs take b bytes."""
    ALLOCATE = enum.auto()
    """x = the offset of a bytes on the heap: the lowest gap that fits."""
    FREE = enum.auto()
    """The block at offset a."""
    COPY = enum.auto()
    """b bytes of the arena, from offset a to offset x."""
    RUN = enum.auto()
    """The chain that is described at position x."""
    STOP = enum.auto()


INSTRUCTION_WORDS = 4
LARGEST_PRODUCT = 2**56
SLACK_BYTES = 64
"""Free after the arena's last buffer and each band. An integer dot product may read that far, with zero weights."""
LONGEST_CHAIN = 6


class Axis(enum.IntEnum):
    """What the tasks of a chain divide among them, in its last step."""

    IMAGES = 0
    ROWS = 1
    PANELS = 2


class ChainField(enum.IntEnum):
    LENGTH = 0
    """The number of links itself."""
    TASKS = enum.auto()
    AXIS = enum.auto()
    TASK_GRAIN = enum.auto()
    IMAGES = enum.auto()
    BAND = enum.auto()
    """The most rows of the last step at one time, before rounding up to `BAND_GRAIN`."""
    BAND_GRAIN = enum.auto()
    SCRATCH = enum.auto()
    """The offset in the arena of the first thread's bands."""
    SCRATCH_BYTES = enum.auto()
    LINKS = enum.auto()
    """From here on, how far after the chain each link is described."""


class LinkField(enum.IntEnum):
    """A step of a chain. The fields from `BUFFER` to `SPAN` are those of the `Feed` that it writes."""

    KERNEL = 0
    """A number, as are the next three."""
    STEP = enum.auto()
    OPERAND_COUNT = enum.auto()
    FEEDS = enum.auto()
    ELEMENTS = enum.auto()
    """The kernel is called only if this is positive."""
    ROWS = enum.auto()
    PANELS = enum.auto()
    PANELS_AT_ONCE = enum.auto()
    BUFFER = enum.auto()
    """An offset: in the arena for the last link, and in the thread's scratch memory for the others."""
    PITCH = enum.auto()
    TOP = enum.auto()
    BOTTOM = enum.auto()
    LEFT = enum.auto()
    WIDTH = enum.auto()
    FILL = enum.auto()
    STRIDE = enum.auto()
    SPAN = enum.auto()
    OPERANDS = enum.auto()


OPERAND_WORDS = 4
"""A kernel's argument is the sum of three registers, plus a fourth for each image. The first may instead be a band."""
READ_BAND, WRITTEN_BAND = -2, -1


class InputField(enum.IntEnum):
    """The interface is the numbers of inputs and of outputs, then each input, then each output."""

    RANK = 0
    """A number, as are the next two."""
    ELEMENT_BYTES = enum.auto()
    IS_WRITTEN = enum.auto()
    ADDRESS = enum.auto()
    """The extents go in the registers that follow this one."""
    WORDS = enum.auto()


class OutputField(enum.IntEnum):
    RANK = 0
    """A number, as are the next two."""
    IS_LATE = enum.auto()
    """Its size depends on data, so the run leaves it in the arena, and `ADDRESS` is an offset."""
    REUSES = enum.auto()
    """The input whose memory it takes over if their shapes are equal, or -1."""
    ADDRESS = enum.auto()
    EXTENTS = enum.auto()
