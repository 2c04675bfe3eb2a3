"""Where everything of an exported model lies: in the object's constant data, and in the caller's arena."""

from __future__ import annotations

import enum
import hashlib
import math
from typing import NamedTuple

from ulna.backends.cpu.assembler import interval_of
from ulna.backends.cpu.compiler import Compilation
from ulna.backends.cpu.interface import Bounds
from ulna.backends.cpu.schedule import Schedule
from ulna.errors import UnsupportedError
from ulna.graph import Graph, TensorType
from ulna.graph.dimensions import substitute
from ulna.runtime import abi
from ulna.runtime.abi import LINE, MOST_TASKS_PER_THREAD, Job, aligned
from ulna.runtime.artifact import ConstantPool

MOST_BYTES = 2**31 - 2**24
"""Code reaches its data by signed 32-bit offsets, and on 32-bit Arm its arena too."""


class Status(enum.IntEnum):
    """What an entry point returns. A positive number is one of the program's problems."""

    OK = 0
    BAD_ARGUMENT = -1
    NOT_INITIALIZED = -2
    WRONG_PROCESSOR = -3
    TOO_LARGE = abi.Status.TOO_LARGE


class End(NamedTuple):
    """An input or an output of the program."""

    type: TensorType
    largest: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.largest) * self.type.dtype.itemsize


class StatePlaces(NamedTuple):
    """A run reads `before` and writes `after`, which are one place for a store. All but `initial` are in the arena."""

    before: int
    after: int
    extents: int
    initial: int | None
    """In the data. None for zeros."""
    initial_shape: tuple[int, ...]


class ProgramPlaces(NamedTuple):
    schedule: Schedule
    code: int
    registers: int


class Layout:
    """Offsets in bytes. The arena starts with the job, and `init` clears it up to `cleared_bytes`."""

    def __init__(self, graph: Graph, compilation: Compilation, pool: ConstantPool, bounds: Bounds) -> None:
        self.target, schedules = compilation.target, compilation.schedules(bounds)
        self.problems = [text for text, _ in compilation.problems.numbers]
        self.threads = bounds.threads if schedules[-1].program.is_shared else 1
        self.input_count, self.output_count = len(graph.inputs), len(graph.outputs)
        self.inputs = [End(x.type, tuple(int(substitute(n, bounds.symbols)) for n in x.shape)) for x in graph.arguments]
        self.outputs = [
            End(value.type, tuple(max(int(interval_of(extent)[1]), 0) for extent in extents))
            for value, extents in zip(graph.results, schedules[0].interface.output_extents, strict=True)
        ]
        self.programs = [ProgramPlaces(s, pool.add(s.program.code), pool.add(s.program.registers)) for s in schedules]

        self.claims = max(int(schedule.program.registers[Job.CLAIMS]) for schedule in schedules)
        self.arena_bytes = 8 * (self.claims + LINE * MOST_TASKS_PER_THREAD * self.threads)
        self.mark = self._reserve(8)
        befores = [
            (self._reserve(end.bytes), self._reserve(8 * end.type.rank)) for end in self.inputs[self.input_count :]
        ]
        self.cleared_bytes = self.arena_bytes
        self.states = []
        for position, (state, (before, extents)) in enumerate(
            zip(graph.states, befores, strict=True), self.output_count
        ):
            after = (
                before if position in schedules[0].interface.reusing else self._reserve(self.outputs[position].bytes)
            )
            initial = pool.add(state.initial) if state.initial.tobytes().strip(b"\0") else None
            self.states.append(StatePlaces(before, after, extents, initial, state.initial.shape))
        self.activations = self._reserve(max(schedule.arena_bytes for schedule in schedules))
        self._require_addressable(pool.size)

        self.data = pool.constants()
        digest = hashlib.sha512(repr((self.target.machine, self.arena_bytes)).encode())
        digest.update(self.data.data)
        self.signature = digest.digest()
        """A cache line that precedes the data. Its first word also marks an arena as this model's."""

    def _reserve(self, size: int) -> int:
        offset = self.arena_bytes
        self.arena_bytes += aligned(size)
        return offset

    def _require_addressable(self, data_bytes: int) -> None:
        if data_bytes > MOST_BYTES:
            raise UnsupportedError(f"the packed weights take {data_bytes:,} bytes, and an object holds 2 GiB")
        largest = max([self.arena_bytes, *(end.bytes for end in (*self.inputs, *self.outputs))])
        if largest > (MOST_BYTES if self.target.architecture == "armv7" else 2**48):
            raise UnsupportedError(f"the model needs {largest:,} bytes at once, more than {self.target.name} addresses")
