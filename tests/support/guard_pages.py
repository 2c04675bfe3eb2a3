"""Running native programs with an unreadable page directly before or after each region that they may touch."""

import ctypes
import mmap

import numpy as np

from ulna.runtime.abi import Job
from ulna.runtime.native import Context, Executable

PAGE = mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(content, side, *, writable):
    """A copy of an array whose first or last byte lies against a page that faults."""
    size = content.nbytes
    span = -(-size // PAGE) * PAGE
    block = np.frombuffer(mmap.mmap(-1, span + 2 * PAGE), np.uint8)
    start = PAGE + (span - size if side == "after" else 0)
    copy = np.ndarray(content.shape, content.dtype, block, start)
    copy[...] = content
    address = block.ctypes.data
    assert _protect(address, len(block), 0) == 0
    assert _protect(address + PAGE, span, mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)) == 0
    return copy


def guard_runs(monkeypatch, side, shortfall=0):
    """From now on each run has the least arena that it asks for, full of rubbish, and moved each time it grows."""

    def run(executable, inputs, sizes):
        context, arena = Context(executable), [np.empty(0, np.uint8)]
        registers, constants = context.registers, guarded(executable.constants, side, writable=False)

        def grow():
            larger = guarded(np.full(max(registers[Job.NEEDED], len(arena[0])), 0xFF, np.uint8), side, writable=True)
            larger[: len(arena[0])], arena[0] = arena[0], larger
            registers[[Job.ARENA, Job.ARENA_BYTES, Job.ENDS_ALLOWED]] = larger.ctypes.data, len(larger), 2**62

        def empty(shape, dtype):
            return guarded(np.empty(shape, dtype), side, writable=True)

        registers[Job.CONSTANTS] = constants.ctypes.data
        context.call = executable.machine.bound_to((registers.ctypes.data, grow, empty, *executable.plan.output_dtypes))
        inputs = [guarded(array, side, writable=False) for array in inputs]
        return list(map(np.array, executable.run_in(context, [_moved(x, shortfall) for x in inputs], sizes)))

    monkeypatch.setattr(Executable, "run", run)


def _moved(array, count):
    """So many bytes on, which puts its end out of bounds."""
    if not count:
        return array
    memory = (ctypes.c_char * array.nbytes).from_address(array.ctypes.data + count)
    memory.owner = array
    return np.frombuffer(memory, array.dtype).reshape(array.shape)
