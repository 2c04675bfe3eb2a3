"""One run at a time: give the device the inputs, queue every launch, and wait once, for the outputs."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from ulna.backends.opencl.devices import Device
from ulna.backends.opencl.geometry import Geometry
from ulna.backends.opencl.plan import ALL_WELL, TURNS_IN_A_LAUNCH, DevicePlace, DevicePlan
from ulna.graph import Symbolic
from ulna.graph.dimensions import Sizes
from ulna.records import Array

SMALLEST_SHARED = 64 << 10
"""In bytes. Copying a smaller tensor takes fewer calls into the driver than sharing it."""
LOANS_KEPT = 2
"""For each output. A caller usually holds the last result until the next one arrives."""
_FLAGS = cl.mem_flags


class _Loan(NamedTuple):
    """An output's buffer that is mapped into a caller's array. It is free again once that array is gone."""

    buffer: cl.Buffer
    mapping: cl.MemoryMap
    array: weakref.ref[Array]


class Session:
    """A queue, the blocks that are not constant, and kernels that point into them."""

    def __init__(
        self,
        plan: DevicePlan,
        device: Device,
        queue: cl.CommandQueue,
        code: cl.Program | None,
        constants: Mapping[int, cl.Buffer],
    ) -> None:
        self.plan, self.device, self.queue = plan, device, queue
        self._owned: dict[int, cl.Buffer] = {}
        self._bound: dict[int, cl.Buffer] = {}
        self._loans: dict[int, list[_Loan]] = defaultdict(list)
        self._users: dict[int, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        self._formulas: list[tuple[cl.Kernel, int]] = []
        self._kernels: list[tuple[cl.Kernel, int]] = []
        self._sizes: Sizes | None = None
        for launch in plan.launches:
            assert code
            kernel = cl.Kernel(code, launch.kernel)
            for position, argument in enumerate(launch.arguments):
                if isinstance(argument, Symbolic):
                    self._formulas.append((kernel, position))
                elif not isinstance(argument, DevicePlace):
                    kernel.set_arg(position, np.uint32(argument))
                elif argument.block in constants:
                    kernel.set_arg(position, constants[argument.block])
                else:
                    self._users[argument.block].append((kernel, position))
            # On a Mali, the more registers a kernel takes, the smaller its groups must be.
            largest = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle)
            self._kernels.append((kernel, min(launch.group, largest)))
        self._edges = {*plan.inputs, *(block for _, block in plan.outputs)}

    def resize(self, geometry_for: Callable[[Sizes], Geometry], sizes: Sizes) -> None:
        """Sets only the arguments that change, and allocates only where a block must grow."""
        if sizes == self._sizes:
            return
        geometry = geometry_for(sizes)
        before = [None] * len(self._formulas) if self._sizes is None else self._geometry.arguments
        for (kernel, position), value, old in zip(self._formulas, geometry.arguments, before, strict=True):
            if value != old:
                kernel.set_arg(position, (value % 2**64).to_bytes(8, "little"))
        self._geometry: Geometry = geometry
        self._sizes = dict(sizes)
        for block in self._users.keys() - self._edges:
            self._own(block)
        work = zip(self.plan.launches, self._kernels, geometry.items, geometry.turns, strict=True)
        self._calls = [
            (kernel, ((items if launch.in_teams else -(-items // group)) * group,), (group,), turns)
            for launch, (kernel, group), items, turns in work
            if items > 0
        ]

    def run(self, inputs: Sequence[Array]) -> tuple[list[Array], int]:
        """The outputs and the status word."""
        plan, queue = self.plan, self.queue
        all_well, status = np.full((2, 1), ALL_WELL, np.uint32)
        pending = [  # Held to the end: dropping the event of a copy would wait for it.
            self._give(block, array)
            for array, block in zip((all_well, *inputs), (plan.status, *plan.inputs), strict=True)
            if block is not None
        ]
        targets = [None if block is None else self._target(block) for _, block in plan.outputs]
        self.enqueue()
        outputs = []
        for (type, block), shape, target in zip(plan.outputs, self._geometry.output_shapes, targets, strict=True):
            if block is not None and target and self._is_mapped(block):
                outputs.append(self._lend(block, target).view(type.dtype).reshape(shape))
                continue
            outputs.append(array := np.empty(shape, type.dtype))
            if target and array.size:
                pending.append(cl.enqueue_copy(queue, _bytes(array), target, is_blocking=False))
        if plan.status is not None:
            pending.append(cl.enqueue_copy(queue, status, self._owned[plan.status], is_blocking=False))
        queue.finish()
        for block in plan.inputs:  # A borrowed array is the caller's again.
            if block in self._bound and self._bound[block] is not self._owned.get(block):
                del self._bound[block]
        return outputs, int(status[0])

    def enqueue(self) -> list[cl.Event]:
        """The event of each launch that has work. For a loop, that of its last part."""
        queue, events = self.queue, []
        for kernel, items, group, turns in self._calls:
            if turns is None:
                events.append(cl.enqueue_nd_range_kernel(queue, kernel, items, group))
                continue
            for first in range(0, max(turns, 1), TURNS_IN_A_LAUNCH):
                kernel.set_arg(0, np.uint32(first))
                event = cl.enqueue_nd_range_kernel(queue, kernel, items, group)
            events.append(event)
        return events

    def clear(self) -> None:
        """Zeros in every block, for a run that has no inputs."""
        for buffer in map(self._own, self._users):
            cl.enqueue_copy(self.queue, buffer, np.zeros(buffer.size, np.uint8))

    def _give(self, block: int, array: Array) -> cl.Event | None:
        data = _bytes(array)
        if self.device.borrows_inputs and data.size >= SMALLEST_SHARED and array.flags.aligned:
            self._bind(block, cl.Buffer(self.queue.context, _FLAGS.READ_ONLY | _FLAGS.USE_HOST_PTR, hostbuf=data))
            return None
        buffer = self._own(block)
        return cl.enqueue_copy(self.queue, buffer, data, is_blocking=False) if data.size else None

    def _is_mapped(self, block: int) -> bool:
        return self.device.shares_memory and self._geometry.block_bytes[block] >= SMALLEST_SHARED

    def _target(self, block: int) -> cl.Buffer:
        """Where this run writes an output."""
        if not self._is_mapped(block):
            return self._own(block)
        size, loans = self._geometry.block_bytes[block], self._loans[block]
        for position, loan in enumerate(loans):
            if loan.array() is None and size <= loan.buffer.size <= 2 * size:
                del loans[position]
                loan.mapping.release(self.queue)
                return self._bind(block, loan.buffer)
        return self._bind(block, cl.Buffer(self.queue.context, _FLAGS.READ_WRITE | _FLAGS.ALLOC_HOST_PTR, size))

    def _lend(self, block: int, buffer: cl.Buffer) -> Array:
        """Its bytes, once the queue has finished. The array keeps the buffer alive, and its views keep the array."""
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        shape, byte = (self._geometry.block_bytes[block],), np.dtype(np.uint8)
        array, _ = cl.enqueue_map_buffer(self.queue, buffer, access, 0, shape, byte, is_blocking=False)
        loan = _Loan(buffer, array.base, weakref.ref(array))
        self._loans[block] = [*self._loans[block], loan][-LOANS_KEPT:]
        return array

    def _own(self, block: int) -> cl.Buffer:
        """The session's own buffer for a block. It grows by half, so that slowly rising sizes rarely allocate."""
        size, buffer = self._geometry.block_bytes[block], self._owned.get(block)
        if buffer is None or buffer.size < size:
            size = size if buffer is None else min(max(size, buffer.size * 3 // 2), self.device.largest_block)
            buffer = self._owned[block] = cl.Buffer(self.queue.context, _FLAGS.READ_WRITE, size)
        return self._bind(block, buffer)

    def _bind(self, block: int, buffer: cl.Buffer) -> cl.Buffer:
        if self._bound.get(block) is not buffer:
            for kernel, position in self._users[block]:
                kernel.set_arg(position, buffer)
            self._bound[block] = buffer
        return buffer


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
