"""The words that Python and the native runtime share. Each is an int64, pointers included."""

from __future__ import annotations

import enum

LINE = 8
"""The words in a cache line. Whatever threads contend for has a line of its own."""


class Job(enum.IntEnum):
    """One run of a table."""

    TABLE = 0
    KERNELS = 1
    BASES = 2
    BASE_COUNT = 3
    SCRATCH_BYTES = 4
    THREADS = 5
    CLAIMS = 6
    """A line for each task, which holds the `RUN` in which a thread last took it."""
    POOL = 7
    RUN = 8
    STATUS = 9
    TIMES = 10
    """Null, or as many words as the table. Those of a call's header get its start, its end and its scratch."""
    DONE = 2 * LINE
    STAGE = 2 * LINE + 1
    """In an exported model, how far the leading thread has come."""
    JOINED = 3 * LINE
    LEFT = 3 * LINE + 1
    WORDS = 4 * LINE


class Pool(enum.IntEnum):
    """The operating system's functions, then a mailbox for each worker."""

    WORKERS = 0
    WAIT = 1
    POST = 2
    YIELD = 3
    CLOCK = 4
    MAILBOXES = LINE


class Mailbox(enum.IntEnum):
    STATE = 0
    """One of `State`, or the address of a job that the worker is asked to join."""
    SEMAPHORE = LINE
    WORDS = 2 * LINE


class State(enum.IntEnum):
    SPINNING = 0
    ASLEEP = 1
    BUSY = 2


NOT_CONTIGUOUS = -1
"""In place of a status: nothing has run, because an array is not C-contiguous."""

RUN, WORK = "ulna_run", "ulna_work"
CALL, SERVE, FILL, MOVE = ENTRY_POINTS = ("ulna_call", "ulna_serve", "ulna_fill", "ulna_move")
