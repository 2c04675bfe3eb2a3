"""Running a plan of the cpu backend, with one native call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulna import limits, system
from ulna.errors import Error, InputError, SizeError
from ulna.graph.dimensions import Sizes
from ulna.records import Array, Record
from ulna.runtime import workers
from ulna.runtime.abi import LINE, MOST_TASKS_PER_THREAD, MOST_THREADS, Job, Status
from ulna.runtime.image import Image, Library
from ulna.runtime.pipeline import Host, Runner, Work


@dataclass(eq=False, repr=False)
class NativeProgram(Record):
    """What the native interpreter runs."""

    code: Array
    registers: Array
    """As the first run finds them."""
    is_shared: bool
    """Whether it ever has work for a second thread."""


@dataclass(eq=False, repr=False)
class NativePlan(Work):
    """A compiled graph as data. It depends on neither the sizes nor the number of threads."""

    machine: Image
    kernels: Image
    programs: tuple[NativeProgram, ...]
    """The first is for one thread, and the last for more."""
    output_dtypes: tuple[np.dtype[Any], ...]
    problems: tuple[tuple[str, bool], ...]
    """What each status means, counting from 1, and whether it is a failed check of the inputs' shapes."""
    given: tuple[str, ...] = ()
    """Sizes that its inputs' shapes do not show. Each arrives as the first extent of a further, empty input."""
    notes: Any = None
    """How it was made, for explaining it. They are not stored."""

    checks_shapes = True

    def stored_fields(self) -> dict[str, Any]:
        return super().stored_fields() | {"notes": None}

    def start(self, host: Host) -> Runner:
        return Executable(self, host).run


class Arena:
    """The working memory of one run at a time. It grows to the largest sizes that it has met."""

    def __init__(self, registers: Array) -> None:
        self._registers = registers
        self.pages: system.Pages | None = None

    def grow(self) -> None:
        """As the interpreter asks. What the run has computed stays at its offsets."""
        registers = self._registers
        needed, ends = int(registers[Job.NEEDED]), int(registers[Job.ENDS])
        limits.TENSOR_BYTES.check(needed + ends, "the tensors of a run would take {} bytes", InputError)
        spare = min(limits.TENSOR_BYTES.value - needed - ends, needed + ends) // 4
        if needed > registers[Job.ARENA_BYTES]:
            try:
                self._resize(needed + spare)
            except MemoryError as error:
                raise Error(f"there is not enough memory for an arena of {needed:,} bytes") from error
        registers[Job.ENDS_ALLOWED] = ends + spare

    def _resize(self, size: int) -> None:
        if self.pages:
            self.pages.resize(size)
        else:
            self.pages = system.Pages.blank(size)
        self._registers[[Job.ARENA, Job.ARENA_BYTES]] = self.pages.address, size


class Context:
    """The registers and memory of one run at a time."""

    def __init__(self, executable: Executable) -> None:
        program, threads = executable.program, executable.threads
        words = int(program.registers[Job.CLAIMS]) + LINE * MOST_TASKS_PER_THREAD * threads
        self.registers = np.asarray(system.Pages.blank(8 * words)).view(np.int64)
        self.registers[: len(program.registers)] = program.registers
        self.registers[Job.THREADS], self.registers[Job.POOL] = threads, workers.workers().address
        addresses = (array.ctypes.data for array in (program.code, executable.kernels, executable.constants))
        self.registers[[Job.CODE, Job.KERNELS, Job.CONSTANTS]] = list(addresses)
        self.arena = Arena(self.registers)
        bound = self.registers.ctypes.data, self.arena.grow, np.empty, *executable.plan.output_dtypes
        self.call: Callable[..., list[Array] | int] = executable.machine.bound_to(bound)


class Executable:
    """A plan whose code is mapped. Many threads may run it at once, each in a context of its own."""

    def __init__(self, plan: NativePlan, host: Host) -> None:
        self.plan, self.constants = plan, host.constants
        self.program = plan.programs[-1 if host.threads > 1 else 0]
        self.threads = min(host.threads, MOST_THREADS) if self.program.is_shared else 1
        self.machine, self._library = workers.machine(plan.machine), Library(plan.kernels)
        self.kernels = np.array(self._library.addresses, np.int64)
        self._workers, self._helpers = workers.workers(), self.threads - 1
        self._idle: list[Context] = []

    def run(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        # The smallest models take a few microseconds, so every line here counts.
        try:
            context = self._idle.pop()
        except IndexError:
            context = Context(self)
        try:
            return self.run_in(context, inputs, sizes)
        finally:
            self._idle.append(context)

    def run_in(self, context: Context, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        if self._helpers > self._workers.count:
            self._workers.start(self._helpers, self.machine)
        if sizes:
            inputs = [*inputs, *(np.empty((sizes[name], 0), np.int64) for name in self.plan.given)]
        outputs = context.call(*inputs)
        return outputs if type(outputs) is list else self._after_failure(context, inputs, outputs)

    def _after_failure(self, context: Context, inputs: Sequence[Array], outcome: Any) -> list[Array]:
        if outcome == Status.UNFIT:
            outcome = context.call(*(np.require(array, requirements=["C", "W"]) for array in inputs))
        if isinstance(outcome, list):
            return outcome
        if outcome < 0:
            cause = "are too large to compute with" if outcome == Status.TOO_LARGE else "do not fit the model"
            raise InputError(f"the shapes {[list(array.shape) for array in inputs]} {cause}")
        problem, is_of_sizes = self.plan.problems[outcome - 1]
        raise (SizeError if is_of_sizes else InputError)(problem)
