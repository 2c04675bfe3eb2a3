"""The words that Python and native code share. Each is an int64, pointers included."""

from __future__ import annotations

LINE = 8
"""The words in a cache line. Whatever threads contend for has a line of its own."""
ALIGNMENT = 64
MOST_THREADS = 256
MOST_TASKS_PER_THREAD = 4
EVENT_WORDS = 5
"""A timed call in a trace: its step, its thread, the number of its chain's turn in the run, its start and its end."""


class Job:
    """The first registers of a program, which describe the run. The program's own follow from `WORDS`."""

    ZERO = 0
    CODE = 1
    KERNELS = 2
    CONSTANTS = 3
    ARENA = 4
    THREADS = 5
    POOL = 6
    TRACE = 7
    """Null, or room for `TRACE_CAPACITY` events."""
    TRACE_CAPACITY = 8
    INTERFACE = 9
    """Where the code describes the inputs and outputs."""
    BLOCKS = 10
    """The register at which the heap's list of blocks begins: a start and an end for each, by address."""
    CLAIMS = 11
    """The register at which the tasks' lines begin. Each holds the last `EPOCH` in which a thread took the task."""
    ARENA_BYTES = 12
    ENDS_ALLOWED = 13

    POSITION = 2 * LINE
    """Of the next instruction."""
    STATUS = 2 * LINE + 1
    HEAP = 2 * LINE + 2
    BLOCK_COUNT = 2 * LINE + 3
    NEEDED = 2 * LINE + 4
    """With `MORE_MEMORY`, the least `ARENA_BYTES`."""
    ENDS = 2 * LINE + 5
    """The bytes of the inputs and outputs, which may be at most `ENDS_ALLOWED`."""
    TURNS = 2 * LINE + 6
    ASKED = 2 * LINE + 7
    """One more than the workers that were called, or zero if none has been needed yet."""

    PHASE = 3 * LINE
    """The epoch of the chain that threads are sharing, above `TASK_BITS` for its number of tasks."""
    CHAIN = 3 * LINE + 1
    OPEN = 3 * LINE + 2
    DONE = 4 * LINE
    TRACE_LENGTH = 4 * LINE + 1
    JOINED = 5 * LINE
    LEFT = 5 * LINE + 1
    STAGE = 5 * LINE + 2
    """In an exported model, how far the leading thread has come."""
    WORDS = 6 * LINE


TASK_BITS = 12


class Pool:
    """The operating system's functions, then a mailbox for each worker."""

    WORKERS = 0
    WAIT = 1
    POST = 2
    YIELD = 3
    CLOCK = 4
    MAILBOXES = LINE


class Mailbox:
    STATE = 0
    """One of the three below, or the address of a job that the worker is asked to join."""
    SEMAPHORE = LINE
    WORDS = 2 * LINE

    SPINNING, ASLEEP, BUSY = range(3)


class Status:
    """Why the interpreter returned. A positive number is one of the plan's problems."""

    DONE = 0
    TOO_LARGE = -4
    MORE_MEMORY = -10
    """The caller grows the arena, and resumes."""
    PAUSED = -11
    """A loop has run for a while. The caller attends to signals, and resumes."""
    UNFIT = -12
    """Nothing has run, because an array is not laid out as the program needs."""


CALL, SERVE = "ulna_call", "ulna_serve"


def kernel_name(number: int) -> str:
    return f"kernel{number}"


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
