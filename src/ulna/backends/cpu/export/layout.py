"""Where everything of an exported model lies: in the object's constant data, and in the caller's arena."""

from __future__ import annotations

import enum
import hashlib
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.job import LINE, Job
from ulna.backends.cpu.plan import FIRST_INPUT, Plan
from ulna.backends.cpu.schedule import make_schedule
from ulna.backends.cpu.targets import Target
from ulna.errors import UnsupportedError
from ulna.graph import Graph
from ulna.lowering.memory import aligned
from ulna.records import Array

MOST_BYTES = 2**31 - 2**24
"""Code reaches its data by signed 32-bit offsets, and on 32-bit Arm its arena too."""


class Status(enum.IntEnum):
    """What an entry point returns. A positive number is one of the plan's problems."""

    OK = 0
    BAD_ARGUMENT = -1
    NOT_INITIALIZED = -2
    WRONG_PROCESSOR = -3


class StatePlaces(NamedTuple):
    """A run reads `before` and writes `after`, in the arena. `initial` is in the data."""

    size: int
    before: int
    after: int
    initial: int


class Layout:
    """Offsets in bytes. The arena starts with the job, and `init` clears it up to `cleared_bytes`."""

    def __init__(self, graph: Graph, plan: Plan, target: Target, threads: int) -> None:
        self.plan, self.target = plan, target
        alone = make_schedule(plan, {}, 1, target.level_2_cache_bytes)
        shared = make_schedule(plan, {}, threads, target.level_2_cache_bytes)
        self.threads = shared.threads
        self.input_bytes = [value.type.static_bytes for value in graph.inputs]
        self.output_bytes = [value.type.static_bytes for value in graph.outputs]
        self.base_count = FIRST_INPUT + len(plan.inputs) + len(plan.outputs)

        self.data: list[bytes] = []
        self.data_bytes = 0
        self.constants = self._embed(plan.constants)
        self.table_alone = self._embed(alone.table)
        self.table_shared = self._embed(shared.table) if self.threads > 1 else self.table_alone

        self.arena_bytes = 8 * Job.WORDS
        self.mark = self._reserve(8)
        self.claims = self._reserve(8 * LINE * max(alone.task_count, shared.task_count))
        self.cleared_bytes = self.arena_bytes
        self.bases = self._reserve(8 * self.base_count)
        self.states = [
            StatePlaces(size, self._reserve(size), self._reserve(size), self._embed(state.initial))
            for state in graph.states
            for size in [state.initial.nbytes]
        ]
        self.activations = self._reserve(max(alone.arena_bytes, shared.arena_bytes))
        self.scratch_bytes = aligned(shared.scratch_bytes)
        self.scratch = self._reserve(max(alone.scratch_bytes, self.scratch_bytes * self.threads))
        self._require_addressable()

        digest = hashlib.sha512(repr((target.machine, self.arena_bytes)).encode())
        for part in self.data:
            digest.update(part)
        self.signature = digest.digest()
        """A cache line that precedes the data. Its first word also marks an arena as this model's."""

    def _embed(self, array: Array) -> int:
        offset, content = self.data_bytes, np.ascontiguousarray(array).tobytes()
        self.data += content, bytes(aligned(len(content)) - len(content))
        self.data_bytes += aligned(len(content))
        return offset

    def _reserve(self, size: int) -> int:
        offset = self.arena_bytes
        self.arena_bytes += aligned(size)
        return offset

    def _require_addressable(self) -> None:
        if self.data_bytes > MOST_BYTES:
            raise UnsupportedError(f"the packed weights take {self.data_bytes:,} bytes, and an object holds 2 GiB")
        largest = max(self.arena_bytes, *self.input_bytes, *self.output_bytes, 0)
        if largest > (MOST_BYTES if self.target.architecture == "armv7" else 2**48):
            raise UnsupportedError(f"the model needs {largest:,} bytes at once, more than {self.target.name} addresses")
