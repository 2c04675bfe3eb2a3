"""Running a plan in this process, with one native call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ulna import system
from ulna.backends import Program
from ulna.backends.cpu import capacity, job, llvm, threads
from ulna.backends.cpu.job import LINE, Job
from ulna.backends.cpu.plan import FIRST_INPUT, SCRATCH, Plan, Step, kernel_name
from ulna.backends.cpu.schedule import Schedule, make_schedule
from ulna.errors import Error, InputError
from ulna.graph.dimensions import Sizes, substitute
from ulna.graph.types import DType
from ulna.lowering.memory import aligned, aligned_bytes
from ulna.records import Array

SCHEDULES_KEPT = 64
COPIED_BYTES = 16 << 10
"""An input or output up to this size is copied, which is quicker than finding an array's address from Python."""


@dataclass(frozen=True, eq=False)
class Sized:
    """A plan for one set of sizes."""

    schedule: Schedule
    tensors: list[tuple[tuple[int, ...], DType]]
    """The inputs, then the outputs."""


class TimedCall(NamedTuple):
    step: Step
    thread: int
    start: int
    end: int
    """In nanoseconds on the monotonic clock."""


def _sized(plan: Plan, thread_count: int, sizes: tuple[tuple[str, int], ...]) -> Sized:
    known = dict(sizes)
    types = (*plan.inputs, *plan.outputs)
    tensors = [(tuple(int(substitute(extent, known)) for extent in type.shape), type.dtype) for type in types]
    capacity.check_steps(plan, known)
    schedule = make_schedule(plan, known, thread_count, system.level_2_cache_bytes())
    capacity.check_memory(plan, known, schedule.arena_bytes + schedule.scratch_bytes * schedule.threads)
    return Sized(schedule, tensors)


class Context:
    """The memory of one run at a time. It serves any sizes, and grows to the largest that it has met."""

    def __init__(self, plan: Plan, kernels: Array) -> None:
        self.plan, self.kernels = plan, kernels
        self.sized: Sized | None = None
        self.memory = aligned_bytes(0)

    def prepare(self, sized: Sized) -> None:
        schedule, first_output = sized.schedule, len(self.plan.inputs)
        tensor_bytes = [int(np.prod(shape, dtype=object)) * dtype.itemsize for shape, dtype in sized.tensors]
        parts = [8 * Job.WORDS, 8 * (FIRST_INPUT + len(tensor_bytes)), 8 * LINE * schedule.task_count]
        parts += [schedule.arena_bytes, schedule.scratch_bytes * schedule.threads]
        parts += [size * (size <= COPIED_BYTES) for size in tensor_bytes]
        total = sum(map(aligned, parts))
        if total > len(self.memory):
            self.sized, self.memory = None, aligned_bytes(total)
        blocks, start = [], 0
        for size in parts:
            blocks.append(self.memory[start : start + size])
            start += aligned(size)
        self.address, bases, claims, arena, scratch, *copy_addresses = (block.ctypes.data for block in blocks)

        words, self.bases = blocks[0].view(np.int64), blocks[1].view(np.int64)
        self.words = words
        words[:] = blocks[2][:] = 0
        self.bases[:] = arena, self.plan.constants.ctypes.data, scratch, *copy_addresses
        words[[Job.TABLE, Job.KERNELS, Job.CLAIMS]] = schedule.table.ctypes.data, self.kernels.ctypes.data, claims
        words[[Job.BASES, Job.BASE_COUNT, Job.SCRATCH_BYTES]] = bases, len(self.bases), schedule.scratch_bytes
        words[[Job.THREADS, Job.POOL]] = schedule.threads, threads.workers().address
        self.tensors = [
            block.view(dtype).reshape(shape) if size <= COPIED_BYTES else None
            for block, size, (shape, dtype) in zip(blocks[5:], tensor_bytes, sized.tensors, strict=True)
        ]
        self.helpers = schedule.threads - 1
        small = [copy for copy in self.tensors if copy is not None]
        self.is_plain = len(small) == len(self.tensors) and not self.helpers
        self.copies, self.results = small[:first_output], small[first_output:]
        self.sized = sized


class CpuProgram(Program):
    def __init__(self, plan: Plan, thread_count: int) -> None:
        self.plan = plan
        names = [kernel_name(number) for number in range(plan.kernel_count)]
        self._library, runtime = llvm.Library(plan.code, names), threads.runtime()
        addresses = [runtime.address(job.FILL), runtime.address(job.MOVE), *map(self._library.address, names)]
        self._kernels = np.array(addresses, np.int64)
        self._call = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(runtime.address(job.RUN))
        self._workers = threads.workers()
        self._sized = functools.lru_cache(SCHEDULES_KEPT)(functools.partial(_sized, plan, thread_count))
        self._idle: list[Context] = []

    def save(self) -> Plan:
        return self.plan

    def run(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        # The smallest models take a few microseconds, so every line here counts.
        try:
            context = self._idle.pop()
        except IndexError:
            context = Context(self.plan, self._kernels)
        if sizes or not context.sized:
            self._prepare(context, sizes)
        if context.is_plain:
            for copy, array in zip(context.copies, inputs):  # noqa: B905
                copy[...] = array
            status = self._call(context.address)
            outputs = list(map(np.ndarray.copy, context.results))
        else:
            status, outputs = self._run_in_place(context, inputs)
        self._idle.append(context)
        if status:
            raise InputError(self.plan.problems[status - 1])
        return outputs

    def _run_in_place(self, context: Context, inputs: Sequence[Array]) -> tuple[int, list[Array]]:
        """With large inputs and outputs where they are, and with the workers."""
        assert context.sized
        arrays = [*inputs, *(np.empty(*tensor) for tensor in context.sized.tensors[len(inputs) :])]
        for position, copy in enumerate(context.tensors):
            if copy is None:
                arrays[position] = np.ascontiguousarray(arrays[position])
                context.bases[FIRST_INPUT + position] = arrays[position].ctypes.data
            elif position < len(inputs):
                copy[...] = arrays[position]
        if context.helpers > self._workers.count:
            self._workers.hire(context.helpers)
        status = self._call(context.address)
        for position in range(len(inputs), len(arrays)):
            if (copy := context.tensors[position]) is not None:
                arrays[position][...] = copy
        return status, arrays[len(inputs) :]

    def trace(self, inputs: Sequence[Array], sizes: Sizes) -> list[TimedCall]:
        """Run, and time every call inside the native program. No other thread may be running this program."""
        self.run(inputs, sizes)
        context = self._idle[-1]
        assert context.sized
        schedule = context.sized.schedule
        times = np.zeros_like(schedule.table)
        context.words[Job.TIMES] = times.ctypes.data
        try:
            self.run(inputs, sizes)
        finally:
            context.words[Job.TIMES] = 0
        calls = []
        for position in schedule.calls():
            start, end, scratch = times[position : position + 3].tolist()
            thread = (scratch - int(context.bases[SCRATCH])) // schedule.scratch_bytes
            calls.append(TimedCall(schedule.steps[schedule.table[position + 2]], thread, start, end))
        return calls

    def _prepare(self, context: Context, sizes: Sizes) -> None:
        sized = self._sized(tuple(sizes.items()))
        if context.sized is not sized:
            try:
                context.prepare(sized)
            except (MemoryError, ValueError, OverflowError) as error:
                raise Error(
                    f"there is not enough memory for an arena of {sized.schedule.arena_bytes:,} bytes"
                ) from error
