"""Running a plan in this process, with one native call."""

from __future__ import annotations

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


@dataclass(frozen=True, eq=False)
class Sized:
    """A plan for one set of sizes."""

    schedule: Schedule
    outputs: list[tuple[tuple[int, ...], DType]]


class TimedCall(NamedTuple):
    step: Step
    thread: int
    start: int
    end: int
    """In nanoseconds on the monotonic clock."""


def _sized(plan: Plan, thread_count: int, sizes: tuple[tuple[str, int], ...]) -> Sized:
    known = dict(sizes)
    outputs = [(tuple(int(substitute(extent, known)) for extent in type.shape), type.dtype) for type in plan.outputs]
    capacity.check_steps(plan, known)
    schedule = make_schedule(plan, known, thread_count, system.level_2_cache_bytes())
    capacity.check_memory(plan, known, schedule.arena_bytes + schedule.scratch_bytes * schedule.threads)
    return Sized(schedule, outputs)


class Context:
    """The memory of one run at a time. It serves any sizes, and grows to the largest that it has met."""

    def __init__(self, plan: Plan, kernels: Array) -> None:
        self.plan, self.kernels = plan, kernels
        self.sized: Sized | None = None
        self.memory = aligned_bytes(0)

    def prepare(self, sized: Sized) -> None:
        schedule, base_count = sized.schedule, FIRST_INPUT + len(self.plan.inputs) + len(self.plan.outputs)
        parts = [8 * Job.WORDS, 8 * base_count, 8 * LINE * schedule.task_count]
        parts += [schedule.arena_bytes, schedule.scratch_bytes * schedule.threads]
        total = sum(map(aligned, parts))
        if total > len(self.memory):
            self.sized, self.memory = None, aligned_bytes(total)
        blocks, start = [], 0
        for size in parts:
            blocks.append(self.memory[start : start + size])
            start += aligned(size)
        self.address, bases, claims, arena, scratch = (block.ctypes.data for block in blocks)

        words, self.bases = blocks[0].view(np.int64), blocks[1].view(np.int64)
        self.words = words
        words[:] = blocks[2][:] = 0
        self.bases[:FIRST_INPUT] = arena, self.plan.constants.ctypes.data, scratch
        words[[Job.TABLE, Job.KERNELS, Job.CLAIMS]] = schedule.table.ctypes.data, self.kernels.ctypes.data, claims
        words[[Job.BASES, Job.BASE_COUNT, Job.SCRATCH_BYTES]] = bases, base_count, schedule.scratch_bytes
        words[[Job.THREADS, Job.POOL]] = schedule.threads, threads.workers().address
        self.helpers, self.outputs, self.sized = schedule.threads - 1, sized.outputs, sized


class CpuProgram(Program):
    def __init__(self, plan: Plan, thread_count: int) -> None:
        self.plan = plan
        names = [kernel_name(number) for number in range(plan.kernel_count)]
        self._library, runtime = llvm.Library(plan.code, names), threads.runtime()
        addresses = [runtime.address(job.FILL), runtime.address(job.MOVE), *map(self._library.address, names)]
        self._kernels = np.array(addresses, np.int64)
        self._call = threads.native_call()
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
        if context.helpers > self._workers.count:
            self._workers.hire(context.helpers)
        outputs = []
        for shape, dtype in context.outputs:  # Before Python 3.12, a comprehension costs a call.
            outputs.append(np.empty(shape, dtype))
        status = self._call(context.address, *inputs, *outputs)
        if status and status == job.NOT_CONTIGUOUS:
            status = self._call(context.address, *map(np.ascontiguousarray, inputs), *outputs)
        self._idle.append(context)
        if status:
            raise InputError(self.plan.problems[status - 1])
        return outputs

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
