"""Where each buffer of a routine lies on the device: constants in one block, and all others in one arena."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from ulna.backends.opencl.plan import DeviceBlock, DevicePlace
from ulna.lowering.memory import Lifetime, aligned, plan_memory
from ulna.lowering.routine import Statement, tasks
from ulna.lowering.views import Buffer, Role
from ulna.records import Array


class Layout:
    def __init__(self, routine: Sequence[Statement]) -> None:
        # A checker such as Oclgrind sees an overrun only at the end of a block.
        self._separate = bool(os.environ.get("ULNA_OPENCL_SEPARATE_BUFFERS"))
        self._sizes: list[int] = []
        self._contents: dict[int, list[tuple[int, Array]]] = {}
        self.places: dict[Buffer, DevicePlace] = {}
        self.status: DevicePlace | None = None
        lifetimes = _lifetimes(routine)
        if self._separate:
            self.places = {buffer: self._new_block(lifetime.size) for buffer, lifetime in lifetimes.items()}
        else:
            offsets, size = plan_memory(lifetimes)
            arena = self._new_block(size).block
            self.places = {buffer: DevicePlace(arena, offset) for buffer, offset in offsets.items()}

    def place(self, buffer: Buffer) -> DevicePlace:
        """A constant is placed when it is first asked for, since kernels make their own."""
        if buffer not in self.places:
            assert buffer.data is not None
            if self._separate or not self._contents:
                self._contents[self._new_block(0).block] = []
            block = next(reversed(self._contents))
            offset = aligned(self._sizes[block])
            self._sizes[block] = offset + buffer.data.nbytes
            self._contents[block].append((offset, buffer.data))
            self.places[buffer] = DevicePlace(block, offset)
        return self.places[buffer]

    def status_word(self) -> DevicePlace:
        self.status = self.status or self._new_block(4)
        return self.status

    def blocks(self) -> tuple[DeviceBlock, ...]:
        sizes = [max(size, 1) for size in self._sizes]  # OpenCL has no empty buffer.
        contents = {block: np.zeros(sizes[block], np.uint8) for block in self._contents}
        for block, arrays in self._contents.items():
            for offset, array in arrays:
                contents[block][offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        return tuple(DeviceBlock(size, contents.get(block)) for block, size in enumerate(sizes))

    def _new_block(self, size: int) -> DevicePlace:
        self._sizes.append(size)
        return DevicePlace(len(self._sizes) - 1)


def _lifetimes(routine: Sequence[Statement]) -> dict[Buffer, Lifetime]:
    """A loop is one step, because a later turn may read what an earlier one left."""
    lifetimes: dict[Buffer, Lifetime] = {}
    for step, item in enumerate(routine):
        views = [view for task in tasks([item]) for view in (task.primitive.output, *task.primitive.reads())]
        for buffer in (view.buffer for view in views if view.buffer.data is None):
            first = 0 if buffer.role is Role.INPUT else lifetimes[buffer].first if buffer in lifetimes else step
            last = len(routine) if buffer.role is Role.OUTPUT else step
            lifetimes[buffer] = Lifetime(int(buffer.size) * buffer.dtype.itemsize, first, last)
    return lifetimes
