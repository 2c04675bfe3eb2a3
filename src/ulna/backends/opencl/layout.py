"""Where each buffer of a routine lies on the device.

Constants share one block, and temporaries of known size an arena. Those of open size take turns in blocks that grow.
Inputs and outputs have a block each, so that the host's memory can stand in for it.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from ulna.backends.opencl.plan import DeviceBlock, DevicePlace
from ulna.backends.opencl.tiling import typical
from ulna.graph import Dimension
from ulna.lowering.memory import Lifetime, plan_memory
from ulna.lowering.routine import Statement, tasks
from ulna.lowering.views import Buffer, Role
from ulna.records import Array
from ulna.runtime.abi import aligned


class Layout:
    def __init__(self, routine: Sequence[Statement]) -> None:
        # A checker such as Oclgrind sees an overrun only at the end of a block.
        self._separate = bool(os.environ.get("ULNA_OPENCL_SEPARATE_BUFFERS"))
        self._sizes: list[list[Dimension]] = []
        self._contents: dict[int, list[tuple[int, Array]]] = {}
        self.places: dict[Buffer, DevicePlace] = {}
        self.status: DevicePlace | None = None
        known: dict[Buffer, Lifetime] = {}
        last_steps: dict[int, int] = {}
        for buffer, (first, last) in _lifetimes(routine).items():
            size = buffer.size * buffer.dtype.itemsize
            if self._separate or buffer.role in (Role.INPUT, Role.OUTPUT):
                self.places[buffer] = self._new_block(size)
            elif isinstance(size, int):
                known[buffer] = Lifetime(size, first, last)
            else:
                self.places[buffer] = self._shared_block(size, [n for n, end in last_steps.items() if end < first])
                last_steps[self.places[buffer].block] = last
        offsets, size = plan_memory(known)
        arena = self._new_block(size).block
        self.places |= {buffer: DevicePlace(arena, offset) for buffer, offset in offsets.items()}

    def place(self, buffer: Buffer) -> DevicePlace:
        """A constant is placed when it is first asked for, since kernels make their own."""
        if buffer not in self.places:
            assert buffer.data is not None
            if self._separate or not self._contents:
                self._contents[self._new_block(0).block] = []
            block = next(reversed(self._contents))
            offset = aligned(int(self._sizes[block][0]))
            self._sizes[block] = [offset + buffer.data.nbytes]
            self._contents[block].append((offset, buffer.data))
            self.places[buffer] = DevicePlace(block, offset)
        return self.places[buffer]

    def status_word(self) -> DevicePlace:
        self.status = self.status or self._new_block(4)
        return self.status

    def blocks(self) -> tuple[DeviceBlock, ...]:
        contents = {block: np.zeros(max(int(self._sizes[block][0]), 1), np.uint8) for block in self._contents}
        for block, arrays in self._contents.items():
            for offset, array in arrays:
                contents[block][offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        return tuple(DeviceBlock(tuple(sizes), contents.get(block)) for block, sizes in enumerate(self._sizes))

    def _new_block(self, size: Dimension) -> DevicePlace:
        self._sizes.append([size])
        return DevicePlace(len(self._sizes) - 1)

    def _shared_block(self, size: Dimension, free: Sequence[int]) -> DevicePlace:
        """The free block that is likely to be nearest in size."""
        if not free:
            return self._new_block(size)
        block = min(free, key=lambda block: abs(max(map(typical, self._sizes[block])) - typical(size)))
        if size not in self._sizes[block]:
            self._sizes[block].append(size)
        return DevicePlace(block)


def _lifetimes(routine: Sequence[Statement]) -> dict[Buffer, tuple[int, int]]:
    """The first and last step of each, by birth. A loop is one step: a later turn may read what an earlier left."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for step, item in enumerate(routine):
        views = [view for task in tasks([item]) for view in (task.primitive.output, *task.primitive.reads())]
        for buffer in (view.buffer for view in views if view.buffer.data is None):
            lifetimes[buffer] = lifetimes.get(buffer, (step,))[0], step
    return lifetimes
